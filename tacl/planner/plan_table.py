"""Writes a shard's updates into the kernels' arrays, and maps update ids and class names to array indices."""

from itertools import pairwise

import numpy as np

from tacl.estimates.modes import Mode
from tacl.planner import penalties
from tacl.planner.kernels.arrays import DEPARTURE, INF, JOB, NONE, WORKER, Plan, Row, Table, allocate
from tacl.planner.merging import ArrivalGaps
from tacl.planner.observation import ClusterInfo, LegProgress, UpdateInfo
from tacl.planner.options import Options
from tacl.planner.rates import leg_rates, worker_share

SHORTEST_EPOCH_S = 1e-9
BLANK = np.zeros(1, JOB)[0]


class PlanTable:
    """An update has one row of `plan.jobs` for each of its requests. Only a started update has several."""

    def __init__(self, class_names: list[str], tariff: Table, options: Options, gaps: ArrivalGaps) -> None:
        self.options, self.gaps = options, gaps
        self.class_names = class_names
        self._class_index = {name: index for index, name in enumerate(class_names)}
        # Each class's power limits. A limit's index in its list is called its level.
        self.limits: list[list[float | None]] = [[] for _ in class_names]
        self.plan: Plan = allocate(0, len(class_names), 1, 0, tariff, np.zeros(0, DEPARTURE))
        self.updates: dict[str, UpdateInfo] = {}
        self.rows: dict[str, list[int]] = {}
        self.names: dict[int, str] = {}
        # The cluster that each update's costs were computed for.
        self._clusters: dict[str, ClusterInfo] = {}
        self._free_rows: list[int] = []

    def make_room(self, *, rows: int = 0, levels: int = 0, workers: int = 0) -> None:
        """Grow the arrays to at least these sizes. This replaces `plan`."""
        old = self.plan
        had_rows, classes, had_levels = old.modes.shape
        workers = max(workers, len(old.tracks) - had_rows)
        new = allocate(max(rows, had_rows), classes, max(levels, had_levels), workers, old.tariff, old.departures)
        new.context[:], new.classes[:] = old.context, old.classes
        new.jobs[:had_rows], new.legs[:had_rows], new.modes[:had_rows, :, :had_levels] = old.jobs, old.legs, old.modes
        self.plan, self._free_rows = new, [*range(len(new.jobs) - 1, had_rows - 1, -1), *self._free_rows]

    def put(self, name: str, update: UpdateInfo, cluster: ClusterInfo, price: float, now_s: float) -> None:
        """Add or refresh an update, and keep its planned legs. `price` is the typical price per joule."""
        rows, known = self.rows.setdefault(name, []), self.updates.get(name)
        while len(rows) < len(update.bounds):
            rows.append(self._new_row(name))
        self.updates[name] = update
        renewed = known is None or known.modes != update.modes or self._clusters[name] is not cluster
        if known is None or renewed or known.all_samples != update.all_samples or update.placement or known.placement:
            self._put_modes(rows[0], update, cluster)
        running_at = self.place_of(update.running.mode) if update.running else (NONE, NONE)
        entry = self.plan.jobs[rows[0]]
        if known and not update.sealed and entry["sealed"]:  # The start that was proposed has not happened.
            self.plan.jobs["sealed"][self.followers(rows[0])] = False
        if known is None or renewed or known.bounds != update.bounds:
            self._put_costs(rows, update, cluster, price)
            self._clusters[name] = cluster
        movable = update.movable and self.options.legs and not update.unknown
        movable = movable and (update.running is None or update.running.mode in update.modes)
        entry["epochs_done"], entry["startable"], entry["sealed"] = update.epochs_done, update.waiting, update.sealed
        if update.running and entry["running_class"] == NONE and entry["leg_count"]:
            # The update started earlier than planned. Its first planned leg must go on from here, or it would be paused
            # at once.
            first = self.plan.legs[rows[0], 0]
            first["stays"] = (first["worker_class"], first["level"]) == running_at
        entry["movable"], (entry["running_class"], entry["running_level"]) = movable, running_at
        if update.sealed:
            entry["joined"] = False
        if update.running:
            boundary_epoch = update.epochs_done + 1 if movable else update.running.until_epoch
            self._put_running(entry, update.running, boundary_epoch, update, now_s)
            entry["running_parts"] = self._parts(update, update.running.mode, cluster)
        else:
            entry["switched"] = entry["must_pause"] = False
        if not update.waiting:
            entry["gang_ready_s"] = -INF

    def _put_costs(self, rows: list[int], update: UpdateInfo, cluster: ClusterInfo, price: float) -> None:
        """Write the update's bounds, penalties and charges."""
        # Rent counts as the energy that costs as much.
        by_mode = [(mode, leg_rates(update, mode, cluster)) for mode in update.modes]
        joules = [
            (abs(own.watts) + own.rent / price) * mode.run_s(update.epochs, resumed=False) for mode, own in by_mode
        ]
        least_j, most_j = max(min(joules, default=0.0), 1e-6), max(max(joules, default=0.0), 1e-6)
        # The first row is written last, because the code after the loop fills in only that row.
        for row, bound in zip(rows[::-1], update.bounds[::-1], strict=True):
            late = penalties.lateness(
                bound, cluster.costs, self.options, fastest_s=update.fastest_s, most_cost=price * most_j
            )
            entry = self.plan.jobs[row]
            entry["due_s"], entry["miss"], entry["per_s"], entry["eta"], entry["scale_s"] = late
            entry["arrival_s"], entry["epochs"] = bound.arrival_s, update.epochs
            if row != rows[0]:
                entry["sealed"] = entry["joined"] = True
        entry["samples"], entry["least_cost"] = update.samples, price * least_j
        entry["leg_fee"] = price * least_j * penalties.LEG_SHARE
        if update.unknown:
            entry["wait_rate"] = max(late.per_s, 1e3 * price * penalties.WAITING_W)
        else:
            entry["wait_rate"] = (
                price * penalties.WAITING_W if least_j < penalties.TRIVIAL_J and self.options.live else 0.0
            )
        if self.options.merging and self.options.live and not update.sealed:
            merge_chance = self.gaps.merge_chance(update, late.due_s - bound.arrival_s)
            entry["merge_saving"] = price * merge_chance.saving_j
            entry["merge_odds"], entry["gap_s"], entry["longest_gap_s"] = merge_chance[1:]

    def _put_modes(self, row: int, update: UpdateInfo, cluster: ClusterInfo) -> None:
        places = [self.place_of(mode) for mode in update.modes]
        table, running = self.plan.modes[row], update.running
        table["usable"] = False
        for place, mode in zip(places, update.modes, strict=True):
            speed = 1.0
            if running and mode.worker_class == running.mode.worker_class:
                if update.placement and update.placement.shares_worker and mode != running.mode:
                    continue  # Packed legs share one power limit.
                speed = running.speed
            own = leg_rates(update, mode, cluster)
            times = max(mode.epoch_s / speed, SHORTEST_EPOCH_S), mode.sample_s, mode.max_samples - update.all_samples
            margin = penalties.MARGIN_SIGMAS * mode.scatter, mode.risk_s + own.risk_s
            costs = own.rent * speed, own.fee
            parts = self._parts(update, mode, cluster)
            table[place] = (*times, own.watts * speed, mode.startup_s, mode.handover_s, *margin, *costs, parts, True)

    def _parts(self, update: UpdateInfo, mode: Mode, cluster: ClusterInfo) -> int:
        """The capacity that a leg takes, in thousandths of a worker.

        A leg that packing slows takes that much less. A gang wider than the shard is planned as wide as the shard.
        """
        share = worker_share(mode, cluster.classes[mode.worker_class].example) * update.width
        if update.running and mode.worker_class == update.running.mode.worker_class:
            share *= update.running.speed
        capacity = max(int(self.plan.classes["capacity"][self._class_index[mode.worker_class]]), 1)
        return max(int(WORKER * min(share, capacity)), 1)

    def _put_running(
        self, entry: Row, running: LegProgress, boundary_epoch: int, update: UpdateInfo, now_s: float
    ) -> None:
        """Write a running leg's progress. `boundary_epoch` is the first epoch after which it could stop."""
        mode, until_epoch, boundary_s, speed = running
        boundary_s += (boundary_epoch - update.epochs_done - 1) * mode.epoch_s / speed
        # After a change of limit the epoch under way still runs at the old one, which only the planner remembers.
        if not (entry["switched"] and entry["boundary_epoch"] == boundary_epoch):
            entry["boundary_epoch"], entry["boundary_s"], entry["switched"] = boundary_epoch, boundary_s, False
        entry["until_epoch"], entry["epoch_s"] = until_epoch, max(mode.epoch_s / speed, SHORTEST_EPOCH_S)
        entry["margin_rate"], entry["seen_s"] = penalties.MARGIN_SIGMAS * mode.scatter, now_s

    def place_of(self, mode: Mode) -> tuple[int, int]:
        """The indices of a mode's class and power limit."""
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
        entry["used"], entry["before"], entry["after"], entry["running_class"] = True, NONE, NONE, NONE
        entry["gang_ready_s"] = -INF
        self.names[row] = name
        return row

    def remove(self, name: str) -> None:
        jobs, context = self.plan.jobs, self.plan.context[0]
        del self.updates[name], self._clusters[name]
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
            alike = [self.updates[one].recipe == self.updates[other].recipe for one, other in pairwise(lane)]
            jobs["like_before"][[self.rows[name][0] for name in lane]] = [False, *alike]

    def followers(self, leader: int) -> list[int]:
        """The rows that are merged into a leader's update."""
        jobs, rows = self.plan.jobs, [leader]
        while (row := int(jobs[rows[-1]]["after"])) != NONE and jobs[row]["joined"]:
            rows.append(row)
        return rows[1:]

    def merged_into(self, leader: int) -> tuple[str, ...]:
        """The ids of the other updates that a leader's first leg serves."""
        return tuple(self.names[row] for row in self.followers(leader) if self.names[row] != self.names[leader])

    def leader(self, name: str) -> int:
        """The row whose legs serve an update."""
        jobs, row = self.plan.jobs, self.rows[name][0]
        while jobs[row]["joined"]:
            row = int(jobs[row]["before"])
        return row

    def demand_of(self, row: int) -> tuple[Table, Table]:
        """The worker-seconds that a request adds to the plan, and their watts, by class and level."""
        entry, modes = self.plan.jobs[row], self.plan.modes[row]
        takes_s = entry["epochs"] * (modes["sample_s"] * entry["samples"] if entry["joined"] else modes["epoch_s"])
        shares = np.maximum(modes["parts"], 1) / WORKER
        return np.where(modes["usable"], takes_s * shares, INF), np.abs(modes["watts"]) / shares
