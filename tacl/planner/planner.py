"""The planner's main loop: take in changes, repair and improve the plan, and propose what is due."""

import random
from collections.abc import Callable, Iterator

import numpy as np

from tacl.core.domain import NEVER, Costs, Tariff
from tacl.core.events import Proposal, ResizeProposed
from tacl.estimates.modes import Mode
from tacl.planner.horizon import Horizon
from tacl.planner.kernels.arrays import Table
from tacl.planner.merging import ArrivalGaps
from tacl.planner.observation import ClusterInfo, Observation, UpdateInfo
from tacl.planner.options import Options
from tacl.planner.penalties import PATIENCE_S
from tacl.planner.placement.next_legs import LegTimes, NextLeg
from tacl.planner.placement.placer import PlacementResult, Placer
from tacl.planner.placement.round import Round
from tacl.planner.shard import PlannedLeg, Shard
from tacl.planner.teams import TeamLimits

# A cluster is cut into shards of about this many workers, each with a share of every class.
SHARD_WORKERS = 160
# A shard with this range of updates uses its whole move budget. Fewer need less, and more make moves slower.
FEW_UPDATES, MANY_UPDATES = 30, 300
# One search makes at most MOST_MOVES moves, and none is started for under FEWEST_MOVES.
MOST_MOVES, FEWEST_MOVES = 20_000, 10
# The moves at one temperature.
STAGE_MOVES = 250


