"""What the scheduler's state machine wants done. Whoever drives it does the I/O."""

from tacl.core.domain import Energy, Leg, Outcome, Value


class BaseInstruction(Value, tag=True, frozen=True):
    """Base of the instructions. The class name is the tag on the wire."""


class StopLeg(BaseInstruction, frozen=True):
    """Kill the attempt now. Nothing that it saves or reports will be used."""

    attempt: str


class PauseLeg(BaseInstruction, frozen=True):
    """To a gang's first rank: save after the epoch under way and end the attempt, because another member is leaving."""

    attempt: str


class Leave(BaseInstruction, frozen=True):
    """To a pool's worker: hand your legs over and go, as after SIGTERM."""


LegOrder = Leg | StopLeg | PauseLeg
Order = LegOrder | Leave


class Send(BaseInstruction, frozen=True):
    """Put an order in a worker's queue."""

    worker: str
    session: str
    order: Order


class Measure(BaseInstruction, frozen=True):
    """List the data that the update would get now, while it holds no worker. The answer is Measured or Concluded."""

    update: str
    model: str
    from_scratch: bool = False


class Pin(BaseInstruction, frozen=True):
    """Fix the update's parent and data in the store, once. The answer is Pinned or Concluded.

    The data is that of `batches`, or with `everything` all that there is, less what the parent has learnt.
    A trial gets what the first trial of its `search` got.
    """

    update: str
    model: str
    batches: tuple[str, ...]
    everything: bool
    search: str | None = None
    from_scratch: bool = False


class Publish(BaseInstruction, frozen=True):
    """Commit the attempt's output as the model's next version, once. The answer is Concluded."""

    update: str
    model: str
    attempt: str
    requests: tuple[str, ...]
    energy: Energy
    metrics: dict[str, float]
    scores: tuple[float, float] | None


class Discard(BaseInstruction, frozen=True):
    """The update is over: its checkpoints and unpublished output may go."""

    update: str
    model: str


class StartWorker(BaseInstruction, frozen=True):
    """Have the pool's engine start a worker, once. The answer is WorkerJoined or RentalEnded."""

    pool: str
    worker: str
    rental: str


class StopWorker(BaseInstruction, frozen=True):
    """The rental is over: have the engine end whatever is left of it."""

    worker: str
    rental: str


class Settle(BaseInstruction, frozen=True):
    """Tell whoever waits for a request how it ended."""

    outcome: Outcome


class Replan(BaseInstruction, frozen=True):
    """The planner's picture of an update is out of date; with None, its picture of everything."""

    update: str | None


class Notice(BaseInstruction, frozen=True):
    """Something went wrong that a person should hear of now."""

    what: str
    model: str
    subject: str
    detail: str = ""


Instruction = Send | Measure | Pin | Publish | Discard | StartWorker | StopWorker | Settle | Replan | Notice
