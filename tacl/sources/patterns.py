"""Which files, and which rows of a table, an exclusion's paths stand for."""

import glob
from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import unquote

from tacl.sources.pieces import prefix_of, source_of


def split(path: str) -> tuple[str, list[str]]:
    """A piece's source, and the parts of its path from that source's root. Content that was replaced has its last."""
    path = path.split("/", 2)[2] if path.startswith("/") else path
    return (source := source_of(path)), path.removeprefix(prefix_of(source)).split("/")


def shown(path: str) -> str:
    """For people: an input's path begins with its name and a colon."""
    source, parts = split(path)
    return f"{source}:" * bool(prefix_of(source)) + "/".join(parts)


def partition(pattern: str) -> dict[str, str] | None:
    """The values by column, if the pattern is a partition such as "region=eu/day=2027-01-02"."""
    pairs = [part.partition("=") for part in split(pattern)[1]]
    return {unquote(name): unquote(value) for name, _, value in pairs} if all(pair[1] for pair in pairs) else None


class Patterns:
    """A pattern is spelt like a piece's path. It stands for that file, or for all that is in that folder.

    It may have a glob's wildcards. A partition, such as "day=2027-01-02", is found at any depth.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._literal: set[tuple[str, ...]] = set()
        self._globs: list[tuple[str, list[str]]] = []
        for pattern in patterns:
            source, parts = split(pattern)
            self._literal.add((source, *parts))
            if partition(pattern):
                self._globs.append((source, [inner for part in parts for inner in ("**", part)]))
            elif glob.has_magic(pattern):
                self._globs.append((source, parts))

    def __bool__(self) -> bool:
        return bool(self._literal)

    def match(self, path: str) -> bool:
        if not self:
            return False
        source, parts = split(path)
        return any((source, *parts[: at + 1]) in self._literal for at in range(len(parts))) or any(
            own == source and _begins_with(parts, pattern) for own, pattern in self._globs
        )


def _begins_with(parts: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches the path, or a folder above it."""
    ends = {0}
    for own in pattern:
        if own == "**":
            ends = set(range(min(ends, default=len(parts) + 1), len(parts) + 1))
        else:
            ends = {at + 1 for at in ends if at < len(parts) and fnmatchcase(unquote(parts[at]), unquote(own))}
    return bool(ends)
