"""Plain text for a terminal or a pipe. Control codes in users' text are escaped, and a pipe gets no colour."""

import os
import sys
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

import typer

UNKNOWN = "-"
TONES = {
    word: colour
    for colour, words in {
        "red": ("failed", "rejected", "lost", "out of memory"),
        "yellow": ("paused", "draining", "drained", "warning"),
        "green": ("published", "finished", "ok"),
    }.items()
    for word in words
}


class Toned(NamedTuple):
    """A cell in colour."""

    text: str
    colour: str | None


def toned(word: str) -> Toned:
    return Toned(word, TONES.get(word))


def printable(text: str, *, lines: bool = False) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or (lines and each in "\n\t") else ascii(each)[1:-1] for each in text)


def paint(text: str, colour: str | None = None, *, bold: bool = False) -> str:
    text = printable(text, lines=True)
    if not (colour or bold) or os.environ.get("NO_COLOR") or not sys.stdout.isatty():
        return text
    return typer.style(text, fg=colour, bold=bold or None)


def table(header: Sequence[str], rows: Iterable[Sequence[str | Toned]], *, right: Collection[str] = ()) -> str:
    """Lay rows out in columns, with those named in `right` aligned right. Put a column of long texts last."""
    cells = [[cell if isinstance(cell, Toned) else Toned(cell, None) for cell in row] for row in (header, *rows)]
    cells = [[Toned(printable(text), colour) for text, colour in row] for row in cells]
    widths = [max(len(cell.text) for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for number, row in enumerate(cells):
        parts = []
        for name, width, (text, colour) in zip(header, widths, row, strict=True):
            shown, gap = paint(text, colour, bold=not number), " " * (width - len(text))
            parts.append(gap + shown if name in right else shown + gap)
        lines.append("  ".join(parts).rstrip())
    return "\n".join(lines)


def clock(at_s: float) -> str:
    return datetime.fromtimestamp(at_s).strftime("%Y-%m-%d %H:%M:%S")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200]
