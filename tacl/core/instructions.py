"""The actions that the scheduler's state machine asks for. The daemon or the simulator carries them out."""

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
    """Tells a pool's worker to checkpoint its legs and exit, as it would after SIGTERM."""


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
    """Fix the update's parent and data in the store. Repeating this changes nothing. The answer is Pinned or Concluded.

    The data is that of `batches` (or, with `everything`, all that the sources hold), less what the parent has learnt.
    A trial gets the same parent and data as the first trial of its `search`.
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
    """The update has ended, so delete its checkpoints and any unpublished output."""

    update: str
    model: str


class StartWorker(BaseInstruction, frozen=True):
    """Have the pool's engine start a worker, once. The answer is WorkerJoined or RentalEnded."""

    pool: str
    worker: str
    rental: str


class StopWorker(BaseInstruction, frozen=True):
    """The rental has ended, so have the pool's engine stop its job if that still exists."""

    worker: str
    rental: str


class Settle(BaseInstruction, frozen=True):
    """Store a request's outcome, for the clients that wait for it."""

    outcome: Outcome


class Replan(BaseInstruction, frozen=True):
    """Tell the planner that this update has changed. With None, anything may have changed."""

    update: str | None


class Notice(BaseInstruction, frozen=True):
    """A problem to log and to notify people of. `subject` is the id of the request, update, worker or pool."""

    what: str
    model: str
    subject: str
    detail: str = ""


Instruction = Send | Measure | Pin | Publish | Discard | StartWorker | StopWorker | Settle | Replan | Notice
