"""The `[tariff]` table: what a kWh costs, in money or in carbon."""

import re
import unicodedata
from datetime import time
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from msgspec import Meta

from tacl.config.section import AtLeastOne, Section
from tacl.core.domain import CARBON

Price = Annotated[float, Meta(ge=-1e15, le=1e15)]

# Hundredths of a currency count in the currency, and carbon counts in kilograms.
_AMOUNTS = {
    r"p|pence|c|ct|cents?|¢|øre|öre|ore": 0.01,
    r"kg( ?co[2₂].*)?": 1.0,
    r"g( ?co[2₂].*)?": 0.001,
    r"lbs?( ?co[2₂].*)?": 0.45359237,
    r"t( ?co[2₂].*)?": 1000.0,
}
_UNIT = re.compile(r"([^\s(\[]+(?: co[2₂][-\w]*)?)\s*(?:/| per )\s*([km])wh\b")


def unit_factor(text: str) -> float | None:
    """What turns a figure in the unit that the text names, such as "Price [EUR/MWh]", into a price per kWh."""
    if not (unit := _find_unit(text)):
        return None
    amount = next((factor for pattern, factor in _AMOUNTS.items() if re.fullmatch(pattern, unit[1])), 1.0)
    return amount / 1000 if unit[2] == "m" else amount


def unit_name(text: str) -> str:
    """What a price counts in once `unit_factor` has been applied. See `Tariff.unit`."""
    amount = unit[1] if (unit := _find_unit(text)) else ""
    known = next((pattern for pattern in _AMOUNTS if re.fullmatch(pattern, amount)), None)
    if known:
        return CARBON if "co[2₂]" in known else "GBP" if amount in ("p", "pence") else ""
    return (
        CARBON if re.search("co[2₂]", amount) else amount.upper() if re.fullmatch(r"[a-z]{3}|[€$£¥₹]", amount) else ""
    )


def _find_unit(text: str) -> re.Match[str] | None:
    return _UNIT.search(unicodedata.normalize("NFKC", text[:200]).casefold().replace("_", " "))


class TariffConfig(Section, frozen=True, kw_only=True):
    """One of `price`, `daily` and `file`. With none, a kWh costs 1."""

    price: Price | None = None
    # From each time of day on, such as "07:00".
    daily: dict[str, Price] | None = None
    file: str | None = None
    unit: str | None = None
    timezone: str | None = None
    # The rest says what a file leaves open. A column is a name or a number, from 1.
    column: str | AtLeastOne | None = None
    time_column: str | AtLeastOne | None = None
    day_first: bool | None = None
    # Whether a row's time is the start or the end of its interval. None: the start, unless its column's name says so.
    times: Literal["start", "end"] | None = None
    # Only the rows that have these values count, as in a file of several price areas.
    where: dict[str, str] | None = None

    def __post_init__(self) -> None:
        if sum(source is not None for source in (self.price, self.daily, self.file)) > 1:
            raise ValueError('give only one of "price", "daily" and "file"')
        for key in ("column", "time_column", "day_first", "where"):
            if self.file is None and getattr(self, key) is not None:
                raise ValueError(f'"{key}" describes a "file", and there is none')
        if self.unit is not None and unit_factor(self.unit) is None:
            raise ValueError(f'unit = {self.unit!r} is not a unit such as "EUR/MWh", "p/kWh" or "g/kWh"')
        if self.daily is not None and not (self.schedule and self.timezone):
            raise ValueError('"daily" needs prices such as { "07:00" = 0.3, "22:00" = 0.1 }, and a "timezone"')
        try:
            _ = self.zone
        except (KeyError, ValueError, OSError):
            raise ValueError(f'timezone = {self.timezone!r} is not a zone such as "Europe/Berlin" or "UTC"') from None

    @property
    def zone(self) -> ZoneInfo | None:
        return None if self.timezone is None else ZoneInfo(self.timezone)

    @property
    def schedule(self) -> list[tuple[time, float]]:
        """`daily`, from the earliest time on."""
        prices: dict[time, float] = {}
        for text, price in (self.daily or {}).items():
            if not (clock := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", text.strip())):
                raise ValueError(f'daily: {text!r} is not a time of day from "00:00" to "23:59"')
            if prices.setdefault(time(int(clock[1]), int(clock[2])), price) != price:
                raise ValueError(f"daily: {text!r} has two prices; keep one")
        return sorted(prices.items())


class ReportConfig(Section, frozen=True, kw_only=True):
    """The `[report]` table: prices that steer nothing. Where one is missing, a tariff of that kind stands in."""

    cost: TariffConfig | None = None
    carbon: TariffConfig | None = None

    def __post_init__(self) -> None:
        for key, table in (("cost", self.cost), ("carbon", self.carbon)):
            if table and table.price is None and table.daily is None and table.file is None:
                raise ValueError(f'{key}: give one of "price", "daily" and "file"')
        if self.carbon and self.carbon.file is None and unit_name(self.carbon.unit or "") != CARBON:
            raise ValueError('carbon: give a "unit" such as "g/kWh"')
