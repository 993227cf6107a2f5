"""The tariff that the config describes, with price and carbon files read as their publishers export them."""

import os
import re
from collections import Counter
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

import msgspec
import structlog
from dateutil import parser, tz
from msgspec.structs import replace

from tacl.config.tariff import TariffConfig, unit_factor, unit_name
from tacl.core.domain import Tariff
from tacl.core.tariff import between, from_schedule, from_series
from tacl.errors import TaclError
from tacl.tables import DAY_AND_MONTH, HEAD_ROWS, Row, Table, column_key, day_order, read_table

DAY_S, AHEAD_S = 86_400, 35 * 86_400

_DATE = re.compile(
    r"\d{4}[./-]\d\d?[./-]\d|\d\d?[./-]\d\d?[./-](\d{4}|\d\d)\b|(\d\d?[ -][a-z]{3,9}|[a-z]{3,9} \d\d?,?)[ -]\d\d",
    re.IGNORECASE,
)
# A time of day in a column of its own: "13:30", or the span "13 - 14".
_CLOCK = re.compile(r"(\d\d?)(?:(:\d\d)(?::\d\d)?(\s*[ap]m)?|(?=\s*[-–]))(?:\s*[-–]\s*[\d:]+)?", re.IGNORECASE)
# The names of columns whose times are the ends of their intervals. AEMO's SETTLEMENTDATE is one.
_ENDING = re.compile(r"(^|_)(he|end|ends|ending|hourending|endtime|enddate|to|until)(_|$)|^settlementdate$")
# In the hours around a change of the clocks, ENTSO-E says which of the column's two zones a time is in.
_SEASON = re.compile(r"\s*\(?\b([CEW]ES?T)\)?$")
_ZONES = {"utc|gmt": "UTC", "cet/cest": "Europe/Brussels", "eet/eest": "Europe/Helsinki", "wet/west": "Europe/Lisbon"}
_UNPUBLISHED = {"", "-", "–", "--", "n/a", "#n/a", "n/e", "na", "nan", "null", "none"}


def load_tariff(config: TariffConfig, folder: Path, now_s: float) -> Tariff:
    """The prices for five weeks from today. They stay the same all day, unless the file or the config changes."""
    today_s = now_s // DAY_S * DAY_S
    if config.file is None:
        return _stated(config, today_s, today_s + AHEAD_S)
    path = folder / os.path.expanduser(config.file)
    try:
        stat = path.stat()
    except OSError as error:
        raise TaclError(f"tariff: cannot read {path}: {error.strerror}") from None
    found = _load_file(path, (stat.st_ino, stat.st_ctime_ns, stat.st_size), msgspec.json.encode(config), today_s)
    if isinstance(found, str):
        raise TaclError(found)
    return found


def known_prices(config: TariffConfig, folder: Path, from_s: float, to_s: float) -> Tariff:
    """The prices of a time gone by. Where a file has none, the price is NaN."""
    if config.file is None:
        return _stated(config, from_s, to_s)
    series, unit = read_series(folder / os.path.expanduser(config.file), config)
    return replace(between(from_series(series, guess=False), from_s, to_s), unit=unit)


def _stated(config: TariffConfig, from_s: float, to_s: float) -> Tariff:
    factor, unit = unit_factor(config.unit or "") or 1.0, unit_name(config.unit or "")
    if config.daily and config.zone:
        schedule = [(clock, price * factor) for clock, price in config.schedule]
        return replace(between(from_schedule(schedule, config.zone, from_s, to_s), from_s, to_s), unit=unit)
    return Tariff() if config.price is None else Tariff(prices=(config.price * factor,), unit=unit)


@lru_cache(maxsize=4)
def _load_file(path: Path, stamp: tuple[int, ...], config: bytes, today_s: float) -> Tariff | str:
    """The file's tariff, or its error. The error is returned so that it is cached, and a bad file is read once."""
    try:
        series, unit = read_series(path, msgspec.json.decode(config, type=TariffConfig))
    except TaclError as error:
        return str(error)
    if (last_s := max(start_s for start_s, price in series.items() if price is not None)) < today_s:
        last = datetime.fromtimestamp(last_s, UTC).isoformat()
        structlog.get_logger().warning("the tariff file has no price for today", file=str(path), last_row=last)
    return replace(between(from_series(series), today_s, today_s + AHEAD_S), unit=unit)


