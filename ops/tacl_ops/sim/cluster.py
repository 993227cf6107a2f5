"""The simulated workers. They alone know how long an epoch really takes, and they keep the ledger."""

from dataclasses import dataclass
from heapq import heappop, heappush, heapreplace
from itertools import count

from tacl.domain import Energy, Leg
from tacl.events import EpochDone, LegEnded, Report
from tacl_ops.sim.ledger import LedgerRow
from tacl_ops.sim.scenario import Scenario


@dataclass(slots=True)
class _Run:
    """An attempt under way. `leg` is the latest copy of its order, and `row` is where its epochs are counted."""

    leg: Leg
    row: LedgerRow
    slowdown: float
    started_s: float
    epoch: int
    # The energy up to `metered_s`.
    metered_s: float
    joules: float = 0.0
    epoch_s: float = 0.0
    watts: float = 0.0


class Cluster:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.ledger: list[LedgerRow] = []
        # A heap of when each run's epoch ends.
        self.boundaries: list[tuple[float, int, _Run]] = []
        self._runs: dict[str, _Run] = {}
        # The last row of each paused update.
        self._paused: dict[str, LedgerRow] = {}
        self._serials = count()

    def take(self, worker: str, leg: Leg, requests: list[str], now_s: float) -> None:
        """Start the leg, or note the new end or limit of one that runs."""
        if run := self._runs.get(leg.attempt):
            run.leg = leg
            return
        row = self._paused.pop(leg.update, None)
        unbroken = row is not None and (row.worker, row.end_s) == (worker, now_s)
        handover_s = self.scenario.settings.handover_s if row and not unbroken else 0.0
        if row is None or not unbroken or row.power_limit_w != leg.power_limit_w:
            row = self._open_row("+".join(requests), worker, leg, now_s)
        slowdown = max(self.scenario.requests[name].slowdown for name in requests)
        run = self._runs[leg.attempt] = _Run(leg, row, slowdown, now_s, leg.first_epoch, now_s)
        self._set_pace(run)
        heappush(self.boundaries, (now_s + handover_s + run.epoch_s, next(self._serials), run))

    def end_epoch(self) -> tuple[Report, ...]:
        """Pass the earliest of the `boundaries`, and return what that worker reports."""
        now_s, serial, run = self.boundaries[0]
        leg, row = run.leg, run.row
        run.epoch += 1
        run.joules += run.watts * (now_s - run.metered_s)
        run.metered_s = row.end_s = now_s
        row.epochs += 1
        energy = Energy(0.0, run.joules)
        done = EpochDone(leg.attempt, run.epoch, run.epoch_s, energy, row.power_limit_w)
        if run.epoch < leg.until_epoch:
            if leg.power_limit_w != row.power_limit_w:
                run.row = self._open_row(row.requests, row.worker, leg, now_s)
                self._set_pace(run)
            heapreplace(self.boundaries, (now_s + run.epoch_s, serial, run))
            return (done,)
        heappop(self.boundaries)
        del self._runs[leg.attempt]
        finished = run.epoch == leg.epochs
        if not finished:
            self._paused[leg.update] = row
        return done, LegEnded(
            leg.attempt, "finished" if finished else "paused", run.epoch, now_s - run.started_s, energy
        )

    def _open_row(self, requests: str, worker: str, leg: Leg, now_s: float) -> LedgerRow:
        self.ledger.append(LedgerRow(requests, worker, leg.power_limit_w, now_s, now_s, 0))
        return self.ledger[-1]

    def _set_pace(self, run: _Run) -> None:
        scenario, leg = self.scenario, run.leg
        profile = scenario.profiles[leg.profile, scenario.workers[run.row.worker], leg.power_limit_w]
        run.epoch_s, run.watts = profile.epoch_s(leg.samples) * run.slowdown, scenario.watts_above_idle(profile)
