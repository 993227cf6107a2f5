"""A scenario: a cluster, its profiles and its requests, and how they reach the scheduler's machine as events."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Literal, cast, get_args

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from tacl.config.section import NotNegative, Positive, Section
from tacl.config.tariff import Price
from tacl.core import events
from tacl.core.domain import Costs, GangSize, Hardware, ModelPolicy, Penalty, Share, Tariff, WorkerInfo
from tacl.core.pools import PoolPolicy

PenaltyKind = Literal["default", "indicator", "linear", "exponential"]
# Seconds, bounded so that a float still resolves a hundredth of one.
Time = Annotated[float, Meta(ge=0, le=1e11)]
MAX_WORKERS = 1_000_000
# The most legs that may be packed on a worker of a class whose profiles have loads.
MOST_LEGS = 32


class ScenarioSettings(Section, frozen=True, kw_only=True):
    """scenario.toml."""

    handover_s: Time = 30.0
    energy_price: Price = 1.0
    miss_cost: NotNegative = 100.0
    late_cost_per_hour: NotNegative = 10.0
    penalty: PenaltyKind = "default"
    penalty_eta: NotNegative = 10.0
    penalty_scale_s: Positive = 3600.0
    # False: the scheduler learns times, watts, loads and memory only from reports.
    profiles_known: bool = True


class ClassRow(Struct, frozen=True, kw_only=True):
    """A row of workers.csv."""

    name: str = field(name="class")
    count: Annotated[int, Meta(ge=0, le=MAX_WORKERS)]
    memory_gb: NotNegative
    idle_watts: NotNegative = 0.0
    awake_watts: NotNegative = 0.0
    # If this is given, the class's workers are started and stopped.
    boot_s: Time | None = None
    hourly_price: NotNegative = 0.0

    def __post_init__(self) -> None:
        _check_name("class", self.name)
        if self.hourly_price and self.boot_s is None:
            raise ValueError("hourly_price is the rent of workers that are started and stopped; give boot_s too")


class ProfileRow(Struct, frozen=True, kw_only=True):
    """A row of profiles.csv. `watts` is all that the worker draws, idle power included."""

    profile: str
    worker_class: str = field(name="class")
    power_limit_w: Positive | None = None
    seconds_per_sample: Time
    seconds_per_epoch: Time = 0.0
    watts: NotNegative
    memory_gb: NotNegative = 0.0
    memory_gb_per_sample: NotNegative = 0.0
    load: Share | None = None

    def __post_init__(self) -> None:
        if not self.seconds_per_sample and not self.seconds_per_epoch:
            raise ValueError("an epoch would take no time; give seconds_per_sample or seconds_per_epoch")

    def epoch_s(self, samples: float) -> float:
        return self.seconds_per_sample * samples + self.seconds_per_epoch

    def needs_gb(self, samples: float) -> float:
        return self.memory_gb_per_sample * samples + self.memory_gb


class PairRow(Struct, frozen=True, kw_only=True):
    """A row of pairs.csv: a profile's speed beside an unthrottled neighbour, as a share of its speed alone.

    A speed of 0 means that the two do not fit on one worker.
    """

    worker_class: str = field(name="class")
    profile: str
    neighbour: str
    speed: Annotated[float, Meta(ge=0, le=2)]


class AvailabilityRow(Struct, frozen=True, kw_only=True):
    """A row of availability.csv: from `start_s` on, only the class's first `count` workers are available."""

    worker_class: str = field(name="class")
    start_s: Time
    count: Annotated[int, Meta(ge=0, le=MAX_WORKERS)]


class RequestRow(Struct, frozen=True, kw_only=True):
    """A row of requests.csv. Only the simulated worker may look at `slowdown`."""

    id: str
    model: str = ""
    profile: str
    arrival_s: Time
    samples: Annotated[float, Meta(ge=0, le=1e12)]
    epochs: Annotated[int, Meta(ge=1, le=10**6)]
    bound_s: Time
    weight: NotNegative = 1.0
    slowdown: Annotated[float, Meta(gt=0, le=1000)] = 1.0
    penalty: str | None = None
    penalty_eta: NotNegative | None = None
    penalty_scale_s: Positive | None = None
    workers: GangSize = 1

    def __post_init__(self) -> None:
        _check_name("id", self.id)
        if self.penalty and self.penalty.lower() not in get_args(PenaltyKind):
            raise ValueError(f"penalty: {self.penalty!r} is not one of {', '.join(get_args(PenaltyKind))}")

    @property
    def due_s(self) -> float:
        return self.arrival_s + self.bound_s


