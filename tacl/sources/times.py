"""Reads the data's own time from a row's cell or a date partition. A time with no zone is in UTC."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime
from functools import lru_cache

from dateutil import parser

from tacl.errors import TaclError
from tacl.tables import DAY_AND_MONTH, day_order

DAY_S = 86_400.0

_YEAR = r"((?:19|20)\d\d)"
# The most precise pattern comes first. Each captures the year, and any of month, day and hour.
_PARTITIONS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:/|/\w+=){_YEAR}-(\d\d)-(\d\d)(?:(?:[-T ]|%20|/(?:hour|hr|h)=)(\d\d?)[^/]*)?/",
        rf"/(?:(?:\w*(?:date|day|time)|dt|ds)=)?{_YEAR}(\d\d)(\d\d)(?:(?:/(?:hour|hr|h)=)?(\d\d?))?/",
        rf"/year={_YEAR}(?:/month=(\d\d?)(?:/day=(\d\d?)(?:/hour=(\d\d?))?)?)?/",
        rf"/{_YEAR}/(\d\d)/(\d\d)/",
        rf"(?:/|/\w+=){_YEAR}-(\d\d)/",
    )
]


@lru_cache(maxsize=1024)
def partition_s(folder: str, window_s: float) -> float | None:
    """The time that decides whether a partition is in a window: the start of its hour, or of its last day.

    A window shorter than a day uses the end of that day, or it would often be empty. None: the folder has no date.
    """
    for found in filter(None, (pattern.search(f"/{folder}/") for pattern in _PARTITIONS)):
        year, month, day, hour = (*(part and int(part) for part in found.groups()), None, None)[:4]
        try:
            if day is not None:
                start_s = datetime(int(year or 0), int(month or 0), int(day), int(hour or 0), tzinfo=UTC).timestamp()
            else:
                years, months = divmod(int(year or 0) * 12 + int(month or 12), 12)
                start_s = datetime(years, months + 1, 1, tzinfo=UTC).timestamp() - DAY_S
        except ValueError:
            continue
        return start_s + DAY_S * (hour is None and window_s < DAY_S)
    return None


def seconds(values: Sequence[object], column: str) -> list[float]:
    """Each value as a Unix time. An empty value is infinity, so that its row is in every window."""
    day_first, unclear = day_order(value.strip() for value in values if isinstance(value, str))
    if len(day_first) != 1 and unclear:
        raise TaclError(f'column "{column}" does not show whether the day comes first in {unclear}; write 2027-01-31')
    known: dict[object, float] = {}
    try:
        for value in values:
            if value not in known:
                known[value] = _seconds(value, True in day_first)
    except (ValueError, OverflowError, TypeError):
        raise TaclError(f'column "{column}": {str(value)[:40]!r} is not a time such as 2027-01-31T13:00') from None
    return [known[value] for value in values]


def share_since(first_s: float | None, last_s: float | None, since_s: float | None) -> float:
    """The share of the rows that lie at or after `since_s`, if they are spread evenly from `first_s` to `last_s`."""
    if since_s is None or first_s is None or last_s is None or first_s >= since_s or last_s == math.inf:
        return 1.0
    return max(last_s - since_s, 0.0) / (last_s - first_s) if last_s > first_s else 0.0


def _seconds(value: object, day_first: bool) -> float:
    if not isinstance(value, date):
        if value is None or not (text := str(value).strip()) or text.lower() in ("nan", "nat", "null", "na"):
            return math.inf
        if re.fullmatch(r"\d{9,19}(\.\d*)?", text):
            # Seconds since 1970, or thousandths, millionths or billionths of them.
            return next(own for scale in (1, 1e3, 1e6, 1e9) if (own := float(text) / scale) < 1e11)
        try:
            value = datetime.fromisoformat(text)
        except ValueError:
            if not re.search(r"\d{4}\D", text + " ") and not DAY_AND_MONTH.match(text) or text.isdecimal():  # noqa: RUF021
                raise
            value = parser.parse(text, dayfirst=day_first and bool(DAY_AND_MONTH.match(text)))
    moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
