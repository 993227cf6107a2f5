"""Reports become profiles, and the pace of the update that made them."""

from tacl.core.events import EpochDone, LegEnded, ProfileGiven
from tacl.core.instructions import Instruction, Replan
from tacl.estimates import outlook
from tacl.estimates.profiles import Line, Profile, Scatter, follow
from tacl.machine.state import Attempt, State, Update

# The planner hears of an update's pace again when it has moved by this share.
PACE_DRIFT = 0.02
# Nothing is divided by a shorter time.
INSTANT_S = 1e-12
MOST_SHARED_ENERGY = 10.0


def on_profile_given(state: State, event: ProfileGiven) -> list[Instruction]:
    profiles = state.profiles.setdefault(event.profile, {}).setdefault(event.hardware, [])
    profiles[:] = [profile for profile in profiles if profile.power_limit_w != event.power_limit_w]
    epoch_s = Line(event.seconds_per_sample, event.seconds_per_epoch)
    memory_gb = Line(event.memory_gb_per_sample, event.memory_gb)
    profiles.append(Profile(event.power_limit_w, epoch_s, memory_gb, event.watts, given=True))
    return [Replan(None)]


def time_epoch(state: State, update: Update, attempt: Attempt, event: EpochDone) -> bool:
    """Note an epoch's time, and say whether the plan for the update no longer holds."""
    first = not attempt.timed_epochs or event.power_limit_w != attempt.timed_limit_w
    if first:
        attempt.timed_epochs, attempt.timed_s, attempt.timed_limit_w = 0, 0.0, event.power_limit_w
        profile = _profile(state, update, attempt)
        attempt.predicted_epoch_s = profile.epoch_s.at(update.samples) if profile else 0.0
        if profile and profile.given and update.pace is None:
            state.scatter.setdefault(update.profile, Scatter()).learn(attempt.predicted_epoch_s, event.epoch_s)
    attempt.timed_epochs += 1
    attempt.timed_s += event.epoch_s
    attempt.epochs_s += event.epoch_s
    if attempt.predicted_epoch_s <= INSTANT_S:
        return first
    news = update.pace is None
    update.pace = attempt.timed_s / attempt.timed_epochs / attempt.predicted_epoch_s
    if news or abs(update.pace - update.planned_pace) > PACE_DRIFT * update.planned_pace:
        update.planned_pace = update.pace
        return True
    return False


def weigh_shared_epoch(state: State, update: Update, attempt: Attempt, joules: float) -> None:
    """A throttled epoch says nothing of the model's speed, only of what sharing costs it."""
    hardware = state.classes[attempt.worker_class].hardware.name
    profile = outlook.profile_of(state, update.profile, hardware, attempt.leg.power_limit_w)
    if profile and (alone_j := profile.epoch_s.at(update.samples) * (update.pace or 1.0) * profile.watts) > 0:
        profile.shared_energy = follow(profile.shared_energy, min(joules / alone_j, MOST_SHARED_ENERGY))


def learn_leg(state: State, update: Update, attempt: Attempt, event: LegEnded) -> bool:
    """Learn from a leg that ran to its end, and say whether its profile changed."""
    if not attempt.timed_epochs:
        if event.result == "paused" or update.checkpoint:
            return False
        # The trainer has no hook, so its whole run is all that was timed.
        attempt.timed_epochs, attempt.timed_limit_w = update.epochs, attempt.leg.power_limit_w
        attempt.timed_s = attempt.epochs_s = event.busy_s
        if update.hooked:
            state.models[update.model].movable = False
    epoch_s = attempt.timed_s / attempt.timed_epochs
    profile = _profile(state, update, attempt)
    if profile is None:
        profile = Profile(attempt.timed_limit_w, Line(), Line())
        hardware = state.classes[attempt.worker_class].hardware.name
        state.profiles.setdefault(update.profile, {}).setdefault(hardware, []).append(profile)
    elif profile.given:
        if update.pace is None:
            state.scatter.setdefault(update.profile, Scatter()).learn(profile.epoch_s.at(update.samples), epoch_s)
        return False
    else:
        predicted_s = profile.epoch_s.at(update.samples) * attempt.timed_epochs + profile.startup_s
        actual_s = attempt.timed_s + event.busy_s - attempt.epochs_s
        state.scatter.setdefault(update.profile, Scatter()).learn(predicted_s, actual_s)
    profile.learn_leg(
        samples=update.samples,
        epoch_s=epoch_s,
        around_s=max(0.0, event.busy_s - attempt.epochs_s),
        resumed=attempt.leg.resume is not None,
        watts=attempt.energy.total_j / event.busy_s if event.busy_s > INSTANT_S else 0.0,
    )
    if event.peak_memory_gb is not None:
        profile.memory_gb.learn(update.samples, event.peak_memory_gb, fixed_share=1.0)
    predicted_s = profile.epoch_s.at(update.samples)
    update.pace = update.planned_pace = epoch_s / predicted_s if predicted_s > INSTANT_S else 1.0
    return True


def _profile(state: State, update: Update, attempt: Attempt) -> Profile | None:
    hardware = state.classes[attempt.worker_class].hardware.name
    return outlook.profile_of(state, update.profile, hardware, attempt.timed_limit_w)
