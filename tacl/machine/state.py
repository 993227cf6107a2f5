"""All that the scheduler remembers. It is plain data, so a snapshot is this, encoded."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from tacl.core import recipes
from tacl.core.domain import (
    NEVER,
    Checkpoint,
    Costs,
    Energy,
    Hardware,
    Leg,
    LegKind,
    ModelPolicy,
    Params,
    Penalty,
    Tariff,
    Trial,
    WorkerInfo,
)
from tacl.core.events import LegEnded, Loaded, Requested
from tacl.core.instructions import Publish
from tacl.core.pools import PoolPolicy
from tacl.estimates.profiles import Accuracy, Profile, Timing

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
    only_on: tuple[tuple[str, float | None], ...] | None = None
    most_j: float | None = None
    # How often its data has changed between being listed and being trained on.
    outdated: int = 0
    from_scratch: bool = False

    @property
    def merge_key(self) -> tuple[object, ...]:
        """Requests merge only where this is the same."""
        return self.profile, self.params, self.workers, self.most_j, self.from_scratch

    @property
    def missed_s(self) -> float:
        """From when on it is late."""
        return self.due_s + BOUND_SLACK_S


class TimedEpochs(Struct):
    """The epochs of a leg that ran at one power limit."""

    timing: Timing
    # The leg's seconds and joules before them, and the update's timing from an earlier timed.
    before_s: float
    before_j: float
    earlier: Timing | None
    # The mean time of the first two.
    early_epoch_s: float = 0.0


class Attempt(Struct, rename={"timed": "stint", "has_shared": "had_company"}):
    """A leg that is on its workers. `energy` is that of all its ranks."""

    leg: Leg
    worker_class: str
    started_s: float
    # When its last epoch ended, and when it last saved. Until then, when it started.
    progress_s: float
    saved_s: float = 0.0
    energy: Energy = Energy()
    # Its energy up to its last epoch, and up to its last checkpoint.
    progress_j: float = 0.0
    saved_j: float = 0.0
    timed: TimedEpochs | None = None
    # The seconds before its first epoch, and in all its reported epochs.
    lead_s: float = 0.0
    epochs_s: float = 0.0
    # Its speed over that alone, by the loads on its worker. Up to `slowed_at_s`, that had cost it `slowed_s` since
    # `progress_s`.
    speed: float = 1.0
    slowed_s: float = 0.0
    slowed_at_s: float = 0.0
    borrowed: bool = False
    # It has shared its worker; it was throttled at some time; and it was in the epoch under way.
    has_shared: bool = False
    throttled: bool = False
    epoch_throttled: bool = False
    # In a gang: the energy of each rank that has ended, and the first rank's end while it waits for the others'.
    ended: dict[int, Energy] = {}
    closing: LegEnded | None = None
    # Its share of its workers' rent, as far as that has been billed.
    rent: float = 0.0

    @property
    def kind(self) -> LegKind:
        return "borrowed" if self.borrowed else "guaranteed" if self.leg.guaranteed else "opportunistic"

    def slowed_by(self, now_s: float) -> float:
        """The seconds that its packed company has cost it since `progress_s`."""
        return self.slowed_s + (1 - self.speed) * max(now_s - self.slowed_at_s, 0.0)

    def energy_of(self, rank: int) -> Energy:
        """What has been counted of a rank that has not ended. Only the first reports before its end."""
        if rank:
            return Energy()
        return self.energy.beyond(sum(self.ended.values(), Energy())) if self.ended else self.energy

    @property
    def open_ranks(self) -> list[tuple[int, str]]:
        return [(rank, name) for rank, name in enumerate(self.leg.workers) if rank not in self.ended]


class StoppedAttempt(Struct, rename={"unreported": "unheard"}):
    """An attempt that was stopped, or lost with its worker. `energy` is what has been counted of it."""

    update: str
    model: str
    trial: bool
    energy: Energy
    # The same for each rank whose last report is still out.
    unreported: dict[int, Energy] = {}


class Update(Struct, rename={"preemptions": "yields", "exclusive": "solitary"}):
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
    # It rests until its data is listed, and so its size is known.
    measuring: bool = False
    epochs_done: int = 0
    checkpoint: Checkpoint | None = None
    attempt: Attempt | None = None
    last_worker: str | None = None
    # What its latest epochs took, and the time of one that the planner last heard of.
    timing: Timing | None = None
    planned_epoch_s: float = 0.0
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
    preemptions: int = 0
    # While it waits: the workers that the planner keeps for it.
    reserved: tuple[str, ...] = ()
    # It ran out of memory beside another leg, and shares no more.
    exclusive: bool = False

    @property
    def workers(self) -> int:
        return self.requests[0].workers

    @property
    def awaits_pin(self) -> bool:
        """One whose pin is delayed rests until it comes. Any other that rests has run, and so is pinned."""
        return self.phase == "pinning" or (self.phase == "resting" and not self.pinned and not self.measuring)

    @property
    def left_j(self) -> float | None:
        """What its budget still allows it, if it has one."""
        most_j = self.requests[0].most_j
        return None if most_j is None else max(most_j - self.energy.total_j, 0.0)

    def saved_by(self, attempt: Attempt) -> bool:
        return self.checkpoint is not None and self.checkpoint.attempt == attempt.leg.attempt

    @property
    def is_startable(self) -> bool:
        """As the plan sees it, which does not count on a borrowed worker."""
        return self.attempt.borrowed if self.attempt else self.phase == "waiting"

    @property
    def trial(self) -> Trial | None:
        return self.requests[0].trial

    @property
    def due_s(self) -> float:
        return min(request.due_s for request in self.requests)


class Worker(Struct):
    info: WorkerInfo
    worker_class: str
    # Its legs: the planned ones first, and oldest first.
    attempts: list[str] = []
    # Its latest reading with these legs, if that shows room for a neighbour.
    spare: Loaded | None = None


class Rental(Struct):
    """One start of a pool's worker, from the request to the engine until its end."""

    id: str
    pool: str
    started_s: float
    # Up to `billed_s`: its rent, and the part of that which no leg has paid.
    billed_s: float = 0.0
    rent: float = 0.0
    idle_rent: float = 0.0
    # It has had a leg.
    used: bool = False


