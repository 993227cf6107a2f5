"""Where the rows of a data file end, and how many there are. Nothing here changes a byte of them."""

import codecs
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import IO, Literal

from tacl.errors import TaclError
from tacl.sources import times
from tacl.sources.files.content import digest
from tacl.sources.files.names import Kind
from tacl.tables import HEAD_ROWS, Row, Table, column_key, number_readings, parse_table

HEAD_BYTES, CHUNK_BYTES, MAX_ROW_BYTES = 1 << 16, 4 << 20, 64 << 20
# A header with no row under it yet is looked for in this many lines.
MOST_TITLES = 10

_MISSING = {"na", "n/a", "#n/a", "nan", "nat", "null", "none", "?"}
_TOTALS = re.compile(rb'[\s,;|"]*(grand )?(totals?|sum|summe|gesamt|totale|totaal):?[ "]*[\t,;|]', re.IGNORECASE)
_TIME = re.compile(r"\d{1,4}[-./]\d\d?[-./]\d{1,4}([T ][-+\d:.Z ]+)?|\d\d?:\d\d[\d:.]*")


@dataclass(frozen=True)
class Layout:
    """How a file of lines is cut into rows. Only a table has a delimiter, and with it quoting."""

    kind: Kind
    # Everything above the first row: a byte-order mark, a title and the column names.
    header: int = 0
    delimiter: bytes = b""
    columns: int = 0
    # The length of the shortest last cell in the first rows.
    narrowest: int = 0
    names: tuple[str, ...] = ()

    def split(self, data: bytes) -> list[bytes]:
        """The rows at the start of `data` that have a line end, blank ones included."""
        if self.delimiter and b'"' in data:
            return [row for row in _patterns(self.delimiter)[0].findall(data) if row]
        lines = data.splitlines(keepends=True)
        return lines if data.endswith((b"\n", b"\r")) else lines[:-1]

    def filled(self, rows: list[bytes]) -> list[bytes]:
        """The rows that are not blank."""
        blank = b" \t\r\n" + self.delimiter
        return [row for row in rows if row.strip(blank)]

    def count(
        self, file: IO[bytes], size: float, on_rows: Callable[[list[bytes]], None], *, is_to_the_end: bool = False
    ) -> tuple[int, int, bytes]:
        """Read on for `size` bytes. Return the number of complete rows, their bytes, and the unfinished rest.

        `is_to_the_end`: the file ends there, so a last row of totals is left out.
        """
        rows, taken, rest = 0, 0, b""
        while chunk := file.read(int(min(CHUNK_BYTES, size - taken - len(rest)))):
            rest += chunk
            if is_to_the_end and self.delimiter and taken + len(rest) == size:
                rest = self._without_totals(file, rest)
                size = taken + len(rest)
            found = self.split(rest)
            used = sum(map(len, found))
            on_rows(found := self.filled(found))
            rows, taken, rest = rows + len(found), taken + used, rest[used:]
            if len(rest) > MAX_ROW_BYTES:
                raise TaclError(f"a row is over the limit of {MAX_ROW_BYTES:,} bytes; is a quote left open?")
        return rows, taken, rest

    def _without_totals(self, file: IO[bytes], tail: bytes) -> bytes:
        """Cut a last line such as "Total,,123" off the bytes at the end of the file.

        It has a label and otherwise only numbers. Since a row of data may be labelled "Total" too, the label must also
        stand in a column of numbers or times, or one of the numbers must be the sum of its column.
        """
        filled = tail.rstrip(b" \t\r\n" + self.delimiter)
        start = max(filled.rfind(b"\n"), filled.rfind(b"\r")) + 1
        if not _TOTALS.match(filled, start):
            return tail
        cells = self._cells(filled[start:])
        label, *numbers = (at for at, cell in enumerate(cells) if cell)
        if not numbers or not all(Table.is_number(cells[at]) for at in numbers):
            return tail
        end, sums = file.tell() - len(tail) + start, defaultdict[tuple[int, str], float](float)
        labels_are_values = set[bool]()

        def add_up(rows: list[bytes]) -> None:
            for row in map(self._cells, rows):
                labels_are_values.update(_is_value(cell) for cell in row[label : label + 1] if cell)
                for at in (at for at in numbers if at < len(row)):
                    for mark, value in number_readings(row[at]).items():
                        sums[at, mark] += value

        file.seek(self.header)
        self.count(file, min(end - self.header, HEAD_BYTES), add_up)
        if labels_are_values != {True} and end - self.header > HEAD_BYTES:
            sums.clear()
            file.seek(self.header)
            self.count(file, end - self.header, add_up)
        totals = ((at, mark, value) for at in numbers for mark, value in number_readings(cells[at]).items())
        is_sum = any(value and math.isclose(value, sums[at, mark], rel_tol=1e-4) for at, mark, value in totals)
        return tail[:start] if is_sum or labels_are_values == {True} else tail

    def _cells(self, row: bytes) -> list[str]:
        row, around = row.rstrip(b"\r\n"), b' "' + self.delimiter
        cells = _patterns(self.delimiter)[1].findall(row + self.delimiter) if b'"' in row else row.split(self.delimiter)
        return [cell.strip(around).decode("latin-1") for cell in cells]

    def times_s(self, rows: list[bytes], column: str) -> list[float]:
        """Each row's value in this column, as a Unix time."""
        if self.kind == "json":
            return times.seconds([_json_value(row, column) for row in rows], column)
        keys = [column_key(name) for name in self.names]
        if column_key(column) not in keys:
            raise TaclError(f'there is no column "{column}"; the columns are {", ".join(self.names[:20]) or "unnamed"}')
        at = keys.index(column_key(column))
        return times.seconds(["".join(self._cells(row)[at : at + 1]) for row in rows], column)

    def judge_last(self, line: bytes) -> Literal["whole", "perhaps", "unlikely", "short", "torn"]:
        """How complete a last line with no line end looks: "1,2" may be all of a row, or the start of "1,25".

        whole: it is valid JSON. perhaps: it has all its cells. unlikely: its last cell is shorter than usual. short: it
        lacks cells. torn: it has an open quote, or is broken JSON.
        """
        if self.kind == "json":
            try:
                return "whole" if isinstance(json.loads(line), dict | list) else "perhaps"
            except (ValueError, RecursionError):
                return "torn"
        if not self.split(line + b"\n"):
            return "torn"
        cells = _patterns(self.delimiter)[1].findall(line + self.delimiter) if self.delimiter else []
        if len(cells) < self.columns:
            return "short"
        return "unlikely" if cells and len(cells[-1][:-1].strip()) < self.narrowest else "perhaps"


