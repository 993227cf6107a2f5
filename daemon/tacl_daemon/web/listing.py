"""Filtering a long list, and splitting it into pages."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class ListPage(NamedTuple):
    """One page of a long list."""

    rows: list[Any]
    number: int
    pages: int
    total: int


def filtered(rows: Sequence[T], typed: str, terms: Callable[[T], Iterable[str]], words: Collection[str]) -> list[T]:
    """The rows that have exactly what was typed among their terms, or else those that have it within one.

    One of `words`, such as a state, is only ever meant exactly: "late" finds nothing while no model is late.
    """
    if not (wanted := " ".join(typed.lower().split())):
        return list(rows)
    lowered = [(row, [term.lower() for term in terms(row)]) for row in rows]
    exact = [row for row, own in lowered if wanted in own]
    if exact or wanted in words:
        return exact
    return [row for row, own in lowered if any(wanted in term for term in own)]


def page_of(rows: Sequence[Any], asked: str, size: int) -> ListPage:
    pages = max(-(-len(rows) // size), 1)
    number = min(max(int(asked), 1), pages) if asked.isdecimal() and len(asked) < 10 else 1
    return ListPage(list(rows[(number - 1) * size : number * size]), number, pages, len(rows))
