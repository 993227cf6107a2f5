"""Starts borrowed legs: trials and queued updates that use what the plan leaves over, outside the plan."""

from itertools import islice

from tacl.estimates.modes import Mode
from tacl.planner.observation import UpdateInfo
from tacl.planner.placement import reserving
from tacl.planner.placement.allocation import WorkerState
from tacl.planner.placement.next_legs import NextLeg
from tacl.planner.placement.preemption import timely_modes
from tacl.planner.placement.round import Round, newest

# A worker takes at most one neighbour in this time, since its readings must first show the last one.
WINDOW_S = 30.0
# An update borrows only if this many of its epochs should fit before its planned start.
WORTH_EPOCHS = 2.0


def borrow_for_update(round_: Round, leg: NextLeg) -> bool:
    """Start an update that waits only for a busy class as a borrowed leg, if there is room for one."""
    update = leg.update
    if (
        update.placement
        or leg.merge
        or not (update.movable and update.preemptible)
        or leg.name in round_.allocation.legs
    ):
        return False
    for mode in timely_modes(round_, leg):
        if mode.tried and mode.power_limit_w is None and (host := _host(round_, update, mode)):
            first = host.legs[0].placement.spare if host.legs else None
            until_s = min(leg.start_s, round_.borrowable.get(host.info.id, leg.start_s))
            spare_s = (until_s - round_.now_s) * (1 - (first.utilisation if first else 0.0))
            needs_s = mode.startup_s + mode.handover_s + min(WORTH_EPOCHS, update.epochs) * mode.epoch_s
            if spare_s >= needs_s and (not host.legs or mode.needs.shares_well or leg.late):
                _borrow(round_, leg.name, update, mode, [host])
                return True
    return False


class Trials:
    """The tuning trials that wait. Searches take turns, and within one the oldest goes first."""

    def __init__(self) -> None:
        self._searches: dict[str, dict[str, UpdateInfo]] = {}
        self._search_of: dict[str, str] = {}

    def note(self, name: str, update: UpdateInfo | None) -> None:
        if update and update.search is not None and update.waiting and not update.placement:
            self._search_of[name] = update.search
            self._searches.setdefault(update.search, {})[name] = update
        elif (search := self._search_of.pop(name, None)) is not None:
            del self._searches[search][name]
            if not self._searches[search]:
                del self._searches[search]

    def waiting(self) -> list[UpdateInfo]:
        return [update for queue in self._searches.values() for update in queue.values()]

    def place(self, round_: Round) -> None:
        order = list(self._searches)
        for search in order:
            name, update = next(iter(self._searches[search].items()))
            if found := _for_trial(round_, update):
                _borrow(round_, name, update, *found)
                self.note(name, None)
                if search in self._searches:
                    self._searches[search] = self._searches.pop(search)
                    order.append(search)


def _for_trial(round_: Round, update: UpdateInfo) -> tuple[Mode, list[WorkerState]] | None:
    """Idle workers for a trial, or else a worker where it can be a neighbour."""
    for mode in update.modes:
        idle = round_.allocation.classes[mode.worker_class].idle.values()
        if workers := reserving.together(list(idle if update.width > 1 else islice(idle, 1)), update.width):
            if (from_s := max(each.borrowable_s for each in workers)) <= round_.now_s:
                return mode, workers
            round_.wake_at(from_s)
    hosts = ((mode, host) for mode in update.modes if (host := _neighbour_host(round_, update, mode)))
    return next(((mode, [host]) for mode, host in hosts), None)


def _borrow(round_: Round, name: str, update: UpdateInfo, mode: Mode, workers: list[WorkerState]) -> None:
    if workers[0].legs:
        workers[0].borrowable_s = round_.now_s + WINDOW_S
    round_.start_borrowed(name, update, mode, workers)


def _host(round_: Round, update: UpdateInfo, mode: Mode) -> WorkerState | None:
    """An idle worker that is reserved for a gang, or else a worker with room for a neighbour."""
    class_state = round_.allocation.classes[mode.worker_class]
    kept = (each for each in newest(class_state.idle) if each.info.id in round_.borrowable)
    return next(kept, None) or _neighbour_host(round_, update, mode)


def _neighbour_host(round_: Round, update: UpdateInfo, mode: Mode) -> WorkerState | None:
    """The least used worker that has the memory for the update as a neighbour."""
    class_state = round_.allocation.classes[mode.worker_class]
    if not update.may_neighbour or (needs_gb := mode.needs.memory_gb) is None:
        return None
    best: tuple[float, WorkerState] | None = None
    for worker in newest(class_state.hosts):
        spare = worker.legs[0].placement.spare
        compatible = all(each.update.may_host for each in worker.planned.values()) and all(
            each.update.may_neighbour and each.placement.needs.memory_gb is not None
            for each in worker.borrowed.values()
        )
        if spare is None or not compatible or needs_gb > spare.free_gb:
            continue
        if worker.borrowable_s > round_.now_s:
            round_.wake_at(worker.borrowable_s)
        elif best is None or spare.utilisation < best[0]:
            best = spare.utilisation, worker
    return best[1] if best else None
