"""Durations and sizes as people type and read them."""

import math
import re
from collections.abc import Sequence

_SECONDS = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86_400,
        "w week weeks": 604_800,
    }.items()
    for name in names.split()
}
_BYTES = {"b": 1.0} | {
    prefix + suffix: float(base**power)
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_JOULES = {"j": 1.0, "kj": 1e3, "mj": 1e6, "wh": 3600.0, "kwh": 3.6e6, "mwh": 3.6e9}
_KILOGRAMS = {"g": 0.001, "kg": 1.0, "t": 1000.0}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*")


def _parse(value: object, units: dict[str, float], example: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e15:
        return float(value)
    text = value.strip().lower() if isinstance(value, str) and len(value) <= 64 else ""
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return _parse(float(text), units, example)
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in units for _, unit in parts):
        raise ValueError(f"{value!r} is not {example}")
    return _parse(sum(float(number) * units[unit] for number, unit in parts), units, example)


class Seconds(float):
    """A duration, from "90s", "1h 30m", "2 days" or a number of seconds."""

    def __new__(cls, value: object) -> "Seconds":
        return super().__new__(cls, _parse(value, _SECONDS, 'a duration such as "90s", "30m", "6h" or "2d"'))


class Bytes(int):
    """A size, from "500MB", "2 GiB" or a number of bytes."""

    def __new__(cls, value: object) -> "Bytes":
        return super().__new__(cls, round(_parse(value, _BYTES, 'a size such as "500MB" or "2GiB"')))


def _with_unit(value: object, units: dict[str, float], example: str) -> float:
    """A bare number is refused, since people would mean different units by it."""
    if not (isinstance(value, str) and value.strip()[-1:].isalpha()):
        raise ValueError(f"{value!r} is not {example}")
    return _parse(value, units, example)


class Joules(float):
    def __new__(cls, value: object) -> "Joules":
        return super().__new__(cls, _with_unit(value, _JOULES, 'an energy such as "50 kWh" or "2 MJ"'))


class Kilograms(float):
    def __new__(cls, value: object) -> "Kilograms":
        return super().__new__(cls, _with_unit(value, _KILOGRAMS, 'a mass such as "20 kg" or "1.5 t"'))


def show_duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "never"
    if seconds < 59.5:
        return f"{seconds:.1f}s" if seconds < 9.95 else f"{seconds:.0f}s"
    minutes, rest_s = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h")] if days else [(hours, "h"), (minutes, "m")]
    if not days and not hours:
        parts = [(minutes, "m"), (rest_s, "s")]
    return "".join(f"{number}{unit}" for number, unit in parts if number)


def show_energy(joules: float) -> str:
    if 0 < joules < 0.1:
        return f"{max(joules * 1000, 1):.0f} mJ"
    if joules < 3600:
        return f"{joules:.1f} J" if joules < 10 else f"{joules:,.0f} J"
    return f"{joules / 3600:,.1f} Wh" if joules < 3.6e6 else f"{joules / 3.6e6:,.2f} kWh"


def show_moment(at_s: float, now_s: float) -> str:
    if abs(at_s - now_s) < 0.05:
        return "now"
    away_s = abs(at_s - now_s)
    away = show_duration(round(away_s / 60) * 60 if 600 < away_s < math.inf else away_s)
    return f"in {away}" if at_s > now_s else f"{away} ago"


def show_names(names: Sequence[str], most: int) -> str:
    """The first `most` names and a count of the rest, as in "a, b and 3 more"."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def show_power(watts: float) -> str:
    return (
        f"{watts / 1000:,.1f} kW"
        if abs(watts) >= 1000
        else f"{watts:.2g} W"
        if 0.001 < watts < 9.9
        else f"{watts:.0f} W"
    )


def show_amount(amount: float, unit: str | None) -> str:
    """Format an amount of money or carbon. A small amount is never rounded to zero."""
    if unit and unit.startswith("kg") and abs(amount) < 1:
        amount, unit = amount * 1000, unit[1:]
    if 0 < abs(amount) < 1e-4:
        return f"< 0.0001 {unit or ''}".rstrip()
    places = max(2, 1 - math.floor(math.log10(abs(amount)))) if 0 < abs(amount) < 1 else 2
    return f"{amount:,.{places}f} {unit or ''}".rstrip()
