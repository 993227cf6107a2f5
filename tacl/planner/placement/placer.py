"""Gives the plan's next legs their workers. The annealer has chosen their classes, power limits, epochs and merges."""

from collections import defaultdict
from heapq import heappop, heappush

from tacl.core.domain import NEVER
from tacl.core.events import GuaranteeProposed
from tacl.planner.observation import Observation, UpdateInfo
from tacl.planner.placement import borrowing, preemption, renting
from tacl.planner.placement.allocation import Allocation, ClassState, PlacedLeg
from tacl.planner.placement.consolidation import ArrivalForecast, Consolidation
from tacl.planner.placement.dispatch import Dispatch
from tacl.planner.placement.next_legs import NextLeg
from tacl.planner.placement.round import Round, opportunistic_until_s

# In one round, at most this many waiting legs try to preempt, and this many try to borrow.
MOST_PREEMPTING, MOST_BORROWING = 64, 16


class PlacementResult:
    """What became of one shard's legs in its last round."""

    def __init__(self) -> None:
        # The classes that some legs still wait for, each with its count of `openings` at that time.
        self.waits_for: dict[str, int] = {}
        # By pool class, how many idle or starting workers the legs need.
        self.needs: dict[str, int] = {}
        # By update, until when it waits for legs to pack with or for a spot worker.
        self.deferred: dict[str, float] = {}