class Planner:
    """Equal seeds and calls give equal proposals. It is not safe to call from two threads at once."""

    def __init__(self, seed: int = 0, options: Options | None = None) -> None:
        self.options = options or Options()
        self._random, self._gaps, self._horizon = random.Random(seed), ArrivalGaps(), Horizon()
        self._now_s, self._placer, self._teams = 0.0, Placer(), TeamLimits()
        self._cluster = ClusterInfo({}, Costs(), Tariff(), {})
        self._shards: list[Shard] = []
        self._capacities: Table = np.zeros((0, 0), np.int64)
        self._wakes_s: Table = np.zeros(0)
        self._loads: Table = np.zeros(0)
        self._shard_of: dict[str, int] = {}
        # The shards whose plans have changed since they last made proposals.
        self._touched: set[int] = set()
        # The shards whose plans placement has changed, so that they must be repaired again.
        self._stale: set[int] = set()
        self._results: list[PlacementResult] = []
        # When `Placer.finish` must next run.
        self._finish_s = NEVER

    def absorb(self, observation: Observation) -> None:
        """Take in an observation. New requests are inserted into the plan at once."""
        now_s = self._now_s = max(self._now_s, observation.now_s)
        observation, self._finish_s = self._placer.absorb(self._teams.apply(observation)), now_s
        if self.options.live:
            observation = self._horizon.narrow(observation)
        updates, touched = observation.updates, set[int]()
        if observation.cluster:
            updates = dict.fromkeys(self._shard_of) | updates
            self._divide(observation.cluster)
            touched = set(range(len(self._shards)))
        for name, update in updates.items():
            if update is None and name in self._shard_of:
                touched.add(self._remove(name))
        for name, update in updates.items():
            if update is not None and self._shards:
                touched |= self._put(name, update, () if update.model is None else observation.lanes[update.model])
        for lane in observation.lanes.values():
            if known := [name for name in lane if name in self._shard_of]:
                self._shards[self._shard_of[known[0]]].table.chain(known)
        for index in touched:
            self._shards[index].repair(now_s, self._placer.open_s(now_s))
        self._touched |= touched

    def improve(self, moves: int | None = None) -> bool:
        """Anneal each changed shard for its move budget, and return whether any was annealed.

        With `moves`, every shard gets that many.
        """
        worked = False
        for index in sorted(self._touched) if moves is None else range(len(self._shards)):
            shard = self._shards[index]
            count, allowed, shard.move_budget = len(shard.table.updates), min(shard.move_budget, MOST_MOVES), 0.0
            share = min(count / FEW_UPDATES, 1.0, MANY_UPDATES / max(count, 1)) / len(self._shards) ** 0.5
            budget = int(allowed * share) if moves is None else moves
            if budget >= (FEWEST_MOVES if moves is None else 1):
                stages = min(max(budget // STAGE_MOVES, 3), 200)
                reheat = budget > 1000 * count
                shard.anneal(((stage / (stages - 1), budget // stages) for stage in range(stages)), reheat=reheat)
                self._touched.add(index)
                worked = True
        return worked

    def improve_until(self, progress: Callable[[], float]) -> None:
        """Anneal from hot to cold while `progress`, the share of the caller's budget that is spent, rises to 1."""

        def stages(until: float) -> Iterator[tuple[float, int]]:
            began = progress()
            while (spent := progress()) < until:
                yield (spent - began) / (until - began), STAGE_MOVES

        for index, shard in enumerate(self._shards):
            spent = progress()
            shard.anneal(stages(spent + (1 - spent) / (len(self._shards) - index)), reheat=True)
            shard.move_budget = 0

    def proposals(self, now_s: float) -> list[Proposal]:
        """The proposals that are due now. Nothing is proposed twice, unless its update has been observed again."""
        now_s = self._now_s = max(self._now_s, now_s)
        due, self._touched = self._touched.union(np.flatnonzero(self._wakes_s <= now_s).tolist()), set()
        if not due and now_s < self._finish_s:
            return []
        round_, placer = Round(self._placer.allocation, self, now_s), self._placer
        for index, shard in enumerate(self._shards):
            if index not in due and not (self._results[index].waits_for and placer.has_room_for(self._results[index])):
                continue
            if shard.table.plan.context[0]["now_s"] < now_s or self._wakes_s[index] <= now_s or index in self._stale:
                shard.repair(now_s, placer.open_s(now_s))
                self._stale.discard(index)
            resizes, legs = shard.due(placer.queued_classes)
            round_.proposals += resizes
            round_.wake_s = shard.wake_s
            self._results[index] = placer.place(round_, legs, shard.price, len(self._shards))
            self._wakes_s[index] = round_.wake_s
            if shard.move_budget:
                self._touched.add(index)
        round_.wake_s = NEVER
        if self._shards:
            placer.finish(round_, self._results, self._shards[0].price)
        self._finish_s = round_.wake_s
        return round_.proposals

    @property
    def wake_s(self) -> float:
        """When `improve` and `proposals` should next be called, if no observation comes first."""
        return self._now_s if self._touched else float(self._wakes_s.min(initial=self._finish_s))

    @property
    def cost(self) -> float:
        """What the search minimises, for the present plan."""
        return sum(shard.cost for shard in self._shards)

    def forecast(self, update_id: str) -> tuple[float, float, str] | None:
        """When the update's next leg starts (now, if it runs), when the update ends, and that leg's class."""
        return self._shards[self._shard_of[update_id]].forecast(update_id) if update_id in self._shard_of else None

    def legs(self) -> list[PlannedLeg]:
        """The planned legs that have not begun, in order of their starts."""
        legs = (leg for shard in self._shards for leader in shard.leaders() for leg in shard.legs_of(leader))
        return sorted(legs, key=lambda leg: leg.start_s)

    def legs_of(self, update_id: str) -> list[PlannedLeg]:
        """One update's planned legs that have not begun."""
        if update_id not in self._shard_of:
            return []
        shard = self._shards[self._shard_of[update_id]]
        return shard.legs_of(shard.table.leader(update_id))

    def late(self) -> list[str]:
        """The updates that are planned to end after a bound."""
        return list(dict.fromkeys(name for shard in self._shards for name in shard.late()))

    def deferred_until_s(self, update_id: str) -> float | None:
        """The update's latest start, if it waits for legs to pack with or for a spot worker."""
        return self._results[self._shard_of[update_id]].deferred.get(update_id) if update_id in self._shard_of else None

    # The `Schedule` protocol, through which placement reads and changes the plan.

    def begin(self, leg: NextLeg, mode: Mode) -> int:
        self._horizon.dequeue(leg.name)
        self._teams.started(leg.name)
        return self._shards[self._shard_of[leg.name]].begin(leg, mode)

    def leg_times(self, name: str) -> LegTimes:
        return self._shards[self._shard_of[name]].leg_times(name)

    def pause(self, name: str) -> ResizeProposed:
        self._replan(name)
        return self._shards[self._shard_of[name]].pause(name)

    def delay(self, name: str, worker_class: str, until_s: float) -> None:
        if self._shards[self._shard_of[name]].delay(name, worker_class, until_s):
            self._replan(name)

    def _replan(self, name: str) -> None:
        self._touched.add(self._shard_of[name])
        self._stale.add(self._shard_of[name])

    def _divide(self, cluster: ClusterInfo) -> None:
        """Deal the workers to shards. Plans are kept while the classes, and roughly their size, stay the same."""
        counts = np.array(list(cluster.workers.values()), np.int64)
        ideal, shards = max(counts.sum() / SHARD_WORKERS, 1.0), len(self._shards)
        if list(cluster.workers) != list(self._cluster.workers) or not shards / 1.6 < ideal < shards * 1.6:
            shards = round(ideal) if cluster.workers else 0
            self._shards = [
                Shard(cluster, self.options, self._gaps, self._random.getrandbits(31)) for _ in range(shards)
            ]
            self._shard_of, self._touched = {}, set()
            self._wakes_s, self._loads = np.full(shards, NEVER), np.zeros(shards)
        self._cluster, self._results = cluster, [PlacementResult() for _ in range(shards)]
        # Workers are dealt to the shards in turn, class after class.
        dealt = (np.append(0, np.cumsum(counts)) + np.arange(shards)[::-1, None]) // max(shards, 1)
        self._capacities = np.diff(dealt, axis=1)
        for index, (shard, capacities) in enumerate(zip(self._shards, self._capacities, strict=True)):
            shard.configure(cluster, capacities, self._departures(index), self._now_s)

    def _departures(self, shard: int) -> list[tuple[float, int, int]]:
        """A shard's share of the workers that will leave. Replacements are expected a day later."""
        departures = []
        for number, class_info in enumerate(self._cluster.classes.values()):
            ends_s = sorted(each.until_s for each in class_info.members if each.until_s is not None)
            if own := ends_s[shard :: len(self._shards)][: self._capacities[shard, number]]:
                departures += [*((at_s, number, 1) for at_s in own), (ends_s[-1] + PATIENCE_S, number, -len(own))]
        return departures

    def _put(self, name: str, update: UpdateInfo, lane: tuple[str, ...]) -> set[int]:
        """Add or refresh an update, and return the shards that this changes. A model's updates share a shard."""
        if name not in self._shard_of and not update.sealed:
            self._gaps.note(update)
        was = home = next((self._shard_of[other] for other in (name, *lane) if other in self._shard_of), None)
        updates = {name: update}
        if home is None or (len(self._shards) > 1 and update.waiting and lane[:1] in ((), (name,))):
            home = self._choose_shard(update, was)
        if was is not None and home != was:
            updates = {
                other: self._shards[was].table.updates[other] for other in (name, *lane) if other in self._shard_of
            } | updates
            for other in [other for other in updates if other in self._shard_of]:
                self._remove(other)
        for other, each in updates.items():
            self._loads[home] += other not in self._shard_of
            self._shard_of[other] = home
            self._shards[home].put(other, each, self._now_s)
        return {home, home if was is None else was}

    def _choose_shard(self, update: UpdateInfo, home: int | None) -> int:
        """The update's present shard if that can run it. Else the least busy shard that can, in time if possible."""
        if len(self._shards) == 1:
            return 0
        modes, left_s = [update.running.mode] if update.running else update.modes, update.bounds[0].due_s - self._now_s
        timely = [mode for mode in modes if (update.epochs - update.epochs_done) * mode.epoch_s <= left_s]
        usable = {mode.worker_class for mode in (timely if timely and home is None else modes)}
        workers = self._capacities @ np.array([name in usable for name in self._cluster.workers])
        if home is not None and (workers[home] or not workers.any()):
            return home
        shares = self._capacities.sum(axis=1)
        return int(np.where(workers > 0, (self._loads + 1) / shares, NEVER).argmin())

    def _remove(self, name: str) -> int:
        home = self._shard_of.pop(name)
        self._shards[home].remove(name)
        self._loads[home] -= 1
        return home
