"""Where an update can run, and the time, power and memory that it would take there. These only read the state."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from tacl.core.domain import NEVER, TOLERANCE
from tacl.estimates import guesses
from tacl.estimates.modes import Mode, Needs
from tacl.estimates.profiles import FIRST_DRIFT, Accuracy, Profile, Timing, find

if TYPE_CHECKING:
    from tacl.machine.state import Attempt, State, Update, WorkerClass

# A leg is given this much more memory than it has been seen to use.
MEMORY_HEADROOM = 1.1
# A model's load is corrected once its packed legs are this many times slower or faster than predicted.
MISJUDGED_LOAD = 1.25
# A guaranteed leg with neighbours keeps this many standard deviations of its time estimate before its bound.
NEIGHBOUR_SIGMAS = 2.0
_UNPROVEN = Accuracy()


def is_unknown(state: State, update: Update) -> bool:
    """Whether no profile says how long the update will take, so that any wait might miss its bound."""
    return not any(mode.tried for mode in modes(state, update))


def is_movable(state: State, update: Update) -> bool:
    """Whether the update can stop at an epoch boundary and go on elsewhere."""
    return update.hooked and state.models[update.model].movable and update.workers == 1


def kept_epochs(update: Update) -> int:
    """The finished epochs that the plan can count on. A borrowed leg may lose all since its last checkpoint."""
    if update.attempt and update.attempt.borrowed:
        return update.checkpoint.epoch if update.checkpoint else 0
    return update.epochs_done


def profile_of(state: State, name: str, hardware: str, power_limit_w: float | None) -> Profile | None:
    return find(state.profiles, name, hardware, power_limit_w)


def pace(state: State, update: Update, timing: Timing | None) -> float | None:
    """The update's measured epoch time divided by its profile's, or None if either is missing."""
    profile = timing and profile_of(state, update.profile, timing.hardware, timing.power_limit_w)
    if timing and profile and (predicted_s := profile.epoch_s.at(update.samples)) > 1e-12:
        return max(timing.epoch_s / predicted_s, 1e-6)
    return None


def mismatch(state: State, update: Update, workers: WorkerClass) -> str | None:
    """Why the class may not run the update, apart from its size and the profiles. None if it may."""
    policy, hardware = state.models[update.model].policy, workers.hardware
    if state.models[update.model].paused:
        return "may not run a paused model"
    if workers.drained:
        return "is drained"
    if workers.example.models is not None and update.model not in workers.example.models:
        return "has no command for it"
    if policy.recipe and (part := state.recipe_difference(workers, update.model)):
        return f"has another recipe than the scheduler (its {part}), so give both the same tacl.toml and code"
    if policy.device not in ("any", hardware.device):
        return f"is not a {policy.device}"
    names = (hardware.name, workers.pool) if workers.pool else (hardware.name,)
    if policy.classes and not any(fnmatchcase(name, pattern) for name in names for pattern in policy.classes):
        return "is not among its classes"
    if (trial := update.trial) and trial.hardware not in (None, hardware.name):
        return "is not the hardware of its search"
    if hardware.memory_gb < policy.memory_gb or 0 < update.too_small_gb >= hardware.memory_gb:
        return "has too little memory"
    if hardware.sliced and update.workers > 1:
        return "is a MIG slice, which cannot join a gang"
    return None


def shortage(state: State, update: Update, workers: WorkerClass) -> str | None:
    """Why the class has too few workers for the update. None if it has enough."""
    most = state.most_workers(workers)
    together = max(workers.sites.values(), default=1) if workers.example.site or len(workers.sites) > 1 else most
    if min(most, together) >= update.workers:
        return None
    return f"does not have {update.workers} workers, only {min(most, together)}" + " on one host" * (together < most)


def obstacle(state: State, update: Update, workers: WorkerClass) -> str | None:
    """Why the class cannot run the update now, apart from the profiles. None if it can."""
    if (why := mismatch(state, update, workers)) or update.workers == 1:
        return why
    pool = state.pools.get(workers.pool or "")
    if pool and state.now_s < pool.retry_s and pool.rented < update.workers:
        return pool.trouble or "may start no worker just now"  # The gang then gives back the workers that it has.
    return shortage(state, update, workers)


def needs(
    state: State, update: Update, workers: WorkerClass, power_limit_w: float | None, samples: float | None = None
) -> Needs:
    """The load, memory and cores that the update takes of one of these workers. A trial uses its model's profile."""
    declared_gb, hardware = state.models[update.model].policy.memory_gb, workers.hardware
    profiles = state.profiles.get(update.model if update.trial else update.profile, {}).get(hardware.name, ())
    samples = update.samples if samples is None else samples
    lines = [each.memory_gb for each in profiles if each.memory_gb.points]
    line = max(lines, key=lambda each: each.at(samples), default=None)
    memory_gb = max(declared_gb, MEMORY_HEADROOM * line.at(samples)) if line else declared_gb or None
    own = next((each for each in profiles if each.power_limit_w == power_limit_w), None)
    if own is None:
        return Needs(memory_gb=memory_gb)
    may_share = update.workers == 1 and not (update.exclusive or update.trial)
    correction = min(max(1.0, own.packed_pace / MISJUDGED_LOAD), own.packed_pace * MISJUDGED_LOAD)
    load = 1.0 if own.load is None else min(own.load * correction, 1.0)
    return Needs(
        packs=may_share and own.load is not None and memory_gb is not None,
        load=load,
        memory_gb=memory_gb,
        sample_gb=MEMORY_HEADROOM * line.per_sample if line else 0.0,
        cores=own.cores,
        host_memory_gb=MEMORY_HEADROOM * own.host_memory_gb,
        shares_well=own.shared_energy <= 1 + TOLERANCE,
    )


