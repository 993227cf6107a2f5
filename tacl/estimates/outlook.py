"""Where an update can run and what it would take there. These only read the state."""

from __future__ import annotations

from fnmatch import fnmatchcase
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from tacl.core.domain import Hardware
from tacl.estimates.profiles import FIRST_SCATTER, Profile

if TYPE_CHECKING:
    from tacl.machine.state import State, Update, WorkerClass

# Guesses for an update of which nothing is known. It starts at once, so they only rank the classes.
UNKNOWN_RUN_S = 60.0
UNKNOWN_WATTS = {"gpu": 20.0, "cpu": 50.0}
# An untried way to run is taken to be this much slower than a tried one, and to need less energy than any.
# So the planner tries it exactly where the bound has room for that.
UNTRIED_LIMIT, UNTRIED_HARDWARE, UNTRIED_CPU = 2.0, 4.0, 50.0
UNTRIED_ENERGY = 0.5
# An update with no bound is not left waiting much longer than this.
PATIENCE_S = 86_400.0
# An update runs no more opportunistic legs once it has given way this often without saving any progress.
MOST_YIELDS = 3
# An update has slack while the time to its bound is this many times its run, and this share of the whole bound.
SLACK_RUNS, SLACK_SHARE = 2.0, 0.25
TOO_FEW = "does not have"


class Mode(NamedTuple):
    """One way to run an update. `watts` is above idle, and `scatter` is the relative deviation of its time."""

    worker_class: str
    power_limit_w: float | None
    epoch_s: float
    watts: float
    startup_s: float
    handover_s: float
    scatter: float
    # For merging: what one more sample adds to an epoch, and the most samples that fit in memory.
    sample_s: float = 0.0
    max_samples: float = inf
    tried: bool = True


def is_unknown(state: State, update: Update) -> bool:
    """Nothing says how long it will take, so waiting might miss its bound."""
    return not any(mode.tried for mode in modes(state, update))


def is_movable(state: State, update: Update) -> bool:
    """It can stop at an epoch boundary and go on elsewhere."""
    return update.hooked and state.models[update.model].movable and update.workers == 1


def kept_epochs(update: Update) -> int:
    """Those that the plan can count on. A guest may lose all since its last checkpoint."""
    if update.attempt and update.attempt.borrowed:
        return update.checkpoint.epoch if update.checkpoint else 0
    return update.epochs_done


def run_s(state: State, update: Update, worker_class: str) -> float:
    """The least that its remaining epochs take there. Infinite if that is not known."""
    own = (mode for mode in modes(state, update) if mode.worker_class == worker_class and mode.tried)
    return (update.epochs - update.epochs_done) * min((mode.epoch_s for mode in own), default=inf)


def patient_until_s(state: State, update: Update, worker_class: str, power_limit_w: float | None) -> float:
    """Until when a planned leg there may be opportunistic: with no bound, or on a worker that shares, with slack."""
    lane = () if update.alone else state.models[update.model].lane[1:]
    if update.workers > 1 or update.yields >= MOST_YIELDS or any(state.updates[other].due_s < inf for other in lane):
        return 0.0
    arrival_s, due_s = update.requests[0].arrival_s, update.due_s
    if due_s == inf:
        return arrival_s + PATIENCE_S
    if not state.classes[worker_class].neighbours or power_limit_w is not None or not is_movable(state, update):
        return 0.0
    mode = next((mode for mode in modes(state, update) if mode[:2] == (worker_class, None) and mode.tried), None)
    if mode is None:
        return 0.0
    return slack_until_s(arrival_s, due_s, mode.handover_s + (update.epochs - update.epochs_done) * mode.epoch_s)


def slack_until_s(arrival_s: float, due_s: float, run_s: float) -> float:
    return min(due_s - SLACK_RUNS * run_s, due_s - SLACK_SHARE * (due_s - arrival_s))


def memory_gb(state: State, update: Update, hardware: Hardware) -> float | None:
    """The most that it should need there, as declared or as learnt. A trial goes by its model."""
    declared_gb = state.models[update.model].policy.memory_gb
    profiles = state.profiles.get(update.model if update.trial else update.profile, {}).get(hardware.name, ())
    learnt_gb = [each.memory_gb.at(update.samples) for each in profiles if each.given or each.memory_gb.points]
    return max([declared_gb, *learnt_gb]) if declared_gb or learnt_gb else None


def profile_of(state: State, name: str, hardware: str, power_limit_w: float | None) -> Profile | None:
    return next((p for p in state.profiles.get(name, {}).get(hardware, ()) if p.power_limit_w == power_limit_w), None)


def obstacle(state: State, update: Update, workers: WorkerClass) -> str | None:
    """Why the class may not run the update, whatever its profiles say."""
    policy, hardware = state.models[update.model].policy, workers.hardware
    if state.models[update.model].paused:
        return "may not run a paused model"
    if workers.drained:
        return "is drained"
    if workers.models is not None and update.model not in workers.models:
        return "has no command for it"
    if policy.device not in ("any", hardware.device):
        return f"is not a {policy.device}"
    if policy.classes and not any(fnmatchcase(hardware.name, pattern) for pattern in policy.classes):
        return "is not among its classes"
    if (trial := update.trial) and trial.hardware not in (None, hardware.name):
        return "is not the hardware of its search"
    if hardware.memory_gb < policy.memory_gb or 0 < update.too_small_gb >= hardware.memory_gb:
        return "has too little memory"
    if update.workers > 1 and (most := max(workers.sites.values())) < update.workers:
        where = " on one host" if most < workers.count else ""
        return f"{TOO_FEW} {update.workers} workers, only {most}{where}"
    return None


