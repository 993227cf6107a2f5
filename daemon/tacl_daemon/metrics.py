"""Prometheus metrics. Totals come from the scheduler's state, so they continue across restarts.

To keep the number of series bounded, a label is only ever a model, a pool, a kind of hardware or a fixed word.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.exposition import generate_latest
from prometheus_client.utils import floatToGoString

from tacl.config.model import ModelConfig
from tacl.views.conditions import LEVELS
from tacl.views.data import DataView
from tacl.views.live import StoreView
from tacl.views.pools import PoolView
from tacl.views.scheduler import ClassView, ModelView, SchedulerView
from tacl.views.status import HUNG_S, Health, ModelStatus, Reports, Status, assess

LATENCY_BUCKETS_S = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400, 3 * 86_400)
PLANNING_BUCKETS_S = (0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5)
OUTCOMES = ("published", "candidate", "failed", "rejected", "cancelled")
PHASES = ("waiting", "pinning", "running", "publishing", "resting")
_TOPS_S = (*LATENCY_BUCKETS_S, inf)
_NO_LATENCIES = (0,) * len(_TOPS_S), 0.0


def _due_s(model: ModelView) -> float | None:
    return min((each for each in (model.due_s, model.tally.unmet_s) if each is not None), default=None)


_OF_MODEL: dict[str, tuple[str, Callable[[ModelView], float | None]]] = {
    "requests_total": ("Requests taken in.", lambda m: m.tally.requests),
    "bound_violations_total": ("Bounds missed, counted as each passes.", lambda m: m.tally.missed),
    "failed_attempts_total": ("Training attempts that failed.", lambda m: m.tally.failed_attempts),
    "epochs_total": ("Epochs that hooked trainers have reported.", lambda m: m.tally.epochs),
    "rent_total": ("Its legs' share of the pools' rent.", lambda m: m.tally.rent + m.trials.rent),
    "queue_depth": ("Open requests, waiting or in training.", lambda m: m.open_requests),
    "overdue_requests": ("Open requests whose bound has passed.", lambda m: m.overdue),
    "at_risk_requests": ("Open requests that are planned to end late, or have nowhere to run.", lambda m: m.at_risk),
    "open_trials": ("Tuning trials, waiting or in training.", lambda m: m.open_trials),
    "paused": ("1 while the model is paused.", lambda m: m.paused),
    "due_timestamp_seconds": ("The earliest bound that no version has answered.", _due_s),
}
_OF_DATA: dict[str, tuple[str, Callable[[DataView], float | None]]] = {
    "last_scan_timestamp_seconds": ("When the watcher last looked at the data.", lambda d: d.scanned_s),
    "unrequested_timestamp_seconds": ("Since when data has waited for its trigger.", lambda d: d.oldest_s),
    "unreadable_files": ("Data files that cannot be read.", lambda d: d.unreadable_files),
    "rejections_in_a_row": ("Candidates turned down since the last version.", lambda d: d.rejections_in_a_row),
}
_OF_POOL: dict[str, tuple[str, Callable[[PoolView], float | None]]] = {
    "pool_workers": ("Workers of the pool that are up.", lambda p: p.up),
    "pool_starting_workers": ("Workers that have been asked for, and have not joined.", lambda p: p.starting),
    "pool_max_workers": ('The pool\'s "max".', lambda p: p.most),
    "pool_start_seconds": ("How long its recent starts took.", lambda p: p.boot_s),
    "pool_in_trouble": ("1 while its last start has failed, or one is overdue.", lambda p: bool(p.trouble)),
    "pool_rent_total": ("Rent, start-up and idle time included.", lambda p: p.rent),
    "pool_up_seconds_total": ("The time that its workers were up, start-up included.", lambda p: p.up_s),
    "pool_idle_energy_joules_total": ('That time at its "idle_watts".', lambda p: p.idle_j),
    "pool_starts_total": ("Workers that have joined.", lambda p: p.starts),
    "pool_failed_starts_total": ("Workers that could not start.", lambda p: p.failed_starts),
    "pool_preemptions_total": ("Workers that were taken away.", lambda p: p.preemptions),
}


class _Shown(NamedTuple):
    reports: Reports
    models: Mapping[str, ModelConfig]
    clock_s: float


class Metrics:
    """The source of /metrics. The scheduler replaces its snapshot in one assignment, so a scrape needs no lock.

    The series of each model are formatted here, since the client library is slow for a thousand models.
    """

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._shown: _Shown | None = None
        # By model, the requests in each bucket with the last for +Inf, and the sum of their latencies.
        self._latencies: dict[str, tuple[tuple[int, ...], float]] = {}
        self._registry = registry = CollectorRegistry()
        self.planning = Histogram(
            "tacl_planning_seconds", "Time of one round of planning.", buckets=PLANNING_BUCKETS_S, registry=registry
        )
        self.entries = Counter("tacl_log_entries", "Log entries that this process has acted on.", registry=registry)
        self.undecodable = Counter("tacl_undecodable_entries", "Log entries that were set aside.", registry=registry)
        self.workers_lost = Counter("tacl_workers_lost", "Workers that went silent.", registry=registry)
        ProcessCollector(registry=registry)

    def show(self, reports: Reports, models: Mapping[str, ModelConfig]) -> None:
        # Start each new model's series at zero, or Prometheus would miss its first increase.
        if reports.view and (new := reports.view.models.keys() - self._latencies.keys()):
            self._latencies = self._latencies | dict.fromkeys(sorted(new), _NO_LATENCIES)
        self._shown = _Shown(reports, models, time.monotonic())

    def step_down(self) -> None:
        self._shown = None

    def observe_latency(self, model: str, latency_s: float) -> None:
        counts, sum_s = self._latencies.get(model, _NO_LATENCIES)
        counts = tuple(count + (latency_s <= top_s) for count, top_s in zip(counts, _TOPS_S, strict=True))
        self._latencies[model] = counts, sum_s + latency_s

    def exposition(self) -> bytes:
        """All metrics in Prometheus's text format."""
        return generate_latest(self._registry) + "".join(self._families()).encode(errors="replace")

    def _families(self) -> Iterator[str]:
        yield _of_latencies(dict(self._latencies))
        shown = self._shown
        age_s = time.monotonic() - shown.clock_s if shown else inf
        yield _family("leader", "1 while this scheduler leads.", [], {(): age_s < HUNG_S})
        if shown and age_s < HUNG_S and (view := shown.reports.view):
            yield from _of_status(assess(shown.reports, view.at_s + age_s), shown.reports.health)
            yield from _of_candidates(view.models, shown.reports.stored or {})
            yield from _of_models(view.models)
            yield from _of_workers(view)
            for name, (about, read) in _OF_POOL.items():
                yield _family(name, about, ["pool"], {(each.name,): read(each) for each in view.pools})
            yield from _of_data(shown.reports.data)
            yield from _of_config(shown.models, shown.reports.health)