def read_series(path: Path, config: TariffConfig) -> tuple[dict[float, float | None], str]:
    """The price per kWh at each row's start, in Unix time, and its unit. None is a price that is not published."""
    sheet = _Sheet(read_table(path), config)
    column = sheet.price_column()
    factor, unit = sheet.unit(column)
    series: dict[float, float | None] = {}
    lines: dict[float, int] = {}
    for row, start in sheet.starts():
        text = _cell(row, column)
        try:
            price = None if text.casefold() in _UNPUBLISHED else sheet.table.number(text) * factor
        except ValueError as error:
            raise sheet.table.error(row.line, f"{sheet.name(column)}: {error}") from None
        if not tz.datetime_exists(start):
            if price is None:
                continue
            raise sheet.table.error(row.line, f'clocks in {start.tzinfo} skip {start:%F %R}; is "timezone" right?')
        # When the clocks go back, an hour comes twice. For any other time, the fold changes nothing.
        start_s = start.replace(fold=int(start.timestamp() in series)).timestamp()
        if series.setdefault(start_s, price) != price:
            way_out = 'keep one, pick rows with "where", or check "timezone"'
            raise sheet.table.error(row.line, f"{start:%F %R} has another price on line {lines[start_s]}; {way_out}")
        lines[start_s] = row.line
    if all(price is None for price in series.values()):
        raise TaclError(f"{path} has no price in {sheet.name(column)}")
    return series, unit