def modes(state: State, update: Update, samples: float | None = None) -> list[Mode]:
    """The modes in which the update can run, at the pace that it has shown so far.

    With `samples`, they are for a merged update of that size.
    """
    samples = update.samples if samples is None else samples
    by_hardware, only_on = state.profiles.get(update.profile, {}), update.requests[0].only_on
    own_pace, tried, untried, too_large = pace(state, update, update.timing), list[Mode](), [], list[Mode]()
    for workers in state.classes.values():
        if obstacle(state, update, workers):
            continue
        hardware = workers.hardware
        profiles = {profile.power_limit_w: profile for profile in by_hardware.get(hardware.name, ())}
        # A limit holds for the whole device, so a leg that may become a neighbour sets none.
        limits = () if workers.example.neighbours and update.due_s == NEVER else hardware.power_limits_w
        for limit in (None, *limits):
            if only_on is not None and (hardware.name, limit) not in only_on:
                continue
            if (profile := profiles.get(limit)) is None:
                untried.append((workers, limit))
            else:
                mode = _tried(state, update, workers, profile, samples, own_pace)
                (tried if samples <= mode.max_samples else too_large).append(mode)
    # Memory figures are estimates, so an unmerged update that seems to fit nowhere gets the largest workers.
    if too_large and not tried and samples == update.samples:
        largest_gb = max(state.classes[mode.worker_class].hardware.memory_gb for mode in too_large)
        largest = (mode for mode in too_large if state.classes[mode.worker_class].hardware.memory_gb == largest_gb)
        tried = [mode._replace(max_samples=samples) for mode in largest]
    if tried:
        movable = is_movable(state, update)
        found = tried + [guesses.untried(state, update, *option, tried, movable=movable) for option in untried]
    else:
        found = [
            mode._replace(needs=needs(state, update, state.classes[mode.worker_class], mode.power_limit_w))
            for mode in guesses.without_profile(state, update, untried)
        ]
    found = [mode for mode in found if _has_time(state, update, mode)]
    return _without_stalled_pools(state, update, found) if state.pools and update.phase == "waiting" else found


