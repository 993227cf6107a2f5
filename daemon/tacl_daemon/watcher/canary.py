"""Promotes or rejects a model's canary from the quality that servers report."""

from bisect import bisect_left
from collections import deque
from contextlib import suppress
from math import isclose, isfinite
from statistics import mean
from typing import NamedTuple

import structlog

from tacl.bus import Bus
from tacl.bus.messages import message
from tacl.config.model import Canary, ModelConfig
from tacl.core.events import RolledBack
from tacl.core.units import show_duration
from tacl.store import Store, candidates
from tacl.store.ledger import Ledger
from tacl.store.model import Damaged
from tacl.store.records import Record

log = structlog.get_logger()

# Who decided, in the record.
BY = "canary"


class Verdict(NamedTuple):
    passed: bool
    reason: str


class CanaryReports:
    """The latest reports on a candidate and on the live version. The verdict is fixed once both have enough."""

    def __init__(self, rule: Canary, candidate: int, live: int | None) -> None:
        self.rule, self.candidate = rule, candidate
        self._live = live if rule.compares else None
        self._values = {each: deque[float](maxlen=rule.reports) for each in (candidate, self._live) if each}
        self.verdict: Verdict | None = None

    def add(self, version: int | None, metrics: dict[str, float]) -> None:
        value = metrics.get(self.rule.metric)
        if self.verdict is None and version in self._values and value is not None and isfinite(value):
            self._values[version].append(value)
            if all(len(values) == self.rule.reports for values in self._values.values()):
                self.verdict = self._judge()

    @property
    def progress(self) -> str:
        if self.verdict:
            return f"it has {'passed' if self.verdict.passed else 'failed'}: {self.verdict.reason}"
        counts = " and ".join(f"{len(values):,} on v{version}" for version, values in self._values.items())
        return f"it needs {self.rule.reports:,} reports of {self.rule.metric}, and has {counts}"

    def _judge(self) -> Verdict:
        rule, own = self.rule, mean(self._values[self.candidate])
        found = f"{rule.metric} is {own:.6g} over {rule.reports:,} report{'s' * (rule.reports > 1)}"
        if rule.at_least is not None and own < rule.at_least:
            return Verdict(False, f"{found}, and must be at least {rule.at_least:g}")
        if rule.at_most is not None and own > rule.at_most:
            return Verdict(False, f"{found}, and must be at most {rule.at_most:g}")
        if self._live is None:
            return Verdict(True, found)
        live, tolerance = mean(self._values[self._live]), rule.tolerance or 0.0
        worse_by = live - own if rule.better == "higher" else own - live
        passed = worse_by <= tolerance or isclose(worse_by, tolerance)
        return Verdict(passed, f"{found}, and {live:.6g} for version {self._live}")


class CanaryWatch:
    """It keeps nothing of its own: after a restart, it reads the reports from Redis again."""

    def __init__(self, models: Store, ledger: Ledger, bus: Bus) -> None:
        self._models, self._store, self._ledger, self._bus = models, models.model(ledger.history.name), ledger, bus
        self._reports: CanaryReports | None = None
        # What `_reports` is for, and the last report that it has had.
        self._subject: object = None
        self._position = "0"
        self._record_id, self._began_s = "", 0.0

    @property
    def progress(self) -> str:
        """How far the canary has got, or "" if there is none."""
        return self._reports.progress if self._reports else ""

    def step(self, now_s: float, model: ModelConfig) -> None:
        last, gate = self._ledger.last, model.gate
        if last is None or last.state.canary is None or gate is None or gate.canary is None:
            self._reports = self._subject = None
            return
        reports = self._follow(last, last.state.canary, gate.canary)
        while reports.verdict is None and (found := self._bus.quality_after(self._store.name, self._position)):
            for self._position, report in found:
                reports.add(report.version, report.metrics)
        verdict, timeout_s = reports.verdict, gate.canary.timeout
        if verdict is None and timeout_s and now_s >= self._began_s + timeout_s:
            verdict = Verdict(False, f"after {show_duration(timeout_s)}, {reports.progress}")
        if verdict and not (verdict.passed and gate.approve):
            with suppress(candidates.NotWaiting):  # A person or another watcher has decided first.
                self._decide(reports.candidate, verdict, model.keep)
            self._ledger.refresh()
            self._reports = self._subject = None

    def _follow(self, last: Record, version: int, rule: Canary) -> CanaryReports:
        """The reports so far, begun afresh if the candidate, the live version or the rule is another."""
        store = self._store
        if self._reports and self._reports.rule == rule and last.id == self._record_id:
            return self._reports
        made = store.record_of(str(version), last)
        if self._reports is None or self._subject != (made.id, last.state.live, rule):
            numbers = range(last.number + 1)
            began = bisect_left(numbers, True, made.number, key=lambda at: store.record(at).state.canary == version)
            self._began_s = store.record(began).at_s
            self._reports, self._position = CanaryReports(rule, version, last.state.live), "0"
            self._subject = made.id, last.state.live, rule
        self._record_id = last.id
        return self._reports

    def _decide(self, version: int, verdict: Verdict, keep: int) -> None:
        store, reason = self._store, verdict.reason
        if verdict.passed:
            try:
                candidates.promote(
                    self._models, self._ledger, str(version), by=BY, reason=reason, keep=keep, override=False
                )
            except (Damaged, candidates.Barred) as error:
                reason = str(error)
            else:
                log.info("candidate promoted", model=store.name, version=version, reason=reason)
                return
        candidates.reject(store, version, by=BY, reason=reason)
        log.warning("candidate rejected", model=store.name, version=version, reason=reason)
        self._bus.append(message(RolledBack(store.name)))
