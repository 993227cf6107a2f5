"""All that the scheduler remembers. It is plain data, so a snapshot is this, encoded."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from tacl.core.domain import (
    NEVER,
    Checkpoint,
    Costs,
    Energy,
    Hardware,
    Leg,
    ModelPolicy,
    Params,
    Penalty,
    Tariff,
    Trial,
    WorkerInfo,
)
from tacl.core.events import LegEnded, Loaded, LoanProposed, Requested
from tacl.core.instructions import Publish
from tacl.estimates.profiles import Profile, Scatter

# Ending on the bound, give or take rounding, is on time.
BOUND_SLACK_S = 0.005


class Request(Struct, frozen=True):
    id: str
    model: str
    arrival_s: float
    # NEVER if it has no bound.
    due_s: float
    weight: float
    penalty: Penalty
    samples: float
    old_samples: float
    batch: str | None
    epochs: int | None
    profile: str
    alone: bool
    params: Params
    cause: str = ""
    trial: Trial | None = None
    workers: int = 1

    @property
    def recipe(self) -> tuple[object, ...]:
        """Requests merge only where this is the same."""
        return self.profile, self.params, self.workers

    @property
    def missed_s(self) -> float:
        """From when on it is late."""
        return self.due_s + BOUND_SLACK_S


class Attempt(Struct):
    """A leg that is on its workers. `energy` is that of all its ranks."""

    leg: Leg
    worker_class: str
    started_s: float
    # When its last epoch ended, or else when it started.
    progress_s: float
    energy: Energy = Energy()
    # The epochs that it has reported at its present power limit, and what they took.
    timed_epochs: int = 0
    timed_s: float = 0.0
    timed_limit_w: float | None = None
    # Seconds in all its reported epochs, and what the profile had predicted for one.
    epochs_s: float = 0.0
    predicted_epoch_s: float = 0.0
    # Its energy up to its last checkpoint.
    saved_j: float = 0.0
    # It is a guest on its workers, and the plan does not count on it.
    borrowed: bool = False
    # It has had a neighbour; it was throttled at some time; and it was in the epoch under way.
    had_company: bool = False
    throttled: bool = False
    epoch_throttled: bool = False
    # In a gang: the energy of each rank that has ended, and the first rank's end while it waits for the others'.
    ended: dict[int, Energy] = {}
    closing: LegEnded | None = None

    def energy_of(self, rank: int) -> Energy:
        """What has been counted of a rank that has not ended. Only the first reports before its end."""
        if rank:
            return Energy()
        return self.energy.beyond(sum(self.ended.values(), Energy())) if self.ended else self.energy

    @property
    def open_ranks(self) -> list[tuple[int, str]]:
        return [(rank, name) for rank, name in enumerate(self.leg.workers) if rank not in self.ended]


class Muster(Struct):
    """The workers that a gang has reserved. The first settles the site."""

    worker_class: str
    power_limit_w: float | None
    workers: list[str] = []


class Stopped(Struct):
    """An attempt that was stopped, or lost with its worker. `energy` is what has been counted of it."""

    update: str
    model: str
    trial: bool
    energy: Energy
    # The same for each rank whose last report is still out.
    unheard: dict[int, Energy] = {}


class Update(Struct):
    """One training run. `pinning` and `running` hold a worker; `resting` waits out the pause after a failure."""

    id: str
    model: str
    profile: str
    requests: list[Request]
    # One, for a trainer that runs whole.
    epochs: int
    hooked: bool
    samples: float
    alone: bool
    phase: Literal["waiting", "pinning", "running", "publishing", "resting"] = "waiting"
    # Its data is fixed from the first dispatch on, and nothing more can merge with it.
    sealed: bool = False
    pinned: bool = False
    epochs_done: int = 0
    checkpoint: Checkpoint | None = None
    attempt: Attempt | None = None
    last_worker: str | None = None
    # Its epochs' time over the profile's prediction, once it has run one; and the figure the planner last heard of.
    pace: float | None = None
    planned_pace: float = 1.0
    # It ran out of memory on a class this large.
    too_small_gb: float = 0.0
    failures: int = 0
    error: str = ""
    energy: Energy = Energy()
    publish: Publish | None = None
    # For a trial: the hardware of its last leg, and the energy of work that had to be done again.
    ran_on: str | None = None
    lost_j: float = 0.0
    # How often it has given way since its last checkpoint.
    yields: int = 0
    # While it waits: on what terms it would borrow a worker, or what it has reserved as a gang.
    loan: LoanProposed | None = None
    muster: Muster | None = None
    # It ran out of memory beside another leg, and shares no more.
    solitary: bool = False

    @property
    def workers(self) -> int:
        return self.requests[0].workers

    def saved_by(self, attempt: Attempt) -> bool:
        return self.checkpoint is not None and self.checkpoint.attempt == attempt.leg.attempt

    @property
    def is_startable(self) -> bool:
        """As the plan sees it, which does not count on a borrowed worker."""
        return self.attempt.borrowed if self.attempt else self.phase == "waiting" and self.muster is None

    @property
    def trial(self) -> Trial | None:
        return self.requests[0].trial

    @property
    def due_s(self) -> float:
        return min(request.due_s for request in self.requests)


class Worker(Struct):
    info: WorkerInfo
    worker_class: str
    # The leg that the plan gave it, the borrowed ones, and the gang that has reserved it.
    attempt: str | None = None
    guests: list[str] = []
    reserved: str | None = None
    # No guest starts on it before then.
    lendable_s: float = 0.0
    # Its latest reading with these legs, and when that came.
    load: Loaded | None = None
    load_s: float = 0.0

    @property
    def attempts(self) -> list[str]:
        return [self.attempt, *self.guests] if self.attempt else list(self.guests)


class WorkerClass(Struct):
    """Workers with the same hardware that can run the same models."""

    name: str
    hardware: Hardware
    models: tuple[str, ...] | None
    until_s: float | None = None
    drained: bool = False
    neighbours: int = 0
    count: int = 0
    sites: dict[str, int] = {}
    # Ordered sets of workers, oldest first. Unreserved: those with no leg, those with only guests, and those whose
    # planned leg is opportunistic.
    idle: dict[str, None] = {}
    lent: dict[str, None] = {}
    yielding: dict[str, None] = {}
    # Those with room for a guest, apart from the idle ones.
    hosts: dict[str, None] = {}

    @property
    def available(self) -> int:
        """How many guaranteed legs could start at once."""
        return len(self.idle) + len(self.lent)


class Tally(Struct):
    """A model's totals since the log began."""

    requests: int = 0
    missed: int = 0
    outcomes: dict[str, int] = {}
    failed_attempts: int = 0
    epochs: int = 0
    energy: Energy = Energy()
    # When its last version was published, and the earliest bound of the requests that failed or were rejected since.
    published_s: float | None = None
    unmet_s: float | None = None

    def copy(self) -> "Tally":
        return replace(self, outcomes=dict(self.outcomes))


