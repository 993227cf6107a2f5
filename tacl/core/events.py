"""Everything that the scheduler's decisions depend on. The log is a sequence of these, and any may come twice."""

import math
from collections.abc import Iterable
from typing import Literal

from tacl.core.domain import (
    Amount,
    CancelCode,
    Costs,
    Count,
    Energy,
    Epochs,
    GangSize,
    LegKind,
    ModelPolicy,
    Name,
    Params,
    Penalty,
    Share,
    Signed,
    Tariff,
    Trial,
    Value,
    WorkerInfo,
)
from tacl.core.pools import PoolPolicy

MAX_PARAMS_DEPTH = 32


class BaseEvent(Value, tag=True, frozen=True, omit_defaults=True):
    """Base of the events. The class name is the tag on the wire."""


class Ticked(BaseEvent, frozen=True):
    """Time passed, and something was waiting for it."""


class Configured(BaseEvent, frozen=True):
    models: dict[str, ModelPolicy]
    costs: Costs = Costs()
    pools: dict[str, PoolPolicy] = {}


class TariffChanged(BaseEvent, frozen=True):
    tariff: Tariff


class ProfileGiven(BaseEvent, frozen=True):
    """A profile that was learnt earlier or elsewhere. Later legs correct it like any other. `watts` is above idle."""

    profile: str
    hardware: str
    power_limit_w: Amount | None
    seconds_per_sample: Amount
    seconds_per_epoch: Amount
    watts: Signed
    memory_gb: Amount = 0.0
    memory_gb_per_sample: Amount = 0.0
    # The share of its worker that it keeps busy when alone. None: it needs the worker to itself.
    load: Share | None = None


class Requested(BaseEvent, frozen=True):
    """A model has data to learn. Fields left at None come from the model's policy."""

    id: Name
    model: str
    # What the data adds to an epoch. None: not counted, so taken to be as much as last time.
    samples: Amount | None = None
    # The watcher's list of that data, in the store. None: the scheduler lists what is unlearnt.
    batch: str | None = None
    # Older samples that an epoch also passes over, as with `train_on = "all"`. Merging counts them once.
    old_samples: Amount = 0.0
    cause: str = ""
    within_s: Amount | None = None
    epochs: Epochs | None = None
    weight: Amount | None = None
    penalty: Penalty | None = None
    profile: str | None = None
    # It runs beside its model's other updates, and merges with none.
    alone: bool = False
    params: Params = {}
    # A trial runs alone, has no bound and is never published. Its model learns and counts nothing of it.
    trial: Trial | None = None
    workers: GangSize | None = None
    # The only pairs of hardware and power limit that it may use. None: all that its model may.
    only_on: tuple[tuple[str, Amount | None], ...] | None = None
    # The energy that a budget allows it. It is cancelled there, and when a lost worker leaves its energy unknown.
    most_j: Amount | None = None
    # It starts from nothing instead of the live version, and learns again all that the model has learnt.
    from_scratch: bool = False

    def __post_init__(self) -> None:
        level: list[object] = list(self.params.values())
        for _ in range(MAX_PARAMS_DEPTH):
            if not level:
                return
            level = [inner for value in level for inner in _inside(value)]
        if level:
            raise ValueError(f"params are nested more than {MAX_PARAMS_DEPTH} deep")


def _inside(value: object) -> Iterable[object]:
    """What a JSON value holds."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return ()
    raise ValueError(f"params must be JSON, which has no {value!r:.60}")


class Cancelled(BaseEvent, frozen=True):
    """Cancel a request. If it shares a started update with others, they are queued again."""

    request: str
    # The name of the API's token that asked for it.
    by: str = ""


class Paused(BaseEvent, frozen=True):
    """While a model is paused it starts no leg. Its requests gather, and their bounds run on."""

    model: str
    paused: bool = True


class Drained(BaseEvent, frozen=True):
    """A drained worker ends its leg and is given no other, also after it restarts."""

    worker: str
    drained: bool = True


class WorkerJoined(BaseEvent, frozen=True):
    worker: WorkerInfo


class WorkerLeft(BaseEvent, frozen=True):
    """It said goodbye, or it is `lost`: its heartbeats stopped."""

    worker: str
    session: str
    lost: bool = False


class StartProposed(BaseEvent, frozen=True):
    """Start an update's next leg on these workers. The id of this entry becomes the attempt.

    If the update has borrowed these very workers, its leg goes on, and only its terms change. An opportunistic leg that
    is there already, and is neither evicted nor packed with it, goes on as its neighbour.
    """

    update: str
    workers: tuple[str, ...]
    power_limit_w: Amount | None
    until_epoch: int
    # The updates right behind it in its model's lane, in order. For a first leg only.
    merge: tuple[str, ...] = ()
    kind: LegKind = "guaranteed"
    packed: bool = False
    # The updates whose legs on these workers are stopped first. They wait again, from their last checkpoints.
    evict: tuple[str, ...] = ()


class ResizeProposed(BaseEvent, frozen=True):
    """Stop or extend the running leg, or change its power limit in place, from the next epoch boundary."""

    update: str
    until_epoch: int
    power_limit_w: Amount | None


class GuaranteeProposed(BaseEvent, frozen=True):
    """The update's opportunistic leg gives way no more."""

    update: str


class ReserveProposed(BaseEvent, frozen=True):
    """The planner keeps these workers for a waiting update, in place of any that it kept before."""

    update: str
    workers: tuple[str, ...]


