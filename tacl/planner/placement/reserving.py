"""Finds or reserves whole workers: a gang's on one host, or a worker that packed legs must leave."""

from collections import defaultdict
from typing import NamedTuple

from tacl.core.domain import NEVER
from tacl.planner.placement.allocation import PlacedLeg, WorkerState
from tacl.planner.placement.next_legs import NextLeg
from tacl.planner.placement.round import Round


class WorkerReservation(NamedTuple):
    """These workers should be free at `ready_s`, if the legs in `pauses` are ended early."""

    workers: list[WorkerState]
    ready_s: float
    pauses: list[PlacedLeg]


def vacant_together(round_: Round, leg: NextLeg) -> list[WorkerState]:
    """Enough workers of one site that have no planned leg now, or none. They come from as few machines as will do."""
    class_state, width = round_.allocation.classes[leg.mode.worker_class], leg.update.width
    if class_state.vacant < width:
        return []
    vacant = [
        each
        for each in (*class_state.idle.values(), *class_state.borrowed_only.values())
        if round_.may_use(each, leg, leg.mode, leg.takes_s)
    ]
    return together(vacant, width)


def together(workers: list[WorkerState], width: int) -> list[WorkerState]:
    """`width` of these workers on one site, or none. It prefers the smallest site, and then the fewest machines."""
    by_site, by_machine = defaultdict[str, list[WorkerState]](list), defaultdict[str, int](int)
    for worker in workers:
        by_site[worker.info.site].append(worker)
        by_machine[worker.info.session] += 1
    site = min((each for each in by_site.values() if len(each) >= width), key=len, default=[])
    site.sort(key=lambda each: (-min(by_machine[each.info.session], width), each.info.session))
    return sorted(site[:width], key=lambda each: each.info.id)


def reservation(round_: Round, leg: NextLeg) -> WorkerReservation | None:
    """The workers that come free first. Movable legs are ended early if waiting would use half the leg's slack."""
    unforced = _soonest(round_, leg, pausing=False)
    if unforced is None or unforced.ready_s <= max(round_.now_s, (round_.now_s + leg.latest_start_s) / 2):
        return unforced
    return _soonest(round_, leg, pausing=True)


def _soonest(round_: Round, leg: NextLeg, *, pausing: bool) -> WorkerReservation | None:
    class_state, width = round_.allocation.classes[leg.mode.worker_class], leg.update.width

    def free_s(placed: PlacedLeg) -> float:
        leg_times = round_.leg_times(placed)
        running = placed.update.running
        can_move = running and leg_times.movable and (leg.late or leg_times.slack_s > 2 * running.mode.handover_s)
        return leg_times.boundary_s if placed.pausing or (pausing and can_move) else leg_times.end_s

    by_site = defaultdict[str, list[tuple[float, WorkerState]]](list)
    for worker in class_state.workers.values():
        at_s = max(map(free_s, worker.planned.values()), default=round_.now_s)
        if worker.info.id not in round_.reserved and at_s + leg.least_stay_s(leg.mode) <= (
            worker.info.until_s or NEVER
        ):
            by_site[worker.info.site if width > 1 else ""].append((at_s, worker))
    sites = [sorted(each, key=lambda pair: pair[0]) for each in by_site.values() if len(each) >= width]
    if not sites:
        return None
    site = min(sites, key=lambda each: each[width - 1][0])
    ready_s = site[width - 1][0]
    # Reserving the workers that come free last leaves the others to other legs.
    by_s = ready_s if leg.due else max(ready_s, leg.start_s)
    workers = [worker for at_s, worker in site if at_s <= by_s][-width:]
    pauses = [each for worker in workers for each in worker.planned.values() if round_.leg_times(each).end_s > by_s]
    return WorkerReservation(workers, ready_s, pauses)