def layout_of(head: bytes, kind: Kind, has_header: bool | None) -> Layout:
    """The layout, from a file's first bytes. By default, the first row is a header unless it has a number or time."""
    mark = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    if kind != "table":
        return Layout(kind, mark)
    lines = head[mark:].splitlines(keepends=True)[:HEAD_ROWS]
    text = b"".join(lines)[:HEAD_BYTES].decode("latin-1")
    if not text.strip(' \t\r\n,;|"'):
        return Layout(kind, mark, b",")
    table = parse_table(text, Path("its first lines"))
    names = _column_names(table)
    last = [len("".join(row.cells[len(names.cells) - 1 :])) for row in table.rows[:-1] if row.line > names.line]
    layout = Layout(kind, mark, table.delimiter.encode(), len(names.cells), min(last) if len(last) > 2 else 0)
    # pandas numbers its columns when they have no names.
    numbered = [cell for cell in names.cells if cell] == list(map(str, range(sum(map(bool, names.cells)))))
    if has_header is None:
        has_header = (numbered and len(names.cells) > 2) or _are_names(names.cells)
    if not has_header:
        return layout
    last_row = _second_header_row(table, names) or names
    names = max(names, last_row, key=lambda row: sum(map(bool, row.cells)))
    above = mark + sum(map(len, lines[: last_row.line - 1]))
    row = layout.split(head[above:])[:1] or [head[above:]]
    spelt = (name.encode("latin-1").decode(errors="replace") for name in names.cells)
    return replace(layout, header=above + len(row[0]), names=tuple(spelt))


def lead_of(head: bytes, layout: Layout) -> str:
    """A file's lead: a digest of its header and first row."""
    first = layout.filled(layout.split(head[layout.header :] + b"\n"))[:1]
    return digest(head[: layout.header], b"".join(first)[:256].rstrip())


