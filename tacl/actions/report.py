"""History added up by model and period: energy, cost, carbon and bounds."""

from bisect import bisect_right
from collections.abc import Iterator
from datetime import datetime, timedelta
from statistics import fmean
from typing import Literal

from msgspec import Struct

from tacl.actions.context import Context, Names
from tacl.actions.lookup import Moment, period_s
from tacl.views.gains import gains_of
from tacl.views.history.rates import currency_of, rates_of
from tacl.views.history.totals import J_PER_KWH, Priced, Totals, add_up, summed

# History is not kept for longer, so no earlier period is worked out.
LONGEST_S = 1000 * 86_400


class ReportLine(Struct):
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
    # The team of the model in today's config. On a team's own line, `model` is "(team NAME)".
    team: str | None = None


class ReportRow(Struct):
    """One model in one period, unrounded. `gains` has the gain of each update that has been measured."""

    period: int
    model: str
    totals: Totals
    gains: list[float] = []
    team: str | None = None


class Report(Struct):
    """`lines` are the figures to read, and `rows` what they come from. Period n is from `edges_s[n]` to the next."""

    by: str
    edges_s: list[float]
    currency: str | None
    rows: list[ReportRow]
    lines: list[ReportLine] = []
    # The sum of `rows` for each period and team.
    team_rows: list[ReportRow] = []


def report(
    context: Context,
    models: Names = (),
    since: Moment = "30d",
    until: Moment | None = None,
    period: Literal["all", "day", "week", "month"] = "all",
) -> Report:
    """Add up energy, cost, carbon and bounds, by model, team and period. Periods are in the scheduler's local time."""
    context.require_access(models)
    config, reader = context.config, context.history()
    wanted = set(models) or (None if context.caller.team is None else set(context.visible_models()))
    from_s, to_s = period_s(since, until, reader.now_s())
    from_s = max(from_s, to_s - LONGEST_S)
    edges_s, rates = [from_s, *starts_s(from_s, to_s, period), to_s], rates_of(config, (), from_s, to_s)
    totals: dict[tuple[int, str], Totals] = {}
    # One part of the archive at a time is in memory.
    for digest in reader.newest_first(from_s):
        if rates.currency is None:
            rates = rates._replace(currency=currency_of([leg for leg in digest.legs if leg.start_s < to_s]))
        legs = digest.legs if wanted is None else [leg for leg in digest.legs if leg.model in wanted]
        for key, own in add_up(legs, digest.requests, rates, edges_s, digest.rentals).items():
            if wanted is None or key[1] in wanted:
                totals[key] = summed([totals[key], own]) if key in totals else own
    found = {name for _, name in totals}
    for name in set(models) - found:
        context.require_model(name)
    gains = dict[tuple[int, str], list[float]]()
    for name in found & config.models.keys():
        for at_s, gain in gains_of(context.store.model(name), config.models[name], from_s, to_s):
            gains.setdefault((bisect_right(edges_s, at_s) - 1, name), []).append(gain)
    teams = {name: model.team for name, model in config.models.items()}
    rows = [ReportRow(*key, totals[key], gains.get(key, []), teams.get(key[1])) for key in sorted(totals)]
    # The sum over some of a team's models would be mistaken for the team's.
    made = Report(period, edges_s, rates.currency, rows, team_rows=[] if models else _team_rows(rows))
    made.lines = lines_of(made)
    return made


def _team_rows(rows: list[ReportRow]) -> list[ReportRow]:
    groups = dict[tuple[int, str], list[ReportRow]]()
    for row in rows:
        if row.team is not None:
            groups.setdefault((row.period, row.team), []).append(row)
    team_rows = []
    for (period, team), own in sorted(groups.items()):
        gains = [gain for row in own for gain in row.gains]
        team_rows.append(ReportRow(period, f"(team {team})", summed(row.totals for row in own), gains, team))
    return team_rows


def lines_of(report: Report) -> list[ReportLine]:
    lines = []
    for row in (*report.rows, *report.team_rows):
        period, own, gains = row.period, row.totals, row.gains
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
        gain, rent = _figure(fmean(gains)) if gains else None, _figure(own.rent)
        facts = *counts, *energy, *money, *carbon, packed_hours, rent, scoring, gain, len(gains)
        lines.append(ReportLine(start, end, row.model, *facts, row.team))
    return lines


def _priced(own: Totals, priced: Priced) -> tuple[float | None, float | None]:
    return (None, None) if priced.amount is None else (_figure(priced.amount), round(own.coverage(priced), 4))


def _figure(value: float) -> float:
    return float(f"{value:.9g}")


def starts_s(from_s: float, to_s: float, by: str) -> Iterator[float]:
    """The start of each day, week or month that begins between the two times, in local time."""
    day = datetime.fromtimestamp(from_s).replace(hour=0, minute=0, second=0, microsecond=0)
    while by != "all" and (day := day + timedelta(1)).timestamp() < to_s:
        if by == "day" or (day.weekday() == 0 if by == "week" else day.day == 1):
            yield day.timestamp()