class _Sheet:
    """A table's dated rows, and what its header and titles say about them."""

    def __init__(self, table: Table, config: TariffConfig) -> None:
        self.table, self.config = table, config
        dated = Counter(
            at for row in table.rows[: 4 * HEAD_ROWS] for at, cell in enumerate(row.cells) if _DATE.match(cell)
        )
        self.dated = [at for at in sorted(dated) if 2 * dated[at] > max(dated.values())]
        data = [n for n, row in enumerate(table.rows) if dated and _DATE.match(_cell(row, self.dated[0]))]
        first = next((n for n in data if any(map(table.is_number, table.rows[n].cells))), None)
        if first is None and data:
            row = table.rows[data[-1]]
            cells = table.delimiter.join(row.cells)[:80]
            raise table.error(row.line, f"{cells!r} has no price, nor has any other row; write plain numbers")
        if first is None:
            raise TaclError(f"{table.path} has no rows with a date, such as 2024-03-31 13:00, and a price")
        # Rows before the first price may be unpublished ones, but a dated title is apart from the rest.
        while first and _DATE.match(_cell(table.rows[first - 1], self.dated[0])):
            first -= 1
        self.titles = table.rows[:first]
        self.header = next((row.cells for row in reversed(self.titles) if len(row.cells) > 1), [])
        self.rows = [row for row in table.rows[first : data[-1] + 1] if row.cells != self.header]
        width = len(self.header) or Counter(len(row.cells) for row in self.rows).most_common(1)[0][0]
        for row in self.rows:
            table.check_width(row, width)
        for name, value in (config.where or {}).items():
            at = self._find("where", int(name) if name.isdecimal() else name)
            self.rows = [row for row in self.rows if _cell(row, at).casefold() == value.casefold()]
            if not self.rows:
                raise TaclError(f'{table.path} has no row with "{value}" in {self.name(at)}; check "where"')

    def name(self, at: int) -> str:
        return f'column "{self.header[at]}"' if at < len(self.header) and self.header[at] else f"column {at + 1}"

    def price_column(self) -> int:
        if self.config.column is not None:
            return self._find("column", self.config.column)
        sample = self.rows[:: len(self.rows) // 200 + 1] + self.rows[:HEAD_ROWS]
        numeric = sorted({at for row in sample for at, cell in enumerate(row.cells) if self.table.is_number(cell)})
        numeric = [at for at in numeric if not (at - 1 in self.dated and self._is_ending(at))]
        if len(numeric) != 1:
            choices = ", ".join(self.name(at).removeprefix("column ") for at in numeric)
            raise self._left_open("which column has the prices", f'"column" to one of {choices or "its columns"}')
        return numeric[0]

    def unit(self, column: int) -> tuple[float, str]:
        titles = (cell for row in self.titles if row.cells != self.header for cell in row.cells)
        for text in (self.config.unit or "", *self.header[column : column + 1], *titles):
            if factor := unit_factor(text):
                return factor, unit_name(text)
        raise self._left_open(f"the unit of {self.name(column)}", '"unit", such as "EUR/MWh", "p/kWh" or "g/kWh",')

    def starts(self) -> list[tuple[Row, datetime]]:
        """Each row with its start, the oldest first if the file is in either order."""
        if self.config.time_column is not None:
            at = self._find("time_column", self.config.time_column)
        else:
            at = min(self.dated, key=lambda at: (self._is_ending(at), not self._named_zone(at)))
        zone, day_first = self._named_zone(at) or self.config.zone, self._day_first(at)
        times = [self._start(row, at, day_first) for row in self.rows]
        stated = self.config.times
        if stated == "end" if stated else self._is_ending(at) or (self._is_ending(at + 1) and at + 1 not in self.dated):
            steps = Counter(abs(later - earlier) for earlier, later in pairwise(times) if later != earlier)
            step = steps.most_common(1)[0][0] if steps else timedelta(hours=1)
            times = [time - step for time in times]
        starts = []
        for row, start in zip(self.rows, times, strict=True):
            if not (start.tzinfo or zone):
                raise self._left_open(f"the time zone of {self.name(at)}", '"timezone", such as "Europe/Oslo",')
            starts.append((row, start if start.tzinfo else start.replace(tzinfo=zone)))
        return starts if starts[0][1] <= starts[-1][1] else starts[::-1]

    def _is_ending(self, at: int) -> bool:
        return bool(_ENDING.search(column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", "".join(self.header[at : at + 1])))))

    def _start(self, row: Row, at: int, day_first: bool) -> datetime:
        """The time as the row has it, which may be the end of its interval."""
        text, hour = re.split(r"\s[-–]\s", _cell(row, at))[0], _cell(row, at + 1)
        if (season := _SEASON.search(text)) and season[1].casefold() in "".join(self.header[at : at + 1]).casefold():
            text = text[: season.start()]
        if ":" not in text and (
            clock := _CLOCK.fullmatch(hour + ":00" * (hour.isdecimal() and self._is_ending(at + 1)))
        ):
            text += f" {clock[1]:0>2}{clock[2] or ':00'}{clock[3] or ''}"
        text, days = re.subn(r"(?<=[ T])24(?=:00)", "00", text)
        try:
            # A zone's abbreviation, other than UTC's, means different things in different countries.
            if not _DATE.match(text) or len(text) > 60 or re.search(r"\d\s*\(?(?!UTC|GMT|AM|PM)[A-Z]{2,5}\)?$", text):
                raise ValueError(text)
            # dateutil would read "GMT+1" as an hour behind.
            start = parser.parse(
                re.sub(r"(UTC|GMT)(?=[-+])", "", text), dayfirst=day_first and bool(DAY_AND_MONTH.match(text))
            )
            if not 1970 < start.year < 3000:
                raise ValueError(text)
        except (ValueError, OverflowError):
            example = "2024-03-31 13:00 or 2024-03-31T13:00+02:00"
            raise self.table.error(row.line, f"{text[:60]!r} is not a time such as {example}") from None
        return start + timedelta(days)

    def _day_first(self, at: int) -> bool:
        proven, unclear = day_order(_cell(row, at) for row in self.rows)
        if self.config.day_first is not None:
            proven.add(self.config.day_first)
        if len(proven) > 1:
            raise TaclError(f'{self.table.path}: the dates, or "day_first", disagree on whether the day comes first')
        if not proven and unclear:
            raise self._left_open(f"whether the day comes first in {unclear}", '"day_first" to true or false')
        return True in proven

    def _named_zone(self, at: int) -> tzinfo | None:
        name = "".join(self.header[at : at + 1]).casefold()
        zones = (zone for pattern, zone in _ZONES.items() if re.search(rf"({pattern})(?!\s*[-+−]\s*\d)", name))
        return next(map(ZoneInfo, zones), None)

    def _find(self, key: str, wanted: str | int) -> int:
        if isinstance(wanted, int):
            return wanted - 1
        names, name = [column_key(cell) for cell in self.header], column_key(wanted)
        found = [at for at, each in enumerate(names) if each == name]
        found = found or [at for at, each in enumerate(names) if f"_{name}_" in f"_{each}_"]
        if len(found) != 1:
            has = ", ".join(f'"{cell}"' for cell in self.header) or "no header, so give the column's number"
            raise TaclError(f'tariff: {key}: "{wanted}" names {len(found)} columns of {self.table.path}; it has {has}')
        return found[0]

    def _left_open(self, what: str, setting: str) -> TaclError:
        return TaclError(f"{self.table.path} does not say {what}; set {setting} under [tariff]")


def _cell(row: Row, at: int) -> str:
    return row.cells[at] if at < len(row.cells) else ""
