"""A cell's updates by name, and how each is written into the kernels' arrays."""

from itertools import pairwise

import numpy as np

from tacl.estimates.modes import Mode
from tacl.planner import terms
from tacl.planner.changes import Job, Running, Setting
from tacl.planner.kernels.tables import DEPARTURE, INF, JOB, NONE, WORKER, Plan, Row, Table, allocate
from tacl.planner.terms import Gaps, Options

SHORTEST_EPOCH_S = 1e-9
BLANK = np.zeros(1, JOB)[0]


class Roster:
    """An update has one row for each of its requests. Only a started update has several."""

    def __init__(self, class_names: list[str], tariff: Table, options: Options, gaps: Gaps) -> None:
        self.options, self.gaps = options, gaps
        self.class_names = class_names
        self._class_index = {name: index for index, name in enumerate(class_names)}
        # A class's power limits, by level.
        self.limits: list[list[float | None]] = [[] for _ in class_names]
        self.plan: Plan = allocate(0, len(class_names), 1, 0, tariff, np.zeros(0, DEPARTURE))
        self.jobs: dict[str, Job] = {}
        self.rows: dict[str, list[int]] = {}
        self.names: dict[int, str] = {}
        # The setting that each update's terms were worked out for.
        self._settings: dict[str, Setting] = {}
        self._free_rows: list[int] = []

    def make_room(self, *, rows: int = 0, levels: int = 0, workers: int = 0) -> None:
        old = self.plan
        had_rows, classes, had_levels = old.modes.shape
        workers = max(workers, len(old.tracks) - had_rows)
        new = allocate(max(rows, had_rows), classes, max(levels, had_levels), workers, old.tariff, old.departures)
        new.context[:], new.classes[:] = old.context, old.classes
        new.jobs[:had_rows], new.legs[:had_rows], new.modes[:had_rows, :, :had_levels] = old.jobs, old.legs, old.modes
        self.plan, self._free_rows = new, [*range(len(new.jobs) - 1, had_rows - 1, -1), *self._free_rows]

    def put(self, name: str, job: Job, setting: Setting, price: float, now_s: float) -> None:
        """Add or refresh an update. `price` is the usual size of the price per joule. Its planned legs are kept."""
        rows, known = self.rows.setdefault(name, []), self.jobs.get(name)
        while len(rows) < len(job.bounds):
            rows.append(self._new_row(name))
        self.jobs[name] = job
        renewed = known is None or known.modes != job.modes or self._settings[name] is not setting
        if known is None or renewed or known.all_samples != job.all_samples or job.seat or known.seat:
            self._put_modes(rows[0], job, setting)
        held = self.place_of(job.running.mode) if job.running else (NONE, NONE)
        entry = self.plan.jobs[rows[0]]
        if known and not job.sealed and entry["sealed"]:  # The start that was proposed has not happened.
            self.plan.jobs["sealed"][self.followers(rows[0])] = False
        if known is None or renewed or known.bounds != job.bounds:
            self._put_terms(rows, job, setting, price)
            self._settings[name] = setting
        movable = job.movable and self.options.legs and not job.unknown
        movable = movable and (job.running is None or job.running.mode in job.modes)
        entry["epochs_done"], entry["startable"], entry["sealed"] = job.epochs_done, job.waiting, job.sealed
        if job.running and entry["held_class"] == NONE and entry["leg_count"]:
            # It has begun ahead of the plan. Were its first leg left for later, it would be paused at once.
            first = self.plan.legs[rows[0], 0]
            first["stays"] = (first["worker_class"], first["level"]) == held
        entry["movable"], (entry["held_class"], entry["held_level"]) = movable, held
        if job.sealed:
            entry["joined"] = False
        if job.running:
            boundary_epoch = job.epochs_done + 1 if movable else job.running.until_epoch
            self._put_running(entry, job.running, boundary_epoch, job, now_s)
            entry["held_parts"] = self._parts(job, job.running.mode, setting)
        else:
            entry["switched"] = entry["must_pause"] = False
        if not job.waiting:
            entry["gather_s"] = -INF

    def _put_terms(self, rows: list[int], job: Job, setting: Setting, price: float) -> None:
        # Rent counts as the energy that costs as much.
        rates = [(mode, terms.rates(job, mode, setting)) for mode in job.modes]
        joules = [(abs(own.watts) + own.rent / price) * mode.run_s(job.epochs, resumed=False) for mode, own in rates]
        least_j, most_j = max(min(joules, default=0.0), 1e-6), max(max(joules, default=0.0), 1e-6)
        # The leader comes last, since what follows is its alone.
        for row, bound in zip(rows[::-1], job.bounds[::-1], strict=True):
            late = terms.lateness(bound, setting.costs, self.options, fastest_s=job.fastest_s, dearest=price * most_j)
            entry = self.plan.jobs[row]
            entry["due_s"], entry["miss"], entry["per_s"], entry["eta"], entry["scale_s"] = late
            entry["arrival_s"], entry["epochs"] = bound.arrival_s, job.epochs
            if row != rows[0]:
                entry["sealed"] = entry["joined"] = True
        entry["samples"], entry["worth"] = job.samples, price * least_j
        entry["leg_fee"] = price * least_j * terms.LEG_SHARE
        if job.unknown:
            entry["haste"] = max(late.per_s, 1e3 * price * terms.HASTE_W)
        else:
            entry["haste"] = price * terms.HASTE_W if least_j < terms.TRIVIAL_J and self.options.live else 0.0
        if self.options.merging and self.options.live and not job.sealed:
            hope = self.gaps.hope(job, late.due_s - bound.arrival_s)
            entry["merge_saving"] = price * hope.saving_j
            entry["merge_odds"], entry["gap_s"], entry["longest_gap_s"] = hope[1:]

    def _put_modes(self, row: int, job: Job, setting: Setting) -> None:
        places = [self.place_of(mode) for mode in job.modes]
        table, running = self.plan.modes[row], job.running
        table["usable"] = False
        for place, mode in zip(places, job.modes, strict=True):
            speed = 1.0
            if running and mode.worker_class == running.mode.worker_class:
                if job.seat and job.seat.has_company and mode != running.mode:
                    continue  # Packed legs share one power limit.
                speed = running.speed
            own = terms.rates(job, mode, setting)
            times = max(mode.epoch_s / speed, SHORTEST_EPOCH_S), mode.sample_s, mode.max_samples - job.all_samples
            margin = terms.MARGIN_SIGMAS * mode.scatter, mode.risk_s + own.risk_s
            costs = own.rent * speed, own.fee
            parts = self._parts(job, mode, setting)
            table[place] = (*times, own.watts * speed, mode.startup_s, mode.handover_s, *margin, *costs, parts, True)

    def _parts(self, job: Job, mode: Mode, setting: Setting) -> int:
        """A leg that its company slows takes that much less. One wider than this cell is planned as wide as it."""
        share = terms.share(mode, setting.groups[mode.worker_class].example) * job.width
        if job.running and mode.worker_class == job.running.mode.worker_class:
            share *= job.running.speed
        capacity = max(int(self.plan.classes["capacity"][self._class_index[mode.worker_class]]), 1)
        return max(int(WORKER * min(share, capacity)), 1)

    def _put_running(self, entry: Row, running: Running, boundary_epoch: int, job: Job, now_s: float) -> None:
        """`boundary_epoch` is the first after which it could stop."""
        mode, until_epoch, boundary_s, speed = running
        boundary_s += (boundary_epoch - job.epochs_done - 1) * mode.epoch_s / speed
        # After a change of limit the epoch under way still runs at the old one, which only the planner remembers.
        if not (entry["switched"] and entry["boundary_epoch"] == boundary_epoch):
            entry["boundary_epoch"], entry["boundary_s"], entry["switched"] = boundary_epoch, boundary_s, False
        entry["until_epoch"], entry["epoch_s"] = until_epoch, max(mode.epoch_s / speed, SHORTEST_EPOCH_S)
        entry["pad"], entry["seen_s"] = terms.MARGIN_SIGMAS * mode.scatter, now_s

    def place_of(self, mode: Mode) -> tuple[int, int]:
        """A mode's class and level."""
        worker_class = self._class_index[mode.worker_class]
        limits = self.limits[worker_class]
        if mode.power_limit_w not in limits:
            limits.append(mode.power_limit_w)
            if len(limits) > self.plan.modes.shape[2]:
                self.make_room(levels=len(limits))
        return worker_class, limits.index(mode.power_limit_w)

    def _new_row(self, name: str) -> int:
        if not self._free_rows:
            self.make_room(rows=max(16, 2 * len(self.plan.jobs)))
        row = self._free_rows.pop()
        self.plan.jobs[row] = BLANK
        entry = self.plan.jobs[row]
        entry["used"], entry["before"], entry["after"], entry["held_class"] = True, NONE, NONE, NONE
        entry["gather_s"] = -INF
        self.names[row] = name
        return row

    def remove(self, name: str) -> None:
        jobs, context = self.plan.jobs, self.plan.context[0]
        del self.jobs[name], self._settings[name]
        for row in self.rows.pop(name):
            entry = jobs[row]
            before, after, entry["used"] = entry["before"], entry["after"], False
            if before != NONE:
                jobs[before]["after"] = after
            if after != NONE:
                jobs[after]["before"] = before
                jobs[after]["like_before"] &= entry["like_before"]
            if context["focus"] == row:
                context["focus"] = NONE
            del self.names[row]
            self._free_rows.append(row)

    def chain(self, lane: list[str]) -> None:
        """Link the rows of these updates in this order."""
        jobs, rows = self.plan.jobs, [row for name in lane for row in self.rows[name]]
        if len(rows) > 1:
            jobs["before"][rows], jobs["after"][rows] = [NONE, *rows[:-1]], [*rows[1:], NONE]
            alike = [self.jobs[one].recipe == self.jobs[other].recipe for one, other in pairwise(lane)]
            jobs["like_before"][[self.rows[name][0] for name in lane]] = [False, *alike]

    def followers(self, leader: int) -> list[int]:
        """The rows that have joined a leader."""
        jobs, rows = self.plan.jobs, [leader]
        while (row := int(jobs[rows[-1]]["after"])) != NONE and jobs[row]["joined"]:
            rows.append(row)
        return rows[1:]

    def merged_into(self, leader: int) -> tuple[str, ...]:
        """The other updates that a leader's first leg serves."""
        return tuple(self.names[row] for row in self.followers(leader) if self.names[row] != self.names[leader])

    def leader(self, name: str) -> int:
        """The row whose legs serve an update."""
        jobs, row = self.plan.jobs, self.rows[name][0]
        while jobs[row]["joined"]:
            row = int(jobs[row]["before"])
        return row

    def demand_of(self, row: int) -> tuple[Table, Table]:
        """The seconds of one worker that a request adds to the plan, and their watts, by class and level."""
        entry, modes = self.plan.jobs[row], self.plan.modes[row]
        takes_s = entry["epochs"] * (modes["sample_s"] * entry["samples"] if entry["joined"] else modes["epoch_s"])
        shares = np.maximum(modes["parts"], 1) / WORKER
        return np.where(modes["usable"], takes_s * shares, INF), np.abs(modes["watts"]) / shares
