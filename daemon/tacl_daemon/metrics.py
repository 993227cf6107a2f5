"""Prometheus metrics. Totals come from the scheduler's state, so they go on across restarts.

Label values are the config's models, the pool's hardware and fixed words: never a worker, a request or a message.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tacl.config.model import ModelConfig
from tacl.views.data import DataView
from tacl.views.scheduler import ClassView, ModelView, SchedulerView

LATENCY_BUCKETS_S = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400, 3 * 86_400)
PLANNING_BUCKETS_S = (0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5)
OUTCOMES = ("published", "failed", "rejected", "cancelled")
PHASES = ("waiting", "pinning", "running", "publishing", "resting")
# A scheduler that has shown nothing for this long hangs, and does not count as leading.
HUNG_S = 60.0


def _due_s(model: ModelView) -> float | None:
    return min((each for each in (model.due_s, model.tally.unmet_s) if each is not None), default=None)


_OF_MODEL: dict[str, tuple[str, Callable[[ModelView], float | None]]] = {
    "requests_total": ("Requests taken in.", lambda m: m.tally.requests),
    "bound_violations_total": ("Bounds missed, counted as each passes.", lambda m: m.tally.missed),
    "failed_attempts_total": ("Training attempts that failed.", lambda m: m.tally.failed_attempts),
    "epochs_total": ("Epochs that hooked trainers have reported.", lambda m: m.tally.epochs),
    "queue_depth": ("Open requests, waiting or in training.", lambda m: m.open_requests),
    "overdue_requests": ("Open requests whose bound has passed.", lambda m: m.overdue),
    "at_risk_requests": ("Open requests that are planned to end late, or have nowhere to run.", lambda m: m.at_risk),
    "open_trials": ("Tuning trials, waiting or in training.", lambda m: m.open_trials),
    "paused": ("1 while the model is paused.", lambda m: m.paused),
    "due_timestamp_seconds": ("The earliest bound that no version has answered.", _due_s),
    "last_publish_timestamp_seconds": ("When the last version was published.", lambda m: m.tally.published_s),
}
_OF_DATA: dict[str, tuple[str, Callable[[DataView], float | None]]] = {
    "last_scan_timestamp_seconds": ("When the watcher last looked at the data.", lambda d: d.scanned_s),
    "unrequested_timestamp_seconds": ("Since when data has waited for its trigger.", lambda d: d.oldest_s),
    "unreadable_files": ("Data files that cannot be read.", lambda d: d.unreadable_files),
    "rejections_in_a_row": ("Candidates turned down since the last version.", lambda d: d.rejections_in_a_row),
}


class _Shown(NamedTuple):
    view: SchedulerView
    data: Mapping[str, DataView]
    # When each model's watcher last spoke, on Redis's clock: its own may be off.
    heard_s: dict[str, float]
    clock_s: float


class Metrics(Collector):
    """The scheduler's thread replaces what is shown whole, so a scrape never waits for it."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.models: Mapping[str, ModelConfig] = {}
        self._shown: _Shown | None = None
        self.registry = registry = CollectorRegistry()
        self.latency = Histogram(
            "tacl_request_latency_seconds",
            "Time from a request's arrival until its version was published.",
            ["model"],
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.planning = Histogram(
            "tacl_planning_seconds", "Time of one round of planning.", buckets=PLANNING_BUCKETS_S, registry=registry
        )
        self.entries = Counter("tacl_log_entries", "Log entries that this process has acted on.", registry=registry)
        self.undecodable = Counter("tacl_undecodable_entries", "Log entries that were set aside.", registry=registry)
        self.workers_lost = Counter("tacl_workers_lost", "Workers that went silent.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def show(self, view: SchedulerView, data: Mapping[str, DataView]) -> None:
        """`data` is what the watchers last said, by model."""
        last = self._shown or _Shown(view, {}, {}, 0.0)
        heard_s = {}
        for name in view.models:
            if name not in last.heard_s:
                self.latency.labels(name)  # Prometheus sees an increase only in a series that was there before.
            is_news = name in data and (name not in last.data or data[name].shown_s != last.data[name].shown_s)
            heard_s[name] = view.at_s if is_news else last.heard_s.get(name, view.at_s)
        self._shown = _Shown(view, data, heard_s, time.monotonic())

    def step_down(self) -> None:
        self._shown = None

    def collect(self) -> Iterator[Metric]:
        shown = self._shown
        leads = shown is not None and time.monotonic() - shown.clock_s < HUNG_S
        yield GaugeMetricFamily("tacl_leader", "1 while this scheduler leads.", value=leads)
        if shown and leads:
            yield from _of_models(shown.view.models)
            yield from _of_pool(shown.view)
            yield from _of_data(shown.data)
            yield from _of_config(self.models, shown.heard_s)


def _family(name: str, about: str, labels: list[str], values: Mapping[Any, float | None]) -> Metric:
    """An unknown value is left out, never shown as zero."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"tacl_{name}", about, labels=labels)
    for label_values, value in values.items():
        if value is not None:
            family.add_metric(label_values, value)
    return family


def _of_models(models: Mapping[str, ModelView]) -> Iterator[Metric]:
    for name, (about, read) in _OF_MODEL.items():
        yield _family(name, about, ["model"], {(model,): read(view) for model, view in models.items()})
    tallies = {name: model.tally for name, model in models.items()}
    yield _family(
        "requests_ended_total",
        "Requests that have ended, by outcome.",
        ["model", "outcome"],
        {(name, outcome): tally.outcomes.get(outcome, 0) for name, tally in tallies.items() for outcome in OUTCOMES},
    )
    for name, work, of_work in (
        ("energy_joules_total", "updates", tallies),
        ("tuning_energy_joules_total", "tuning trials", {name: model.trials for name, model in models.items()}),
    ):
        yield _family(
            name,
            f"Energy of {work} above idle, by how it is known.",
            ["model", "source"],
            {(model, "measured"): tally.energy.measured_j for model, tally in of_work.items()}
            | {(model, "estimated"): tally.energy.estimated_j for model, tally in of_work.items()},
        )


def _of_pool(view: SchedulerView) -> Iterator[Metric]:
    # The number after a class's name changes as workers come and go, so classes of one hardware are added up.
    alike: dict[str, list[ClassView]] = defaultdict(list)
    for each in view.classes:
        alike[each.name.partition("#")[0]].append(each)
    workers: dict[tuple[str, str], int] = {}
    legs: dict[tuple[str, str], int] = {}
    watts, utilisation, shares = (dict[tuple[str], float]() for _ in range(3))
    for name, classes in alike.items():
        workers[name, "busy"] = sum(each.busy for each in classes)
        workers[name, "idle"] = sum(each.workers - each.busy - each.reserved for each in classes)
        workers[name, "reserved"] = sum(each.reserved for each in classes)
        legs[name, "guaranteed"] = sum(each.guaranteed for each in classes)
        legs[name, "opportunistic"] = sum(each.opportunistic for each in classes)
        used = [each.utilisation * each.workers for each in classes if each.utilisation is not None]
        if len(used) == len(classes):
            utilisation[name,] = sum(used) / sum(each.workers for each in classes)
        if throttled := sum(each.throttled for each in classes):
            shares[name,] = sum(each.shares for each in classes) / throttled
        if len(known := [each.watts for each in classes if each.watts is not None]) == len(classes):
            watts[name,] = sum(known)
    yield _family("workers", "Workers in the pool.", ["class", "state"], workers)
    yield _family("power_watts", "Power above idle, at the last heartbeat.", ["class"], watts)
    yield _family("legs", "Running legs, a gang's once for each member.", ["class", "kind"], legs)
    yield _family("utilisation_ratio", "Mean utilisation of the workers, idle ones included.", ["class"], utilisation)
    yield _family("opportunistic_share_ratio", "Mean compute share of the throttled legs.", ["class"], shares)
    yield _family("updates", "Open updates.", ["phase"], {(phase,): view.phases.get(phase, 0) for phase in PHASES})
    yield _family(
        "refused_proposals_total",
        "The planner's proposals that no longer fitted.",
        ["reason"],
        {(reason,): count for reason, count in view.refusals.items()},
    )


def _of_data(data: Mapping[str, DataView]) -> Iterator[Metric]:
    for name, (about, read) in _OF_DATA.items():
        yield _family(name, about, ["model"], {(model,): read(view) for model, view in data.items()})
    yield _family(
        "unlearnt_samples",
        "Rows, or files whose rows cannot be counted, that the live version has not learnt.",
        ["model", "state"],
        {
            (name, state): getattr(view, state).rows
            for name, view in data.items()
            for state in ("unrequested", "requested", "failed", "held")
            if view.scanned_s is not None
        },
    )


def _of_config(models: Mapping[str, ModelConfig], heard_s: Mapping[str, float]) -> Iterator[Metric]:
    yield _family(
        "bound_seconds", 'The model\'s "within".', ["model"], {(name,): model.within for name, model in models.items()}
    )
    yield _family(
        "watcher_heard_timestamp_seconds",
        "When a watcher last spoke of a model that needs one, or else when this scheduler began to listen.",
        ["model"],
        {
            (name,): heard_s.get(name)
            for name, model in models.items()
            if model.data or model.trigger.cron or model.trigger.quality
        },
    )
