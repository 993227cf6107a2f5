"""Decides when a model's trigger fires. It reads no clock and no data: both come in as arguments."""

from collections import deque
from math import isfinite
from statistics import fmean
from typing import Any

from tacl.config.model import QualityTrigger, Trigger
from tacl.core.domain import NEVER
from tacl.core.units import show_duration
from tacl.errors import TaclError
from tacl.system import extras
from tacl.views.data import Amount


class Triggers:
    """A cause that arises during the cooldown, or while there is nothing to train on, is kept until it can fire."""

    def __init__(self, trigger: Trigger, *, since_s: float, fired_s: float = -NEVER) -> None:
        """`since_s` is the time up to which the cron schedule has fired, and `fired_s` that of the last firing."""
        self.trigger, self.fired_s = trigger, fired_s
        self.tick_s = trigger.next_tick_s(since_s)
        # Until a version is live nobody can report on it, so a trigger on quality alone takes any data.
        self.has_version = False
        # Whether the last firing had no new data. If quality is still poor, the next one waits for new data.
        self.has_retried = False
        # Under an automatic trigger: the cause of an update that pays now, if one does.
        self.pays = ""
        self._quality = QualityWatch(trigger.quality) if trigger.quality else None

    def report(self, metrics: dict[str, float]) -> None:
        if self._quality:
            self._quality.add(metrics)

    def forget_quality(self) -> None:
        """Drop the quality reports so far, as when another version goes live."""
        if self._quality:
            self._quality = QualityWatch(self._quality.rule)

    def cause(self, now_s: float, amount: Amount, oldest_s: float | None, *, needs_data: bool, busy: bool) -> str:
        """The reason to fire now, or "". Poor quality does not fire while a request is open (`busy`)."""
        rule = self.trigger
        self.fired_s = min(self.fired_s, now_s)  # It may come from another machine's clock, which is ahead.
        if needs_data and not amount and now_s >= self.tick_s:
            self.tick_s = rule.next_tick_s(now_s)  # Nothing was due at that time.
        if now_s < self.fired_s + rule.cooldown or (needs_data and not amount):
            return ""
        if now_s >= self.tick_s:
            return "cron"
        if self._quality and self._quality.alarm and not busy and (amount or not self.has_retried):
            return f"quality: {self._quality.alarm}"
        if not amount or oldest_s is None:
            return self.pays
        for name, (have, need) in self._limits(amount).items():
            if have >= need:
                return name
        if rule.max_wait is not None and now_s >= oldest_s + rule.max_wait:
            return "max_wait"
        return "new data" if self._takes_any else self.pays

    def due_s(self, now_s: float, oldest_s: float | None) -> float:
        """The next time at which `cause` may change though nothing else has."""
        rule = self.trigger
        waited_s = NEVER if oldest_s is None or rule.max_wait is None else oldest_s + rule.max_wait
        times_s = (self.tick_s, self.fired_s + rule.cooldown, waited_s)
        return min((time_s for time_s in times_s if time_s > now_s), default=NEVER)

    def fired(self, now_s: float) -> None:
        self.fired_s, self.tick_s = now_s, self.trigger.next_tick_s(now_s)
        if self._quality and self._quality.alarm:
            self.forget_quality()

    def waits_for(self, now_s: float, amount: Amount, oldest_s: float | None) -> str:
        rule = self.trigger
        limits = self._limits(amount).items()
        ways = [f"{need - have:,} more {name.removesuffix('s' * (need - have == 1))}" for name, (have, need) in limits]
        if rule.on:
            ways = [f"{way} in {' or '.join(rule.on)}" for way in ways]
        if rule.max_wait is not None:
            left_s = rule.max_wait if oldest_s is None else max(oldest_s + rule.max_wait - now_s, 0)
            ways.append(f"{show_duration(left_s)} {'after new data' if oldest_s is None else 'more'}")
        if rule.cron:
            ways.append(f"the schedule, in {show_duration(max(self.tick_s - now_s, 0))}")
        if self._quality:
            ways.append("new data, as quality has fallen" if self._quality.alarm else "a fall in quality")
        if rule.auto:
            ways.append("an update to pay")
        if (rest_s := self.fired_s + rule.cooldown - now_s) > 0:
            return f"the cooldown, {show_duration(rest_s)} more"
        return "new data" if self._takes_any else ", or ".join(ways)

    @property
    def _takes_any(self) -> bool:
        rule = self.trigger
        quality = rule.quality if self.has_version else None
        fixed = rule.rows, rule.files, rule.bytes, rule.max_wait, rule.cron, quality
        return not rule.auto and all(each is None for each in fixed)

    def _limits(self, amount: Amount) -> dict[str, tuple[int, int]]:
        pairs = {name: (getattr(amount, name), getattr(self.trigger, name)) for name in ("rows", "files", "bytes")}
        return {name: pair for name, pair in pairs.items() if pair[1] is not None}


class QualityWatch:
    """Follows the quality reports on one version. `alarm` is empty, or describes how its quality has fallen."""

    def __init__(self, rule: QualityTrigger) -> None:
        self.rule, self.alarm = rule, ""
        self._recent: deque[float] = deque(maxlen=rule.reports)
        self._detector = _detector(rule) if rule.drift else None

    def add(self, metrics: dict[str, float]) -> None:
        rule, value = self.rule, metrics.get(self.rule.metric)
        if value is None or not isfinite(value) or self.alarm:
            return
        self._recent.append(value)
        if len(self._recent) == rule.reports:
            mean = fmean(self._recent)
            if rule.below is not None and mean < rule.below:
                self.alarm = f"{rule.metric} {mean:.4g} is below {rule.below:g}"
            elif rule.above is not None and mean > rule.above:
                self.alarm = f"{rule.metric} {mean:.4g} is above {rule.above:g}"
        if self._detector is not None:
            loss = -value if rule.better == "higher" else value
            usual = getattr(self._detector, "estimation", -NEVER)
            self._detector.update(loss)
            # ADWIN also finds changes for the better, and then keeps only the reports since.
            if self._detector.drift_detected and getattr(self._detector, "estimation", NEVER) > usual:
                self.alarm = f"{rule.metric} has drifted"


def _detector(rule: QualityTrigger) -> Any:
    try:
        from river import drift
    except ImportError:
        raise TaclError(extras.missing("a drift trigger", "drift")) from None
    return drift.ADWIN(clock=1) if rule.drift == "adwin" else drift.PageHinkley(mode="up")
