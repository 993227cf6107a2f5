"""The scheduler's state. It is plain data, and a snapshot is its encoding.

Where a class has `rename=`, that keeps the spelling of a field in stored snapshots.
"""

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

# A request that ends within this rounding error of its bound is on time.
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
        """Only requests with equal keys can be merged."""
        return self.profile, self.params, self.workers, self.most_j, self.from_scratch

    @property
    def missed_s(self) -> float:
        """The time from which the request counts as late."""
        return self.due_s + BOUND_SLACK_S


class TimedEpochs(Struct):
    """The timing of a leg's consecutive epochs at one power limit."""

    timing: Timing
    # The leg's time and energy before these epochs, and the timing of the update's epochs before them, if it had any.
    before_s: float
    before_j: float
    earlier: Timing | None
    # The mean time of the first two of these epochs.
    early_epoch_s: float = 0.0


class Attempt(Struct, rename={"timed": "stint", "has_shared": "had_company"}):
    """A leg that is running, with its progress. For a gang, `energy` is the sum over all ranks."""

    leg: Leg
    worker_class: str
    started_s: float
    # The times of its last finished epoch and its last checkpoint. Both begin as its start time.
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
    # Its speed as a fraction of its speed alone, from the loads packed on its worker. `slowed_s` is the time that
    # packing cost it between `progress_s` and `slowed_at_s`.
    speed: float = 1.0
    slowed_s: float = 0.0
    slowed_at_s: float = 0.0
    borrowed: bool = False
    # Whether it has ever shared its worker, was ever throttled, and was throttled during the current epoch.
    has_shared: bool = False
    throttled: bool = False
    epoch_throttled: bool = False
    # For a gang: the energy of each rank that has ended, and the first rank's report while others are still running.
    ended: dict[int, Energy] = {}
    closing: LegEnded | None = None
    # Its share of its workers' rent, as far as that has been billed.
    rent: float = 0.0

    @property
    def kind(self) -> LegKind:
        return "borrowed" if self.borrowed else "guaranteed" if self.leg.guaranteed else "opportunistic"

    def slowed_by(self, now_s: float) -> float:
        """The seconds that being packed with other legs has cost this leg since `progress_s`."""
        return self.slowed_s + (1 - self.speed) * max(now_s - self.slowed_at_s, 0.0)

    def energy_of(self, rank: int) -> Energy:
        """The energy counted so far for a rank that is still running. Only rank 0 reports energy before it ends."""
        if rank:
            return Energy()
        return self.energy.beyond(sum(self.ended.values(), Energy())) if self.ended else self.energy

    @property
    def open_ranks(self) -> list[tuple[int, str]]:
        """The rank and the worker of each member that has not reported its end."""
        return [(rank, name) for rank, name in enumerate(self.leg.workers) if rank not in self.ended]


class StoppedAttempt(Struct, rename={"unreported": "unheard"}):
    """An attempt that was stopped, or lost with its worker. `energy` is its energy as reported so far."""

    update: str
    model: str
    trial: bool
    energy: Energy
    # The energy so far of each rank whose final report has not arrived.
    unreported: dict[int, Energy] = {}


class Update(Struct, rename={"preemptions": "yields", "exclusive": "solitary"}):
    """One training run. It holds workers in the phases "pinning" and "running".

    In the phase "resting" it cannot start: it is backing off after a failure, or waits for its data to be listed or
    pinned.
    """

    id: str
    model: str
    profile: str
    requests: list[Request]
    # 1 for a plain trainer.
    epochs: int
    hooked: bool
    samples: float
    alone: bool
    phase: Literal["waiting", "pinning", "running", "publishing", "resting"] = "waiting"
    # Set at the first start, after which nothing more can merge into it.
    sealed: bool = False
    pinned: bool = False
    # Its data is being listed, so its size is not known yet and it cannot be placed.
    measuring: bool = False
    epochs_done: int = 0
    checkpoint: Checkpoint | None = None
    attempt: Attempt | None = None
    last_worker: str | None = None
    # The timing of its latest epochs, and the epoch time with which it was last planned.
    timing: Timing | None = None
    planned_epoch_s: float = 0.0
    # It ran out of memory on a class with this much, so it needs more.
    too_small_gb: float = 0.0
    failures: int = 0
    error: str = ""
    energy: Energy = Energy()
    publish: Publish | None = None
    # For a trial: the hardware of its last leg, and the energy of work that had to be done again.
    ran_on: str | None = None
    lost_j: float = 0.0
    # How often it has been preempted since its last checkpoint.
    preemptions: int = 0
    # The workers that the planner has reserved for it while it waits.
    reserved: tuple[str, ...] = ()
    # It ran out of memory, or its worker was lost, beside another leg. From then on it gets a worker to itself.
    exclusive: bool = False

    @property
    def workers(self) -> int:
        return self.requests[0].workers

    @property
    def awaits_pin(self) -> bool:
        """Whether Pin has been asked for and not answered.

        After PinDelayed, the update rests until the answer comes.
        """
        return self.phase == "pinning" or (self.phase == "resting" and not self.pinned and not self.measuring)

    @property
    def left_j(self) -> float | None:
        """The energy that the update may still use, or None if it has no limit."""
        most_j = self.requests[0].most_j
        return None if most_j is None else max(most_j - self.energy.total_j, 0.0)

    def saved_by(self, attempt: Attempt) -> bool:
        return self.checkpoint is not None and self.checkpoint.attempt == attempt.leg.attempt

    @property
    def is_startable(self) -> bool:
        """Whether a planned leg may start. A borrowed leg is outside the plan, so it does not prevent that."""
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
    # The ids of the attempts on it: planned legs before borrowed ones, and oldest first within each.
    attempts: list[str] = []
    # Its latest utilisation report for these attempts, if that shows room for a neighbour.
    spare: Loaded | None = None


