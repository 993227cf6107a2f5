"""The values that every part of tacl passes around. All are immutable, and times are seconds on Redis's clock."""

import math
from typing import Any, Literal

from msgspec import Struct

from tacl.units import show_energy

Device = Literal["cpu", "gpu"]
Params = dict[str, Any]

NEVER = math.inf
CARBON = "kg CO₂e"
# How long after a request has ended its id is still answered with its outcome.
REMEMBER_S = 7 * 86_400
# The ids of tuning trials start with this.
TRIAL_PREFIX = "trial~"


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
    eta: float = 10.0
    scale_s: float = 3600.0


class Costs(Value, frozen=True):
    """Pool-wide figures for planning. `handover_s` holds until a profile has measured its own."""

    miss_cost: float = 100.0
    late_cost_per_hour: float = 10.0
    handover_s: float = 30.0
    # What a request needs around its training: dispatch, pinning the data and publishing.
    overhead_s: float = 0.0


class Tariff(Value, frozen=True):
    """A price per kWh from each start on. The first also holds before its start, and the last for ever."""

    starts_s: tuple[float, ...] = (0.0,)
    prices: tuple[float, ...] = (1.0,)
    # What they count in: CARBON, a currency, or "" for money that has no name. None: they only weigh energy.
    unit: str | None = None


class ModelPolicy(Value, frozen=True):
    """What the scheduler needs to know of a model. It holds no command and no path."""

    within_s: float | None = None
    # None: the trainer is not hooked, and runs whole.
    epochs: int | None = None
    weight: float = 1.0
    penalty: Penalty = Penalty()
    device: Device | Literal["any"] = "cpu"
    memory_gb: float = 0.0
    # Patterns for the hardware it may use; none means any.
    classes: tuple[str, ...] = ()
    retries: int = 2


class Hardware(Value, frozen=True):
    """What workers of a class have in common. Profiles are kept by `name`."""

    name: str
    device: Device
    memory_gb: float
    # The limits that the operator lets tacl set, besides leaving the device as it is.
    power_limits_w: tuple[float, ...] = ()


class WorkerInfo(Value, frozen=True):
    """A worker as it introduces itself. `session` is new each time its process starts."""

    id: str
    session: str
    hardware: Hardware
    # The models that it has a command for; None means every one.
    models: tuple[str, ...] | None = None
    # When it will leave, if it knows.
    until_s: float | None = None


class Checkpoint(Value, frozen=True):
    """Saved training state in the store, after `epoch` epochs."""

    attempt: str
    epoch: int


class Leg(Value, frozen=True, tag=True):
    """The task in a worker's queue: run an update on from `resume` until `until_epoch` epochs are done.

    It comes again under the same attempt when its end or its power limit changes, or when it may have been lost.
    The latest copy holds, from the next epoch boundary.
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
    guaranteed: bool = True
    params: Params = {}

    @property
    def first_epoch(self) -> int:
        return self.resume.epoch if self.resume else 0


class Trial(Value, frozen=True):
    """Marks a request as a tuning trial. Those of one search share their data and base version."""

    search: str
    # Energy compares only on like hardware. None: any that the model may use.
    hardware: str | None = None


class TrialRun(Value, frozen=True):
    """What a trial took. `hardware` is None if it never ran, and `lost_j` went into attempts that saved nothing."""

    hardware: str | None
    energy: Energy
    lost_j: float


class Outcome(Value, frozen=True):
    """How a request ended. A trial, which is never published, ends as "finished"."""

    request: str
    model: str
    status: Literal["published", "finished", "failed", "rejected", "cancelled"]
    latency_s: float
    late: bool = False
    update: str = ""
    version: int | None = None
    reason: str = ""
    metrics: dict[str, float] = {}
    trial: TrialRun | None = None
