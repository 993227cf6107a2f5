"""The one reader of tables: delimited text as programs export it, spreadsheets save it and people type it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from tacl.errors import TaclError
from tacl.system import validation

MAX_FILE_BYTES = 100_000_000
# The header is among this many first rows.
HEAD_ROWS, HEAD_CHARACTERS = 50, 100_000
# In each of these, the earlier one wins a tie.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
DELIMITERS = "\t;|,"

_DIGITS = r"[-+]?(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)?(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?"
# A number's pattern for each decimal mark. The other mark may then separate thousands.
_NUMBER = {mark: re.compile(_DIGITS.format(mark=mark, group=group)) for mark, group in (".,", ",.")}
# A date that starts with its day and month, in either order.
DAY_AND_MONTH = re.compile(r"(\d\d?)([./-])(\d\d?)\2(?:\d{4}|\d\d)\b")
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '")

R = TypeVar("R", bound=msgspec.Struct)


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A file's rows that are not blank, with each cell stripped. Any title and the header are still among them."""

    path: Path
    delimiter: str
    rows: list[Row]

    def error(self, line: int, problem: str) -> TaclError:
        return TaclError(f"{self.path}, line {line}: {problem}")

    def check_width(self, row: Row, columns: int) -> None:
        if len(row.cells) > columns:
            problem = f"{len(row.cells)} values under {columns} columns"
            raise self.error(row.line, f"{problem}; put quotes around a value that holds {self.delimiter!r}")

    @staticmethod
    def is_number(text: str) -> bool:
        return bool(number_readings(text))

    def number(self, text: str) -> float:
        """A finite number. The rest of the file decides what "1,234" means; ValueError if it cannot."""
        readings = number_readings(text)
        if not readings:
            raise ValueError(f"{text[:40]!r} is not a number")
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        if self._decimal_mark is None:
            choices = " or ".join(f"{value:g}" for value in sorted(readings.values()))
            raise ValueError(f"{text!r} may mean {choices}; write it with no thousands separator, or a fourth decimal")
        return readings[self._decimal_mark]

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The decimal mark that the file's numbers prove, or else the usual one for its delimiter. None if in doubt."""
        marked = (number_readings(cell) for row in self.rows for cell in row.cells if "," in cell or "." in cell)
        proven = {mark for readings in marked if len(readings) == 1 for mark in readings}
        if proven:
            return proven.pop() if len(proven) == 1 else None
        # Spreadsheets write semicolons where the comma is the decimal mark, and commas or tabs elsewhere.
        usual, other = ",." if self.delimiter == ";" else ".,"
        doubtful = any(other in cell and number_readings(cell) for row in self.rows for cell in row.cells)
        return None if doubtful else usual

    def records(self, kind: type[R]) -> Iterator[tuple[int, R]]:
        """Each row under the header as a `kind`, with its line. An empty cell takes the field's default."""
        info = inspect.type_info(kind)
        assert isinstance(info, inspect.StructType)
        fields = {field.encode_name: field for field in info.fields}
        header = self._header(fields)
        names = [column_key(cell) for cell in header.cells]
        columns = [(at, name, _is_numeric(fields[name].type)) for at, name in enumerate(names) if name in fields]
        for row in self.rows:
            if row.line <= header.line or row.cells == header.cells:
                continue
            self.check_width(row, len(names))
            values: dict[str, object] = {}
            for at, name, numeric in columns:
                text = row.cells[at] if at < len(row.cells) else ""
                try:
                    if text:
                        values[name] = self.number(text) if numeric else text
                    elif fields[name].required:
                        raise ValueError("the cell is empty, and needs a value")
                except ValueError as error:
                    raise self.error(row.line, f"{name}: {error}") from None
            try:
                yield row.line, msgspec.convert(values, kind, strict=False)
            except msgspec.ValidationError as error:
                raise self.error(row.line, _reword(error, values)) from None

    def _header(self, fields: dict[str, inspect.Field]) -> Row:
        """The row among the first that names most of the fields. It raises for missing, doubled or mistyped columns."""
        head = self.rows[:HEAD_ROWS]
        header = max(head, key=lambda row: len(fields.keys() & map(column_key, row.cells)))
        names = [column_key(cell) for cell in header.cells]
        absent = [name for name in fields if name not in names]
        for cell, name in zip(header.cells, names, strict=True):
            if name in fields and names.count(name) > 1:
                raise self.error(header.line, f'there are two columns "{name}"; keep one')
            # A mistyped optional column would otherwise give way to its default, unnoticed.
            if name not in fields and (close := get_close_matches(name, absent, n=1, cutoff=0.8)):
                raise self.error(header.line, f'unknown column "{cell}"; did you mean "{close[0]}"?')
        if missing := [name for name in absent if fields[name].required]:
            raise self.error(header.line, f'no column "{missing[0]}"; the columns are {", ".join(fields)}')
        return header