class RentProposed(BaseEvent, frozen=True):
    """Start a worker of this name from a pool. The id of this entry becomes that of the rental."""

    pool: str
    worker: Name


class ReturnProposed(BaseEvent, frozen=True):
    """Stop a pool's worker that is idle or still starting."""

    worker: str


class RentalEnded(BaseEvent, frozen=True):
    """A pool's worker is gone, or will never come. `error` is the engine's reason why it could not start."""

    worker: str
    rental: str
    preempted: bool = False
    error: str = ""


class StartDelayed(BaseEvent, frozen=True):
    """A pool's worker is overdue. `reason` is what its engine says that it waits for."""

    worker: str
    rental: str
    reason: str


class PoolLimited(BaseEvent, frozen=True):
    """From now on, only so many of a pool's workers can be had. None lifts the limit."""

    pool: str
    workers: Count | None


class Loaded(BaseEvent, frozen=True):
    """A worker that takes neighbours has run these `attempts`, and no others, for a while.

    `utilisation` is its mean from 0 to 1, and `free_gb` the least memory that was free. `paced`: its guaranteed leg,
    if it has one, reports batch times.
    """

    worker: str
    attempts: tuple[str, ...]
    utilisation: Amount
    free_gb: Amount
    paced: bool = True


class Measured(BaseEvent, frozen=True):
    """The update's data is listed in the store as `batch`. The amounts are as in Requested."""

    update: str
    batch: str
    samples: Amount
    old_samples: Amount = 0.0


class Pinned(BaseEvent, frozen=True):
    """The store has fixed the update's data and parent. An epoch passes over `samples`, if they can be counted."""

    update: str
    samples: Amount | None = None


class PinDelayed(BaseEvent, frozen=True):
    """The store or the data is slow to answer, so the update waits for Pinned without a worker."""

    update: str


class EpochDone(BaseEvent, frozen=True):
    """`epoch` epochs of the update are done, the last one in `epoch_s`. `energy` is the attempt's running total."""

    attempt: str
    epoch: Count
    epoch_s: Amount
    energy: Energy
    power_limit_w: Amount | None = None


class Checkpointed(BaseEvent, frozen=True):
    """The store holds, whole, this attempt's checkpoint after `epoch` epochs."""

    attempt: str
    epoch: Count


class PauseRequested(BaseEvent, frozen=True):
    """A gang's member is leaving. Only the first rank can save the attempt, and only the scheduler can reach it."""

    attempt: str


LegEnd = Literal[
    "finished", "paused", "interrupted", "failed", "out_of_memory", "outdated", "over_budget", "checkpoint_missing"
]


class LegEnded(BaseEvent, frozen=True):
    """The worker is free again. `busy_s` and `energy` cover the whole attempt.

    finished: the model is in the store. paused: a checkpoint after `epoch` epochs is.
    interrupted: stopped through no fault of the trainer, with nothing new saved. outdated: its data has changed.
    over_budget: stopped at its `most_j`. checkpoint_missing: the store lacks the checkpoint that it was to resume from.
    """

    attempt: str
    result: LegEnd
    epoch: Count
    busy_s: Amount
    energy: Energy
    peak_memory_gb: Amount | None = None
    metrics: dict[str, float] = {}
    # What the gate's command gave the candidate and the live version.
    scores: tuple[float, float] | None = None
    error: str = ""
    # Each member of a gang reports its own end and energy.
    rank: Count = 0
    # Means over the time in which its trainer ran: the share of its worker that it kept busy, and the cores that it
    # used. Then the peak of its memory on the host, where `peak_memory_gb` is a GPU's. None is not known.
    load: Share | None = None
    cores: Amount | None = None
    host_memory_gb: Amount | None = None


class Concluded(BaseEvent, frozen=True):
    """The store's answer to Measure, Pin or Publish, if it ends the update.

    stale: its parent is no longer live, so it starts again. Pin answers "published" for data that is learnt already.
    outdated: its list of data no longer holds, so it is measured again.
    """

    update: str
    status: Literal["published", "candidate", "rejected", "cancelled", "failed", "stale", "outdated"]
    version: Count | None = None
    reason: str = ""
    code: CancelCode | None = None


class Aborted(BaseEvent, frozen=True):
    """The scheduler failed on an entry about the update, which therefore fails, whatever it is doing."""

    update: str
    reason: str


class RolledBack(BaseEvent, frozen=True):
    """The parent of the model's started update was rolled back, rejected or replaced, so it must start again."""

    model: str


Proposal = StartProposed | ResizeProposed | GuaranteeProposed | ReserveProposed | RentProposed | ReturnProposed
Report = EpochDone | Checkpointed | PauseRequested | LegEnded | Loaded
Event = (
    Ticked
    | Configured
    | TariffChanged
    | ProfileGiven
    | Requested
    | Cancelled
    | Paused
    | Drained
    | WorkerJoined
    | WorkerLeft
    | RentalEnded
    | StartDelayed
    | PoolLimited
    | Proposal
    | Measured
    | Pinned
    | PinDelayed
    | Report
    | Concluded
    | Aborted
    | RolledBack
)


class Entry(Value, frozen=True):
    """One line of the log. The sender draws `id` at random, and Redis stamps `at_s`."""

    id: str
    at_s: float
    event: Event