class Pool(Struct):
    policy: PoolPolicy
    # How long its recent workers took to start, once one has been timed.
    boot_s: float | None = None
    # Only so many of its workers can be had just now; and when that number last rose.
    limit: int | None = None
    grown_s: float = 0.0
    # The starts that have failed in a row, the engine's last reason, and when the next may be tried.
    failures: int = 0
    error: str = ""
    retry_s: float = 0.0
    # An overdue start, and the engine's word on what that waits for.
    delayed: str = ""
    waits_for: str = ""
    # As far as they have been billed: the seconds that its workers were up, their rent, and their idle energy.
    up_s: float = 0.0
    rent: float = 0.0
    idle_j: float = 0.0
    # How many of its workers have joined, have failed to, and were taken away.
    starts: int = 0
    failed_starts: int = 0
    preemptions: int = 0
    # How many of its workers are up or starting.
    rented: int = 0

    @property
    def expected_boot_s(self) -> float:
        return self.policy.boot_s if self.boot_s is None else self.boot_s

    @property
    def trouble(self) -> str:
        """Why it gives no worker just now, to follow its name."""
        if self.delayed:
            return f"still waits for {self.delayed} to start: {self.waits_for}"
        return self.error and f"cannot start a worker: {self.error}"

    def capacity(self, now_s: float) -> int:
        """How many of its workers can be up just now."""
        most = self.policy.most if self.limit is None else min(self.policy.most, self.limit)
        return min(most, self.rented) if now_s < self.retry_s else most


