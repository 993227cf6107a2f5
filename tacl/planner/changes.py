"""What the planner is told of the scheduler's state. It is all copies, so another thread may work on it."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from tacl.core.domain import NEVER, Costs, LegKind, Penalty, Tariff, WorkerInfo
from tacl.core.events import Loaded
from tacl.core.pools import PoolPolicy
from tacl.estimates import guesses, outlook
from tacl.estimates.modes import Mode, Needs
from tacl.machine import occupancy
from tacl.machine.state import Attempt, State, Update, WorkerClass

# An update gives way no more once it has done so this often without saving any progress.
MOST_YIELDS = 3


class Bound(NamedTuple):
    arrival_s: float
    due_s: float
    weight: float
    penalty: Penalty


class Running(NamedTuple):
    """The planned leg under way. It runs at `speed` times its mode's, and its epoch should end at `boundary_s`."""

    mode: Mode
    until_epoch: int
    boundary_s: float
    speed: float = 1.0


class Seat(NamedTuple):
    """Where a leg is, whether planned or borrowed."""

    workers: tuple[str, ...]
    kind: LegKind
    packed: bool
    power_limit_w: float | None
    needs: Needs
    # When its last epoch ended, and when it last saved. Until then, when it started.
    progress_s: float
    saved_s: float
    # Its worker's reading, if that shows room for a neighbour and this leg's bound allows one.
    spare: Loaded | None = None
    # Its power limit will change at the end of this epoch.
    switching: bool = False
    has_company: bool = False


class Job(NamedTuple):
    """An open update. `samples` is what it would add to another, and `gaps_s` lie between its model's requests."""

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
    running: Running | None = None
    gaps_s: tuple[float, ...] = ()
    # Its number of workers.
    width: int = 1
    seat: Seat | None = None
    # For a tuning trial, its search. A trial only borrows, so it is in no plan.
    search: str | None = None
    # It may be stopped for another update; it may have neighbours; and it may be one.
    may_yield: bool = False
    may_host: bool = False
    may_neighbour: bool = False
    # The worker that still has its files.
    last_worker: str | None = None

    @property
    def fastest_s(self) -> float:
        return min((self.epochs * mode.epoch_s + mode.startup_s for mode in self.modes), default=0.0)

    @property
    def due_s(self) -> float:
        return min(bound.due_s for bound in self.bounds)

    def left_s(self, mode: Mode) -> float:
        """What a new leg takes to end it in this way."""
        return mode.run_s(self.epochs - self.epochs_done, resumed=self.epochs_done > 0)


class Supply(NamedTuple):
    """A pool. `starting` says when each worker that is not up yet was asked for, and `names` are all that are taken."""

    name: str
    policy: PoolPolicy
    boot_s: float
    # How many of its workers can be up, and when that number last rose.
    capacity: int
    grown_s: float
    starting: dict[str, float]
    names: frozenset[str]


class Group(NamedTuple):
    """A class of workers."""

    example: WorkerInfo
    members: list[WorkerInfo]
    supply: Supply | None = None


class Setting(NamedTuple):
    """`workers` is how many each class has, or may start."""

    workers: dict[str, int]
    costs: Costs
    tariff: Tariff
    groups: dict[str, Group]


class Changes(NamedTuple):
    """A job of None has ended. With a `setting`, this is everything, and any update not named has ended."""

    now_s: float
    jobs: dict[str, Job | None]
    lanes: dict[str, tuple[str, ...]]
    setting: Setting | None = None


def observe(state: State, changed: set[str] | None) -> Changes:
    """Copy what is new about these updates, or about everything."""
    names = state.updates if changed is None else sorted(changed)
    jobs = {name: _job(state, each) if (each := state.updates.get(name)) and _matters(each) else None for name in names}
    models = dict.fromkeys(job.model for job in jobs.values() if job and job.model is not None)
    lanes = {model: tuple(state.models[model].lane) for model in models}
    return Changes(state.now_s, jobs, lanes, _setting(state) if changed is None else None)


def _setting(state: State) -> Setting:
    members = defaultdict[str, list[WorkerInfo]](list)
    for worker in state.workers.values():
        members[worker.worker_class].append(worker.info)
    groups = {name: Group(each.example, members[name], _supply(state, each)) for name, each in state.classes.items()}
    counts = {name: each.supply.capacity if each.supply else len(each.members) for name, each in groups.items()}
    return Setting(counts, state.costs, state.tariff, groups)