def _family(name: str, about: str, labels: list[str], values: Mapping[Any, float | None]) -> str:
    """Format one metric with all its series. An unknown value is left out, never shown as zero."""
    name, kind = f"tacl_{name}", "counter" if name.endswith("_total") else "gauge"
    series = name + "{" + ",".join(f'{label}="%s"' for label in labels) + "}" if labels else name
    lines = (f"{series % own} {float(value)}\n" for own, value in values.items() if value is not None)
    return f"# HELP {name} {about}\n# TYPE {name} {kind}\n{''.join(lines)}"


def _escaped(label: str) -> str:
    """Escape a label's value. Models' names and tacl's own words never need that."""
    return label.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


def _of_latencies(latencies: Mapping[str, tuple[tuple[int, ...], float]]) -> str:
    name, about = "tacl_request_latency_seconds", "Time from a request's arrival until its version was published."
    lines, tops = [f"# HELP {name} {about}\n# TYPE {name} histogram\n"], list(map(floatToGoString, _TOPS_S))
    for model, (counts, sum_s) in latencies.items():
        lines += (f'{name}_bucket{{le="{top}",model="{model}"}} {n}\n' for top, n in zip(tops, counts, strict=True))
        lines.append(f'{name}_count{{model="{model}"}} {counts[-1]}\n{name}_sum{{model="{model}"}} {sum_s}\n')
    return "".join(lines)