def read_table(path: Path) -> Table:
    from charset_normalizer import from_bytes

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise TaclError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
        readings = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=math.inf)
    except OSError as error:
        raise TaclError(f"cannot read {path}: {error.strerror}") from None
    found = min(readings, key=lambda each: ENCODINGS.index(each.encoding), default=None)
    if found is None or "\0" in (text := str(found)):
        raise TaclError(f"{path} is not a text table; save it as CSV in UTF-8")
    table = parse_table(unicodedata.normalize("NFC", text), path)
    if "\n" in table.rows[-1].cells[-1] and text.count('"') % 2:
        raise table.error(table.rows[-1].line, "a quote is left open, and swallows the rest of the file")
    return table


def parse_table(text: str, path: Path) -> Table:
    """The table in this text. `path` is only for error messages."""
    delimiter = _delimiter(text)
    try:
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise TaclError(f"{path}, {error}") from None
    if not rows:
        raise TaclError(f"{path} is empty")
    return Table(path, delimiter, rows)


def column_key(name: str) -> str:
    """A column's name without case and punctuation, so that spellings compare equal: "Arrival (s)" is "arrival_s"."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def day_order(texts: Iterable[str]) -> tuple[set[bool], str | None]:
    """What a column's dates prove: True that the day comes first, False that the month does, or both or neither.

    The second value is the first date for which the order matters, if there is one.
    """
    dates = [date for text in texts if (date := DAY_AND_MONTH.match(text))]
    proven = {True for date in dates if int(date[1]) > 12 or date[2] == "."}
    proven |= {False for date in dates if int(date[3]) > 12}
    return proven, next((date[0] for date in dates if int(date[1]) != int(date[3])), None)


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}; is a quote left open?") from None


def _delimiter(text: str) -> str:
    """The delimiter under which the first rows are most alike in the number and the types of their cells."""
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    head = "".join(text[:HEAD_CHARACTERS].splitlines(keepends=True)[:HEAD_ROWS])
    if len(found := [each for each in DELIMITERS if each in head]) < 2:
        return "".join(found) or ","
    dialects = [SimpleDialect(each, '"', "") for each in found]
    scores = ConsistencyDetector(skip=True).compute_consistency_scores(head, dialects)
    return str(max(dialects, key=lambda each: scores[each].Q or 0.0).delimiter)


def number_readings(text: str) -> dict[str, float]:
    """The text's value under each decimal mark that makes it a finite number. Empty if it is no number."""
    if text.isdecimal() and len(text) < 300:
        return {".": float(text), ",": float(text)}
    text, readings = text.translate(_TYPOGRAPHY), {}
    for mark, pattern in _NUMBER.items():
        if pattern.fullmatch(text) and re.match(r"[-+]?[.,]?\d", text):
            value = float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
            if math.isfinite(value):
                readings[mark] = value
    return readings


def _is_numeric(kind: inspect.Type) -> bool:
    options = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return any(isinstance(each, inspect.IntType | inspect.FloatType) for each in options)


def _reword(error: msgspec.ValidationError, values: dict[str, object]) -> str:
    invalid = validation.parse(error)
    if not invalid.path or (name := invalid.path[0]) not in values:
        return str(error)
    problem = f"expected {invalid.detail}" if invalid.kind == "wrong value" else invalid.detail
    value = values[name]
    return f"{name}: {problem}, not {f'{value:g}' if isinstance(value, float) else repr(value)}"
