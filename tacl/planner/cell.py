"""A share of the pool with its own plan. Large pools are cut into cells, so that no event works on all updates."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from tacl.core.domain import NEVER
from tacl.core.events import ResizeProposed
from tacl.estimates.modes import Mode
from tacl.planner.changes import Job, Setting
from tacl.planner.horizon import is_brief
from tacl.planner.kernels import search
from tacl.planner.kernels.costs import ON_TIME_S, epoch_s_of
from tacl.planner.kernels.jit import MODULUS
from tacl.planner.kernels.tables import DEPARTURE, EPS_S, INF, J_PER_KWH, NONE, Table, tariff_table
from tacl.planner.placement.wants import Prospect, Want
from tacl.planner.prices import Demand
from tacl.planner.roster import Roster
from tacl.planner.terms import Gaps, Options

# Moves that a change earns: a new request; news that the plan did not expect; a worker that came free as planned.
ARRIVAL_MOVES, SURPRISE_MOVES, ROUTINE_MOVES = 1500, 400, 200
# An update that runs for less than this earns that much less, so a search is always short beside what it plans.
FULL_STAKE_S = 10.0
# A plan that has grown later earns moves at most this often.
SURPRISE_EVERY_S = 0.5
# Temperatures are shares of a typical update's cost.
WARM, COLD = 2e-3, 1e-4
# When a plan is melted: shares of the mean penalty, at first and as it is by then.
MELTED, SET = 0.2, 3e-3
# A shift takes about this much less time than a rebuild.
SHIFTS_PER_MOVE = 8
# The usual price is the mean over so many steps of the tariff. Free energy still counts a little, to break ties.
PRICE_STEPS, LEAST_PRICE = 168, 1e-6 / J_PER_KWH
# Prices that differ by less than this share are the same price.
SAME_PRICE = 0.01


class PlannedLeg(NamedTuple):
    """`updates` are merged into one."""

    updates: tuple[str, ...]
    worker_class: str
    power_limit_w: float | None
    start_s: float
    epochs: int
    end_s: float


class Cell:
    def __init__(self, setting: Setting, options: Options, gaps: Gaps, seed: int) -> None:
        self.setting, self.options = setting, options
        self.roster = Roster(list(setting.workers), tariff_table((0.0,), (0.0,), 0.0), options, gaps)
        self.demand = Demand(len(setting.workers))
        context = self.roster.plan.context[0]
        context["random"], context["focus"], context["merging"] = 1 + seed % (MODULUS - 1), NONE, options.merging
        self.price, self.cost, self.owed_moves, self.wake_s = LEAST_PRICE, 0.0, 0.0, NEVER
        self._surprised_s = -NEVER
        self._arrived: list[str] = []

    def configure(
        self, setting: Setting, capacities: Table, departures: list[tuple[float, int, int]], now_s: float
    ) -> None:
        """A departure is a time, a class's number, and how many workers it loses."""
        tariff = tariff_table(setting.tariff.starts_s, setting.tariff.prices, now_s)
        self.setting, self.price = setting, max(float(np.abs(tariff["price"][:PRICE_STEPS]).mean()), LEAST_PRICE)
        self.roster.plan = self.roster.plan._replace(departures=np.array(departures, DEPARTURE))
        self.roster.make_room(workers=int(capacities.sum()))
        plan = self.roster.plan = self.roster.plan._replace(tariff=tariff)
        plan.classes["capacity"], context = capacities, plan.context[0]
        context["overhead_s"], starts_s = setting.costs.overhead_s, tariff["start_s"]
        context["steps_per_s"] = (len(tariff) - 2) / (starts_s[-1] - starts_s[1]) if len(tariff) > 2 else 0.0
        self.owed_moves += ARRIVAL_MOVES

    def put(self, name: str, job: Job, now_s: float) -> None:
        known = self.roster.jobs.get(name)
        self.roster.put(name, job, self.setting, self.price, now_s)
        if known is None:
            self.roster.plan.context["focus"] = self.roster.rows[name][0]
            self._earn(job, ARRIVAL_MOVES)
            if job.unknown:
                self._surprise(now_s)
            elif job.waiting and not job.epochs_done and not is_brief(job):
                self._arrived.append(name)
        elif known.modes != job.modes and job.modes:
            self._earn(job, SURPRISE_MOVES)
        elif known.running and not job.running:
            self._earn(known, ROUTINE_MOVES)

    def remove(self, name: str) -> None:
        if (job := self.roster.jobs[name]).running:
            self._earn(job, ROUTINE_MOVES)
        self.roster.remove(name)

    def _earn(self, job: Job, moves: int) -> None:
        if not job.unknown:
            self.owed_moves += moves * min(1.0, job.fastest_s / FULL_STAKE_S)

    def _surprise(self, now_s: float) -> None:
        if now_s >= self._surprised_s + SURPRISE_EVERY_S:
            self._surprised_s, self.owed_moves = now_s, max(self.owed_moves, SURPRISE_MOVES)

    def settle(self, now_s: float, open_s: list[float]) -> None:
        """Carry the plan over to this time, and insert the updates that it lacks.

        `open_s` is the earliest that each class can have a worker for a new leg.
        """
        plan = self.roster.plan
        plan.classes["open_s"] = open_s
        context = plan.context[0]
        context["now_s"], context["ramp_s"], penalty = now_s, self.demand.ramp_s, context["penalty"]
        plan.classes["price"] = self.price * self.demand.watts(now_s)
        self.cost = search.sweep(plan, 0.0, 0, 0)
        if context["penalty"] > 1.01 * penalty + 1e-9:
            self._surprise(now_s)
        arrived, self._arrived = [name for name in self._arrived if name in self.roster.jobs], []
        if arrived and self.options.live:
            for name in arrived:
                row = self.roster.rows[name][0]
                arrival_s, due_s = plan.jobs[row]["arrival_s"], plan.jobs[row]["due_s"]
                self.demand.note(arrival_s, due_s - arrival_s, *self.roster.demand_of(row))
            self.demand.learn(plan.classes["capacity"])

    def anneal(self, stages: Iterable[tuple[float, int]], *, melt: bool) -> None:
        """Cool geometrically, and keep the best plan seen. A stage is the share of the way down, and its moves.

        To `melt` is to start hot enough to forget the present plan.
        """
        plan = self.roster.plan
        context, used = plan.context[0], plan.jobs["used"]
        if not context["leader_count"]:
            return
        worth = float(plan.jobs["worth"][used].mean())
        hot = WARM * worth
        if melt:
            hot = max(10 * hot, MELTED * context["penalty"] / context["leader_count"])
        state = [plan.jobs.view(np.uint8), plan.legs.view(np.uint8)]
        self.cost = search.sweep(plan, 0.0, 0, 0)
        least, best = self.cost, [part.copy() for part in state]
        for share, moves in stages:
            cold = max(COLD * worth, SET * context["penalty"] / context["leader_count"] if melt else 0.0)
            shifting = 0.9 if not self.options.legs else 0.3 if context["penalty"] > 0 else 0.05
            shifts, rebuilds = int(SHIFTS_PER_MOVE * shifting * moves), int((1 - shifting) * moves) + 1
            self.cost = search.sweep(plan, hot * (cold / hot) ** share, shifts, rebuilds)
            if self.cost < least:
                least, best = self.cost, [part.copy() for part in state]
        if self.cost > least:
            for part, saved in zip(state, best, strict=True):
                part[:] = saved
            self.cost = search.sweep(plan, 0.0, 0, 0)

    def due(self, queued_on: Collection[str]) -> tuple[list[ResizeProposed], list[Want]]:
        """The changes to running legs that are due, and the next legs that are due or planned for these classes.

        The plan takes each change for granted, until it hears of the update again.
        """
        plan = self.roster.plan
        jobs, rows = plan.jobs, np.empty(len(plan.jobs), np.int64)
        rows = rows[: search.list_due(plan, rows)]
        self.wake_s = float(plan.context[0]["wake_s"])
        if not len(rows) and not queued_on:
            return [], []
        running = jobs["held_class"][rows] != NONE
        resizes, rows = [self._resize(row) for row in rows[running].tolist()], rows[~running]
        slots = np.zeros(len(jobs), np.int64)
        if queued_on:
            slots = (plan.legs["stays"][:, 0] & (jobs["leg_count"] > 0)).astype(np.int64)
            classes = plan.legs["worker_class"][np.arange(len(jobs)), slots]
            listed = np.array([name in queued_on for name in self.roster.class_names])[classes]
            free = jobs["used"] & (jobs["before"] == NONE) & (jobs["startable"] | (jobs["held_class"] != NONE))
            rows = np.union1d(rows, np.flatnonzero(free & listed & (jobs["leg_count"] > slots)))
        return resizes, self._wants(rows, slots[rows]) if len(rows) else []

    def _wants(self, rows: Table, slots: Table) -> list[Want]:
        roster, plan = self.roster, self.roster.plan
        jobs, legs, now_s = plan.jobs[rows], plan.legs[rows, slots], plan.context[0]["now_s"]
        starts_s, prices = plan.tariff["start_s"], plan.tariff["price"]
        then, now = (
            prices[np.maximum(np.searchsorted(starts_s, at_s, "right") - 1, 0)] for at_s in (legs["start_s"], now_s)
        )
        dearer = starts_s[(starts_s > now_s) & (prices > now + SAME_PRICE * abs(now))]
        later = (jobs["merge_saving"] > 0) | (now > then + SAME_PRICE * np.abs(then))
        gather_s = np.where(jobs["gather_class"] == legs["worker_class"], jobs["gather_s"], now_s)
        opens_s = np.maximum(plan.classes["open_s"][legs["worker_class"]], np.maximum(gather_s, now_s))
        due = (legs["start_s"] <= opens_s + EPS_S) & (legs["floor_s"] <= now_s + EPS_S)
        wants = []
        for row, leg, own, is_due, on_purpose in zip(
            rows.tolist(),
            legs[["worker_class", "level", "epochs", "start_s", "end_s"]].tolist(),
            jobs[["slack_s", "penalty", "joined_samples", "held_class", "after"]].tolist(),
            due.tolist(),
            (~due & (later | (legs["floor_s"] > now_s))).tolist(),
            strict=True,
        ):
            (number, level, epochs, start_s, end_s), (slack_s, penalty, joined_samples, held_class, after) = leg, own
            name, way = roster.names[row], (roster.class_names[number], roster.limits[number][level])
            job = roster.jobs[name]
            mode = next(mode for mode in job.modes if mode[:2] == way)
            wants.append(
                Want(
                    name,
                    job,
                    mode,
                    until_epoch=job.epochs_done + epochs,
                    merge=() if after == NONE else roster.merged_into(row),
                    more_samples=joined_samples,
                    start_s=start_s,
                    takes_s=end_s - start_s,
                    slack_s=slack_s,
                    dearer_s=float(dearer[0]) if len(dearer) else INF,
                    due=is_due,
                    late=penalty > 0,
                    on_purpose=on_purpose,
                    moving=held_class != NONE,
                )
            )
        return wants

    def begin(self, want: Want, mode: Mode) -> int:
        """Take an update as started now, and return the epoch that its leg ends with.

        In another way than was planned, the leg has all its epochs.
        """
        plan, row = self.roster.plan, self.roster.rows[want.name][0]
        job, leg = plan.jobs[row], plan.legs[row, 0]
        if mode != want.mode:
            (leg["worker_class"], leg["level"]), leg["epochs"] = self.roster.place_of(mode), job["left"]
            job["leg_count"] = 1
        search.begin(plan.context, plan.jobs, plan.modes, plan.legs, row)
        return int(job["until_epoch"])

    def prospect(self, name: str) -> Prospect:
        """That of a running leg."""
        plan, row = self.roster.plan, self.roster.rows[name][0]
        job, leg = plan.jobs[row], plan.legs[row, 0]
        end_s = leg["end_s"] if job["leg_count"] and leg["stays"] else job["ready_s"]
        return Prospect(float(job["ready_s"]), float(end_s), float(job["slack_s"]), bool(job["movable"]))

    def pause(self, name: str) -> ResizeProposed:
        """End a running leg with the epoch under way."""
        plan, row = self.roster.plan, self.roster.rows[name][0]
        plan.jobs[row]["must_pause"], plan.legs[row, 0]["stays"] = True, False
        return self._resize(row)

    def delay(self, name: str, worker_class: str, until_s: float) -> bool:
        """Say when a waiting update's workers can be together. Returns whether that is news."""
        job = self.roster.plan.jobs[self.roster.rows[name][0]]
        now_s, number = self.roster.plan.context[0]["now_s"], self.roster.class_names.index(worker_class)
        before_s = max(job["gather_s"], now_s) if job["gather_class"] == number else now_s
        job["gather_class"], job["gather_s"] = number, until_s if until_s > now_s else -INF
        return bool(abs(max(until_s, now_s) - before_s) > 0.1 * (max(until_s, before_s) - now_s) + 1.0)

    def _resize(self, row: int) -> ResizeProposed:
        plan = self.roster.plan
        job, leg = plan.jobs[row], plan.legs[row, 0]
        stays = job.leg_count > 0 and leg.stays
        job.until_epoch = job.boundary_epoch + (leg.epochs if stays else 0)
        if stays and leg.level != job.held_level:
            job.held_level, job.switched = leg.level, True
            job.epoch_s = epoch_s_of(job, plan.modes[row, leg.worker_class, leg.level])
        limit = self.roster.limits[job.held_class][job.held_level]
        return ResizeProposed(self.roster.names[row], int(job.until_epoch), limit)

    def forecast(self, name: str) -> tuple[float, float, str] | None:
        plan, row = self.roster.plan, self.roster.leader(name)
        job, leg = plan.jobs[row], plan.legs[row, 0]
        if job.end_s == NEVER or not (job.leg_count or job.held_class != NONE):
            return None
        if job.held_class != NONE:
            return float(plan.context[0].now_s), float(job.end_s), self.roster.class_names[job.held_class]
        return float(leg.start_s), float(job.end_s), self.roster.class_names[leg.worker_class]

    def legs_of(self, leader: int) -> list[PlannedLeg]:
        roster, plan = self.roster, self.roster.plan
        names = tuple(dict.fromkeys(roster.names[row] for row in (leader, *roster.followers(leader))))
        return [
            PlannedLeg(
                names,
                roster.class_names[leg.worker_class],
                roster.limits[leg.worker_class][leg.level],
                float(leg.start_s),
                int(leg.epochs),
                float(leg.end_s),
            )
            for leg in plan.legs[leader, : plan.jobs[leader].leg_count]
            if not leg.stays
        ]

    def leaders(self) -> list[int]:
        plan = self.roster.plan
        return list(plan.leaders[: plan.context[0].leader_count].tolist())

    def late(self) -> list[str]:
        jobs = self.roster.plan.jobs
        leaders = np.flatnonzero(jobs["used"] & (jobs["penalty"] > 0)).tolist()
        return [
            self.roster.names[row]
            for leader in leaders
            for row in (leader, *self.roster.followers(leader))
            if jobs[leader].end_s > jobs[row].due_s + ON_TIME_S
            and self.roster.jobs[self.roster.names[row]].bounds[0].due_s < NEVER
        ]
