"""The rolling horizon: hear of changes, mend and improve the plan, and propose what is due."""

import random
from collections.abc import Callable, Iterator

import numpy as np

from tacl.core.domain import NEVER, Costs, Tariff
from tacl.core.events import Proposal
from tacl.planner.cell import Cell, PlannedLeg
from tacl.planner.changes import Changes, Job, Setting
from tacl.planner.horizon import Horizon
from tacl.planner.stand_ins import StandIns
from tacl.planner.tables import Table
from tacl.planner.terms import Gaps, Options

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
        self._now_s, self._idle = 0.0, dict[str, int]()
        self._stand_ins, self._lenders = StandIns(), dict[str, bool]()
        self._setting = Setting({}, Costs(), Tariff())
        self._cells: list[Cell] = []
        self._capacities: Table = np.zeros((0, 0), np.int64)
        self._wakes_s: Table = np.zeros(0)
        self._loads: Table = np.zeros(0)
        self._homes: dict[str, int] = {}
        # Cells whose plans have changed since they last made proposals, and those that wait for an idle worker.
        self._touched: set[int] = set()
        self._stalled: set[int] = set()

    def absorb(self, changes: Changes) -> None:
        """Take in news. New requests are placed at once, by the insertion step."""
        now_s = self._now_s = max(self._now_s, changes.now_s)
        changes, self._lenders = self._stand_ins.add_to(changes), changes.lenders
        if self.options.live:
            changes = self._horizon.narrow(changes)
        self._idle, jobs = dict(changes.idle), changes.jobs
        touched = self._stalled.copy()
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
            self._cells[index].settle(now_s)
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
        made: list[Proposal] = []
        due, self._touched = self._touched.union(np.flatnonzero(self._wakes_s <= now_s).tolist()), set()
        for index in sorted(due):
            cell = self._cells[index]
            if cell.roster.plan.context[0]["now_s"] < now_s or self._wakes_s[index] <= now_s:
                cell.settle(now_s)
            proposals, stalled = cell.proposals(self._idle)
            made += proposals
            (self._stalled.add if stalled else self._stalled.discard)(index)
            self._wakes_s[index] = cell.wake_s
            if cell.owed_moves:
                self._touched.add(index)
        for proposal in made:
            self._horizon.dequeue(proposal.update)
        made = [proposal for proposal in made if not self._stand_ins.is_one(proposal.update)]
        for index in sorted(due) if self._lenders else ():
            made += self._cells[index].loans.proposals(self._idle, self._lenders)
        return made

    @property
    def wake_s(self) -> float:
        """When `improve` and `proposals` should next be called, if no news comes first."""
        return self._now_s if self._touched else float(self._wakes_s.min(initial=NEVER))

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
        return list(
            dict.fromkeys(name for cell in self._cells for name in cell.late() if not self._stand_ins.is_one(name))
        )

    def _divide(self, setting: Setting) -> None:
        """Share out the workers. Plans are kept while the classes, and roughly the pool's size, stay the same."""
        counts = np.array(list(setting.workers.values()), np.int64)
        ideal, cells = max(counts.sum() / CELL_WORKERS, 1.0), len(self._cells)
        if list(setting.workers) != list(self._setting.workers) or not cells / 1.6 < ideal < cells * 1.6:
            cells = round(ideal) if setting.workers else 0
            self._cells = [Cell(setting, self.options, self._gaps, self._random.getrandbits(31)) for _ in range(cells)]
            self._homes, self._touched, self._stalled = {}, set(), set()
            self._wakes_s, self._loads = np.full(cells, NEVER), np.zeros(cells)
        self._setting = setting
        # Workers are dealt to the cells in turn, class after class.
        dealt = (np.append(0, np.cumsum(counts)) + np.arange(cells)[::-1, None]) // max(cells, 1)
        self._capacities = np.diff(dealt, axis=1)
        for cell, capacities in zip(self._cells, self._capacities, strict=True):
            cell.configure(setting, capacities, self._now_s)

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
