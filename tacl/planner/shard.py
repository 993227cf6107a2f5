"""A share of the workers with its own plan. Large clusters are sharded, so that no event touches all updates."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from tacl.core.domain import NEVER
from tacl.core.events import ResizeProposed
from tacl.estimates.modes import Mode
from tacl.planner.horizon import is_brief
from tacl.planner.kernels import search
from tacl.planner.kernels.arrays import DEPARTURE, EPS_S, INF, J_PER_KWH, NONE, Table, tariff_table
from tacl.planner.kernels.costs import ON_TIME_S, epoch_s_of
from tacl.planner.kernels.jit import MODULUS
from tacl.planner.merging import ArrivalGaps
from tacl.planner.observation import ClusterInfo, UpdateInfo
from tacl.planner.options import Options
from tacl.planner.placement.next_legs import LegTimes, NextLeg
from tacl.planner.plan_table import PlanTable
from tacl.planner.prices import ClassPrices

# The annealing moves added by a new request, by a change that the plan did not expect, and by a planned end.
ARRIVAL_MOVES, SURPRISE_MOVES, ROUTINE_MOVES = 1500, 400, 200
# An update shorter than this adds fewer moves in proportion, so a search stays short beside what it plans.
FULL_SEARCH_S = 10.0
# A rise in the plan's lateness adds moves at most this often.
SURPRISE_EVERY_S = 0.5
# Temperatures are shares of a typical update's cost.
START_TEMPERATURE, END_TEMPERATURE = 2e-3, 1e-4
# The temperatures of a reheated search, as shares of the mean penalty at its start and at its end.
REHEAT_START, REHEAT_END = 0.2, 3e-3
# This many shift moves take about as long as one rebuild move.
SHIFTS_PER_MOVE = 8
# The typical price is the mean of this many tariff steps. Free energy still costs a little, to break ties.
PRICE_STEPS, LEAST_PRICE = 168, 1e-6 / J_PER_KWH
# Prices that differ by less than this share are the same price.
SAME_PRICE = 0.01


class PlannedLeg(NamedTuple):
    """A leg of the plan. If `updates` has several ids, they are merged into one run."""

    updates: tuple[str, ...]
    worker_class: str
    power_limit_w: float | None
    start_s: float
    epochs: int
    end_s: float


class Shard:
    def __init__(self, cluster: ClusterInfo, options: Options, gaps: ArrivalGaps, seed: int) -> None:
        self.cluster, self.options = cluster, options
        self.table = PlanTable(list(cluster.workers), tariff_table((0.0,), (0.0,), 0.0), options, gaps)
        self.class_prices = ClassPrices(len(cluster.workers))
        context = self.table.plan.context[0]
        context["random"], context["focus"], context["merging"] = 1 + seed % (MODULUS - 1), NONE, options.merging
        self.price, self.cost, self.move_budget, self.wake_s = LEAST_PRICE, 0.0, 0.0, NEVER
        self._surprised_s = -NEVER
        self._arrived: list[str] = []

    def configure(
        self, cluster: ClusterInfo, capacities: Table, departures: list[tuple[float, int, int]], now_s: float
    ) -> None:
        """Set the workers and prices. A departure is a time, a class's index, and how many workers it loses."""
        tariff = tariff_table(cluster.tariff.starts_s, cluster.tariff.prices, now_s)
        self.cluster, self.price = cluster, max(float(np.abs(tariff["price"][:PRICE_STEPS]).mean()), LEAST_PRICE)
        self.table.plan = self.table.plan._replace(departures=np.array(departures, DEPARTURE))
        self.table.make_room(workers=int(capacities.sum()))
        plan = self.table.plan = self.table.plan._replace(tariff=tariff)
        plan.classes["capacity"], context = capacities, plan.context[0]
        context["overhead_s"], starts_s = cluster.costs.overhead_s, tariff["start_s"]
        context["least_price"], context["most_price"] = tariff["price"].min(), tariff["price"].max()
        context["steps_per_s"] = (len(tariff) - 2) / (starts_s[-1] - starts_s[1]) if len(tariff) > 2 else 0.0
        self.move_budget += ARRIVAL_MOVES

    def put(self, name: str, update: UpdateInfo, now_s: float) -> None:
        """Add or refresh an update, and add the moves that the change warrants to `move_budget`."""
        known = self.table.updates.get(name)
        self.table.put(name, update, self.cluster, self.price, now_s)
        if known is None:
            self.table.plan.context["focus"] = self.table.rows[name][0]
            self._add_moves(update, ARRIVAL_MOVES)
            if update.unknown:
                self._add_surprise_moves(now_s)
            elif update.waiting and not update.epochs_done and not is_brief(update):
                self._arrived.append(name)
        elif known.modes != update.modes and update.modes:
            self._add_moves(update, SURPRISE_MOVES)
        elif known.running and not update.running:
            self._add_moves(known, ROUTINE_MOVES)

    def remove(self, name: str) -> None:
        if (update := self.table.updates[name]).running:
            self._add_moves(update, ROUTINE_MOVES)
        self.table.remove(name)

    def _add_moves(self, update: UpdateInfo, moves: int) -> None:
        if not update.unknown:
            self.move_budget += moves * min(1.0, update.fastest_s / FULL_SEARCH_S)

    def _add_surprise_moves(self, now_s: float) -> None:
        if now_s >= self._surprised_s + SURPRISE_EVERY_S:
            self._surprised_s, self.move_budget = now_s, max(self.move_budget, SURPRISE_MOVES)

    def repair(self, now_s: float, open_s: list[float]) -> None:
        """Make the plan valid at this time, and insert the updates that it lacks.

        `open_s` is the earliest that each class can have a worker for a new leg.
        """
        plan = self.table.plan
        plan.classes["open_s"] = open_s
        context = plan.context[0]
        context["now_s"], context["ramp_s"], penalty = now_s, self.class_prices.ramp_s, context["penalty"]
        plan.classes["price"] = self.price * self.class_prices.watts(now_s)
        self.cost = search.sweep(plan, 0.0, 0, 0)
        if context["penalty"] > 1.01 * penalty + 1e-9:
            self._add_surprise_moves(now_s)
        arrived, self._arrived = [name for name in self._arrived if name in self.table.updates], []
        if arrived and self.options.live:
            for name in arrived:
                row = self.table.rows[name][0]
                arrival_s, due_s = plan.jobs[row]["arrival_s"], plan.jobs[row]["due_s"]
                self.class_prices.note(arrival_s, due_s - arrival_s, *self.table.demand_of(row))
            self.class_prices.learn(plan.classes["capacity"])

    def anneal(self, stages: Iterable[tuple[float, int]], *, reheat: bool) -> None:
        """Cool geometrically, and keep the best plan seen.

        Each stage is its position in the cooling schedule, from 0 to 1, and its number of moves. With `reheat`, the
        search starts hot enough to forget the present plan.
        """
        plan = self.table.plan
        context, used = plan.context[0], plan.jobs["used"]
        if not context["leader_count"]:
            return
        mean_cost = float(plan.jobs["least_cost"][used].mean())
        hot = START_TEMPERATURE * mean_cost
        if reheat:
            hot = max(10 * hot, REHEAT_START * context["penalty"] / context["leader_count"])
        state = [plan.jobs.view(np.uint8), plan.legs.view(np.uint8)]
        self.cost = search.sweep(plan, 0.0, 0, 0)
        least, best = self.cost, [part.copy() for part in state]
        for share, moves in stages:
            cold = max(
                END_TEMPERATURE * mean_cost,
                REHEAT_END * context["penalty"] / context["leader_count"] if reheat else 0.0,
            )
            shifting = 0.9 if not self.options.legs else 0.3 if context["penalty"] > 0 else 0.05
            shifts, rebuilds = int(SHIFTS_PER_MOVE * shifting * moves), int((1 - shifting) * moves) + 1
            self.cost = search.sweep(plan, hot * (cold / hot) ** share, shifts, rebuilds)
            if self.cost < least:
                least, best = self.cost, [part.copy() for part in state]
        if self.cost > least:
            for part, saved in zip(state, best, strict=True):
                part[:] = saved
            self.cost = search.sweep(plan, 0.0, 0, 0)

    def due(self, queued_on: Collection[str]) -> tuple[list[ResizeProposed], list[NextLeg]]:
        """The changes to running legs that are due, and the next legs that are due or planned on `queued_on` classes.

        The plan assumes that each change is made, until it next observes the update.
        """
        plan = self.table.plan
        jobs, rows = plan.jobs, np.empty(len(plan.jobs), np.int64)
        rows = rows[: search.list_due(plan, rows)]
        self.wake_s = float(plan.context[0]["wake_s"])
        if not len(rows) and not queued_on:
            return [], []
        running = jobs["running_class"][rows] != NONE
        resizes, rows = [self._resize(row) for row in rows[running].tolist()], rows[~running]
        slots = np.zeros(len(jobs), np.int64)
        if queued_on:
            slots = (plan.legs["stays"][:, 0] & (jobs["leg_count"] > 0)).astype(np.int64)
            classes = plan.legs["worker_class"][np.arange(len(jobs)), slots]
            listed = np.array([name in queued_on for name in self.table.class_names])[classes]
            free = jobs["used"] & (jobs["before"] == NONE) & (jobs["startable"] | (jobs["running_class"] != NONE))
            rows = np.union1d(rows, np.flatnonzero(free & listed & (jobs["leg_count"] > slots)))
        return resizes, self._next_legs(rows, slots[rows]) if len(rows) else []

    def _next_legs(self, rows: Table, slots: Table) -> list[NextLeg]:
        table, plan = self.table, self.table.plan
        jobs, legs, now_s = plan.jobs[rows], plan.legs[rows, slots], plan.context[0]["now_s"]
        starts_s, prices = plan.tariff["start_s"], plan.tariff["price"]
        then, now = (
            prices[np.maximum(np.searchsorted(starts_s, at_s, "right") - 1, 0)] for at_s in (legs["start_s"], now_s)
        )
        rises_s = starts_s[(starts_s > now_s) & (prices > now + SAME_PRICE * abs(now))]
        later = (jobs["merge_saving"] > 0) | (now > then + SAME_PRICE * np.abs(then))
        gang_ready_s = np.where(jobs["gang_class"] == legs["worker_class"], jobs["gang_ready_s"], now_s)
        opens_s = np.maximum(plan.classes["open_s"][legs["worker_class"]], np.maximum(gang_ready_s, now_s))
        due = (legs["start_s"] <= opens_s + EPS_S) & (legs["not_before_s"] <= now_s + EPS_S)
        next_legs = []
        for row, leg, own, is_due, on_purpose in zip(
            rows.tolist(),
            legs[["worker_class", "level", "epochs", "start_s", "end_s"]].tolist(),
            jobs[["slack_s", "penalty", "joined_samples", "running_class", "after"]].tolist(),
            due.tolist(),
            (~due & (later | (legs["not_before_s"] > now_s))).tolist(),
            strict=True,
        ):
            (number, level, epochs, start_s, end_s), (slack_s, penalty, joined_samples, running_class, after) = leg, own
            name, key = table.names[row], (table.class_names[number], table.limits[number][level])
            update = table.updates[name]
            mode = next(mode for mode in update.modes if mode[:2] == key)
            next_legs.append(
                NextLeg(
                    name,
                    update,
                    mode,
                    until_epoch=update.epochs_done + epochs,
                    merge=() if after == NONE else table.merged_into(row),
                    more_samples=joined_samples,
                    start_s=start_s,
                    takes_s=end_s - start_s,
                    slack_s=slack_s,
                    price_rise_s=float(rises_s[0]) if len(rises_s) else INF,
                    due=is_due,
                    late=penalty > 0,
                    on_purpose=on_purpose,
                    moving=running_class != NONE,
                )
            )
        return next_legs

    def begin(self, next_leg: NextLeg, mode: Mode) -> int:
        """Record that an update starts now, and return the epoch that its leg ends with.

        If `mode` is not the planned one, the leg runs all the remaining epochs.
        """
        plan, row = self.table.plan, self.table.rows[next_leg.name][0]
        job, leg = plan.jobs[row], plan.legs[row, 0]
        if mode != next_leg.mode:
            (leg["worker_class"], leg["level"]), leg["epochs"] = self.table.place_of(mode), job["left"]
            job["leg_count"] = 1
        search.begin(plan.context, plan.jobs, plan.modes, plan.legs, row)
        return int(job["until_epoch"])

    def leg_times(self, name: str) -> LegTimes:
        """The planned times of an update's running leg."""
        plan, row = self.table.plan, self.table.rows[name][0]
        job, leg = plan.jobs[row], plan.legs[row, 0]
        end_s = leg["end_s"] if job["leg_count"] and leg["stays"] else job["ready_s"]
        return LegTimes(float(job["ready_s"]), float(end_s), float(job["slack_s"]), bool(job["movable"]))

    def pause(self, name: str) -> ResizeProposed:
        """End a running leg after its current epoch."""
        plan, row = self.table.plan, self.table.rows[name][0]
        plan.jobs[row]["must_pause"], plan.legs[row, 0]["stays"] = True, False
        return self._resize(row)

    def delay(self, name: str, worker_class: str, until_s: float) -> bool:
        """Set when a waiting update's workers can all be free. Returns whether that time has changed much."""
        job = self.table.plan.jobs[self.table.rows[name][0]]
        now_s, number = self.table.plan.context[0]["now_s"], self.table.class_names.index(worker_class)
        before_s = max(job["gang_ready_s"], now_s) if job["gang_class"] == number else now_s
        job["gang_class"], job["gang_ready_s"] = number, until_s if until_s > now_s else -INF
        return bool(abs(max(until_s, now_s) - before_s) > 0.1 * (max(until_s, before_s) - now_s) + 1.0)

    def _resize(self, row: int) -> ResizeProposed:
        plan = self.table.plan
        job, leg = plan.jobs[row], plan.legs[row, 0]
        stays = job.leg_count > 0 and leg.stays
        job.until_epoch = job.boundary_epoch + (leg.epochs if stays else 0)
        if stays and leg.level != job.running_level:
            job.running_level, job.switched = leg.level, True
            job.epoch_s = epoch_s_of(job, plan.modes[row, leg.worker_class, leg.level])
        limit = self.table.limits[job.running_class][job.running_level]
        return ResizeProposed(self.table.names[row], int(job.until_epoch), limit)

    def forecast(self, name: str) -> tuple[float, float, str] | None:
        plan, row = self.table.plan, self.table.leader(name)
        job, leg = plan.jobs[row], plan.legs[row, 0]
        if job.end_s == NEVER or not (job.leg_count or job.running_class != NONE):
            return None
        if job.running_class != NONE:
            return float(plan.context[0].now_s), float(job.end_s), self.table.class_names[job.running_class]
        return float(leg.start_s), float(job.end_s), self.table.class_names[leg.worker_class]

    def legs_of(self, leader: int) -> list[PlannedLeg]:
        table, plan = self.table, self.table.plan
        names = tuple(dict.fromkeys(table.names[row] for row in (leader, *table.followers(leader))))
        return [
            PlannedLeg(
                names,
                table.class_names[leg.worker_class],
                table.limits[leg.worker_class][leg.level],
                float(leg.start_s),
                int(leg.epochs),
                float(leg.end_s),
            )
            for leg in plan.legs[leader, : plan.jobs[leader].leg_count]
            if not leg.stays
        ]

    def leaders(self) -> list[int]:
        plan = self.table.plan
        return list(plan.leaders[: plan.context[0].leader_count].tolist())

    def late(self) -> list[str]:
        """The updates that are planned to end after a bound."""
        jobs = self.table.plan.jobs
        leaders = np.flatnonzero(jobs["used"] & (jobs["penalty"] > 0)).tolist()
        return [
            self.table.names[row]
            for leader in leaders
            for row in (leader, *self.table.followers(leader))
            if jobs[leader].end_s > jobs[row].due_s + ON_TIME_S
            and self.table.updates[self.table.names[row]].bounds[0].due_s < NEVER
        ]
