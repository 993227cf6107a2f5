"""The values that every part of tacl passes around. All are immutable, and times are seconds on Redis's clock."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tacl.core.units import show_energy

Device = Literal["cpu", "gpu"]
Params = dict[str, Any]
# guaranteed: a planned leg that keeps its worker.
# opportunistic: a planned leg that is preempted if another update would otherwise miss its bound.
# borrowed: a leg outside the plan, which uses capacity that the planned legs leave free.
LegKind = Literal["guaranteed", "opportunistic", "borrowed"]

# These limits also keep NaN and infinity out of the state, because the decoder rejects an entry that exceeds one.
LARGEST = 1e18
Amount = Annotated[float, Meta(ge=0, le=LARGEST)]
Signed = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
Count = Annotated[int, Meta(ge=0, le=10**9)]
Epochs = Annotated[int, Meta(ge=1, le=10**9)]
Name = Annotated[str, Meta(min_length=1, max_length=1000)]
GangSize = Annotated[int, Meta(ge=1, le=4096)]
Neighbours = Annotated[int, Meta(ge=0, le=8)]
PackedLegs = Annotated[int, Meta(ge=1, le=256)]
Share = Annotated[float, Meta(ge=0, le=1)]

NEVER = math.inf
CARBON = "kg CO₂e"
# For this long after a request has ended, a repeat of its id is answered with the stored outcome.
REMEMBER_S = 7 * 86_400
# The ids of tuning trials start with this.
TRIAL_PREFIX = "trial~"
# A run that scores a model's versions is scheduled like a trial, and its id starts with this.
SCORING_PREFIX = f"{TRIAL_PREFIX}score~"
# The reason that is shown for work that was stopped at the energy that a budget allows it.
OVER_BUDGET = "it used up its part of the budget"
OutcomeStatus = Literal["published", "candidate", "finished", "failed", "rejected", "cancelled"]
# Why a request was cancelled, where a program needs to know. The `reason` beside it is only for people.
CancelCode = Literal["no_new_data", "over_budget"]
# The fraction by which neighbours (opportunistic legs on the same worker) may slow a guaranteed leg.
TOLERANCE = 0.05


class Value(Struct, frozen=True):
    """Base of everything that is written to the log."""


class Energy(Value, frozen=True):
    """Joules above the hardware's idle draw, split into those that a sensor measured and those that were estimated."""

    measured_j: float = 0.0
    estimated_j: float = 0.0

    @property
    def total_j(self) -> float:
        return self.measured_j + self.estimated_j

    def __add__(self, other: "Energy") -> "Energy":
        return Energy(self.measured_j + other.measured_j, self.estimated_j + other.estimated_j)

    def __str__(self) -> str:
        parts = ((self.measured_j, "measured"), (self.estimated_j, "estimated"))
        return " + ".join(f"{show_energy(joules)} {label}" for joules, label in parts if joules) or "none reported"

    def beyond(self, counted: "Energy") -> "Energy":
        """The part of this running total that `counted` does not cover yet."""
        return Energy(max(0.0, self.measured_j - counted.measured_j), max(0.0, self.estimated_j - counted.estimated_j))


class Penalty(Value, frozen=True):
    """What lateness x > 0 costs, before the request's weight.

    default: Costs.miss_cost + Costs.late_cost_per_hour × x in hours. indicator: prohibitive, but finite.
    linear: eta × x in hours. exponential: eta × (exp(x / scale_s) − 1).
    """

    kind: Literal["default", "indicator", "linear", "exponential"] = "default"
    eta: Amount = 10.0
    scale_s: Annotated[float, Meta(gt=0, le=LARGEST)] = 3600.0


class Costs(Value, frozen=True):
    """Installation-wide figures for planning. `handover_s` is the default until a model's own has been measured."""

    miss_cost: Amount = 100.0
    late_cost_per_hour: Amount = 10.0
    handover_s: Amount = 30.0
    # The time that a request needs besides training: for dispatch, pinning the data and publishing.
    overhead_s: Amount = 0.0


class Tariff(Value, frozen=True):
    """The price of a kWh over time, as steps. The first price also applies before its start, and the last for ever."""

    starts_s: tuple[Signed, ...] = (0.0,)
    prices: tuple[Signed, ...] = (1.0,)
    # The prices' unit: CARBON, a currency, or "" for an unnamed currency. With None they are only relative weights.
    unit: str | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.starts_s) == len(self.prices) or list(self.starts_s) != sorted(self.starts_s):
            raise ValueError("a tariff needs a price for each start, and its starts in order")


class TeamPolicy(Value, frozen=True):
    """The limits that the operator sets for a team. Its models' weights only rank them within the team."""

    name: str
    # The most workers that its updates may use at once. None: no limit.
    workers: Count | None = None
    weight: Amount = 1.0
    # The largest weight among its models. A request of that weight or more gets the team's `weight`.
    heaviest: Annotated[float, Meta(gt=0, le=LARGEST)] = 1.0


