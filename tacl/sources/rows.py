"""Where the rows of a data file end, and how many there are. Nothing here changes a byte of them."""

import codecs
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import IO, Literal

import msgspec

from tacl.errors import TaclError
from tacl.system import extras
from tacl.tables import HEAD_ROWS, Row, Table, parse_table

Kind = Literal["table", "json", "text", "parquet", "other"]

HEAD_BYTES, CHUNK_BYTES, MAX_ROW_BYTES = 1 << 16, 4 << 20, 64 << 20
# A header with no row under it yet is looked for in this many lines.
MOST_TITLES = 10

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("csv", "tsv", "psv"), "table"),
    **dict.fromkeys(("jsonl", "ndjson"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    "log": "text",
}
_PACKED = {"gz": "gzip", "bz2": "bz2", "xz": "xz"}
# The last suffix, before any that log rotation or compression adds.
_SUFFIXES = re.compile(r"\.([a-z]+?)(?:\.\d+)?(?:\.(gz|bz2|xz))?$")
_TIME = re.compile(r"\d{1,4}[-./]\d\d?[-./]\d{1,4}([T ][-+\d:.Z ]+)?|\d\d?:\d\d[\d:.]*")


def kind_of(path: str) -> tuple[Kind, str | None]:
    """What the name says of a file's rows, and of its compression."""
    found = _SUFFIXES.search(path.lower())
    return (_KINDS.get(found[1], "other"), _PACKED.get(found[2])) if found else ("other", None)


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

    def split(self, data: bytes) -> list[bytes]:
        """The rows at the start of `data` that have their line end, blank ones included."""
        if self.delimiter and b'"' in data:
            return [row for row in _patterns(self.delimiter)[0].findall(data) if row]
        lines = data.splitlines(keepends=True)
        return lines if data.endswith((b"\n", b"\r")) else lines[:-1]

    def filled(self, rows: list[bytes]) -> list[bytes]:
        blank = b" \t\r\n" + self.delimiter
        return [row for row in rows if row.strip(blank)]

    def count(self, file: IO[bytes], size: float) -> tuple[int, int, bytes]:
        """Read on for `size` bytes. Return the complete rows, the bytes that they take, and what is left over."""
        rows, taken, rest = 0, 0, b""
        while chunk := file.read(int(min(CHUNK_BYTES, size - taken - len(rest)))):
            rest += chunk
            found = self.split(rest)
            used = sum(map(len, found))
            rows, taken, rest = rows + len(self.filled(found)), taken + used, rest[used:]
            if len(rest) > MAX_ROW_BYTES:
                raise TaclError(f"a row is over the limit of {MAX_ROW_BYTES:,} bytes; is a quote left open?")
        return rows, taken, rest

    def judge_last(self, line: bytes) -> Literal["whole", "perhaps", "unlikely", "short", "torn"]:
        """What can be told of a last line with no line end: "1,2" may be all of a row, or the start of "1,25"."""
        if self.kind == "json":
            try:
                return "whole" if isinstance(msgspec.json.decode(line), dict | list) else "perhaps"
            except (ValueError, RecursionError):
                return "torn"
        if not self.split(line + b"\n"):
            return "torn"
        cells = _patterns(self.delimiter)[1].findall(line + self.delimiter) if self.delimiter else []
        if len(cells) < self.columns:
            return "short"
        return "unlikely" if cells and len(cells[-1][:-1].strip()) < self.narrowest else "perhaps"


def layout_of(head: bytes, kind: Kind, has_header: bool | None) -> Layout:
    """From a file's first bytes. If not told, a table has a header unless its first row is all numbers and times."""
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
        has_header = (numbered and len(names.cells) > 2) or not all(map(_is_value, filter(None, names.cells)))
    if not has_header:
        return layout
    above = mark + sum(map(len, lines[: names.line - 1]))
    row = layout.split(head[above:])[:1] or [head[above:]]
    return replace(layout, header=above + len(row[0]))


def next_row(file: IO[bytes], offset: int) -> int:
    """Where the next row starts: at `offset`, unless the row before it was taken without its line end."""
    if not offset:
        return 0
    file.seek(offset - 1)
    while chunk := file.read(4096):
        if end := re.search(rb"\r\n?|\n", chunk):
            return file.tell() - len(chunk) + end.end()
    return file.tell()


def parquet_rows(file: IO[bytes], size: int) -> int | None:
    """None while the footer is missing, which a writer adds last."""
    file.seek(max(size - 4, 0))
    if size < 12 or file.read(4) != b"PAR1":
        return None
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise TaclError(extras.missing("counting its rows", "parquet")) from None
    try:
        return int(parquet.read_metadata(file).num_rows)
    except ArrowException as error:
        raise TaclError(str(error)) from None


def _column_names(table: Table) -> Row:
    """The first row, unless that is a title: narrower than the table, and above a full row of words."""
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


def _has_value(row: Row) -> bool:
    return any(map(_is_value, row.cells))


def _is_value(cell: str) -> bool:
    return Table.is_number(cell) or _TIME.fullmatch(cell) is not None


@cache
def _patterns(delimiter: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """A row, and a cell with its delimiter. A quote counts only at the start of a cell, so 5" is plain text."""
    mark = re.escape(delimiter)
    cell = rb'(?: *+"(?:[^"]++|"")*+"|(?! *"))[^%b\r\n]*+' % mark
    return re.compile(rb"(%b(?:%b%b)*+(?:\r\n?|\n))|.+" % (cell, mark, cell), re.DOTALL), re.compile(cell + mark)