def _supply(state: State, workers: WorkerClass) -> Supply | None:
    if workers.pool is None:
        return None
    pool = state.pools[workers.pool]
    own = {name: rental.started_s for name, rental in state.rentals.items() if rental.pool == workers.pool}
    starting = {name: started_s for name, started_s in own.items() if name not in state.workers}
    boot_s = pool.policy.boot_s if pool.boot_s is None else pool.boot_s
    # A drained worker is in another class, and still counts against its pool.
    capacity = max(pool.capacity(state.now_s) - (len(own) - len(starting) - workers.count), 0)
    names = frozenset(state.rentals).union(state.workers, state.drained)
    return Supply(workers.pool, pool.policy, boot_s, capacity, pool.grown_s, starting, names)


def _matters(update: Update) -> bool:
    """An update that is being published holds up only its lane."""
    return not (update.alone and update.phase == "publishing")


def _job(state: State, update: Update) -> Job:
    modes = [] if update.phase in ("resting", "publishing") else outlook.modes(state, update)
    model, attempt = state.models[update.model], update.attempt
    mergeable, unknown = not (update.alone or update.sealed or update.measuring), not any(mode.tried for mode in modes)
    holds_up_a_bound = not update.alone and any(state.updates[other].due_s < NEVER for other in model.lane[1:8])
    single = update.workers == 1 and not update.solitary
    return Job(
        model=None if update.alone else update.model,
        bounds=tuple(Bound(each.arrival_s, each.due_s, each.weight, each.penalty) for each in update.requests),
        recipe=update.requests[0].recipe,
        samples=update.requests[0].samples,
        all_samples=update.samples,
        epochs=update.epochs,
        epochs_done=outlook.kept_epochs(update),
        modes=_thriftiest_hardware(state, update, modes) if update.trial else modes,
        movable=outlook.is_movable(state, update),
        unknown=unknown,
        sealed=not mergeable,
        waiting=update.is_startable,
        running=_running(update, attempt, modes) if attempt and not attempt.borrowed else None,
        gaps_s=tuple(later - earlier for earlier, later in pairwise(model.recent_arrivals_s if mergeable else ())),
        width=update.workers,
        seat=_seat(state, update, attempt, modes) if attempt else None,
        search=update.trial.search if update.trial else None,
        may_yield=update.workers == 1 and update.yields < MOST_YIELDS and not holds_up_a_bound,
        may_host=single and not unknown,
        may_neighbour=single and (update.hooked or model.policy.memory_gb > 0),
        last_worker=update.last_worker,
    )


def _thriftiest_hardware(state: State, update: Update, modes: list[Mode]) -> list[Mode]:
    """The first trial settles its search's hardware, so it waits for that on which its model needs the least energy."""

    def cost(mode: Mode) -> tuple[float, float]:
        hardware = state.classes[mode.worker_class].hardware
        profile = outlook.profile_of(state, update.model, hardware.name, None)
        epoch_j = profile.epoch_s.at(update.samples) * profile.watts if profile else NEVER
        return epoch_j, guesses.UNKNOWN_WATTS[hardware.device]

    best = state.classes[min(modes, key=cost).worker_class].hardware.name if modes else None
    return [mode for mode in modes if state.classes[mode.worker_class].hardware.name == best]


def _own_mode(update: Update, attempt: Attempt, modes: list[Mode]) -> Mode:
    way = attempt.worker_class, attempt.leg.power_limit_w
    if mode := next((mode for mode in modes if mode[:2] == way), None):
        return mode
    # It may no longer start there, but it goes on.
    epoch_s = update.timing.epoch_s if update.timing else guesses.UNKNOWN_RUN_S / update.epochs
    return Mode(*way, epoch_s, watts=0.0, startup_s=0.0, handover_s=0.0, scatter=0.0)


def _running(update: Update, attempt: Attempt, modes: list[Mode]) -> Running:
    mode = _own_mode(update, attempt, modes)
    worked_s = attempt.slowed_at_s - attempt.progress_s - attempt.slowed_s
    left_s = outlook.lead_s(update, attempt, mode) + mode.epoch_s - worked_s
    return Running(mode, attempt.leg.until_epoch, attempt.slowed_at_s + left_s / attempt.speed, attempt.speed)


def _seat(state: State, update: Update, attempt: Attempt, modes: list[Mode]) -> Seat:
    leg, workers = attempt.leg, occupancy.workers_of(state, attempt)
    needs = _own_mode(update, attempt, modes).needs
    needs = needs._replace(load=leg.load, memory_gb=max(leg.memory_gb, needs.memory_gb or 0.0) or needs.memory_gb)
    spare = workers[0].spare if workers else None
    if spare and outlook.is_hurried(state, update, attempt):
        spare = None
    switching = attempt.stint is not None and attempt.stint.timing.power_limit_w != leg.power_limit_w
    company = bool(state.packed_with(attempt))
    names, times_s = tuple(worker.info.id for worker in workers), (attempt.progress_s, attempt.saved_s)
    return Seat(names, attempt.kind, leg.packed, leg.power_limit_w, needs, *times_s, spare, switching, company)