class WorkerClass(Struct):
    """Workers that the plan need not tell apart: the same hardware, recipes and neighbours, or those of one pool."""

    name: str
    # The first of them. The plan takes the others to pack as it does.
    example: WorkerInfo
    drained: bool = False
    pool: str | None = None
    count: int = 0
    # How many are on each host, or under "" can reach each other.
    sites: dict[str, int] = {}
    # The workers that have no leg, as an ordered set.
    idle: dict[str, None] = {}
    # The workers that know when they will leave, and the last of those times if all of them do.
    leaving: dict[str, float] = {}
    until_s: float | None = None
    # By model, how many of them have each recipe. Only a pool's workers can differ.
    recipes: dict[str, dict[str, int]] = {}

    @property
    def hardware(self) -> Hardware:
        return self.example.hardware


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
    # Its legs' share of the pools' rent.
    rent: float = 0.0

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


class State(Struct, rename={"to_replan": "disturbed"}):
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
    stopped: dict[str, StoppedAttempt] = {}
    workers: dict[str, Worker] = {}
    classes: dict[str, WorkerClass] = {}
    drained: dict[str, None] = {}
    pools: dict[str, Pool] = {}
    # By the worker's name.
    rentals: dict[str, Rental] = {}
    # By profile name, then hardware: one for each power limit.
    profiles: dict[str, dict[str, list[Profile]]] = {}
    accuracy: dict[str, Accuracy] = {}
    # The latest profile names that have run in several ways. Their ratios are the first guess for other models.
    compared: list[str] = []
    # Within one event: the updates whose legs have changed speed or kind because their company has.
    to_replan: list[str] = []
    # A heap of (time, kind, id). An item is checked when it comes up, so it may outlive its subject.
    timers: list[tuple[float, Literal["bound", "retry", "size", "pool"], str]] = []
    # When each request ended, so that a repeat is known: this generation of them and the one before.
    ended: dict[str, float] = {}
    ended_before: dict[str, float] = {}
    refusals: dict[str, int] = {}
    # For each team that has a limit, the number of workers that count against it now.
    team_workers: dict[str, int] = {}

    def tally_of(self, work: Request | Update | StoppedAttempt) -> Tally:
        model = self.models[work.model]
        return model.trials if work.trial else model.tally

    def update_of(self, attempt: str) -> Update:
        return self.updates[self.attempts[attempt]]

    def attempts_on(self, worker: Worker) -> list[Attempt]:
        return [attempt for name in worker.attempts if (attempt := self.update_of(name).attempt)]

    def packed_with(self, attempt: Attempt) -> list[Attempt]:
        """The other packed legs on a packed leg's worker."""
        sharing = self.attempts_on(self.workers[attempt.leg.workers[0]]) if attempt.leg.packed else []
        return [each for each in sharing if each.leg.packed and each is not attempt]

    def recipe_difference(self, workers: WorkerClass, model: str) -> str | None:
        """The part of the model's recipe in which any of these workers differs from the scheduler."""
        wanted = self.models[model].policy.recipe if model in self.models else ""
        differences = (recipes.difference(own, wanted) for own in workers.recipes.get(model, ()) if own != wanted)
        return next(filter(None, differences), None) if wanted else None

    def most_workers(self, workers: WorkerClass) -> int:
        """Those that the class has, or that its pool may start."""
        pool = self.pools.get(workers.pool or "")
        return max(pool.policy.most, workers.count) if pool else workers.count

    def has_spare(self, worker_class: str) -> bool:
        """The class has an idle worker, or its pool could start one."""
        workers = self.classes[worker_class]
        pool = self.pools.get(workers.pool or "")
        return bool(workers.idle) or (pool is not None and pool.capacity(self.now_s) > workers.count)

    def learnt(self) -> "State":
        """An empty state that keeps what this one has learnt about its models."""
        return State(profiles=self.profiles, accuracy=self.accuracy, compared=self.compared)

    @property
    def wake_s(self) -> float:
        """When a Ticked event is next needed."""
        return self.timers[0][0] if self.timers else NEVER