def possible_leads(head: bytes) -> Iterator[str]:
    """The leads that a file with these first bytes would have with no header, and with a header of one line."""
    mark = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    for header in (mark, len(head.partition(b"\n")[0]) + 1):
        yield digest(head[:header], head[header : header + 256].partition(b"\n")[0].rstrip())


def are_json_lines(path: str, head: bytes) -> bool:
    """Whether a file named *.json has one object on each line, as Spark writes them."""
    first, _, rest = head.partition(b"\n")
    if not (rest.startswith(b"{") or path.rpartition("/")[2].startswith("part-")):
        return False
    return first.startswith(b"{") and Layout("json").judge_last(first) == "whole"


def next_row(file: IO[bytes], offset: int) -> int:
    """Where the next row starts: at `offset`, unless the row before it was taken without its line end."""
    if not offset:
        return 0
    file.seek(offset - 1)
    while chunk := file.read(4096):
        if end := re.search(rb"\r\n?|\n", chunk):
            return file.tell() - len(chunk) + end.end()
    return file.tell()


def _json_value(row: bytes, key: str) -> object:
    """The standard library's parser takes the NaN that Python programs write, and msgspec's does not."""
    try:
        return json.loads(row)[key]
    except (ValueError, RecursionError, KeyError, TypeError):
        start = row.strip()[:40].decode(errors="replace")
        raise TaclError(f'the line that starts {start!r} is not a JSON object with the key "{key}"') from None


def _second_header_row(table: Table, first: Row) -> Row | None:
    """The row under the first header row, if it has the columns\' units, or their names under the names of groups."""
    second, *below = [row for row in table.rows if row.line > first.line][:10] or [first]
    if (
        len(below) < 2
        or len(first.cells) < 2
        or _has_value(second)
        or any(cell.lower() in _MISSING for cell in second.cells)
    ):
        return None
    cells = [(at, _is_value(cell)) for row in below for at, cell in enumerate(row.cells) if cell]
    of_values = {at for at, is_value in cells if is_value} - {at for at, is_value in cells if not is_value}
    filled = {at for at, cell in enumerate(second.cells) if cell}
    has_names = bool(of_values) and of_values <= filled and len(filled) > sum(map(bool, first.cells)) + 1
    return second if has_names or filled <= of_values else None


def _column_names(table: Table) -> Row:
    """The row that may hold the column names: the first, unless that is a title above a wider row of words."""
    above, found = len(table.rows[0].cells), None
    # In a file that has only begun to grow, titles may outnumber the rows.
    for row, below in zip_longest(table.rows[1:], table.rows[2:]):
        is_table = len(below.cells) > above and _has_value(below) if below else above == 1 and row.line <= MOST_TITLES
        if len(row.cells) > above and is_table and not _has_value(row):
            found = row
        above = max(above, len(row.cells))
    if found:
        return found
    widths = Counter(len(row.cells) for row in table.rows)
    usual = max(widths, key=lambda width: (widths[width], width))
    full = next(row for row in table.rows if len(row.cells) >= usual)
    return table.rows[0] if _has_value(full) else full


def _are_names(cells: list[str]) -> bool:
    """Whether these are column names. Numbers and times count only as a series of years or dates beside a word."""
    values = [cell for cell in cells if _is_value(cell)]
    if len(values) == sum(map(bool, cells)):
        return False
    is_series = all(re.fullmatch(r"(19|20)\d\d", cell) or _TIME.fullmatch(cell) for cell in values)
    return not values or (is_series and len(values) > 1 + (len(values[0]) > 4))


def _has_value(row: Row) -> bool:
    return any(map(_is_value, row.cells))


def _is_value(cell: str) -> bool:
    return Table.is_number(cell) or _TIME.fullmatch(cell) is not None


@cache
def _patterns(delimiter: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Patterns for a row, and for a cell with its delimiter. A quote opens only at a cell's start, so 5" is text."""
    mark = re.escape(delimiter)
    cell = rb'(?: *+"(?:[^"]++|"")*+"|(?! *"))[^%b\r\n]*+' % mark
    return re.compile(rb"(%b(?:%b%b)*+(?:\r\n?|\n))|.+" % (cell, mark, cell), re.DOTALL), re.compile(cell + mark)
