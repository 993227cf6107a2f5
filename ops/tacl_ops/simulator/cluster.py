"""A scenario's simulated workers. Only they know how long an epoch really takes, and they write the ledger."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from tacl.core.domain import NEVER, Leg, WorkerInfo
from tacl.core.events import EpochDone, LegEnded, Loaded, Report
from tacl.core.instructions import StopLeg
from tacl.estimates.modes import packed_speed
from tacl_ops.simulator import pairs
from tacl_ops.simulator.ledger import LedgerRow, SimulationLedger, Uptime
from tacl_ops.simulator.scenario import Scenario
from tacl_workers.leg import machine
from tacl_workers.simulated import Pace, SimulatedWorkers, Split

# A guaranteed leg needs a checkpoint only for a pause, unless workers can be taken away. Then it saves every epoch.
RULES, SPOT_RULES = machine.LegSettings(checkpoint_every_s=NEVER), machine.LegSettings(checkpoint_every_s=0.0)
ALONE = Split()


@dataclass(slots=True)
class _RunningAttempt:
    """An attempt on one worker. Its epochs are counted in `row`, and it has had its present speed since `since_s`."""

    row: LedgerRow
    slowdown: float
    handover_s: float
    until_epoch: int
    since_s: float
    split: Split = ALONE
    # The row's end_s, held_s and spared_j after its last whole epoch.
    kept: tuple[float, float, float] = (0.0, 0.0, 0.0)

    def catch_up(self, now_s: float) -> None:
        self.row.held_s += (now_s - self.since_s) * (1 - self.split.speed)
        self.row.spared_j += (now_s - self.since_s) * self.split.spared_w
        self.row.end_s = self.since_s = now_s


class Cluster:
    """The workers of one run. Unless `hooked`, their trainers run whole and report no epochs."""

    def __init__(self, scenario: Scenario, on_report: Callable[[Report, float], None], *, hooked: bool) -> None:
        self.scenario, self._on_report, self._hooked = scenario, on_report, hooked
        self.ledger, self._rules = SimulationLedger(), SPOT_RULES if scenario.availability else RULES
        standing = [each for each in scenario.workers.values() if each.hardware.name not in scenario.pools]
        self._pool = SimulatedWorkers(standing, self._pace, self._on_reports, split_of=self._split)
        # The workers that have been started and not stopped.
        self._up: dict[str, Uptime] = {}
        self._now_s = 0.0
        # By worker and attempt.
        self._runs: dict[tuple[str, str], _RunningAttempt] = {}
        # The last row of each paused update, by its requests.
        self._paused: dict[str, LedgerRow] = {}
        # The load reports that workers with room for a neighbour have yet to send.
        self._loads: dict[str, Loaded] = {}

    def advance(self, limit_s: float) -> float | None:
        """Run the workers' next events, and return their time. Returns None if there are none until `limit_s`."""
        now_s = self._pool.wake_s
        if now_s > limit_s or now_s == NEVER:
            return None
        self._now_s = now_s
        self._pool.advance(now_s)
        return now_s

    def take(self, worker: str, leg: Leg, requests: list[str], now_s: float) -> None:
        """Start the leg, or pass on a change to one that runs."""
        self._now_s = now_s
        if (worker, leg.attempt) not in self._runs:
            names = "+".join(requests)
            row = self._paused.pop(names, None)
            unbroken = row is not None and (row.worker, row.end_s) == (worker, now_s)
            handover_s = self.scenario.settings.handover_s if leg.resume and not unbroken else 0.0
            if row is None or not unbroken:
                row = self._open(LedgerRow(names, worker, leg.power_limit_w, now_s, now_s, 0, rank=leg.rank))
            slowdown = max(self.scenario.requests[name].slowdown for name in requests)
            self._runs[worker, leg.attempt] = _RunningAttempt(row, slowdown, handover_s, leg.until_epoch, now_s)
        self._runs[worker, leg.attempt].row.guaranteed = leg.guaranteed
        self._pool.order(worker, leg if self._hooked else replace(leg, epochs=None), now_s, self._rules)

    def stop(self, worker: str, order: StopLeg, now_s: float) -> None:
        self._now_s = now_s
        self._pool.order(worker, order, now_s)

    def loads(self) -> list[Loaded]:
        loads, self._loads = self._loads, {}
        return list(loads.values())

    @property
    def has_loads(self) -> bool:
        return bool(self._loads)

    def boot(self, worker: str, now_s: float) -> None:
        self._up[worker] = Uptime(worker, now_s, now_s)
        self._pool.add(self.scenario.workers[worker])

    def shut_down(self, worker: str, now_s: float) -> None:
        """Stop a worker. A leg that this cuts short ends with its last whole epoch."""
        for key in [key for key in self._runs if key[0] == worker]:
            run = self._runs.pop(key)
            if run.row.epochs and run.kept[0]:
                run.row.end_s, run.row.held_s, run.row.spared_j = run.kept
            elif not run.row.epochs:
                self.ledger.remove(run.row)
        self._pool.remove(worker)
        uptime = self._up.pop(worker)
        uptime.end_s = now_s
        self.ledger.uptime.append(uptime)

    def _pace(self, worker: WorkerInfo, leg: Leg) -> Pace:
        run = self._runs[worker.id, leg.attempt]
        profile = self.scenario.profiles[leg.profile, worker.hardware.name, leg.power_limit_w]
        step_s = profile.epoch_s(leg.samples) * run.slowdown * (1 if self._hooked else run.until_epoch)
        watts = self.scenario.watts_above_idle(profile)
        return Pace(step_s, watts, run.handover_s, load=profile.load or None, memory_gb=profile.needs_gb(leg.samples))

    def _packed(self, worker: WorkerInfo, legs: list[Leg]) -> list[Split | None]:
        rows = (self.scenario.profiles[leg.profile, worker.hardware.name, leg.power_limit_w] for leg in legs)
        speed = packed_speed(sum(row.load or 1.0 for row in rows))
        return [Split(speed, spared_w=worker.awake_watts * (speed - 1 / len(legs)))] * len(legs)

    def _split(self, worker: WorkerInfo, legs: list[Leg]) -> list[Split | None]:
        name, packed = worker.hardware.name, len(legs) > 1 and all(leg.packed for leg in legs)
        splits = self._packed(worker, legs) if packed else pairs.split(self.scenario, name, legs)
        for leg, split in zip(legs, splits, strict=True):
            run = self._runs[worker.id, leg.attempt]
            run.catch_up(self._now_s)
            run.split = split or Split(0.0)
        self._loads.pop(worker.id, None)
        if worker.neighbours and len(legs) == 1 == len(legs[0].workers):
            [leg] = legs
            free_gb = max(worker.hardware.memory_gb - leg.memory_gb, 0.0)
            utilisation = pairs.utilisation(self.scenario, name, leg.profile)
            self._loads[worker.id] = Loaded(worker.id, (leg.attempt,), utilisation, free_gb)
        return splits

    def _on_reports(self, worker: str, reports: list[Report], gone: bool) -> None:
        now_s = self._now_s
        for report in reports:
            if type(report) is EpochDone:
                run = self._runs[worker, report.attempt]
                row, limit = run.row, report.power_limit_w
                if row.epochs and row.power_limit_w != limit:
                    row = run.row = self._open(LedgerRow(row.requests, worker, limit, row.end_s, now_s, 0))
                run.catch_up(now_s)
                row.power_limit_w, row.epochs = limit, row.epochs + 1
                run.kept = row.end_s, row.held_s, row.spared_j
            elif type(report) is LegEnded and (ended := self._runs.pop((worker, report.attempt), None)):
                ended.catch_up(now_s)
                if report.result == "paused":
                    self._paused[ended.row.requests] = ended.row
                elif not self._hooked:
                    ended.row.epochs = ended.until_epoch
            self._on_report(report, now_s)

    def _open(self, row: LedgerRow) -> LedgerRow:
        self.ledger.append(row)
        return row
