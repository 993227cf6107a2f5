"""Which busy worker a leg can join. Packed legs all slow down alike once their loads add up to more than 1."""

from collections.abc import Iterable

from tacl.estimates.modes import Needs, packed_speed
from tacl.planner.placement.board import Station
from tacl.planner.placement.turn import Turn, latest
from tacl.planner.placement.wants import Want
from tacl.planner.terms import FULL_LOAD

# A leg joins a worker that is not full up to the first summed load. Up to the second, it joins only where it would
# otherwise have to wait, or have a worker to itself for long.
SNUG_LOAD, CROWDED_LOAD = 1.25, 3.0
# Two legs that are each heavier than this gain nothing from running together.
HEAVY_LOAD = 0.6


def snug_station(turn: Turn, want: Want) -> Station | None:
    """The fullest worker on which it and its company run at nearly their full speed."""
    unfilled = turn.board.banks[want.mode.worker_class].unfilled
    room = SNUG_LOAD - want.needs.load
    options = sorted((each for each in latest(unfilled) if each.load <= room), key=lambda each: -each.load)
    return _first_fit(turn, want, options)


def crowded_station(turn: Turn, want: Want, *, even_full: bool) -> Station | None:
    """The emptiest worker that is not full yet, or with `even_full` any, where every bound has room for the crowd."""
    bank, load = turn.board.banks[want.mode.worker_class], want.needs.load
    options = [
        station
        for station in latest(bank.packing if even_full else bank.unfilled)
        if station.load + load <= CROWDED_LOAD
        and (even_full or station.load < FULL_LOAD)
        and min(load, max(each.seat.needs.load for each in station.planned.values())) <= HEAVY_LOAD
    ]
    return _first_fit(turn, want, sorted(options, key=lambda each: each.load))


def _first_fit(turn: Turn, want: Want, stations: Iterable[Station]) -> Station | None:
    needs = want.needs
    return next((each for each in stations if _fits(each, want, needs) and _keeps_bounds(turn, each, want)), None)


def _fits(station: Station, want: Want, needs: Needs) -> bool:
    info, seats = station.info, [each.seat for each in station.planned.values()]
    if any(seat.power_limit_w != want.mode.power_limit_w or not seat.needs.packs for seat in seats):
        return False
    together = [needs, *(seat.needs for seat in seats)]
    return (
        sum(each.memory_gb or 0.0 for each in together) <= info.hardware.memory_gb
        and (not info.cores or sum(each.cores for each in together) <= SNUG_LOAD * info.cores)
        and (not info.host_memory_gb or sum(each.host_memory_gb for each in together) <= info.host_memory_gb)
    )


def _keeps_bounds(turn: Turn, station: Station, want: Want) -> bool:
    """No leg would lose a bound that it can still meet. One that is late already objects only to a crowd."""
    load, now_s = station.load + want.needs.load, turn.now_s
    speed, crowded = packed_speed(load), load > SNUG_LOAD
    if not turn.may_use(station, want, want.mode, want.takes_s / speed):
        return False
    if speed == 1:
        return True
    slack_s = want.latest_start_s - now_s
    if want.takes_s * (1 / speed - 1) > slack_s and (crowded or (slack_s >= 0 and station.bank.vacant)):
        return False
    for tenant in station.planned.values():
        prospect = turn.prospect(tenant)
        lost_s = (prospect.end_s - now_s) * (tenant.speed / speed - 1)
        if lost_s > prospect.slack_s and (crowded or prospect.slack_s >= 0):
            return False
    return True
