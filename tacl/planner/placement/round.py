"""One round of placement at one instant: the proposals that it has made, and the workers that it has reserved."""

from collections.abc import Iterable, Iterator
from itertools import islice

from tacl.core.domain import NEVER, LegKind
from tacl.core.events import Proposal, StartProposed
from tacl.estimates.modes import Mode, Needs
from tacl.planner.observation import Placement, UpdateInfo
from tacl.planner.penalties import PATIENCE_S
from tacl.planner.placement.allocation import Allocation, ClassState, PlacedLeg, WorkerState
from tacl.planner.placement.next_legs import LegTimes, NextLeg, Schedule

# No choice looks at more of a class's workers than this.
MOST_WORKERS = 64
# An update has slack while the time to its bound is this many times its run, and this share of the whole bound.
SLACK_RUNS, SLACK_SHARE = 2.0, 0.25


def newest(workers: dict[str, WorkerState]) -> Iterator[WorkerState]:
    """The workers that joined the set last, up to MOST_WORKERS."""
    return islice(reversed(workers.values()), MOST_WORKERS)


def opportunistic_until_s(update: UpdateInfo, mode: Mode, class_state: ClassState) -> float:
    """Until when a planned leg is opportunistic, and so may be preempted. 0 means that it is guaranteed.

    That is while it has no bound, or has slack and runs on a class that takes neighbours.
    """
    if not update.preemptible:
        return 0.0
    arrival_s, due_s = update.bounds[0].arrival_s, update.due_s
    if due_s == NEVER:
        return arrival_s + PATIENCE_S
    if not (class_state.example.neighbours and update.movable and mode.tried) or mode.power_limit_w is not None:
        return 0.0
    run_s = mode.run_s(update.epochs - update.epochs_done, resumed=True)
    return min(due_s - SLACK_RUNS * run_s, due_s - SLACK_SHARE * (due_s - arrival_s))


