"""A pressed update takes the worker of legs that can afford to be stopped at once.

A leg that can move is otherwise ended by the plan, at an epoch boundary and with nothing lost.
"""

from tacl.core.domain import NEVER
from tacl.estimates.modes import Mode
from tacl.planner.placement.board import Station, Tenant
from tacl.planner.placement.turn import Turn, latest, opportunistic_until_s
from tacl.planner.placement.wants import Want
from tacl.planner.terms import MARGIN_SIGMAS

# No more unsaved work than this is thrown away for an update that can wait.
MOST_LOST_S = 60.0
# A leg whose length is not known starts again only if that takes under this share of the time to its bound.
UNKNOWN_SHARE = 0.1


def timely_modes(turn: Turn, want: Want) -> list[Mode]:
    """Its planned way; and if it is late, then the others that would meet its bound if they began now."""
    job = want.job
    if not (want.late or job.unknown) or want.merge:
        return [want.mode]
    timely = (mode for mode in job.modes if job.unknown or turn.now_s + job.left_s(mode) <= job.due_s)
    return [want.mode, *sorted((mode for mode in timely if mode != want.mode), key=lambda mode: mode.epoch_s)]


def preempt(turn: Turn, want: Want) -> bool:
    """Start it in the place of others, if there are any that should give way."""
    job = want.job
    urgent = want.late or job.unknown
    if job.width > 1 or job.seat or (turn.is_opportunistic(job, want.mode) and (job.due_s == NEVER or not urgent)):
        return False
    for mode in timely_modes(turn, want):
        takes_s = job.left_s(mode) + want.more_samples * mode.sample_s * job.epochs
        for station in latest(turn.board.banks[mode.worker_class].stoppable):
            tenants = station.planned.values()
            if turn.may_use(station, want, mode, takes_s) and all(
                _gives_way(turn, station, each, want, takes_s) for each in tenants
            ):
                turn.start(want, [station], mode, displace=True)
                return True
    return False


def _gives_way(turn: Turn, station: Station, tenant: Tenant, want: Want, takes_s: float) -> bool:
    job, running, now_s = tenant.job, tenant.job.running, turn.now_s
    if running is None:
        return False
    if tenant.seat.kind == "opportunistic":
        if job.due_s < NEVER and (not want.job.movable or want.job.unknown):
            # The worker could not be taken back in time for its own bound.
            return not want.job.unknown and now_s + takes_s <= opportunistic_until_s(job, running.mode, station.bank)
        stays = station.info.neighbours and job.may_neighbour and tenant.seat.needs.memory_gb is not None
        return bool(want.late or want.job.unknown or stays) or now_s - tenant.seat.progress_s <= MOST_LOST_S
    # It runs whole, and will have to start again. That must save a bound, and cost it none.
    due_s, end_s = want.job.due_s, turn.prospect(tenant).end_s
    if want.job.unknown:
        saves, takes_s = now_s < due_s and end_s > (now_s + due_s) / 2, due_s - now_s
    else:
        saves = now_s + takes_s <= due_s < end_s + takes_s * (1 + want.mode.scatter)
    if not (want.late and saves and due_s < job.due_s):
        return False
    if job.unknown:
        return now_s - tenant.seat.saved_s + takes_s <= UNKNOWN_SHARE * (job.due_s - now_s)
    again_s = running.mode.run_s(job.epochs, resumed=False) * (1 + MARGIN_SIGMAS * running.mode.scatter)
    return now_s + takes_s + again_s <= job.due_s
