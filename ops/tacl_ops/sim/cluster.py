"""A scenario's workers. They alone know how long an epoch really takes, and the ledger is what they report."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from tacl.domain import NEVER, Leg, WorkerInfo
from tacl.events import EpochDone, LegEnded, Report
from tacl_ops.sim.ledger import LedgerRow
from tacl_ops.sim.scenario import Scenario
from tacl_workers import machine
from tacl_workers.simulated import Pace, Pool

# No worker fails in a scenario, so only a pause needs a checkpoint.
RULES = machine.Rules(checkpoint_every_s=NEVER)


@dataclass(slots=True)
class _Run:
    """An attempt under way. Its epochs are counted in `row`."""

    row: LedgerRow
    slowdown: float
    handover_s: float
    until_epoch: int


class Cluster:
    """Unless `hooked`, its trainers run whole and report no epochs."""

    def __init__(self, scenario: Scenario, on_report: Callable[[Report, float], None], *, hooked: bool) -> None:
        self.scenario, self._on_report, self._hooked = scenario, on_report, hooked
        self.ledger: list[LedgerRow] = []
        self._pool = Pool(list(scenario.workers.values()), self._pace, self._heard)
        self._now_s = 0.0
        self._runs: dict[str, _Run] = {}
        # The last row of each paused update, by its requests.
        self._paused: dict[str, LedgerRow] = {}

    def advance(self, limit_s: float) -> float | None:
        """Pass the next instant at which a worker does anything, and return it; None if none comes by `limit_s`."""
        now_s = self._pool.wake_s
        if now_s > limit_s or now_s == NEVER:
            return None
        self._now_s = now_s
        self._pool.advance(now_s)
        return now_s

    def take(self, worker: str, leg: Leg, requests: list[str], now_s: float) -> None:
        """Start the leg, or pass on the new end or limit of one that runs."""
        if leg.attempt not in self._runs:
            names = "+".join(requests)
            row = self._paused.pop(names, None)
            unbroken = row is not None and (row.worker, row.end_s) == (worker, now_s)
            handover_s = self.scenario.settings.handover_s if row and not unbroken else 0.0
            if row is None or not unbroken:
                row = self._open(LedgerRow(names, worker, leg.power_limit_w, now_s, now_s, 0))
            slowdown = max(self.scenario.requests[name].slowdown for name in requests)
            self._runs[leg.attempt] = _Run(row, slowdown, handover_s, leg.until_epoch)
        self._pool.feed(worker, machine.Ordered(leg if self._hooked else replace(leg, epochs=None), RULES), now_s)

    def _pace(self, worker: WorkerInfo, leg: Leg) -> Pace:
        run = self._runs[leg.attempt]
        profile = self.scenario.profiles[leg.profile, worker.hardware.name, leg.power_limit_w]
        step_s = profile.epoch_s(leg.samples) * run.slowdown * (1 if self._hooked else run.until_epoch)
        return Pace(step_s, self.scenario.watts_above_idle(profile), run.handover_s)

    def _heard(self, worker: str, reports: list[Report], gone: bool) -> None:
        now_s = self._now_s
        for report in reports:
            if type(report) is EpochDone:
                run = self._runs[report.attempt]
                row, limit = run.row, report.power_limit_w
                if row.epochs and row.power_limit_w != limit:
                    row = run.row = self._open(LedgerRow(row.requests, worker, limit, row.end_s, now_s, 0))
                row.power_limit_w, row.end_s, row.epochs = limit, now_s, row.epochs + 1
            elif type(report) is LegEnded:
                run = self._runs.pop(report.attempt)
                if report.result == "paused":
                    self._paused[run.row.requests] = run.row
                elif not self._hooked:
                    run.row.end_s, run.row.epochs = now_s, run.until_epoch
            self._on_report(report, now_s)

    def _open(self, row: LedgerRow) -> LedgerRow:
        self.ledger.append(row)
        return row