class Round:
    def __init__(self, allocation: Allocation, schedule: Schedule, now_s: float) -> None:
        self.allocation, self.schedule, self.now_s = allocation, schedule, now_s
        self.proposals: list[Proposal] = []
        # For each reserved worker, when the update that it is reserved for will start.
        self.reserved: dict[str, float] = {}
        # The same for the workers that are reserved for a gang. Borrowed legs may use them until then.
        self.borrowable: dict[str, float] = {}
        self.wake_s = NEVER

    def wake_at(self, at_s: float) -> None:
        self.wake_s = min(self.wake_s, max(at_s, self.now_s + 1e-3))

    def leg_times(self, placed: PlacedLeg) -> LegTimes:
        return placed.leg_times or self.schedule.leg_times(placed.name)

    def is_opportunistic(self, update: UpdateInfo, mode: Mode) -> bool:
        return opportunistic_until_s(update, mode, self.allocation.classes[mode.worker_class]) > self.now_s + 1.0

    def may_use(self, worker: WorkerState, leg: NextLeg, mode: Mode, takes_s: float) -> bool:
        """Whether the worker is unreserved until the leg's end, and stays long enough for it to save progress."""
        if self.now_s + takes_s > self.reserved.get(worker.info.id, NEVER):
            return False
        return worker.info.until_s is None or self.now_s + leg.least_stay_s(mode) <= worker.info.until_s

    def vacant(self, leg: NextLeg) -> WorkerState | None:
        """The best worker of the leg's class that has no planned leg."""
        class_state, update = self.allocation.classes[leg.mode.worker_class], leg.update

        def usable(workers: Iterable[WorkerState]) -> Iterator[WorkerState]:
            return (each for each in workers if self.may_use(each, leg, leg.mode, leg.takes_s))

        # The worker where the update runs or last ran still has its process or its files.
        homes = (
            class_state.borrowed_only.get(update.placement.workers[0]) if update.placement else None,
            class_state.idle.get(update.last_worker or ""),
        )
        if class_state.leaving and not homes[0]:
            # Of the workers that outlast the leg, the one that leaves first. If none does, the one that leaves last.
            ends_s = {each: each.info.until_s or NEVER for each in usable(class_state.idle.values())}
            end_s = self.now_s + leg.takes_s * (1 + leg.mode.scatter)
            if ends_s:
                return min(ends_s, key=lambda each: (0, ends_s[each]) if ends_s[each] >= end_s else (1, -ends_s[each]))
        # Of the borrowed legs, the one that began last loses the least.
        options = filter(None, homes), class_state.idle.values(), reversed(class_state.borrowed_only.values())
        return next((worker for each in options for worker in usable(each)), None)

    def start(
        self, leg: NextLeg, workers: list[WorkerState], mode: Mode | None = None, *, preempting: bool = False
    ) -> None:
        """Start a planned leg. It is packed with the workers' planned legs, or with `preempting` replaces them."""
        update, mode = leg.update, mode or leg.mode
        needs = leg.needs_in(mode)
        # A preempting leg is not packed, so that the preempted leg can stay as its neighbour.
        packed = needs.packs and workers[0].info.most_legs > 1 and not preempting
        evict = [name for worker in workers for name in self._clear_worker(worker, leg, needs, preempting=preempting)]
        kind: LegKind = "opportunistic" if self.is_opportunistic(update, mode) else "guaranteed"
        names, until_epoch = tuple(each.info.id for each in workers), self.schedule.begin(leg, mode)
        takes_s = leg.takes_s if mode == leg.mode else update.left_s(mode)
        slack_s = leg.latest_start_s + leg.takes_s - takes_s - self.now_s
        leg_times = LegTimes(self.now_s + takes_s, self.now_s + takes_s, slack_s, movable=False)
        placement = Placement(names, kind, packed, mode.power_limit_w, needs, self.now_s, self.now_s)
        self.allocation.place(PlacedLeg(leg.name, update, placement, leg_times), self.now_s)
        details = mode.power_limit_w, until_epoch, leg.merge, kind, packed, tuple(evict)
        self.proposals.append(StartProposed(leg.name, names, *details))

    def _clear_worker(self, worker: WorkerState, leg: NextLeg, needs: Needs, *, preempting: bool) -> list[str]:
        """Keep the legs that may stay as neighbours, oldest first. Returns the updates whose legs must stop."""
        joins, evict = bool(worker.planned) and not preempting, []
        places = worker.info.neighbours if leg.update.may_host and needs.memory_gb is not None and not joins else 0
        free_gb = worker.info.hardware.memory_gb - (needs.memory_gb or 0.0)
        for other in worker.legs if preempting else list(worker.borrowed.values()):
            its_gb, may_stay = (
                other.placement.needs.memory_gb,
                other.update.may_neighbour and other.placement.kind != "guaranteed",
            )
            if other.name == leg.name:
                continue
            if places and may_stay and its_gb is not None and its_gb <= free_gb:
                places, free_gb = places - 1, free_gb - its_gb
                placement = other.placement._replace(kind="borrowed", packed=False)
                self.allocation.place(PlacedLeg(other.name, other.update, placement), self.now_s)
            else:
                evict.append(other.name)
                self.allocation.remove_leg(other.name, self.now_s)
        return evict

    def start_borrowed(self, name: str, update: UpdateInfo, mode: Mode, workers: list[WorkerState]) -> None:
        """Start a borrowed leg."""
        names = tuple(sorted(each.info.id for each in workers))
        placement = Placement(names, "borrowed", False, None, mode.needs, self.now_s, self.now_s)
        self.allocation.place(PlacedLeg(name, update, placement), self.now_s)
        self.proposals.append(StartProposed(name, names, None, update.epochs, kind="borrowed"))

    def pause(self, placed: PlacedLeg) -> None:
        """End a planned leg after its current epoch."""
        if not placed.pausing:
            placed.pausing = True
            self.proposals.append(self.schedule.pause(placed.name))
            for worker in self.allocation.workers_of(placed):
                self.allocation.reindex(worker)
