"""Gives the next legs of one class its workers, in the plan's order."""

from tacl.core.events import ReserveProposed
from tacl.planner.penalties import PATIENCE_S
from tacl.planner.placement import packing, renting, reserving
from tacl.planner.placement.allocation import ClassState, WorkerState
from tacl.planner.placement.consolidation import Consolidation
from tacl.planner.placement.next_legs import NextLeg
from tacl.planner.placement.round import Round

# After so many legs in a row have found no room ahead of their planned starts, no further ones are tried.
MOST_AHEAD = 16


class Dispatch:
    """`reserved` holds the workers last reserved for each waiting update, and is changed in place."""

    def __init__(
        self, round_: Round, class_state: ClassState, consolidation: Consolidation, reserved: dict[str, tuple[str, ...]]
    ) -> None:
        self._round, self._class_state, self._consolidation, self._reserved = (
            round_,
            class_state,
            consolidation,
            reserved,
        )
        # A worker that is started now is up by then.
        self._soon_s = round_.now_s + consolidation.boot_s + 1e-3
        self._waiting: dict[NextLeg, None] = {}
        # Whether the deferrable legs warrant a further worker. None until that has been computed.
        self._opens: bool | None = None
        # By update, until when it waits for legs to pack with or for a spot worker.
        self.deferred: dict[str, float] = {}
        # How many idle or starting workers the legs need, if the class is a pool.
        self.workers_needed = 0

    def run(self, legs: list[NextLeg]) -> list[NextLeg]:
        """Start what should start now. Returns the legs that wait for a busy worker."""
        class_state, consolidation = self._class_state, self._consolidation
        ready = [leg for leg in legs if self._is_ready(leg)]
        for leg in ready:
            # The plan counts on workers that are not in use yet, so urgent legs get those in use first.
            if consolidation.saves_by_waiting(leg) and consolidation.start_by_s(leg) <= self._soon_s:
                leg.due |= leg.latest_start_s >= self._round.now_s
        ready.sort(key=lambda leg: (0, leg.latest_start_s) if leg.due else (1, leg.start_s))
        self._waiting = dict.fromkeys(ready)
        self._start_all()
        deferrable = self._deferrable()
        needed, again_s = consolidation.workers_needed(deferrable)
        if class_state.can_open:
            self._round.wake_at(again_s)
        if class_state.pool:
            immediate = [leg for leg in self._waiting if not consolidation.saves_by_waiting(leg)]
            immediate += [leg for leg in legs if self._is_coming(leg)]
            # A worker's start is not cancelled while there is work for it.
            starting = min(len(class_state.pool.starting), consolidation.workers_for(deferrable))
            self.workers_needed = max(needed, starting) + consolidation.workers_for(immediate)
        if class_state.can_open and not needed:
            self.deferred |= {leg.name: consolidation.start_by_s(leg) for leg in deferrable}
        return [leg for leg in self._waiting if leg.name not in self.deferred]

    def _is_ready(self, leg: NextLeg) -> bool:
        """Whether the leg may start now. One that waits for a spot worker is recorded in `deferred`."""
        if leg.moving or (leg.on_purpose and not leg.late):
            return False
        if (
            not self._class_state.vacant
            and (until_s := renting.wait_for_spot_until_s(self._round.allocation, leg)) > self._soon_s
        ):
            self.deferred[leg.name] = until_s
            self._round.wake_at(until_s - self._consolidation.boot_s)
            return False
        return True

    def _is_coming(self, leg: NextLeg) -> bool:
        """Whether a leg that is planned for later, or still runs on another class, needs its worker started now."""
        running = leg.update.running
        if not (leg.moving or leg.on_purpose) or (running and running.mode.worker_class == self._class_state.name):
            return False
        if leg.start_s > self._soon_s:
            self._round.wake_at(leg.start_s - self._consolidation.boot_s)
            return False
        return leg not in self._waiting and renting.wait_for_spot_until_s(self._round.allocation, leg) <= self._soon_s

    def _deferrable(self) -> list[NextLeg]:
        """The waiting legs that would save something by waiting for others to share a worker with."""
        return [leg for leg in self._waiting if self._consolidation.saves_by_waiting(leg)]

    def _start_all(self) -> None:
        queue, has_reserved, failures = [*reversed(self._waiting)], False, 0
        while queue and failures <= MOST_AHEAD:
            leg = queue.pop()
            if workers := self._workers_for(leg):
                opens_for_packing = leg.needs.packs and not workers[0].planned
                self._round.start(leg, workers)
                del self._waiting[leg]
                self._opens, failures = None, 0
                if opens_for_packing:  # Those that were passed over may join it.
                    queue = [*reversed(self._waiting)]
            elif not has_reserved and self._needs_whole_workers(leg):
                has_reserved = True
                self._reserve(leg)
            else:
                failures += not leg.due

    def _workers_for(self, leg: NextLeg) -> list[WorkerState]:
        """A worker where the leg packs well, or else vacant workers, or else an oversubscribed worker."""
        round_, class_state, packs = self._round, self._class_state, leg.needs.packs
        if packs and (worker := packing.best_fit_worker(round_, leg)):
            return [worker]
        is_next = leg.due or (leg.update.width == 1 and bool(self._reserved.get(leg.name)))
        if class_state.vacant and is_next and not self._is_deferred(leg):
            if leg.update.width > 1:
                return reserving.vacant_together(round_, leg)
            if worker := round_.vacant(leg):
                return [worker]
        if packs:
            left_over = not class_state.can_open and sum(map(self._consolidation.share, self._waiting)) < 1
            if worker := packing.oversubscribed_worker(round_, leg, even_full=left_over):
                return [worker]
        return []

    def _is_deferred(self, leg: NextLeg) -> bool:
        if not self._consolidation.saves_by_waiting(leg):
            return False
        if self._opens is None:
            self._opens = self._consolidation.workers_needed(self._deferrable())[0] > 0
        return not self._opens

    def _needs_whole_workers(self, leg: NextLeg) -> bool:
        """Whether the leg needs a reservation although the plan shows room.

        That room may be spread over several hosts, lie beside packed legs, or be on workers that leave soon.
        """
        class_state = self._class_state
        if class_state.pool and len(class_state.workers) < class_state.pool.capacity:
            return False
        if leg.update.width > 1 or (
            class_state.leaving and leg.due and class_state.vacant and not self._is_deferred(leg)
        ):
            return True
        return (
            bool(class_state.packing) and not class_state.vacant and self._consolidation.share(leg) > packing.HEAVY_LOAD
        )

    def _reserve(self, leg: NextLeg) -> None:
        round_, class_state = self._round, self._class_state
        if (found := reserving.reservation(round_, leg)) is None:
            if class_state.leaving and leg.due:  # No worker stays long enough, so the plan must look elsewhere.
                round_.schedule.delay(leg.name, class_state.name, round_.now_s + PATIENCE_S)
            return
        start_s = found.ready_s if leg.due else max(found.ready_s, leg.start_s)
        # If all workers are interchangeable, the plan itself keeps enough free until the leg is due.
        if leg.due or len(class_state.sites) > 1 or class_state.packing:
            round_.reserved |= {worker.info.id: start_s for worker in found.workers}
            round_.schedule.delay(leg.name, class_state.name, found.ready_s)
            for placed in found.pauses:
                # The leg is paused as late as possible, so that it runs all the epochs that end in time.
                epoch_s = placed.update.running.mode.epoch_s / placed.speed if placed.update.running else 0.0
                if (at_s := start_s - 1.5 * epoch_s) <= round_.now_s:
                    round_.pause(placed)
                else:
                    round_.wake_at(at_s)
        if leg.update.width > 1:
            round_.borrowable |= {worker.info.id: start_s for worker in found.workers}
        names = tuple(sorted(each.info.id for each in found.workers if leg.update.width == 1 or not each.planned))
        if self._reserved.get(leg.name, ()) != names:
            self._reserved[leg.name] = names
            round_.proposals.append(ReserveProposed(leg.name, names))
