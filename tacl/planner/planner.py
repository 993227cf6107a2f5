"""The rolling horizon: hear of changes, mend and improve the plan, and propose what is due."""

import random
from collections.abc import Callable, Iterator

import numpy as np

from tacl.core.domain import NEVER, Costs, Tariff
from tacl.core.events import Proposal, ResizeProposed
from tacl.estimates.modes import Mode
from tacl.planner.cell import Cell, PlannedLeg
from tacl.planner.changes import Changes, Job, Setting
from tacl.planner.horizon import Horizon
from tacl.planner.kernels.tables import Table
from tacl.planner.placement.placer import Outcome, Placer
from tacl.planner.placement.turn import Turn
from tacl.planner.placement.wants import Prospect, Want
from tacl.planner.terms import PATIENCE_S, Gaps, Options

# A pool is cut into cells of about this many workers, each with a share of every class.
CELL_WORKERS = 160
# Updates in a cell at which it gets the whole of the moves that its changes earned. Fewer need less; more are slower.
FEW_UPDATES, MANY_UPDATES = 30, 300
# No burst of changes keeps a cell busy for longer than the first. Less than the second is not worth setting up.
MOST_MOVES, FEWEST_MOVES = 20_000, 10
STAGE_MOVES = 250


class Planner:
    """Equal seeds and calls give equal proposals. It is not safe to call from two threads at once."""

    def __init__(self, seed: int = 0, options: Options | None = None) -> None:
        self.options = options or Options()
        self._random, self._gaps, self._horizon = random.Random(seed), Gaps(), Horizon()
        self._now_s, self._placer = 0.0, Placer()
        self._setting = Setting({}, Costs(), Tariff(), {})
        self._cells: list[Cell] = []
        self._capacities: Table = np.zeros((0, 0), np.int64)
        self._wakes_s: Table = np.zeros(0)
        self._loads: Table = np.zeros(0)
        self._homes: dict[str, int] = {}
        # Cells whose plans have changed since they last made proposals.
        self._touched: set[int] = set()
        # Those of them that placement has changed, so that they must be settled again.
        self._stale: set[int] = set()
        self._outcomes: list[Outcome] = []
        # When the workers as a whole next need a look.
        self._finish_s = NEVER

    def absorb(self, changes: Changes) -> None:
        """Take in news. New requests are placed at once, by the insertion step."""
        now_s = self._now_s = max(self._now_s, changes.now_s)
        changes, self._finish_s = self._placer.absorb(changes), now_s
        if self.options.live:
            changes = self._horizon.narrow(changes)
        jobs, touched = changes.jobs, set[int]()
        if changes.setting:
            jobs = dict.fromkeys(self._homes) | jobs
            self._divide(changes.setting)
            touched = set(range(len(self._cells)))
        for name, job in jobs.items():
            if job is None and name in self._homes:
                touched.add(self._remove(name))
        for name, job in jobs.items():
            if job is not None and self._cells:
                touched |= self._put(name, job, () if job.model is None else changes.lanes[job.model])
        for lane in changes.lanes.values():
            if known := [name for name in lane if name in self._homes]:
                self._cells[self._homes[known[0]]].roster.chain(known)
        for index in touched:
            self._cells[index].settle(now_s, self._placer.open_s(now_s))
        self._touched |= touched

    def improve(self, moves: int | None = None) -> bool:
        """Anneal the plans that changed, for as long as their changes warrant. Says whether there was any.

        With `moves`, every cell gets that many.
        """
        worked = False
        for index in sorted(self._touched) if moves is None else range(len(self._cells)):
            cell = self._cells[index]
            count, owed, cell.owed_moves = len(cell.roster.jobs), min(cell.owed_moves, MOST_MOVES), 0.0
            share = min(count / FEW_UPDATES, 1.0, MANY_UPDATES / max(count, 1)) / len(self._cells) ** 0.5
            budget = int(owed * share) if moves is None else moves
            if budget >= (FEWEST_MOVES if moves is None else 1):
                stages = min(max(budget // STAGE_MOVES, 3), 200)
                melt = budget > 1000 * count
                cell.anneal(((stage / (stages - 1), budget // stages) for stage in range(stages)), melt=melt)
                self._touched.add(index)
                worked = True
        return worked

    def improve_until(self, progress: Callable[[], float]) -> None:
        """Anneal from hot to cold while `progress`, the share of the caller's budget that is spent, rises to 1."""

        def stages(until: float) -> Iterator[tuple[float, int]]:
            began = progress()
            while (spent := progress()) < until:
                yield (spent - began) / (until - began), STAGE_MOVES

        for index, cell in enumerate(self._cells):
            spent = progress()
            cell.anneal(stages(spent + (1 - spent) / (len(self._cells) - index)), melt=True)
            cell.owed_moves = 0

    def proposals(self, now_s: float) -> list[Proposal]:
        """What is due now. Nothing is proposed twice, unless its update has been reported again."""
        now_s = self._now_s = max(self._now_s, now_s)
        due, self._touched = self._touched.union(np.flatnonzero(self._wakes_s <= now_s).tolist()), set()
        if not due and now_s < self._finish_s:
            return []
        turn, placer = Turn(self._placer.board, self, now_s), self._placer
        for index, cell in enumerate(self._cells):
            if index not in due and not (
                self._outcomes[index].waits_for and placer.has_news_for(self._outcomes[index])
            ):
                continue
            if cell.roster.plan.context[0]["now_s"] < now_s or self._wakes_s[index] <= now_s or index in self._stale:
                cell.settle(now_s, placer.open_s(now_s))
                self._stale.discard(index)
            resizes, wants = cell.due(placer.queued_classes)
            turn.proposals += resizes
            turn.wake_s = cell.wake_s
            self._outcomes[index] = placer.place(turn, wants, cell.price, len(self._cells))
            self._wakes_s[index] = turn.wake_s
            if cell.owed_moves:
                self._touched.add(index)
        turn.wake_s = NEVER
        if self._cells:
            placer.finish(turn, self._outcomes, self._cells[0].price)
        self._finish_s = turn.wake_s
        return turn.proposals

    @property
    def wake_s(self) -> float:
        """When `improve` and `proposals` should next be called, if no news comes first."""
        return self._now_s if self._touched else float(self._wakes_s.min(initial=self._finish_s))

    @property
    def cost(self) -> float:
        """What the search minimises, for the present plan."""
        return sum(cell.cost for cell in self._cells)

    def forecast(self, update_id: str) -> tuple[float, float, str] | None:
        """When its next leg starts (now, if it runs), when it ends, and that leg's class. None if it has no plan."""
        return self._cells[self._homes[update_id]].forecast(update_id) if update_id in self._homes else None

    def legs(self) -> list[PlannedLeg]:
        """The planned legs that have not begun, in order of their starts."""
        legs = (leg for cell in self._cells for leader in cell.leaders() for leg in cell.legs_of(leader))
        return sorted(legs, key=lambda leg: leg.start_s)

    def legs_of(self, update_id: str) -> list[PlannedLeg]:
        """One update's planned legs that have not begun."""
        if update_id not in self._homes:
            return []
        cell = self._cells[self._homes[update_id]]
        return cell.legs_of(cell.roster.leader(update_id))

    def late(self) -> list[str]:
        """The updates that are planned to end after a bound."""
        return list(dict.fromkeys(name for cell in self._cells for name in cell.late()))

    def held_until_s(self, update_id: str) -> float | None:
        """If it waits for company or for a spot worker, when it starts at the latest."""
        return self._outcomes[self._homes[update_id]].held.get(update_id) if update_id in self._homes else None

    # What placement asks of the plan, and tells it.

    def begin(self, want: Want, mode: Mode) -> int:
        self._horizon.dequeue(want.name)
        return self._cells[self._homes[want.name]].begin(want, mode)

    def prospect(self, name: str) -> Prospect:
        return self._cells[self._homes[name]].prospect(name)

    def pause(self, name: str) -> ResizeProposed:
        self._replan(name)
        return self._cells[self._homes[name]].pause(name)

    def delay(self, name: str, worker_class: str, until_s: float) -> None:
        if self._cells[self._homes[name]].delay(name, worker_class, until_s):
            self._replan(name)

    def _replan(self, name: str) -> None:
        self._touched.add(self._homes[name])
        self._stale.add(self._homes[name])

    def _divide(self, setting: Setting) -> None:
        """Share out the workers. Plans are kept while the classes, and roughly the pool's size, stay the same."""
        counts = np.array(list(setting.workers.values()), np.int64)
        ideal, cells = max(counts.sum() / CELL_WORKERS, 1.0), len(self._cells)
        if list(setting.workers) != list(self._setting.workers) or not cells / 1.6 < ideal < cells * 1.6:
            cells = round(ideal) if setting.workers else 0
            self._cells = [Cell(setting, self.options, self._gaps, self._random.getrandbits(31)) for _ in range(cells)]
            self._homes, self._touched = {}, set()
            self._wakes_s, self._loads = np.full(cells, NEVER), np.zeros(cells)
        self._setting, self._outcomes = setting, [Outcome() for _ in range(cells)]
        # Workers are dealt to the cells in turn, class after class.
        dealt = (np.append(0, np.cumsum(counts)) + np.arange(cells)[::-1, None]) // max(cells, 1)
        self._capacities = np.diff(dealt, axis=1)
        for index, (cell, capacities) in enumerate(zip(self._cells, self._capacities, strict=True)):
            cell.configure(setting, capacities, self._departures(index), self._now_s)

    def _departures(self, cell: int) -> list[tuple[float, int, int]]:
        """A cell's share of the workers that will leave. Others are expected to take their place a day later."""
        departures = []
        for number, group in enumerate(self._setting.groups.values()):
            ends_s = sorted(each.until_s for each in group.members if each.until_s is not None)
            if own := ends_s[cell :: len(self._cells)][: self._capacities[cell, number]]:
                departures += [*((at_s, number, 1) for at_s in own), (ends_s[-1] + PATIENCE_S, number, -len(own))]
        return departures

    def _put(self, name: str, job: Job, lane: tuple[str, ...]) -> set[int]:
        """Add or refresh an update, and return the cells that this changes. A model's updates share a cell."""
        if name not in self._homes and not job.sealed:
            self._gaps.note(job)
        was = home = next((self._homes[other] for other in (name, *lane) if other in self._homes), None)
        jobs = {name: job}
        if home is None or (len(self._cells) > 1 and job.waiting and lane[:1] in ((), (name,))):
            home = self._choose_cell(job, was)
        if was is not None and home != was:
            jobs = {
                other: self._cells[was].roster.jobs[other] for other in (name, *lane) if other in self._homes
            } | jobs
            for other in [other for other in jobs if other in self._homes]:
                self._remove(other)
        for other, each in jobs.items():
            self._loads[home] += other not in self._homes
            self._homes[other] = home
            self._cells[home].put(other, each, self._now_s)
        return {home, home if was is None else was}

    def _choose_cell(self, job: Job, home: int | None) -> int:
        """Its own cell if that can run it. Else the least busy one with a class that can, in time if possible."""
        if len(self._cells) == 1:
            return 0
        modes, left_s = [job.running.mode] if job.running else job.modes, job.bounds[0].due_s - self._now_s
        timely = [mode for mode in modes if (job.epochs - job.epochs_done) * mode.epoch_s <= left_s]
        usable = {mode.worker_class for mode in (timely if timely and home is None else modes)}
        workers = self._capacities @ np.array([name in usable for name in self._setting.workers])
        if home is not None and (workers[home] or not workers.any()):
            return home
        shares = self._capacities.sum(axis=1)
        return int(np.where(workers > 0, (self._loads + 1) / shares, NEVER).argmin())

    def _remove(self, name: str) -> int:
        home = self._homes.pop(name)
        self._cells[home].remove(name)
        self._loads[home] -= 1
        return home
