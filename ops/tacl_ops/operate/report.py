"""`tacl report`: history added up by model and period."""

import csv
import io
from bisect import bisect_right
from collections.abc import Iterator
from datetime import datetime, timedelta
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from tacl.config import Config
from tacl.core.domain import CARBON
from tacl.core.units import show_amount, show_duration, show_energy
from tacl.store import Store
from tacl.views.gains import buys_nothing, gains_of
from tacl.views.history.rates import currency_of, rates_of
from tacl.views.history.reader import Reader
from tacl.views.history.totals import J_PER_KWH, Priced, Totals, add_up, summed
from tacl_ops.operate.text import UNKNOWN, Toned, clock, counted, table

# History is not kept for longer, so no earlier period is worked out.
LONGEST_S = 1000 * 86_400
TITLES = {"all": "", "day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}


class Report(NamedTuple):
    by: str
    edges_s: list[float]
    totals: dict[tuple[int, str], Totals]
    currency: str | None
    # By period and model, the gain of each update that has been measured.
    gains: dict[tuple[int, str], list[float]]


class Line(Struct):
    """A row of the CSV or the JSON. None is not known. A `_covers` is the share of the energy that had a price."""

    start: str
    end: str
    model: str
    requests: int
    published: int
    failed: int
    bounds: int
    bounds_met: int
    busy_hours: float
    kwh: float | None
    measured_kwh: float | None
    estimated_kwh: float | None
    tuning_kwh: float | None
    legs_cut_short: int
    estimated_saving_kwh: float | None
    cost: float | None
    currency: str | None
    cost_covers: float | None
    carbon_kg: float | None
    carbon_covers: float | None
    packed_hours: float
    rent: float
    scoring_kwh: float | None
    # The mean share by which an update lowered the loss, and of how many updates that is known.
    gain: float | None
    gains_measured: int


def make(reader: Reader, config: Config, models: list[str], from_s: float, to_s: float, by: str) -> Report:
    """One digest at a time is in memory."""
    from_s = max(from_s, to_s - LONGEST_S)
    edges_s, rates = [from_s, *starts_s(from_s, to_s, by), to_s], rates_of(config, (), from_s, to_s)
    totals: dict[tuple[int, str], Totals] = {}
    for digest in reader.newest_first(from_s):
        if rates.currency is None:
            rates = rates._replace(currency=currency_of([leg for leg in digest.legs if leg.start_s < to_s]))
        legs = [leg for leg in digest.legs if leg.model in models] if models else digest.legs
        for key, own in add_up(legs, digest.requests, rates, edges_s, digest.rentals).items():
            if not models or key[1] in models:
                totals[key] = summed([totals[key], own]) if key in totals else own
    for name in set(models) - {name for _, name in totals}:
        config.model(name)
    gains, store = dict[tuple[int, str], list[float]](), Store(config.store)
    for name in {name for _, name in totals} & config.models.keys():
        for at_s, gain in gains_of(store.model(name), config.models[name], from_s, to_s):
            gains.setdefault((bisect_right(edges_s, at_s) - 1, name), []).append(gain)
    return Report(by, edges_s, dict(sorted(totals.items())), rates.currency, gains)


def lines_of(report: Report) -> list[Line]:
    lines = []
    for (period, model), own in report.totals.items():
        start, end = (
            datetime.fromtimestamp(s).astimezone().isoformat(timespec="seconds") for s in report.edges_s[period:][:2]
        )
        joules = own.measured_j + own.estimated_j, own.measured_j, own.estimated_j, own.tuning_j, own.scoring_j
        kwh, measured, estimated, tuning, scoring = (
            None if own.energy is None else _figure(each / J_PER_KWH) for each in joules
        )
        cost, cost_covers = _priced(own, own.cost)
        counts = own.requests, own.published, own.failed, own.bounds, own.bounds_met, _figure(own.busy_s / 3600)
        saving = None if own.saved_j is None else _figure(own.saved_j / J_PER_KWH)
        money = cost, None if cost is None and not own.rent else report.currency or None, cost_covers
        energy = kwh, measured, estimated, tuning, own.cut_short, saving
        carbon, packed_hours = _priced(own, own.carbon), _figure(own.packed_s / 3600)
        gains = report.gains.get((period, model), [])
        gain, rent = _figure(fmean(gains)) if gains else None, _figure(own.rent)
        facts = *counts, *energy, *money, *carbon, packed_hours, rent, scoring, gain, len(gains)
        lines.append(Line(start, end, model, *facts))
    return lines


def as_csv(report: Report) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(Line.__struct_fields__)
    for line in lines_of(report):
        # A spreadsheet would take these for the start of a formula.
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell[:1] in "=+-@\t\r" else cell for cell in astuple(line)
        )
    return text.getvalue()


