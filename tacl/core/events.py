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
    """Time has passed. The scheduler appends this when one of the state machine's timers is due."""


class Configured(BaseEvent, frozen=True):
    models: dict[str, ModelPolicy]
    costs: Costs = Costs()
    pools: dict[str, PoolPolicy] = {}


class TariffChanged(BaseEvent, frozen=True):
    tariff: Tariff


class ProfileGiven(BaseEvent, frozen=True):
    """Seeds a profile with figures from earlier or elsewhere, which later legs correct. `watts` is above idle."""

    profile: str
    hardware: str
    power_limit_w: Amount | None
    seconds_per_sample: Amount
    seconds_per_epoch: Amount
    watts: Signed
    memory_gb: Amount = 0.0
    memory_gb_per_sample: Amount = 0.0
    # The model's load. With None, its legs are not packed with others.
    load: Share | None = None


class Requested(BaseEvent, frozen=True):
    """A model has data to learn. Fields left at None come from the model's policy."""

    id: Name
    model: str
    # The number of new samples. With None they were not counted, and the last request's number is assumed.
    samples: Amount | None = None
    # The name of the watcher's list of that data in the store. With None, the scheduler lists the new data itself.
    batch: str | None = None
    # Older samples that an epoch also passes over, as with `train_on = "all"`. Merging counts them once.
    old_samples: Amount = 0.0
    cause: str = ""
    within_s: Amount | None = None
    epochs: Epochs | None = None
    weight: Amount | None = None
    penalty: Penalty | None = None
    profile: str | None = None
    # The request is never merged, and does not queue behind its model's other updates.
    alone: bool = False
    params: Params = {}
    # Set for a tuning trial, which is never merged or published and has no bound. Trials are tallied separately.
    trial: Trial | None = None
    workers: GangSize | None = None
    # The only pairs of hardware and power limit that it may use. None: all that its model may.
    only_on: tuple[tuple[str, Amount | None], ...] | None = None
    # An energy limit from a budget. The request is cancelled when it reaches the limit, or when a lost worker leaves
    # its energy unknown.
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
    """The values directly inside a JSON value. Raises ValueError for anything that JSON cannot represent."""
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
    """A paused model starts no leg. Its requests queue up, and their bounds keep running."""

    model: str
    paused: bool = True


class Drained(BaseEvent, frozen=True):
    """A drained worker ends its leg and is given no other, also after it restarts."""

    worker: str
    drained: bool = True


class WorkerJoined(BaseEvent, frozen=True):
    worker: WorkerInfo


class WorkerLeft(BaseEvent, frozen=True):
    """A worker has shut down or, with `lost`, its heartbeats have stopped."""

    worker: str
    session: str
    lost: bool = False


class StartProposed(BaseEvent, frozen=True):
    """Start an update's next leg on these workers. The id of this log entry becomes the attempt's id.

    If the update already has a borrowed leg on exactly these workers, that leg keeps running and only its settings
    change. Another update's opportunistic leg there becomes a neighbour, unless it is evicted or packed.
    """

    update: str
    workers: tuple[str, ...]
    power_limit_w: Amount | None
    until_epoch: int
    # The updates to merge into this one: the next in its model's lane, in order. Allowed only for a first leg.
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
    """Turn the update's opportunistic leg into a guaranteed one."""

    update: str


class ReserveProposed(BaseEvent, frozen=True):
    """Reserve these workers for a waiting update. This replaces the update's earlier reservation."""

    update: str
    workers: tuple[str, ...]


class RentProposed(BaseEvent, frozen=True):
    """Start a worker of this name from a pool. The id of this log entry becomes the rental's id."""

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
    """A pool's worker is taking too long to start. `reason` is the engine's explanation."""

    worker: str
    rental: str
    reason: str


class PoolLimited(BaseEvent, frozen=True):
    """At most this many of a pool's workers are available from now on. None lifts the limit."""

    pool: str
    workers: Count | None


class Loaded(BaseEvent, frozen=True):
    """A worker's utilisation over a period in which it ran exactly these `attempts`. Sent only if it takes neighbours.

    `utilisation` is the mean from 0 to 1, and `free_gb` the least memory that was free. `paced` is false if the worker
    has a guaranteed leg that does not report batch times.
    """

    worker: str
    attempts: tuple[str, ...]
    utilisation: Amount
    free_gb: Amount
    paced: bool = True


class Measured(BaseEvent, frozen=True):
    """The update's data has been listed in the store as `batch`. The sample counts mean the same as in Requested."""

    update: str
    batch: str
    samples: Amount
    old_samples: Amount = 0.0


class Pinned(BaseEvent, frozen=True):
    """The update's data and parent are now fixed in the store. `samples` is the size of an epoch, if it is known."""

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
    """The attempt's checkpoint after `epoch` epochs is completely written to the store."""

    attempt: str
    epoch: Count


class PauseRequested(BaseEvent, frozen=True):
    """A gang's member is shutting down, and asks the scheduler to have the first rank save a checkpoint and stop."""

    attempt: str


LegEnd = Literal[
    "finished", "paused", "interrupted", "failed", "out_of_memory", "outdated", "over_budget", "checkpoint_missing"
]


class LegEnded(BaseEvent, frozen=True):
    """An attempt has ended on this worker. `busy_s` and `energy` cover the whole attempt.

    finished: the trained model is in the store.
    paused: a checkpoint after `epoch` epochs is in the store.
    interrupted: it was stopped through no fault of the trainer, and nothing new was saved.
    outdated: its data has changed since it was pinned.
    over_budget: it reached its energy limit, `most_j`.
    checkpoint_missing: the store lacks the checkpoint that it was to resume from.
    """

    attempt: str
    result: LegEnd
    epoch: Count
    busy_s: Amount
    energy: Energy
    peak_memory_gb: Amount | None = None
    metrics: dict[str, float] = {}
    # The scores that the gate's command gave the candidate and the live version.
    scores: tuple[float, float] | None = None
    error: str = ""
    # Each member of a gang reports its own end and energy.
    rank: Count = 0
    # The trainer's mean load, its mean number of busy cores, and its peak host memory (on a GPU worker,
    # `peak_memory_gb` is the GPU's memory). None means unknown.
    load: Share | None = None
    cores: Amount | None = None
    host_memory_gb: Amount | None = None


class Concluded(BaseEvent, frozen=True):
    """The answer to Measure, Pin or Publish when that step ends the update, or makes it start again.

    stale: the update's parent is no longer the head, so the update starts again.
    outdated: its list of data is out of date, so the data is listed again.
    Pin answers "published" if the data has been learnt already.
    """

    update: str
    status: Literal["published", "candidate", "rejected", "cancelled", "failed", "stale", "outdated"]
    version: Count | None = None
    reason: str = ""
    code: CancelCode | None = None


class Aborted(BaseEvent, frozen=True):
    """The scheduler hit an internal error on an entry about this update, so the update fails, in any phase."""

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
