"""Whole workers for a leg that shares none: all of a gang's on one host, or one that packed legs must leave."""

from collections import defaultdict
from typing import NamedTuple

from tacl.core.domain import NEVER
from tacl.planner.placement.board import Station, Tenant
from tacl.planner.placement.turn import Turn
from tacl.planner.placement.wants import Want


class Reservation(NamedTuple):
    """These workers should be free at `ready_s`, if the legs in `pauses` are ended early."""

    stations: list[Station]
    ready_s: float
    pauses: list[Tenant]


def vacant_together(turn: Turn, want: Want) -> list[Station]:
    """Enough workers of one site that have no planned leg now, or none. They come from as few machines as will do."""
    bank, width = turn.board.banks[want.mode.worker_class], want.job.width
    if bank.vacant < width:
        return []
    vacant = [
        each for each in (*bank.idle.values(), *bank.lent.values()) if turn.may_use(each, want, want.mode, want.takes_s)
    ]
    return together(vacant, width)


def together(stations: list[Station], width: int) -> list[Station]:
    """So many of them on one site, or none: on the site with the fewest to spare, and the fullest machine first."""
    by_site, by_machine = defaultdict[str, list[Station]](list), defaultdict[str, int](int)
    for station in stations:
        by_site[station.info.site].append(station)
        by_machine[station.info.session] += 1
    site = min((each for each in by_site.values() if len(each) >= width), key=len, default=[])
    site.sort(key=lambda each: (-min(by_machine[each.info.session], width), each.info.session))
    return sorted(site[:width], key=lambda each: each.info.id)


def reservation(turn: Turn, want: Want) -> Reservation | None:
    """The workers that are free first. Movable legs are ended early if half of its slack would go on waiting."""
    patient = _soonest(turn, want, pausing=False)
    if patient is None or patient.ready_s <= max(turn.now_s, (turn.now_s + want.latest_start_s) / 2):
        return patient
    return _soonest(turn, want, pausing=True)


def _soonest(turn: Turn, want: Want, *, pausing: bool) -> Reservation | None:
    bank, width = turn.board.banks[want.mode.worker_class], want.job.width

    def free_s(tenant: Tenant) -> float:
        prospect = turn.prospect(tenant)
        running = tenant.job.running
        can_move = running and prospect.movable and (want.late or prospect.slack_s > 2 * running.mode.handover_s)
        return prospect.boundary_s if tenant.pausing or (pausing and can_move) else prospect.end_s

    by_site = defaultdict[str, list[tuple[float, Station]]](list)
    for station in bank.stations.values():
        at_s = max(map(free_s, station.planned.values()), default=turn.now_s)
        if station.info.id not in turn.reserved and at_s + want.least_stay_s(want.mode) <= (
            station.info.until_s or NEVER
        ):
            by_site[station.info.site if width > 1 else ""].append((at_s, station))
    sites = [sorted(each, key=lambda pair: pair[0]) for each in by_site.values() if len(each) >= width]
    if not sites:
        return None
    site = min(sites, key=lambda each: each[width - 1][0])
    ready_s = site[width - 1][0]
    # Those that come free last leave the most time to other legs.
    by_s = ready_s if want.due else max(ready_s, want.start_s)
    stations = [station for at_s, station in site if at_s <= by_s][-width:]
    pauses = [each for station in stations for each in station.planned.values() if turn.prospect(each).end_s > by_s]
    return Reservation(stations, ready_s, pauses)
