"""The sizes and digests of a version's files, and how a copy or the store's own folder differs from them."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from tacl.store.files import Folder, Stat, files_in


class Checksum(NamedTuple):
    size: int
    sha256: str
    # The file's `Stat.stamp` when it was stored.
    stamp: str = ""


# By each file's path in the version, percent-encoded, since a file's name need not be valid text.
Checksums = dict[str, Checksum]


def checksums_of(source: Path) -> Checksums:
    return {quote(os.fsencode(name)): _checksum(file) for name, file in files_in(source).items()}


def with_stamps(checksums: Checksums, stats: Mapping[str, Stat]) -> Checksums:
    stamps = {quote(os.fsencode(name)): stat.stamp for name, stat in stats.items()}
    return {name: checksum._replace(stamp=stamps.get(name, "")) for name, checksum in checksums.items()}


def by_path(checksums: Checksums | None) -> dict[str, Checksum]:
    return {unquote(name, errors="surrogateescape"): checksum for name, checksum in (checksums or {}).items()}


def difference_in_sizes(checksums: Checksums | None, stats: Mapping[str, Stat]) -> str | None:
    """Describe the first file that is missing or has another size.

    Extra files, such as a server's caches, are ignored.
    """
    if not stats:
        return "its files are gone"
    for name, checksum in by_path(checksums).items():
        if name not in stats:
            return f"{name!r} is missing"
        if stats[name].size not in (None, checksum.size):
            return f"{name!r} has {stats[name].size:,} bytes, and had {checksum.size:,}"
    return None


def difference_in_content(checksums: Checksums | None, folder: Path) -> str | None:
    """Describe the first file in a local folder that is missing or has changed. This reads every file."""
    wanted = by_path(checksums)
    changed = (f"{name!r} has changed" for name, checksum in wanted.items() if _differs(folder / name, checksum))
    return difference_in_sizes(checksums, Folder(str(folder)).stats(".", wanted)) or next(changed, None)


def _differs(file: Path, checksum: Checksum) -> bool:
    try:
        return _checksum(file).sha256 != checksum.sha256
    except PermissionError:  # An unreadable file is not necessarily damaged.
        return False


def _checksum(file: Path) -> Checksum:
    with file.open("rb") as opened:
        digest = hashlib.file_digest(opened, "sha256").hexdigest()
        return Checksum(opened.tell(), digest)
