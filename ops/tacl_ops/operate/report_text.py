"""A report, laid out for a terminal or as CSV."""

import csv
import io
from collections.abc import Iterator
from datetime import datetime
from statistics import fmean

from msgspec.structs import astuple

from tacl.actions.report import Report, ReportLine
from tacl.core.domain import CARBON
from tacl.core.units import show_amount, show_duration, show_energy
from tacl.views.gains import buys_nothing
from tacl.views.history.totals import Totals, summed
from tacl_ops.operate.text import UNKNOWN, Toned, clock, counted, table

TITLES = {"all": "", "day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}


def as_csv(report: Report) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(ReportLine.__struct_fields__)
    for line in report.lines:
        # A spreadsheet would take these for the start of a formula.
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell[:1] in "=+-@\t\r" else cell for cell in astuple(line)
        )
    return text.getvalue()


def as_text(report: Report) -> str:
    title = f"From {clock(report.edges_s[0])} to {clock(report.edges_s[-1])}"
    if not report.rows:
        return f"{title}, nothing ran."
    whole, listed_rows = summed(row.totals for row in report.rows), [*report.rows, *report.team_rows]
    rows = [
        [
            datetime.fromtimestamp(report.edges_s[row.period]).strftime(TITLES[report.by]),
            row.model,
            *_cells(row.totals, report),
        ]
        for row in listed_rows
    ]
    if len(report.rows) > 1:
        rows.append(["", "(all)", *_cells(whole, report)])
    figures: tuple[str, ...] = "Requests", "Failed", "Bounds met", "Busy", "Measured", "Estimated", "Saved"
    figures += "Cost", "Carbon"
    if any(row.gains for row in report.rows):
        figures += ("Gain",)
        for cells, gains in zip(rows, [*(row.gains for row in listed_rows), []], strict=False):
            cells.insert(-1, f"{fmean(gains):z.1%}" if gains else UNKNOWN)
    shown = slice(report.by == "all", None if whole.rent else -1)
    header = report.by.title(), "Model", *figures, "Rent"
    listed = table(header[shown], (row[shown] for row in rows), right=header[2:])
    notes = *_gain_notes(report), *_notes(whole)
    return "\n".join([f"{title}. Energy is what training drew above idle.", "", listed, "", *notes]).rstrip()


def _gain_notes(report: Report) -> Iterator[str]:
    by_model = dict[str, list[float]]()
    for row in report.rows:
        if row.gains:
            by_model.setdefault(row.model, []).extend(row.gains)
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
