"""The values that every part of tacl passes around. All are immutable, and times are seconds on Redis's clock."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tacl.core.units import show_energy

Device = Literal["cpu", "gpu"]
Params = dict[str, Any]
# guaranteed: it keeps its worker. opportunistic: it is planned too, but gives way to an update that is pressed.
# borrowed: it uses what the planned legs leave over, and the plan does not count on it.
LegKind = Literal["guaranteed", "opportunistic", "borrowed"]

# Bounds also keep NaN and infinity out of the state: the decoder sets aside an entry that breaks one.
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
# How long after a request has ended its id is still answered with its outcome.
REMEMBER_S = 7 * 86_400
# The ids of tuning trials start with this.
TRIAL_PREFIX = "trial~"
# Scoring a model's versions takes a trial's way, and its ids start with this.
SCORING_PREFIX = f"{TRIAL_PREFIX}score~"
# The reason that is shown for work that was stopped at the energy that a budget allows it.
OVER_BUDGET = "it used up its part of the budget"
OutcomeStatus = Literal["published", "candidate", "finished", "failed", "rejected", "cancelled"]
# Why a request was cancelled, where a program needs to know. The `reason` beside it is only for people.
CancelCode = Literal["no_new_data", "over_budget"]
# How much its neighbours may slow a guaranteed leg.
TOLERANCE = 0.05


class Value(Struct, frozen=True):
    """Base of everything that is written to the log."""


class Energy(Value, frozen=True):
    """Joules above what the hardware draws when idle, by how they are known."""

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
    """Pool-wide figures for planning. `handover_s` holds until a profile has measured its own."""

    miss_cost: Amount = 100.0
    late_cost_per_hour: Amount = 10.0
    handover_s: Amount = 30.0
    # What a request needs around its training: dispatch, pinning the data and publishing.
    overhead_s: Amount = 0.0


class Tariff(Value, frozen=True):
    """A price per kWh from each start on. The first also holds before its start, and the last for ever."""

    starts_s: tuple[Signed, ...] = (0.0,)
    prices: tuple[Signed, ...] = (1.0,)
    # What they count in: CARBON, a currency, or "" for money that has no name. None: they only weigh energy.
    unit: str | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.starts_s) == len(self.prices) or list(self.starts_s) != sorted(self.starts_s):
            raise ValueError("a tariff needs a price for each start, and its starts in order")


class TeamPolicy(Value, frozen=True):
    """What the operator allows a team. Its models' own weights only rank them among themselves."""

    name: str
    # The most workers that its updates may use at once. None: no limit.
    workers: Count | None = None
    weight: Amount = 1.0
    # The largest weight among its models. A request of that weight or more gets the team's `weight`.
    heaviest: Annotated[float, Meta(gt=0, le=LARGEST)] = 1.0


class ModelPolicy(Value, frozen=True):
    """What the scheduler needs to know of a model. It holds no command and no path."""

    within_s: Amount | None = None
    # None: the trainer is not hooked, and runs whole.
    epochs: Epochs | None = None
    weight: Amount = 1.0
    penalty: Penalty = Penalty()
    device: Device | Literal["any"] = "cpu"
    memory_gb: Amount = 0.0
    # Patterns for the hardware it may use; none means any.
    classes: tuple[str, ...] = ()
    retries: Count = 2
    workers: GangSize = 1
    # Whether it has sources, so that a request without a batch must be measured before it is placed.
    has_data: bool = False
    # The id of its recipe on the scheduler's machine. A worker whose own differs gets none of its updates.
    recipe: str = ""
    team: TeamPolicy | None = None


class Hardware(Value, frozen=True):
    """What workers of a class have in common. Profiles are kept by `name`."""

    name: Name
    device: Device
    memory_gb: Amount
    # The limits that the operator lets tacl set, besides leaving the device as it is.
    power_limits_w: tuple[Amount, ...] = ()
    # It is a MIG slice of a GPU. NCCL does not run between those, so they join no gang.
    sliced: bool = False


class WorkerInfo(Value, frozen=True):
    """A worker as it introduces itself. `session` is new each time its process starts."""

    id: Name
    session: Name
    hardware: Hardware
    # The models that it has a command for; None means every one.
    models: tuple[str, ...] | None = None
    # When it will leave, if it knows.
    until_s: Amount | None = None
    # How many opportunistic legs may run beside its guaranteed one. With 0, it runs one leg at a time.
    neighbours: Neighbours = 0
    # The host:port at which a gang that it leads meets.
    rendezvous: str = ""
    # It joins gangs only with workers of the same site: its host, or "" for all that can reach each other.
    site: str = ""
    # How many packed legs it may run at once. With 1, it packs none.
    most_legs: PackedLegs = 1
    # For a GPU, its share of its host's cores and memory, which its packed legs must fit too. 0 is no limit.
    cores: Amount = 0.0
    host_memory_gb: Amount = 0.0
    # A first guess of the watts above idle that it draws once while in use, however many legs it runs.
    awake_watts: Amount = 0.0
    # For a worker that tacl started from a pool, the id of that start.
    rental: str = ""
    # The id of the recipe that it has for each of `models`, in that order.
    recipes: tuple[str, ...] = ()


class Reading(Value, frozen=True, omit_defaults=True):
    """What a worker is doing just now. It stays out of the log. None is not known."""

    # Above idle, for all its legs together.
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
    """The task in a worker's queue: run an update on from `resume` until `until_epoch` epochs are done.

    It comes again under the same attempt when it changes, or when it may have been lost. The latest copy holds: its
    end and its power limit from the next epoch boundary, and the rest at once.
    """

    attempt: str
    update: str
    model: str
    workers: tuple[str, ...]
    # None: the trainer runs whole, and `until_epoch` means nothing.
    epochs: int | None
    until_epoch: int
    samples: float
    profile: str
    resume: Checkpoint | None = None
    power_limit_w: float | None = None
    # False: it is opportunistic, and is throttled or stopped as soon as a guaranteed leg wants its worker.
    guaranteed: bool = True
    params: Params = {}
    # Its bound has no room for TOLERANCE, so its neighbours stand still.
    hurried: bool = False
    # The memory that it is expected to need at most; 0 if that is not known.
    memory_gb: float = 0.0
    # In a gang: this copy's place in `workers`, and where they meet. Only rank 0 reports epochs and saves.
    rank: int = 0
    rendezvous: str = ""
    # It may run beside other packed legs. None of them displaces or throttles another, whichever are guaranteed.
    packed: bool = False
    # The share of its worker that it is expected to keep busy when alone; 1 if that is not known.
    load: float = 1.0
    # Each of its workers stops it at this much energy.
    most_j: float | None = None

    @property
    def first_epoch(self) -> int:
        return self.resume.epoch if self.resume else 0


class Trial(Value, frozen=True):
    """Marks a request as a tuning trial. Those of one search share their data and base version."""

    search: str
    # Energy compares only on like hardware. None: any that the model may use.
    hardware: str | None = None


class TrialRun(Value, frozen=True):
    """What a trial took. `hardware` is None if it never ran, and `lost_j` went into work that was done again."""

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