class ModelPolicy(Value, frozen=True):
    """What the scheduler needs to know of a model. It holds no command and no path."""

    within_s: Amount | None = None
    # None for a plain trainer, which has no hook and so runs in one leg.
    epochs: Epochs | None = None
    weight: Amount = 1.0
    penalty: Penalty = Penalty()
    device: Device | Literal["any"] = "cpu"
    memory_gb: Amount = 0.0
    # Patterns for the names of the hardware or pools that the model may use. Empty means any.
    classes: tuple[str, ...] = ()
    retries: Count = 2
    workers: GangSize = 1
    # Whether the model has sources. If so, a request without a batch has its data listed before it is placed.
    has_data: bool = False
    # The id of the model's recipe on the scheduler's machine. A worker with a different id gets none of its updates.
    recipe: str = ""
    team: TeamPolicy | None = None


class Hardware(Value, frozen=True):
    """What workers of a class have in common. Profiles are kept by `name`."""

    name: Name
    device: Device
    memory_gb: Amount
    # The power limits that the operator lets tacl set. The device's default is always allowed too.
    power_limits_w: tuple[Amount, ...] = ()
    # Whether this is a MIG slice of a GPU. NCCL does not run between slices, so they cannot join a gang.
    sliced: bool = False


class WorkerInfo(Value, frozen=True):
    """A worker's description of itself, sent when it joins. `session` is new each time its process starts."""

    id: Name
    session: Name
    hardware: Hardware
    # The models that it has a command for; None means every one.
    models: tuple[str, ...] | None = None
    # When the worker will shut down, if that is known, as for a Slurm job.
    until_s: Amount | None = None
    # How many opportunistic legs may run beside its guaranteed one. With 0, it runs one leg at a time.
    neighbours: Neighbours = 0
    # The host:port that a gang's members connect to when this worker is its first rank.
    rendezvous: str = ""
    # A gang's workers must share a site. It is the worker's host, or "" if it can be reached from other hosts.
    site: str = ""
    # How many packed legs it may run at once. With 1, it packs none.
    most_legs: PackedLegs = 1
    # For a GPU, its share of its host's cores and memory, which its packed legs must fit too. 0 is no limit.
    cores: Amount = 0.0
    host_memory_gb: Amount = 0.0
    # An initial estimate of the extra watts that the worker draws while it runs anything, however many legs.
    awake_watts: Amount = 0.0
    # The id of its rental, if tacl started the worker from a pool.
    rental: str = ""
    # The id of the recipe that it has for each of `models`, in that order.
    recipes: tuple[str, ...] = ()


class Reading(Value, frozen=True, omit_defaults=True):
    """A worker's live sensor values. They travel with heartbeats, outside the log. None means unknown."""

    # Power above idle, for all the worker's legs together.
    watts: float | None = None
    # From 0 to 1.
    utilisation: float | None = None
    # By attempt, the share of the time that each opportunistic leg may compute.
    shares: dict[str, float] = {}


class Checkpoint(Value, frozen=True):
    """Saved training state in the store, after `epoch` epochs."""

    attempt: str
    epoch: int


class Leg(Value, frozen=True, tag=True):
    """The task in a worker's queue: train an update from checkpoint `resume` until `until_epoch` epochs are done.

    The scheduler sends it again, with the same `attempt`, when it changes or may have been lost. The latest copy wins.
    A new `until_epoch` or power limit applies from the next epoch boundary, and any other change applies at once.
    """

    attempt: str
    update: str
    model: str
    workers: tuple[str, ...]
    # None for a plain trainer, which runs to its end and ignores `until_epoch`.
    epochs: int | None
    until_epoch: int
    samples: float
    profile: str
    resume: Checkpoint | None = None
    power_limit_w: float | None = None
    # False for an opportunistic leg, which is throttled or stopped as soon as a guaranteed leg needs its worker.
    guaranteed: bool = True
    params: Params = {}
    # Being slowed by TOLERANCE could cost the update its bound, so the worker suspends this leg's neighbours.
    hurried: bool = False
    # The leg's expected peak memory, or 0 if that is not known.
    memory_gb: float = 0.0
    # For a gang: the receiver's index in `workers`, and the address that the members connect to. Only rank 0 reports
    # epochs and saves checkpoints.
    rank: int = 0
    rendezvous: str = ""
    # The leg may run beside other packed legs. Packed legs never preempt or throttle each other.
    packed: bool = False
    # The share of its worker that it is expected to keep busy when alone; 1 if that is not known.
    load: float = 1.0
    # An energy limit: each worker stops the leg when its own part has used this much.
    most_j: float | None = None

    @property
    def first_epoch(self) -> int:
        return self.resume.epoch if self.resume else 0


class Trial(Value, frozen=True):
    """Marks a request as a tuning trial. All trials of one search share their data and base version."""

    search: str
    # The hardware that the trial must use, so that its energy is comparable. None allows any that the model may use.
    hardware: str | None = None


class TrialRun(Value, frozen=True):
    """The energy that a trial used. `hardware` is None if it never ran, and `lost_j` went into work that was redone."""

    hardware: str | None
    energy: Energy
    lost_j: float


class Outcome(Value, frozen=True):
    """How a request ended. A trial, which is never published, ends as "finished".

    "candidate": its `version` is trained, and waits for a person or a canary before it goes live.
    """

    request: str
    model: str
    status: OutcomeStatus
    latency_s: float
    late: bool = False
    update: str = ""
    version: int | None = None
    reason: str = ""
    metrics: dict[str, float] = {}
    trial: TrialRun | None = None
    code: CancelCode | None = None
