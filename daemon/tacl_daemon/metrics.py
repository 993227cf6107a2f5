"""Prometheus metrics. Totals come from the scheduler's state, so they go on across restarts."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tacl.data_view import DataView
from tacl.views import SchedulerView

LATENCY_BUCKETS_S = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400, 3 * 86_400)
PLANNING_BUCKETS_S = (0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5)
OUTCOMES = ("published", "finished", "failed", "rejected", "cancelled")
PHASES = ("waiting", "pinning", "running", "publishing", "resting")


class Metrics(Collector):
    """The scheduler's thread replaces `view` and `data` whole, so a scrape never waits for it."""

    def __init__(self) -> None:
        # None while this scheduler does not lead.
        self.view: SchedulerView | None = None
        self.data: dict[str, DataView] = {}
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
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        view = self.view
        yield GaugeMetricFamily("tacl_leader", "1 while this scheduler leads.", value=view is not None)
        if view is not None:
            yield from _of_models(view)
            yield from _of_pool(view)
            yield from _of_data(self.data)


def _family(name: str, about: str, labels: list[str], values: Mapping[Any, float | None]) -> Metric:
    """An unknown value is left out, never shown as zero."""
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, about, labels=labels)
    for label_values, value in values.items():
        if value is not None:
            family.add_metric(label_values, value)
    return family


def _of_models(view: SchedulerView) -> Iterator[Metric]:
    models = view.models.items()
    for name, about, values in (
        ("requests_total", "Requests taken in.", [m.tally.requests for _, m in models]),
        ("bound_violations_total", "Bounds missed, counted as each passes.", [m.tally.missed for _, m in models]),
        ("failed_attempts_total", "Training attempts that failed.", [m.tally.failed_attempts for _, m in models]),
        ("epochs_total", "Epochs that hooked trainers have reported.", [m.tally.epochs for _, m in models]),
        ("queue_depth", "Open requests, waiting or in training.", [m.open_requests for _, m in models]),
        ("overdue_requests", "Open requests whose bound has passed.", [m.overdue for _, m in models]),
    ):
        yield _family(f"tacl_{name}", about, ["model"], {(n,): v for n, v in zip(view.models, values, strict=True)})
    yield _family(
        "tacl_requests_ended_total",
        "Requests that have ended, by outcome.",
        ["model", "outcome"],
        {(name, outcome): m.tally.outcomes.get(outcome, 0) for name, m in models for outcome in OUTCOMES},
    )
    yield _family(
        "tacl_energy_joules_total",
        "Training energy above idle, by how it is known.",
        ["model", "source"],
        {(name, "measured"): m.tally.energy.measured_j for name, m in models}
        | {(name, "estimated"): m.tally.energy.estimated_j for name, m in models},
    )


def _of_pool(view: SchedulerView) -> Iterator[Metric]:
    yield _family("tacl_updates", "Open updates.", ["phase"], {(p,): view.phases.get(p, 0) for p in PHASES})
    yield _family(
        "tacl_workers",
        "Workers in the pool.",
        ["class", "state"],
        {(c.name, "busy"): c.busy for c in view.classes} | {(c.name, "idle"): c.workers - c.busy for c in view.classes},
    )
    yield _family(
        "tacl_power_watts",
        "Power above idle, at the last heartbeat.",
        ["class"],
        {(c.name,): c.watts for c in view.classes},
    )
    yield _family(
        "tacl_refused_proposals_total",
        "The planner's proposals that no longer fitted.",
        ["reason"],
        {(reason,): count for reason, count in view.refusals.items()},
    )


def _of_data(data: dict[str, DataView]) -> Iterator[Metric]:
    yield _family(
        "tacl_unlearnt_samples",
        "Rows, or files whose rows cannot be counted, that the live version has not learnt.",
        ["model", "state"],
        {
            (name, state): getattr(view, state).rows
            for name, view in data.items()
            for state in ("unrequested", "requested", "failed", "held")
            if view.scanned_s is not None
        },
    )
    for name, about, field in (
        ("last_scan_timestamp_seconds", "When the watcher last looked at the data.", "scanned_s"),
        ("unreadable_files", "Data files that cannot be read.", "unreadable_files"),
        (
            "rejections_in_a_row",
            "Candidates that the gate has turned down since the last version.",
            "rejections_in_a_row",
        ),
    ):
        yield _family(f"tacl_{name}", about, ["model"], {(n,): getattr(view, field) for n, view in data.items()})
