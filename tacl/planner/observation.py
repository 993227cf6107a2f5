"""What the planner is told of the scheduler's state. These are copies, so the planner's thread can use them safely.

A model's lane is its open updates in order of arrival. They run in that order, and neighbours in a lane may merge.
"""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from tacl.core.domain import NEVER, Costs, LegKind, Penalty, Tariff, WorkerInfo
from tacl.core.events import Loaded
from tacl.core.pools import PoolPolicy
from tacl.estimates import guesses, predictions
from tacl.estimates.modes import Mode, Needs
from tacl.machine import occupancy, teams
from tacl.machine.state import Attempt, State, Update, WorkerClass

# An update that has been preempted this often without saving any progress is not preempted again.
MOST_PREEMPTIONS = 3


class Bound(NamedTuple):
    """One request's deadline, and what missing it costs."""

    arrival_s: float
    due_s: float
    weight: float
    penalty: Penalty


class LegProgress(NamedTuple):
    """A planned leg that is running, at `speed` times the speed of its mode. Its epoch should end at `boundary_s`."""

    mode: Mode
    until_epoch: int
    boundary_s: float
    speed: float = 1.0


class Placement(NamedTuple):
    """The workers that a running leg is on, and how it shares them. The leg is planned or borrowed."""

    workers: tuple[str, ...]
    kind: LegKind
    packed: bool
    power_limit_w: float | None
    needs: Needs
    # When the leg last ended an epoch, and when it last saved a checkpoint. Both begin as its start time.
    progress_s: float
    saved_s: float
    # The worker's last load report, if that shows room for a neighbour and this leg's bound allows one.
    spare: Loaded | None = None
    # The leg's power limit will change at the end of the current epoch.
    switching: bool = False
    shares_worker: bool = False


class UpdateInfo(NamedTuple):
    """An open update.

    `samples` is what it would add to an update that it merges into. It is `movable` if it can pause at an epoch
    boundary, `unknown` if no profile says how long it takes, and `sealed` if it can no longer merge. `gaps_s` are the
    times between its model's recent requests.
    """

    model: str | None
    bounds: tuple[Bound, ...]
    recipe: tuple[object, ...]
    samples: float
    all_samples: float
    epochs: int
    epochs_done: int
    modes: list[Mode]
    movable: bool
    unknown: bool
    sealed: bool
    waiting: bool
    running: LegProgress | None = None
    gaps_s: tuple[float, ...] = ()
    # The number of workers that it needs at once.
    width: int = 1
    placement: Placement | None = None
    # For a tuning trial, the id of its search. Trials run only as borrowed legs, so they are in no plan.
    search: str | None = None
    # It may be stopped for another update; it may have neighbours; and it may be a neighbour.
    preemptible: bool = False
    may_host: bool = False
    may_neighbour: bool = False
    # The worker that still has its files.
    last_worker: str | None = None
    # The team whose limit on workers it counts against, and that limit.
    team: tuple[str, int] | None = None

    @property
    def fastest_s(self) -> float:
        return min((self.epochs * mode.epoch_s + mode.startup_s for mode in self.modes), default=0.0)

    @property
    def due_s(self) -> float:
        return min(bound.due_s for bound in self.bounds)

    def left_s(self, mode: Mode) -> float:
        """How long a new leg in this mode takes to finish the update."""
        return mode.run_s(self.epochs - self.epochs_done, resumed=self.epochs_done > 0)


class PoolInfo(NamedTuple):
    """A pool of workers that the scheduler starts and stops."""

    name: str
    policy: PoolPolicy
    boot_s: float
    # How many of its workers can be up, and when that number last rose.
    capacity: int
    grown_s: float
    # When each worker that is not up yet was asked for.
    starting: dict[str, float]
    # The worker names that a new start may not use.
    names: frozenset[str]


class ClassInfo(NamedTuple):
    """A class of workers, with its pool if it has one."""

    example: WorkerInfo
    members: list[WorkerInfo]
    pool: PoolInfo | None = None


class ClusterInfo(NamedTuple):
    """The workers and prices. `workers` is how many workers each class has, or may start."""

    workers: dict[str, int]
    costs: Costs
    tariff: Tariff
    classes: dict[str, ClassInfo]


class Observation(NamedTuple):
    """What has changed since the last observation. An update that maps to None has ended.

    With a `cluster`, the observation is complete, so any update that it does not name has ended too.
    """

    now_s: float
    updates: dict[str, UpdateInfo | None]
    lanes: dict[str, tuple[str, ...]]
    cluster: ClusterInfo | None = None


def observe(state: State, changed: set[str] | None) -> Observation:
    """Copy the `changed` updates from the state. With None, copy all updates and the cluster."""
    names = state.updates if changed is None else sorted(changed)
    updates = {
        name: _update_info(state, each) if (each := state.updates.get(name)) and _matters(each) else None
        for name in names
    }
    models = dict.fromkeys(update.model for update in updates.values() if update and update.model is not None)
    lanes = {model: tuple(state.models[model].lane) for model in models}
    return Observation(state.now_s, updates, lanes, _cluster(state) if changed is None else None)


def _cluster(state: State) -> ClusterInfo:
    members = defaultdict[str, list[WorkerInfo]](list)
    for worker in state.workers.values():
        members[worker.worker_class].append(worker.info)
    classes = {
        name: ClassInfo(each.example, members[name], _pool_info(state, each)) for name, each in state.classes.items()
    }
    counts = {name: each.pool.capacity if each.pool else len(each.members) for name, each in classes.items()}
    return ClusterInfo(counts, state.costs, state.tariff, classes)