def as_text(report: Report) -> str:
    title = f"From {clock(report.edges_s[0])} to {clock(report.edges_s[-1])}"
    if not report.totals:
        return f"{title}, nothing ran."
    whole = summed(report.totals.values())
    rows = [
        [datetime.fromtimestamp(report.edges_s[period]).strftime(TITLES[report.by]), model, *_cells(own, report)]
        for (period, model), own in report.totals.items()
    ]
    if len(rows) > 1:
        rows.append(["", "(all)", *_cells(whole, report)])
    figures: tuple[str, ...] = "Requests", "Failed", "Bounds met", "Busy", "Measured", "Estimated", "Saved"
    figures += "Cost", "Carbon"
    if report.gains:
        figures += ("Gain",)
        for row, key in zip(rows, [*report.totals, (0, "")], strict=False):
            row.insert(-1, f"{fmean(report.gains[key]):z.1%}" if key in report.gains else UNKNOWN)
    shown = slice(report.by == "all", None if whole.rent else -1)
    header = report.by.title(), "Model", *figures, "Rent"
    listed = table(header[shown], (row[shown] for row in rows), right=header[2:])
    notes = *_gain_notes(report), *_notes(whole)
    return "\n".join([f"{title}. Energy is what training drew above idle.", "", listed, "", *notes]).rstrip()


def _gain_notes(report: Report) -> Iterator[str]:
    by_model = dict[str, list[float]]()
    for (_, model), gains in report.gains.items():
        by_model.setdefault(model, []).extend(gains)
    if by_model:
        yield "Gain is how much an update lowered the loss on average, against the version before it on the same data."
    for model, gains in sorted(by_model.items()):
        if buys_nothing(gains):
            yield f"The updates of {model} buy nothing: {len(gains):,} of them gained {fmean(gains):z.1%} on average."


def _cells(own: Totals, report: Report) -> list[str | Toned]:
    met = f"{own.bounds_met:,} of {own.bounds:,}" if own.bounds else UNKNOWN
    cells: list[str | Toned] = [
        f"{own.requests:,}",
        f"{own.failed:,}",
        Toned(met, "red" if own.bounds_met < own.bounds else None),
    ]
    cells.append(show_duration(own.busy_s))
    cells += [show_energy(joules) if joules else UNKNOWN for joules in (own.measured_j, own.estimated_j)]
    used_j = own.measured_j + own.estimated_j - own.tuning_j - own.scoring_j - own.idle_j
    known = own.saved_j is not None and used_j > 0 and used_j + own.saved_j > 0
    cells.append(f"{(own.saved_j or 0) / (used_j + (own.saved_j or 0)):z.0%}" if known else UNKNOWN)
    for priced, unit in ((own.cost, report.currency), (own.carbon, CARBON)):
        part = f" (for {own.coverage(priced):.0%})" * (own.coverage(priced) < 0.995)
        cells.append(UNKNOWN if priced.amount is None else show_amount(priced.amount, unit) + part)
    return [*cells, show_amount(own.rent, report.currency)]


def _notes(whole: Totals) -> Iterator[str]:
    if whole.saved_j is not None:
        yield "Saved is estimated from the profiles, against running each request alone on the fastest class."
    if whole.packed_s:
        yield f"Of the busy time, {whole.packed_s / whole.busy_s:.0%} was in legs that were packed with others."
    if whole.tuning_j:
        yield f"Of the energy, {show_energy(whole.tuning_j)} went into tuning trials, which are not among the requests."
    if whole.rent or whole.idle_j:
        yield "A pool's row has its workers' idle power, and the rent for the time in which they had no leg."
    if whole.scoring_j:
        yield f"Of the energy, {show_energy(whole.scoring_j)} went into scoring versions on new data."
    if whole.cut_short:
        yield f"{counted(whole.cut_short, 'leg')} ended without a last report, so some energy is missing."
    if whole.cost.amount is None:
        yield "Cost is not known: it takes a [tariff] in money while the legs run, or [report.cost]."
    if whole.carbon.amount is None:
        yield "Carbon is not known: it takes a [tariff] in carbon while the legs run, or [report.carbon]."


def _priced(own: Totals, priced: Priced) -> tuple[float | None, float | None]:
    return (None, None) if priced.amount is None else (_figure(priced.amount), round(own.coverage(priced), 4))


def _figure(value: float) -> float:
    return float(f"{value:.9g}")


def starts_s(from_s: float, to_s: float, by: str) -> Iterator[float]:
    """Of the periods that begin in between."""
    day = datetime.fromtimestamp(from_s).replace(hour=0, minute=0, second=0, microsecond=0)
    while by != "all" and (day := day + timedelta(1)).timestamp() < to_s:
        if by == "day" or (day.weekday() == 0 if by == "week" else day.day == 1):
            yield day.timestamp()
