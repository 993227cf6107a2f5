"""What the planner is told of the scheduler's state. It is all copies, so another thread may work on it."""

from itertools import pairwise
from typing import NamedTuple

from tacl.core.domain import NEVER, Costs, Penalty, Tariff
from tacl.estimates import outlook
from tacl.estimates.outlook import Mode
from tacl.machine import gangs, seating
from tacl.machine.state import Attempt, State, Update


class Bound(NamedTuple):
    arrival_s: float
    due_s: float
    weight: float
    penalty: Penalty


class Running(NamedTuple):
    """The leg under way. Its present epoch should end at `boundary_s`."""

    mode: Mode
    until_epoch: int
    boundary_s: float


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
    may_borrow: bool = False
    # For a gang: a job of one epoch for each further worker that it holds or needs.
    stand_ins: tuple["Job", ...] = ()

    @property
    def fastest_s(self) -> float:
        return min((self.epochs * mode.epoch_s + mode.startup_s for mode in self.modes), default=0.0)


class Setting(NamedTuple):
    workers: dict[str, int]
    costs: Costs
    tariff: Tariff


class Changes(NamedTuple):
    """A job of None has ended. With a `setting`, this is everything, and any update not named has ended."""

    now_s: float
    idle: dict[str, int]
    jobs: dict[str, Job | None]
    lanes: dict[str, tuple[str, ...]]
    setting: Setting | None = None
    # The classes that may have something to lend, and whether one of their planned legs would yield.
    lenders: dict[str, bool] = {}


def observe(state: State, changed: set[str] | None) -> Changes:
    """Copy what is new about these updates, or about everything."""
    musters = {name: muster for name in state.gangs if (muster := state.updates[name].muster)}
    # What these need of the plan changes with the free workers of other sites.
    confined = {name for name, muster in musters.items() if len(state.classes[muster.worker_class].sites) > 1}
    names = state.updates if changed is None else sorted(changed | confined)
    jobs = {name: _job(state, each) if (each := state.updates.get(name)) and _matters(each) else None for name in names}
    lanes = {job.model: tuple(state.models[job.model].lane) for job in jobs.values() if job and job.model is not None}
    idle = {name: workers.available for name, workers in state.classes.items()}
    mustering = {muster.worker_class for muster in musters.values()}
    lenders = {
        name: bool(workers.yielding)
        for name, workers in state.classes.items()
        if workers.neighbours or workers.yielding or name in mustering
    }
    if changed is not None:
        return Changes(state.now_s, idle, jobs, lanes, None, lenders)
    counts = {name: workers.count for name, workers in state.classes.items()}
    return Changes(state.now_s, idle, jobs, lanes, Setting(counts, state.costs, state.tariff), lenders)


def _matters(update: Update) -> bool:
    """Trials take only what the plan leaves idle. An update that is being published holds up only its lane."""
    return not update.trial and not (update.alone and update.phase == "publishing")


def _job(state: State, update: Update) -> Job:
    modes = [] if update.phase in ("resting", "publishing") else outlook.modes(state, update)
    mergeable = not (update.alone or update.sealed)
    arrivals_s = state.models[update.model].recent_arrivals_s if mergeable else []
    planned = update.attempt if update.attempt and not update.attempt.borrowed else None
    job = Job(
        model=None if update.alone else update.model,
        bounds=tuple(Bound(each.arrival_s, each.due_s, each.weight, each.penalty) for each in update.requests),
        recipe=update.requests[0].recipe,
        samples=update.requests[0].samples,
        all_samples=update.samples,
        epochs=update.epochs,
        epochs_done=outlook.kept_epochs(update),
        modes=modes,
        movable=outlook.is_movable(state, update),
        unknown=not any(mode.tried for mode in modes),
        sealed=not mergeable,
        waiting=update.is_startable,
        running=_running(update, planned, modes) if planned else None,
        gaps_s=tuple(later - earlier for earlier, later in pairwise(arrivals_s)),
        may_borrow=update.attempt is None and update.is_startable,
    )
    return job if update.workers == 1 else _gang(state, update, job)


def _gang(state: State, update: Update, job: Job) -> Job:
    """The plan finds a gang its first worker, and leaves half its slack for gathering the others."""
    left, unbound = job.epochs - job.epochs_done, (Bound(state.now_s, NEVER, 0.0, Penalty()),)
    blank = job._replace(model=None, epochs=1, epochs_done=0, sealed=True, may_borrow=False, gaps_s=())
    if running := job.running:
        end_s = running.boundary_s + (left - 1) * running.mode.epoch_s
        others = seating.seated(state, update.attempt)[1:] if update.attempt else ()
        ways = (running.mode._replace(worker_class=worker.worker_class) for worker in others)
        return job._replace(
            stand_ins=tuple(blank._replace(bounds=unbound, running=Running(way, 1, end_s)) for way in ways)
        )
    bounds = tuple(
        each._replace(due_s=min(each.due_s, (each.due_s + each.arrival_s + job.fastest_s) / 2)) for each in job.bounds
    )
    muster = update.muster
    mode = muster and next(
        (each for each in job.modes if each[:2] == (muster.worker_class, muster.power_limit_w)), None
    )
    if not (muster and mode):
        return job._replace(bounds=bounds)
    whole = mode._replace(epoch_s=left * mode.epoch_s)
    needed = blank._replace(bounds=job.bounds[:1], modes=[whole], waiting=True)
    running = Running(whole, 1, state.now_s + mode.startup_s + whole.epoch_s)
    held = needed._replace(bounds=unbound, waiting=False, running=running)
    missing, workers = update.workers - len(muster.workers), state.classes[muster.worker_class]
    if len(workers.sites) > 1:
        # The plan knows no sites, and the free workers are of no use to the gang. So only while its bound presses and
        # can be met, it claims those and more, until one site is complete.
        presses = gangs.pressed_s(state, update, workers.name) <= state.now_s <= update.due_s - whole.epoch_s
        missing = min(missing + workers.available, workers.count - len(muster.workers)) * presses
        needed = needed._replace(bounds=bounds[:1])
    return job._replace(modes=[], stand_ins=(held,) * len(muster.workers) + (needed,) * missing)


def _running(update: Update, attempt: Attempt, modes: list[Mode]) -> Running:
    leg, way = attempt.leg, (attempt.worker_class, attempt.leg.power_limit_w)
    mode = next((mode for mode in modes if mode[:2] == way), None)
    if mode is None:  # It may no longer start there, but it goes on.
        epoch_s = (
            attempt.timed_s / attempt.timed_epochs if attempt.timed_epochs else outlook.UNKNOWN_RUN_S / update.epochs
        )
        mode = Mode(*way, epoch_s, watts=0.0, startup_s=0.0, handover_s=0.0, scatter=0.0)
    lead_s = 0.0 if update.epochs_done > leg.first_epoch else mode.handover_s if leg.resume else mode.startup_s
    return Running(mode, leg.until_epoch, attempt.progress_s + lead_s + mode.epoch_s)