def _pool_info(state: State, workers: WorkerClass) -> PoolInfo | None:
    if workers.pool is None:
        return None
    pool = state.pools[workers.pool]
    own = {name: rental.started_s for name, rental in state.rentals.items() if rental.pool == workers.pool}
    starting = {name: started_s for name, started_s in own.items() if name not in state.workers}
    boot_s = pool.policy.boot_s if pool.boot_s is None else pool.boot_s
    # A drained worker is in another class, and still counts against its pool.
    capacity = max(pool.capacity(state.now_s) - (len(own) - len(starting) - workers.count), 0)
    names = frozenset(state.rentals).union(state.workers, state.drained)
    return PoolInfo(workers.pool, pool.policy, boot_s, capacity, pool.grown_s, starting, names)


def _matters(update: Update) -> bool:
    """An update that is being published matters only if later updates of its model wait behind it."""
    return not (update.alone and update.phase == "publishing")


def _update_info(state: State, update: Update) -> UpdateInfo:
    modes = [] if update.phase in ("resting", "publishing") else predictions.modes(state, update)
    model, attempt = state.models[update.model], update.attempt
    mergeable, unknown = not (update.alone or update.sealed or update.measuring), not any(mode.tried for mode in modes)
    holds_up_a_bound = not update.alone and any(state.updates[other].due_s < NEVER for other in model.lane[1:8])
    single = update.workers == 1 and not update.exclusive
    return UpdateInfo(
        model=None if update.alone else update.model,
        bounds=tuple(Bound(each.arrival_s, each.due_s, each.weight, each.penalty) for each in update.requests),
        recipe=update.requests[0].merge_key,
        samples=update.requests[0].samples,
        all_samples=update.samples,
        epochs=update.epochs,
        epochs_done=predictions.kept_epochs(update),
        modes=_most_efficient_hardware(state, update, modes) if update.trial else modes,
        movable=predictions.is_movable(state, update),
        unknown=unknown,
        sealed=not mergeable,
        waiting=update.is_startable,
        running=_running(update, attempt, modes) if attempt and not attempt.borrowed else None,
        gaps_s=tuple(later - earlier for earlier, later in pairwise(model.recent_arrivals_s if mergeable else ())),
        width=update.workers,
        placement=_placement(state, update, attempt, modes) if attempt else None,
        search=update.trial.search if update.trial else None,
        preemptible=update.workers == 1 and update.preemptions < MOST_PREEMPTIONS and not holds_up_a_bound,
        may_host=single and not unknown,
        may_neighbour=single and (update.hooked or model.policy.memory_gb > 0),
        last_worker=update.last_worker,
        team=teams.limit_of(state, update),
    )


def _most_efficient_hardware(state: State, update: Update, modes: list[Mode]) -> list[Mode]:
    """A trial's modes on the hardware where its model needs the least energy.

    The first trial fixes the hardware of its whole search, so it waits for that hardware.
    """

    def cost(mode: Mode) -> tuple[float, float]:
        hardware = state.classes[mode.worker_class].hardware
        profile = predictions.profile_of(state, update.model, hardware.name, None)
        epoch_j = profile.epoch_s.at(update.samples) * profile.watts if profile else NEVER
        return epoch_j, guesses.UNKNOWN_WATTS[hardware.device]

    best = state.classes[min(modes, key=cost).worker_class].hardware.name if modes else None
    return [mode for mode in modes if state.classes[mode.worker_class].hardware.name == best]


def _own_mode(update: Update, attempt: Attempt, modes: list[Mode]) -> Mode:
    """The mode that the attempt is running in."""
    key = attempt.worker_class, attempt.leg.power_limit_w
    if mode := next((mode for mode in modes if mode[:2] == key), None):
        return mode
    # The update may no longer start on that class, but its running leg goes on.
    epoch_s = update.timing.epoch_s if update.timing else guesses.UNKNOWN_RUN_S / update.epochs
    return Mode(*key, epoch_s, watts=0.0, startup_s=0.0, handover_s=0.0, scatter=0.0)


def _running(update: Update, attempt: Attempt, modes: list[Mode]) -> LegProgress:
    mode = _own_mode(update, attempt, modes)
    worked_s = attempt.slowed_at_s - attempt.progress_s - attempt.slowed_s
    left_s = predictions.lead_s(update, attempt, mode) + mode.epoch_s - worked_s
    return LegProgress(mode, attempt.leg.until_epoch, attempt.slowed_at_s + left_s / attempt.speed, attempt.speed)


def _placement(state: State, update: Update, attempt: Attempt, modes: list[Mode]) -> Placement:
    leg, workers = attempt.leg, occupancy.workers_of(state, attempt)
    needs = _own_mode(update, attempt, modes).needs
    needs = needs._replace(load=leg.load, memory_gb=max(leg.memory_gb, needs.memory_gb or 0.0) or needs.memory_gb)
    spare = workers[0].spare if workers else None
    if spare and predictions.neighbours_risk_bound(state, update, attempt):
        spare = None
    switching = attempt.timed is not None and attempt.timed.timing.power_limit_w != leg.power_limit_w
    shares_worker = bool(state.packed_with(attempt))
    names, times_s = tuple(worker.info.id for worker in workers), (attempt.progress_s, attempt.saved_s)
    return Placement(
        names, attempt.kind, leg.packed, leg.power_limit_w, needs, *times_s, spare, switching, shares_worker
    )