class Placer:
    def __init__(self) -> None:
        self.allocation, self._trials = Allocation(), borrowing.Trials()
        self._arrivals = defaultdict[str, ArrivalForecast](ArrivalForecast)
        self._known: set[str] = set()
        self._reserved: dict[str, tuple[str, ...]] = {}
        # A heap of the times at which opportunistic legs should become guaranteed.
        self._reviews: list[tuple[float, str]] = []

    def absorb(self, observation: Observation) -> Observation:
        """Take in an observation, and return it without the tuning trials, which are not planned."""
        updates = observation.updates
        if observation.cluster:
            pausing = {name for name, placed in self.allocation.legs.items() if placed.pausing}
            self.allocation.rebuild(observation.cluster.classes)
            updates, self._reviews = dict.fromkeys(self._known) | updates, []
        for name, update in sorted(updates.items(), key=lambda item: item[1].bounds[0].arrival_s if item[1] else 0.0):
            self._trials.note(name, update)
            if update and update.placement:
                self.allocation.place(
                    PlacedLeg(name, update, update.placement, pausing=bool(observation.cluster) and name in pausing),
                    observation.now_s,
                )
                if update.placement.kind == "opportunistic":
                    heappush(self._reviews, (self._review_s(update), name))
            else:
                self.allocation.remove_leg(name, observation.now_s)
            if update is None or not update.waiting:
                self._reserved.pop(name, None)
            if update is None:
                self._known.discard(name)
            else:
                self._note_demand(name, update)
        return observation._replace(
            updates={
                name: update for name, update in observation.updates.items() if not update or update.search is None
            }
        )

    def _note_demand(self, name: str, update: UpdateInfo) -> None:
        for mode in update.modes:
            class_state = self.allocation.classes[mode.worker_class]
            class_state.shared |= mode.needs.packs or update.width > 1
            if name not in self._known and (mode.needs.packs or class_state.pool):
                self._arrivals[class_state.name].note(update.bounds[0].arrival_s, update.model or name)
        self._known.add(name)

    def _review_s(self, update: UpdateInfo) -> float:
        """When an opportunistic leg should become guaranteed."""
        running = update.running
        return (
            opportunistic_until_s(update, running.mode, self.allocation.classes[running.mode.worker_class])
            if running
            else 0.0
        )

    @property
    def queued_classes(self) -> list[str]:
        """The classes on which a leg may get a worker before its planned start, or needs one arranged ahead of it."""
        classes = self.allocation.classes.values()
        if any(class_state.preemptible or class_state.hosts for class_state in classes):
            return list(self.allocation.classes)
        return [
            class_state.name for class_state in classes if class_state.shared or class_state.pool or class_state.leaving
        ]

    def open_s(self, now_s: float) -> list[float]:
        """For each class, the earliest that it can have a worker for a new leg."""
        return [renting.open_s(self.allocation, class_state, now_s) for class_state in self.allocation.classes.values()]

    def has_room_for(self, result: PlacementResult) -> bool:
        """Whether a class that the shard's legs wait for has gained room that is still there."""
        for name, openings in result.waits_for.items():
            class_state = self.allocation.classes[name]
            if class_state.openings != openings and (
                class_state.vacant or class_state.packing or class_state.hosts or class_state.preemptible
            ):
                return True
        return False

    def place(self, round_: Round, legs: list[NextLeg], price: float, shards: int) -> PlacementResult:
        """Start those of one shard's next legs that should start now. The others may preempt or borrow."""
        result, by_class = PlacementResult(), defaultdict[str, list[NextLeg]](list)
        for leg in legs:
            by_class[leg.mode.worker_class].append(leg)
        queued: list[NextLeg] = []
        for name, own in by_class.items():
            class_state = self.allocation.classes[name]
            dispatch = Dispatch(
                round_,
                class_state,
                Consolidation(round_, class_state, self._arrivals[name], price, shards),
                self._reserved,
            )
            queued += dispatch.run(own)
            result.deferred |= dispatch.deferred
            result.needs[name] = dispatch.workers_needed
        queued.sort(key=lambda leg: (not leg.late, leg.start_s))
        others = preemption.preempt_for(round_, queued[:MOST_PREEMPTING])
        for leg in others[:MOST_BORROWING]:
            borrowing.borrow_for_update(round_, leg)
        waiting = {leg.mode.worker_class for leg in legs if leg.name in result.deferred} | {
            mode.worker_class for leg in queued for mode in (leg.update.modes if leg.late else [leg.mode])
        }
        result.waits_for = {name: self.allocation.classes[name].openings for name in sorted(waiting)}
        return result

    def finish(self, round_: Round, results: list[PlacementResult], price: float) -> None:
        """After all shards: guarantee legs, start trials, empty underused workers, and start or stop pool workers."""
        self._guarantee(round_)
        self._trials.place(round_)
        for class_state in self.allocation.classes.values():
            if class_state.unfilled:
                Consolidation(
                    round_, class_state, self._arrivals[class_state.name], price, len(results)
                ).pause_underused_worker()
            if class_state.pool:
                needed = sum(result.needs.get(class_state.name, 0) for result in results)
                renting.adjust(round_, class_state, needed + self._trial_workers(class_state))
            elif class_state.has_rentals:
                renting.return_drained(round_, class_state)

    def _trial_workers(self, class_state: ClassState) -> int:
        """The pool workers that trials need. Trials count only if no worker outside the pools could run them."""
        classes = self.allocation.classes
        own = (
            update
            for update in self._trials.waiting()
            if update.modes and update.modes[0].worker_class == class_state.name
        )
        return sum(update.width for update in own if all(classes[mode.worker_class].pool for mode in update.modes))

    def _guarantee(self, round_: Round) -> None:
        while self._reviews and self._reviews[0][0] <= round_.now_s + 1.0:
            placed = self.allocation.legs.get(heappop(self._reviews)[1])
            if (
                placed
                and placed.placement.kind == "opportunistic"
                and self._review_s(placed.update) <= round_.now_s + 1.0
            ):
                placed.placement = placed.placement._replace(kind="guaranteed")
                self.allocation.place(placed, round_.now_s)
                round_.proposals.append(GuaranteeProposed(placed.name))
        if len(self._reviews) > 4 * len(self.allocation.legs) + 100:
            self._reviews = sorted({each for each in self._reviews if each[1] in self.allocation.legs})
        round_.wake_at(self._reviews[0][0] if self._reviews else NEVER)