class Model(Struct):
    policy: ModelPolicy
    # Its open updates, oldest first. Only the first may run.
    lane: list[str] = []
    recent_arrivals_s: list[float] = []
    # What its last counted request brought: the guess for one that was not counted.
    usual_samples: float = 1.0
    # False once a trainer that was said to be hooked has finished without reporting an epoch.
    movable: bool = True
    paused: bool = False
    error: str = ""
    tally: Tally = field(default_factory=Tally)
    trials: Tally = field(default_factory=Tally)


class State(Struct):
    now_s: float = 0.0
    costs: Costs = Costs()
    tariff: Tariff = Tariff()
    models: dict[str, Model] = {}
    # Open request to its update. No object stands twice in the state, since a snapshot would make two of it.
    requests: dict[str, str] = {}
    updates: dict[str, Update] = {}
    # Requests for a model that the config does not have yet, with their arrivals, oldest first.
    early: dict[str, tuple[float, Requested]] = {}
    # Attempt to update, for the legs that hold a worker.
    attempts: dict[str, str] = {}
    # Attempts that are over, and whose last report may yet come. Oldest first.
    stopped: dict[str, Stopped] = {}
    # Those that wait to borrow a worker: the trials of each search, and the updates that wait for each class.
    spare: dict[str, dict[str, None]] = {}
    # The gangs that reserve workers or wait their turn to.
    gangs: list[str] = []
    # How many legs have begun without a proposal of their own, and the latest "lend" timer.
    loans: int = 0
    lend_s: float = 0.0
    workers: dict[str, Worker] = {}
    classes: dict[str, WorkerClass] = {}
    drained: dict[str, None] = {}
    # By profile name, then hardware: one for each power limit.
    profiles: dict[str, dict[str, list[Profile]]] = {}
    scatter: dict[str, Scatter] = {}
    # A heap of (time, kind, id). An item is checked when it comes up, so it may outlive its subject.
    timers: list[tuple[float, Literal["bound", "retry", "lend", "size", "review"], str]] = []
    # When each request ended, so that a repeat is known: this generation of them and the one before.
    ended: dict[str, float] = {}
    ended_before: dict[str, float] = {}
    refusals: dict[str, int] = {}

    def tally_of(self, work: Request | Update | Stopped) -> Tally:
        model = self.models[work.model]
        return model.trials if work.trial else model.tally

    def update_of(self, attempt: str) -> Update:
        return self.updates[self.attempts[attempt]]

    def attempts_on(self, worker: Worker) -> list[Attempt]:
        return [attempt for name in worker.attempts if (attempt := self.update_of(name).attempt)]

    def packed_with(self, attempt: Attempt) -> list[Attempt]:
        """The other packed legs on a packed leg's worker."""
        company = self.attempts_on(self.workers[attempt.leg.workers[0]]) if attempt.leg.packed else []
        return [each for each in company if each.leg.packed and each is not attempt]

    def next_attempt(self, entry_id: str) -> str:
        self.loans += 1
        return f"{entry_id}-{self.loans}"

    @property
    def wake_s(self) -> float:
        """When a Ticked event is next needed."""
        return self.timers[0][0] if self.timers else NEVER