def _without_stalled_pools(state: State, update: Update, found: list[Mode]) -> list[Mode]:
    """Drop the modes on pools whose starts are overdue, once the update has waited for half of its slack.

    They stay if the update has no other mode.
    """
    others, needs_s = list[Mode](), NEVER
    for mode in found:
        workers = state.classes[mode.worker_class]
        pool = state.pools.get(workers.pool or "")
        if pool is None or not pool.delayed or len(workers.idle) >= update.workers:
            others.append(mode)
            if pool is None or pool.capacity(state.now_s):
                run_s = mode.run_s(update.epochs - update.epochs_done, resumed=update.checkpoint is not None)
                needs_s = min(needs_s, run_s + (pool.expected_boot_s if pool else 0.0))
    if len(others) == len(found) or needs_s == NEVER:
        return found
    is_timed = any(mode.tried for mode in found)
    return found if is_timed and 2 * state.now_s < update.requests[0].arrival_s + update.due_s - needs_s else others


def mode_on(
    state: State, update: Update, worker_class: str, power_limit_w: float | None, samples: float | None = None
) -> Mode | None:
    return next((mode for mode in modes(state, update, samples) if mode[:2] == (worker_class, power_limit_w)), None)


def lead_s(update: Update, attempt: Attempt, mode: Mode) -> float:
    """The start-up or handover time that a running leg still needs before its next epoch begins."""
    if update.epochs_done > attempt.leg.first_epoch:
        return 0.0
    return mode.handover_s if attempt.leg.resume else mode.startup_s


def neighbours_risk_bound(state: State, update: Update, attempt: Attempt) -> bool:
    """Whether being slowed by a neighbour might cost a guaranteed leg a bound that it can still meet."""
    leg, options = attempt.leg, modes(state, update)
    own = next((mode for mode in options if mode[:2] == (attempt.worker_class, leg.power_limit_w)), None)
    if not leg.guaranteed or own is None:
        return leg.guaranteed
    here_s = (leg.until_epoch - update.epochs_done) * own.epoch_s
    later_s = (update.epochs - leg.until_epoch) * min(mode.epoch_s for mode in options)
    needs_s = lead_s(update, attempt, own) + here_s + (later_s and later_s + own.handover_s)
    least_s = attempt.progress_s + needs_s / (1 + TOLERANCE)
    most_s = attempt.progress_s + needs_s * (1 + TOLERANCE + NEIGHBOUR_SIGMAS * own.scatter) + state.costs.overhead_s
    return any(least_s <= request.due_s < most_s for request in update.requests)


def _tried(
    state: State, update: Update, workers: WorkerClass, profile: Profile, samples: float, own_pace: float | None
) -> Mode:
    """The mode that follows from a profile."""
    accuracy, timing = state.accuracy.get(update.profile, _UNPROVEN), update.timing
    own_needs = needs(state, update, workers, profile.power_limit_w, samples)
    if own_pace is None or timing is None:
        own_pace, scatter = max(profile.packed_pace, 1.0) if own_needs.packs else 1.0, accuracy.unpaced.relative()
    else:
        here = (timing.hardware, timing.power_limit_w) == (workers.hardware.name, profile.power_limit_w)
        scatter = max(accuracy.paced.relative(timing.epochs * here), timing.unevenness / 2)
        scatter = scatter if here or profile.linked else max(scatter, FIRST_DRIFT)
    handover_s = max(state.costs.handover_s, profile.startup_s) if profile.handover_s is None else profile.handover_s
    return Mode(
        workers.name,
        profile.power_limit_w,
        profile.epoch_s.at(samples) * own_pace,
        profile.watts,
        profile.startup_s,
        handover_s,
        scatter,
        profile.epoch_s.per_sample * own_pace,
        profile.memory_gb.most_samples(workers.hardware.memory_gb),
        needs=own_needs,
    )


def _has_time(state: State, update: Update, mode: Mode) -> bool:
    """Whether a worker of the class stays long enough for some progress to be saved."""
    until_s = state.classes[mode.worker_class].until_s
    if until_s is None or (update.attempt and update.attempt.worker_class == mode.worker_class):
        return True
    epochs = 1 if is_movable(state, update) else update.epochs
    return state.now_s + mode.safe_run_s(epochs, resumed=update.checkpoint is not None) <= until_s