@dataclasses.dataclass(frozen=True)
class Scenario:
    name: str
    settings: ScenarioSettings
    classes: dict[str, ClassRow]
    # By profile, class and power limit.
    profiles: dict[tuple[str, str, float | None], ProfileRow]
    # By id, in order of arrival.
    requests: dict[str, RequestRow]
    tariff: Tariff
    # By class, profile and neighbour. The workers of a class that has any take one neighbour.
    pairs: dict[tuple[str, str, str], PairRow] = dataclasses.field(default_factory=dict)
    # In order of time.
    availability: tuple[AvailabilityRow, ...] = ()

    @cached_property
    def workers(self) -> dict[str, WorkerInfo]:
        workers: dict[str, WorkerInfo] = {}
        for name, row in self.classes.items():
            limits = {limit for _, worker_class, limit in self.profiles if worker_class == name and limit}
            hardware = Hardware(name, "gpu", row.memory_gb, tuple(sorted(limits)))
            neighbours = int(any(pair[0] == name for pair in self.pairs))
            packs = any(each.load for each in self.profiles.values() if each.worker_class == name)
            first = WorkerInfo(name, "simulated", hardware, neighbours=neighbours, awake_watts=row.awake_watts)
            first = replace(first, most_legs=MOST_LEGS if packs else 1)
            workers |= {f"{name}-{n}": replace(first, id=f"{name}-{n}") for n in range(1, row.count + 1)}
        return workers

    @cached_property
    def pools(self) -> dict[str, PoolPolicy]:
        """The classes whose workers are started and stopped."""
        spot = {row.worker_class for row in self.availability}
        return {
            name: PoolPolicy(
                most=row.count,
                hourly_price=row.hourly_price,
                idle_watts=row.idle_watts,
                spot=name in spot,
                device="gpu",
                boot_s=row.boot_s,
                example=self.workers[f"{name}-1"],
            )
            for name, row in self.classes.items()
            if row.boot_s is not None and row.count
        }

    @cached_property
    def _rows_of(self) -> dict[str, list[ProfileRow]]:
        rows: dict[str, list[ProfileRow]] = {}
        for row in self.profiles.values():
            rows.setdefault(row.profile, []).append(row)
        return rows

    def watts_above_idle(self, row: ProfileRow) -> float:
        return row.watts - self.classes[row.worker_class].idle_watts

    def penalty(self, request: RequestRow) -> Penalty:
        usual = self.settings
        return Penalty(
            cast(PenaltyKind, (request.penalty or usual.penalty).lower()),
            usual.penalty_eta if request.penalty_eta is None else request.penalty_eta,
            request.penalty_scale_s or usual.penalty_scale_s,
        )

    def opening_events(self) -> Iterator[events.Event]:
        """All that the scheduler knows at time 0. Requests that stand alone belong to the model ""."""
        settings = self.settings
        models = dict.fromkeys((request.model for request in self.requests.values()), ModelPolicy(device="any"))
        costs = Costs(settings.miss_cost, settings.late_cost_per_hour, settings.handover_s)
        yield events.Configured(models, costs, self.pools)
        yield events.TariffChanged(self.tariff)
        for (profile, name, limit), row in self.profiles.items() if settings.profiles_known else ():
            times, memory = (row.seconds_per_sample, row.seconds_per_epoch), (row.memory_gb, row.memory_gb_per_sample)
            yield events.ProfileGiven(
                profile, name, limit, *times, self.watts_above_idle(row), *memory, row.load or None
            )
        yield from (events.WorkerJoined(each) for each in self.workers.values() if each.hardware.name not in self.pools)

    def requested(self, request: RequestRow) -> events.Requested:
        """The event to apply at the request's arrival."""
        rows = self._rows_of[request.profile]
        fitting = (row for row in rows if row.needs_gb(request.samples) <= self.classes[row.worker_class].memory_gb)
        return events.Requested(
            request.id,
            request.model,
            request.samples,
            within_s=request.bound_s,
            epochs=request.epochs,
            weight=request.weight,
            penalty=self.penalty(request),
            profile=request.profile,
            alone=not request.model,
            workers=request.workers,
            only_on=tuple((row.worker_class, row.power_limit_w) for row in fitting),
        )


def _check_name(column: str, name: str) -> None:
    """These names go into legs.csv, where "+" joins ids and a spreadsheet must find no formula."""
    if not name[:1].isalnum() or "+" in name or not name.isprintable() or len(name) > 200:
        raise ValueError(f"{column}: {name[:40]!r} must start with a letter or digit, hold no '+' and fit on a line")
