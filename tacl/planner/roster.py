"""A cell's updates by name, and how each is written into the kernels' arrays."""

from itertools import pairwise

import numpy as np

from tacl.machine.outlook import Mode
from tacl.planner import terms
from tacl.planner.changes import Job, Setting
from tacl.planner.tables import INF, NONE, Plan, Row, Table, allocate
from tacl.planner.terms import Gaps, Options

SHORTEST_EPOCH_S = 1e-9


class Roster:
    """An update has one row for each of its requests. Only a started update has several."""

    def __init__(self, class_names: list[str], tariff: Table, options: Options, gaps: Gaps) -> None:
        self.options, self.gaps = options, gaps
        self.class_names = class_names
        self._class_index = {name: index for index, name in enumerate(class_names)}
        # A class's power limits, by level.
        self.limits: list[list[float | None]] = [[] for _ in class_names]
        self.plan: Plan = allocate(0, len(class_names), 1, 0, tariff)
        self.jobs: dict[str, Job] = {}
        self.rows: dict[str, list[int]] = {}
        self.names: dict[int, str] = {}
        self._free_rows: list[int] = []

    def make_room(self, *, rows: int = 0, levels: int = 0, workers: int = 0) -> None:
        old = self.plan
        had_rows, classes, had_levels = old.modes.shape
        workers = max(workers, len(old.tracks) - had_rows)
        new = allocate(max(rows, had_rows), classes, max(levels, had_levels), workers, old.tariff)
        new.context[:], new.classes[:] = old.context, old.classes
        new.jobs[:had_rows], new.legs[:had_rows], new.modes[:had_rows, :, :had_levels] = old.jobs, old.legs, old.modes
        self.plan, self._free_rows = new, [*range(len(new.jobs) - 1, had_rows - 1, -1), *self._free_rows]

    def put(self, name: str, job: Job, setting: Setting, price: float) -> None:
        """Add or refresh an update. `price` is the usual size of the price per joule. Its planned legs are kept."""
        rows = self.rows.setdefault(name, [])
        while len(rows) < len(job.bounds):
            rows.append(self._new_row(name))
        news = name not in self.jobs or self.jobs[name].modes != job.modes
        self.jobs[name] = job
        if news:
            self._put_modes(rows[0], job)
        held = self.place_of(job.running.mode) if job.running else (NONE, NONE)
        runs_s = [job.epochs * mode.epoch_s + mode.startup_s for mode in job.modes]
        joules = [max(abs(mode.watts) * run_s, 1e-6) for mode, run_s in zip(job.modes, runs_s, strict=True)] or [1e-6]
        for row, bound in zip(rows, job.bounds, strict=True):
            late = terms.lateness(
                bound, setting.costs, self.options, fastest_s=min(runs_s, default=0.0), dearest=price * max(joules)
            )
            entry = self.plan.jobs[row]
            entry["due_s"], entry["miss"], entry["per_s"], entry["eta"], entry["scale_s"] = late
            entry["arrival_s"], entry["sealed"], entry["epochs"] = bound.arrival_s, job.sealed, job.epochs
            if job.sealed:
                entry["joined"] = row != rows[0]
        entry = self.plan.jobs[rows[0]]
        if entry["held_class"] != NONE and not job.sealed:  # The start that was proposed has not happened.
            for row in self.followers(rows[0]):
                self.plan.jobs[row]["sealed"] = False
        entry["samples"], entry["epochs_done"], entry["startable"] = job.samples, job.epochs_done, job.waiting
        entry["movable"] = job.movable and self.options.legs and not job.unknown
        entry["worth"], entry["leg_fee"] = price * min(joules), price * min(joules) * terms.LEG_SHARE
        hasty = min(joules) < terms.TRIVIAL_J and self.options.live
        entry["haste"] = price * terms.HASTE_W if hasty else 0.0
        if job.unknown:
            entry["haste"] = max(entry["per_s"], 1e3 * price * terms.HASTE_W)
        if self.options.merging and self.options.live and not job.sealed:
            hope = self.gaps.hope(job, entry["due_s"] - entry["arrival_s"])
            entry["merge_saving"] = price * hope.saving_j
            entry["merge_odds"], entry["gap_s"], entry["longest_gap_s"] = hope[1:]
        self._put_running(entry, job, *held)
        if job.model is None:
            self.chain([name])

    def _put_modes(self, row: int, job: Job) -> None:
        places = [self.place_of(mode) for mode in job.modes]
        table = self.plan.modes[row]
        table["usable"] = False
        for place, mode in zip(places, job.modes, strict=True):
            times = (max(mode.epoch_s, SHORTEST_EPOCH_S), mode.sample_s, mode.max_samples - job.all_samples)
            pad = terms.MARGIN_SIGMAS * mode.scatter
            table[place] = (*times, mode.watts, mode.startup_s, mode.handover_s, pad, True)

    def _put_running(self, entry: Row, job: Job, worker_class: int, level: int) -> None:
        entry["held_class"], entry["held_level"] = worker_class, level
        if job.running is None:
            entry["switched"] = False
            return
        mode, until_epoch, boundary_s = job.running
        if (worker_class, level) not in map(self.place_of, job.modes):
            entry["movable"] = False
        boundary_epoch = job.epochs_done + 1
        if not entry["movable"]:
            boundary_epoch, boundary_s = until_epoch, boundary_s + (until_epoch - boundary_epoch) * mode.epoch_s
        # After a change of limit the epoch under way still runs at the old one, which only the planner remembers.
        if not (entry["switched"] and entry["boundary_epoch"] == boundary_epoch):
            entry["boundary_epoch"], entry["boundary_s"], entry["switched"] = boundary_epoch, boundary_s, False
        entry["until_epoch"], entry["epoch_s"] = until_epoch, max(mode.epoch_s, SHORTEST_EPOCH_S)
        entry["pad"], entry["seen_s"] = terms.MARGIN_SIGMAS * mode.scatter, self.plan.context[0]["now_s"]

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
        self.plan.jobs[row] = 0
        entry = self.plan.jobs[row]
        entry["used"], entry["before"], entry["after"], entry["held_class"] = True, NONE, NONE, NONE
        self.names[row] = name
        return row

    def remove(self, name: str) -> None:
        jobs, context = self.plan.jobs, self.plan.context[0]
        del self.jobs[name]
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

    def leader(self, name: str) -> int:
        """The row whose legs serve an update."""
        jobs, row = self.plan.jobs, self.rows[name][0]
        while jobs[row]["joined"]:
            row = int(jobs[row]["before"])
        return row

    def demand_of(self, row: int) -> tuple[Table, Table]:
        """The seconds and watts that a request adds to the plan, by class and level."""
        entry, modes = self.plan.jobs[row], self.plan.modes[row]
        takes_s = entry["epochs"] * (modes["sample_s"] * entry["samples"] if entry["joined"] else modes["epoch_s"])
        return np.where(modes["usable"], takes_s, INF), np.abs(modes["watts"])