def _of_status(status: Status, health: Health) -> Iterator[str]:
    yield _family(
        "model_state",
        "1 for each state that a model is in, as in tacl status.",
        ["model", "state", "level"],
        {(name, state, LEVELS[state]): 1 for name, model in status.models.items() for state in model.conditions},
    )
    yield _family(
        "live_version",
        "The number of the live version.",
        ["model"],
        {(name,): model.live.version for name, model in status.models.items() if model.live},
    )
    published_s = {(name,): _published_s(model) for name, model in status.models.items()}
    about = "When the last version was published or promoted."
    yield _family("last_publish_timestamp_seconds", about, ["model"], published_s)
    about = "Faults of the scheduler's own, such as a config that it cannot load."
    yield _family("scheduler_problems", about, [], {(): len(health.problems)})


def _published_s(model: ModelStatus) -> float | None:
    """Only the store knows of a promotion. After a rollback, only the scheduler knows of the last publication."""
    promoted_s = model.live.since_s if model.live and not model.live.restored else None
    published_s = model.requests.tally.published_s if model.requests else None
    return max(filter(None, (promoted_s, published_s)), default=None)


def _of_candidates(models: Iterable[str], stored: Mapping[str, StoreView]) -> Iterator[str]:
    waiting = {(name,): view.waiting for name in models if (view := stored.get(name)) and view.waiting}
    about = "Candidates that wait for a person or a canary."
    yield _family("waiting_candidates", about, ["model"], {key: len(each.versions) for key, each in waiting.items()})
    about = "When the oldest waiting candidate was trained."
    yield _family("candidate_timestamp_seconds", about, ["model"], {key: each.since_s for key, each in waiting.items()})


def _of_models(models: Mapping[str, ModelView]) -> Iterator[str]:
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


def _of_workers(view: SchedulerView) -> Iterator[str]:
    # The number after a class's name changes as workers come and go, so classes of one hardware are added up.
    alike: dict[str, list[ClassView]] = defaultdict(list)
    for each in view.classes:
        alike[_escaped(each.name.partition("#")[0])].append(each)
    workers: dict[tuple[str, str], int] = {}
    legs: dict[tuple[str, str], int] = {}
    watts, utilisation, shares, packed = (dict[tuple[str], float]() for _ in range(4))
    for name, classes in alike.items():
        workers[name, "busy"] = sum(each.busy for each in classes)
        workers[name, "idle"] = sum(each.workers - each.busy - each.reserved for each in classes)
        workers[name, "reserved"] = sum(each.reserved for each in classes)
        legs[name, "guaranteed"] = sum(each.guaranteed for each in classes)
        legs[name, "opportunistic"] = sum(each.opportunistic for each in classes)
        packed[name,] = sum(each.packed for each in classes)
        used = [each.utilisation * each.workers for each in classes if each.utilisation is not None]
        if len(used) == len(classes) and any(each.workers for each in classes):
            utilisation[name,] = sum(used) / sum(each.workers for each in classes)
        if throttled := sum(each.throttled for each in classes):
            shares[name,] = sum(each.shares for each in classes) / throttled
        if len(known := [each.watts for each in classes if each.watts is not None]) == len(classes):
            watts[name,] = sum(known)
    yield _family("workers", "Workers in the pool.", ["class", "state"], workers)
    yield _family("power_watts", "Power above idle, at the last heartbeat.", ["class"], watts)
    yield _family("legs", "Running legs, a gang's once for each member.", ["class", "kind"], legs)
    yield _family("packed_legs", "Running legs that share a worker at full speed.", ["class"], packed)
    yield _family("utilisation_ratio", "Mean utilisation of the workers, idle ones included.", ["class"], utilisation)
    yield _family("opportunistic_share_ratio", "Mean compute share of the throttled legs.", ["class"], shares)
    yield _family("updates", "Open updates.", ["phase"], {(phase,): view.phases.get(phase, 0) for phase in PHASES})
    yield _family(
        "refused_proposals_total",
        "The planner's proposals that no longer fitted.",
        ["reason"],
        {(_escaped(reason),): count for reason, count in view.refusals.items()},
    )


def _of_data(data: Mapping[str, DataView]) -> Iterator[str]:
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


def _of_config(models: Mapping[str, ModelConfig], health: Health) -> Iterator[str]:
    yield _family(
        "bound_seconds", 'The model\'s "within".', ["model"], {(name,): model.within for name, model in models.items()}
    )
    yield _family(
        "watcher_heard_timestamp_seconds",
        "When a watcher last spoke of a model that needs one, or else when this scheduler began to lead.",
        ["model"],
        {(name,): watch.heard_s or health.leading_since_s for name, watch in health.watches.items()},
    )