class Rental(Struct):
    """One start of a pool's worker, from the request to the engine until its end."""

    id: str
    pool: str
    started_s: float
    # The time up to which it is billed, its rent so far, and the part of that rent that no leg was charged for.
    billed_s: float = 0.0
    rent: float = 0.0
    idle_rent: float = 0.0
    # Whether a leg has run on it.
    used: bool = False
    # Its recipe is out of date, so it takes no further leg and is stopped.
    outdated: bool = False


class Pool(Struct):
    policy: PoolPolicy
    # How long its recent workers took to start, once one has been timed.
    boot_s: float | None = None
    # How many workers the provider can supply now, if that is limited, and when that number last rose.
    limit: int | None = None
    grown_s: float = 0.0
    # The starts that have failed in a row, the engine's last reason, and when the next may be tried.
    failures: int = 0
    error: str = ""
    retry_s: float = 0.0
    # The name of a worker whose start is overdue, and the engine's explanation.
    delayed: str = ""
    waits_for: str = ""
    # When its workers whose recipe is out of date are next considered for replacement.
    replace_s: float | None = None
    # Totals up to the last billing: the seconds that its workers were up, their rent, and their idle energy.
    up_s: float = 0.0
    rent: float = 0.0
    idle_j: float = 0.0
    # How many of its workers have joined, have failed to start, and were reclaimed by the provider.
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
        """Why the pool cannot supply a worker, worded to follow "pool NAME". Empty if it can."""
        if self.delayed:
            return f"still waits for {self.delayed} to start: {self.waits_for}"
        return self.error and f"cannot start a worker: {self.error}"

    def capacity(self, now_s: float) -> int:
        """How many workers the pool can have up now. During a backoff, that is no more than it has already."""
        most = self.policy.most if self.limit is None else min(self.policy.most, self.limit)
        return min(most, self.rented) if now_s < self.retry_s else most


class WorkerClass(Struct):
    """Workers that are interchangeable in a plan: those with equal hardware, recipes and neighbours, or one pool's."""

    name: str
    # The description of the first worker, whose packing limits the planner assumes for all.
    example: WorkerInfo
    drained: bool = False
    pool: str | None = None
    count: int = 0
    # The number of workers at each `WorkerInfo.site`.
    sites: dict[str, int] = {}
    # The workers that have no leg, as an ordered set.
    idle: dict[str, None] = {}
    # The shutdown time of each worker that has one, and the latest of those times if all workers have one.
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
    # When its last version was published, and the earliest bound among the requests that have failed since then.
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
    # The samples of its last counted request, which are assumed for a request without a count.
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
    # The id of each open request's update. Objects refer to each other by id, since a snapshot would duplicate an
    # object that appears twice.
    requests: dict[str, str] = {}
    updates: dict[str, Update] = {}
    # Requests for a model that the config does not have yet, with their arrivals, oldest first.
    early: dict[str, tuple[float, Requested]] = {}
    # The id of each running attempt's update.
    attempts: dict[str, str] = {}
    # Stopped attempts whose final report may still arrive, oldest first.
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
    # The latest profile names that have run on several classes or power limits. Their ratios are the initial guess for
    # other models.
    compared: list[str] = []
    # While an event is handled: the updates whose legs changed speed or kind because another leg came or went.
    to_replan: list[str] = []
    # A heap of (time, kind, id). Timers are never cancelled, so each handler checks that its subject still exists.
    timers: list[tuple[float, Literal["bound", "retry", "size", "pool"], str]] = []
    # When each request ended, to recognise a repeat. A full `ended` replaces `ended_before`, which bounds the memory.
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
        """How many workers the class has or, for a pool, may have."""
        pool = self.pools.get(workers.pool or "")
        return max(pool.policy.most, workers.count) if pool else workers.count

    def has_spare(self, worker_class: str) -> bool:
        """Whether the class has an idle worker, or its pool could start one."""
        workers = self.classes[worker_class]
        pool = self.pools.get(workers.pool or "")
        return bool(workers.idle) or (pool is not None and pool.capacity(self.now_s) > workers.count)

    def learnt(self) -> "State":
        """A new state that keeps only this one's profiles and their accuracy."""
        return State(profiles=self.profiles, accuracy=self.accuracy, compared=self.compared)

    @property
    def wake_s(self) -> float:
        """When a Ticked event is next needed."""
        return self.timers[0][0] if self.timers else NEVER