def modes(state: State, update: Update, samples: float | None = None) -> list[Mode]:
    """The ways to run the update, or a merged one of `samples`, at the pace that it has shown so far."""
    samples = update.samples if samples is None else samples
    allowed = [workers for workers in state.classes.values() if obstacle(state, update, workers) is None]
    by_hardware = state.profiles.get(update.profile, {})
    given = any(profile.given for profiles in by_hardware.values() for profile in profiles)
    pace, scatter = update.pace or 1.0, _scatter(state, update, given=given)
    # A learnt memory figure is a guess. It steers towards larger workers, and never rules out the largest.
    largest_gb = 0.0 if given else max((workers.hardware.memory_gb for workers in allowed), default=0.0)
    tried: list[Mode] = []
    untried: list[tuple[WorkerClass, float | None]] = []
    for workers in allowed:
        hardware = workers.hardware
        profiles = {profile.power_limit_w: profile for profile in by_hardware.get(hardware.name, ())}
        # A limit holds for the whole device, so a leg that may become a guest sets none.
        limits = () if workers.neighbours and update.due_s == inf else hardware.power_limits_w
        for limit in profiles if given else (None, *limits):
            if (profile := profiles.get(limit)) is None:
                untried.append((workers, limit))
                continue
            most = inf if hardware.memory_gb == largest_gb else profile.memory_gb.most_samples(hardware.memory_gb)
            if samples <= most:
                epoch_s, sample_s = profile.epoch_s.at(samples) * pace, profile.epoch_s.per_sample * pace
                around_s = profile.startup_s, _handover_s(state, profile)
                tried.append(Mode(workers.name, limit, epoch_s, profile.watts, *around_s, scatter, sample_s, most))
    if tried:
        found = tried + [_explore(state, update, workers, limit, tried) for workers, limit in untried]
    else:
        found = [_blind(state, update, workers) for workers, limit in untried if limit is None]
    if all(workers.until_s is None for workers in allowed):
        return found
    return [mode for mode in found if _has_time(state, update, mode)]


def _has_time(state: State, update: Update, mode: Mode) -> bool:
    """Whether the class stays long enough for some progress to be saved."""
    until_s = state.classes[mode.worker_class].until_s
    if until_s is None or (update.attempt and update.attempt.worker_class == mode.worker_class):
        return True
    epochs = 1 if is_movable(state, update) else update.epochs
    needs_s = (mode.handover_s if update.checkpoint else mode.startup_s) + epochs * mode.epoch_s
    return state.now_s + needs_s * (1 + mode.scatter) <= until_s


def _scatter(state: State, update: Update, *, given: bool) -> float:
    if given and update.pace is not None:
        return 0.0
    seen = state.scatter.get(update.profile)
    if given:
        return seen.relative if seen else 0.0
    # A few lucky predictions prove little, so the first assumption fades only as they add up.
    return max(seen.relative, FIRST_SCATTER / (1 + seen.count) ** 0.5) if seen else FIRST_SCATTER


def _handover_s(state: State, profile: Profile) -> float:
    if profile.handover_s is not None:
        return profile.handover_s
    return max(state.costs.handover_s, profile.startup_s)


def _own_epoch_s(update: Update, workers: WorkerClass, limit: float | None) -> float | None:
    """What its running leg has measured in a mode that has no profile yet."""
    attempt = update.attempt
    if attempt and attempt.timed_epochs and (attempt.worker_class, attempt.timed_limit_w) == (workers.name, limit):
        return attempt.timed_s / attempt.timed_epochs
    return None


def _blind(state: State, update: Update, workers: WorkerClass) -> Mode:
    epoch_s = _own_epoch_s(update, workers, None) or UNKNOWN_RUN_S / update.epochs
    # Once it runs, no other guess may look better than where it is.
    elsewhere = update.attempt is not None and update.attempt.worker_class != workers.name
    if elsewhere and update.attempt is not None and update.attempt.timed_epochs:
        epoch_s = UNTRIED_CPU * update.attempt.timed_s / update.attempt.timed_epochs
    watts = UNKNOWN_WATTS[workers.hardware.device] * (UNTRIED_CPU if elsewhere else 1)
    return Mode(workers.name, None, epoch_s, watts, 0.0, state.costs.handover_s, FIRST_SCATTER, tried=False)


def _explore(state: State, update: Update, workers: WorkerClass, limit: float | None, tried: list[Mode]) -> Mode:
    def kin(mode: Mode) -> int:
        other = state.classes[mode.worker_class].hardware
        return (other.name == workers.hardware.name) + (other.device == workers.hardware.device)

    like = max(tried, key=lambda mode: (kin(mode), -mode.epoch_s))
    from_gpu = kin(like) == 0 and workers.hardware.device == "cpu"
    slower = UNTRIED_CPU if from_gpu else UNTRIED_LIMIT if kin(like) == 2 else UNTRIED_HARDWARE
    epoch_s = _own_epoch_s(update, workers, limit) or like.epoch_s * slower
    least_j = min((mode.epoch_s * update.epochs + mode.startup_s) * mode.watts for mode in tried)
    watts = UNTRIED_ENERGY * least_j / max(epoch_s * update.epochs + like.startup_s, 1e-9)
    around_s = like.startup_s, like.handover_s
    return Mode(workers.name, limit, epoch_s, watts, *around_s, FIRST_SCATTER, like.sample_s * slower, tried=False)
