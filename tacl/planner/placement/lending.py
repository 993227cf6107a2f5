"""Borrowed legs: trials and queued updates use what the plan leaves over. The plan does not count on them."""

from itertools import islice

from tacl.estimates.modes import Mode
from tacl.planner.changes import Job
from tacl.planner.placement import reserving
from tacl.planner.placement.board import Station
from tacl.planner.placement.preemption import timely_modes
from tacl.planner.placement.turn import Turn, latest
from tacl.planner.placement.wants import Want

# A worker takes at most one neighbour in this time, since its readings must first show the last one.
WINDOW_S = 30.0
# An update borrows only if this many of its epochs should fit before its planned start.
WORTH_EPOCHS = 2.0


def lend_to_update(turn: Turn, want: Want) -> bool:
    """Begin an update that waits only for a busy class."""
    job = want.job
    if job.seat or want.merge or not (job.movable and job.may_yield) or want.name in turn.board.tenants:
        return False
    for mode in timely_modes(turn, want):
        if mode.tried and mode.power_limit_w is None and (host := _host(turn, job, mode)):
            first = host.tenants[0].seat.spare if host.tenants else None
            until_s = min(want.start_s, turn.lendable.get(host.info.id, want.start_s))
            spare_s = (until_s - turn.now_s) * (1 - (first.utilisation if first else 0.0))
            needs_s = mode.startup_s + mode.handover_s + min(WORTH_EPOCHS, job.epochs) * mode.epoch_s
            if spare_s >= needs_s and (not host.tenants or mode.needs.shares_well or want.late):
                _lend(turn, want.name, job, mode, [host])
                return True
    return False


class Trials:
    """The tuning trials that wait. Searches take turns, and within one the oldest goes first."""

    def __init__(self) -> None:
        self._searches: dict[str, dict[str, Job]] = {}
        self._search_of: dict[str, str] = {}

    def note(self, name: str, job: Job | None) -> None:
        if job and job.search is not None and job.waiting and not job.seat:
            self._search_of[name] = job.search
            self._searches.setdefault(job.search, {})[name] = job
        elif (search := self._search_of.pop(name, None)) is not None:
            del self._searches[search][name]
            if not self._searches[search]:
                del self._searches[search]

    def waiting(self) -> list[Job]:
        return [job for queue in self._searches.values() for job in queue.values()]

    def place(self, turn: Turn) -> None:
        turns = list(self._searches)
        for search in turns:
            name, job = next(iter(self._searches[search].items()))
            if found := _for_trial(turn, job):
                _lend(turn, name, job, *found)
                self.note(name, None)
                if search in self._searches:
                    self._searches[search] = self._searches.pop(search)
                    turns.append(search)


def _for_trial(turn: Turn, job: Job) -> tuple[Mode, list[Station]] | None:
    for mode in job.modes:
        idle = turn.board.banks[mode.worker_class].idle.values()
        if stations := reserving.together(list(idle if job.width > 1 else islice(idle, 1)), job.width):
            if (from_s := max(each.lendable_s for each in stations)) <= turn.now_s:
                return mode, stations
            turn.wake_at(from_s)
    hosts = ((mode, host) for mode in job.modes if (host := _neighbour_host(turn, job, mode)))
    return next(((mode, [host]) for mode, host in hosts), None)


def _lend(turn: Turn, name: str, job: Job, mode: Mode, stations: list[Station]) -> None:
    if stations[0].tenants:
        stations[0].lendable_s = turn.now_s + WINDOW_S
    turn.lend(name, job, mode, stations)


def _host(turn: Turn, job: Job, mode: Mode) -> Station | None:
    """A worker that is kept for a gang and not used yet, or else one with room beside its leg."""
    bank = turn.board.banks[mode.worker_class]
    kept = (each for each in latest(bank.idle) if each.info.id in turn.lendable)
    return next(kept, None) or _neighbour_host(turn, job, mode)


def _neighbour_host(turn: Turn, job: Job, mode: Mode) -> Station | None:
    """The least used worker that has the memory."""
    bank = turn.board.banks[mode.worker_class]
    if not job.may_neighbour or (needs_gb := mode.needs.memory_gb) is None:
        return None
    best: tuple[float, Station] | None = None
    for station in latest(bank.hosts):
        spare = station.tenants[0].seat.spare
        sociable = all(each.job.may_host for each in station.planned.values()) and all(
            each.job.may_neighbour and each.seat.needs.memory_gb is not None for each in station.borrowed.values()
        )
        if spare is None or not sociable or needs_gb > spare.free_gb:
            continue
        if station.lendable_s > turn.now_s:
            turn.wake_at(station.lendable_s)
        elif best is None or spare.utilisation < best[0]:
            best = spare.utilisation, station
    return best[1] if best else None
