"""Learns profiles from workers' reports, and tracks each update's pace: its speed relative to its profile.

An update's first timed epochs show how fast the model is today, and correct its profiles for all hardware. Later epochs
on other hardware, or at another power limit, correct only the ratio between the two profiles.
"""

from tacl.core.events import EpochDone, LegEnded, ProfileGiven
from tacl.core.instructions import Instruction, Replan
from tacl.estimates import predictions
from tacl.estimates.profiles import Accuracy, LinearFit, Profile, Scatter, Timing, moving_average
from tacl.machine.state import Attempt, State, TimedEpochs, Update

# An update is replanned when its epoch time has changed by this fraction.
PACE_DRIFT = 0.02
# Shorter times count as zero, to avoid dividing by them.
INSTANT_S = 1e-12
# One leg can scale an estimate by at most this factor, up or down.
LARGEST_FACTOR = 10.0
# The speed ratios between classes of this many recent models are the initial guess for another model.
COMPARED = 16
# With only one measurement, this fraction of an epoch's time is assumed not to depend on the amount of data.
FIXED_SHARE = 0.2


def on_profile_given(state: State, event: ProfileGiven) -> list[Instruction]:
    epoch_s = LinearFit(event.seconds_per_sample, event.seconds_per_epoch)
    memory_gb = LinearFit(event.memory_gb_per_sample, event.memory_gb, [(0.0, event.memory_gb)])
    profile = Profile(event.power_limit_w, epoch_s, memory_gb, event.watts, legs=1, linked=True, load=event.load)
    _add_profile(state, event.profile, event.hardware, profile)
    state.accuracy.setdefault(event.profile, Accuracy(Scatter(0.0), Scatter(0.0)))
    return [Replan(None)]


def time_epoch(state: State, update: Update, attempt: Attempt, event: EpochDone) -> list[str]:
    """Record the time of one epoch. Returns the ids of the updates that need replanning."""
    stale: list[str] = []
    since_s = state.now_s - attempt.progress_s
    if not attempt.epochs_s:
        attempt.lead_s = max(since_s - event.epoch_s, 0.0)
    timed = attempt.timed
    if timed is None or timed.timing.power_limit_w != event.power_limit_w:
        before_s = attempt.lead_s + attempt.epochs_s if timed else 0.0
        if timed and not attempt.has_shared:
            stale += _learn_epochs(state, update, timed, before_s, attempt.progress_j)
        timing = Timing(_hardware(state, attempt), event.power_limit_w)
        timed = attempt.timed = TimedEpochs(timing, before_s, attempt.progress_j if timed else 0.0, update.timing)
    timing, attempt.epochs_s = timed.timing, attempt.epochs_s + event.epoch_s
    timing.add(event.epoch_s * (1 - attempt.slowed_by(state.now_s) / since_s if since_s > INSTANT_S else 1.0))
    update.timing = Timing(timing.hardware, timing.power_limit_w, timing.epochs, timing.total_s, timing.squares)
    if timing.epochs <= 2:
        timed.early_epoch_s = timing.epoch_s
    profile, accuracy = _profile(state, update, timing), state.accuracy.setdefault(update.profile, Accuracy())
    if timing.epochs == 1 and profile and profile.legs and timed.earlier is None and not attempt.has_shared:
        accuracy.unpaced.learn(profile.epoch_s.at(update.samples), timing.epoch_s)
    drifted = abs(timing.epoch_s - update.planned_epoch_s) > PACE_DRIFT * update.planned_epoch_s
    # The safety margin shrinks with more timed epochs, so replan each time their number doubles.
    surer = timing.epochs.bit_count() == 1 and accuracy.paced.relative(timing.epochs // 2) > PACE_DRIFT / 10
    if timing.epochs == 1 or drifted or surer:
        update.planned_epoch_s = timing.epoch_s
        if profile is None or not profile.legs:
            stale += _draft_profile(state, update, attempt, timed)
        stale.append(update.id)
    return stale


def learn_throttled_epoch(state: State, update: Update, attempt: Attempt, joules: float) -> None:
    """Learn how much extra energy an epoch takes when it is throttled. Its time says nothing of the model's speed."""
    profile = _profile(state, update, Timing(_hardware(state, attempt), attempt.leg.power_limit_w))
    pace = predictions.pace(state, update, update.timing) or 1.0
    if profile and (alone_j := profile.epoch_s.at(update.samples) * pace * profile.watts) > 0:
        profile.shared_energy = moving_average(profile.shared_energy, min(joules / alone_j, LARGEST_FACTOR))


def learn_leg(state: State, update: Update, attempt: Attempt, event: LegEnded) -> list[str]:
    """Learn from a leg that finished or paused. Returns the ids of other updates that need replanning."""
    if attempt.timed is None and (event.result == "paused" or update.checkpoint):
        return []
    timed = attempt.timed or _time_whole_run(state, update, attempt, event)
    stale = [] if update.alone else state.models[update.model].lane[1:2]
    if not attempt.has_shared:
        stale += _learn_epochs(state, update, timed, event.busy_s, attempt.energy.total_j / update.workers)
    if (profile := _profile(state, update, timed.timing)) is None:
        return stale
    packed_before = profile.load is not None
    if not attempt.has_shared:
        _learn_alone(profile, update, attempt, event)
    elif attempt.leg.packed and (predicted_s := profile.epoch_s.at(update.samples)) > INSTANT_S:
        profile.packed_pace = moving_average(profile.packed_pace, _bounded(timed.timing.epoch_s / predicted_s))
    if event.peak_memory_gb is not None:
        profile.memory_gb.learn(update.samples, event.peak_memory_gb, fixed_share=1.0)
    if event.host_memory_gb is not None:
        profile.host_memory_gb = max(event.host_memory_gb, moving_average(profile.host_memory_gb, event.host_memory_gb))
    return stale if packed_before or profile.load is None else stale + _updates_like(state, update)


def _time_whole_run(state: State, update: Update, attempt: Attempt, event: LegEnded) -> TimedEpochs:
    """Time a leg that reported no epochs, as a plain trainer does, by the length of its whole run."""
    if update.hooked:
        state.models[update.model].movable = False
    attempt.epochs_s = event.busy_s
    alone_s = max(event.busy_s - attempt.slowed_by(state.now_s), 0.0)
    timing = Timing(_hardware(state, attempt), attempt.leg.power_limit_w, update.epochs, alone_s)
    if (profile := _profile(state, update, timing)) and profile.legs:
        predicted_s = profile.epoch_s.at(update.samples) * (profile.packed_pace if attempt.leg.packed else 1.0)
        state.accuracy.setdefault(update.profile, Accuracy()).unpaced.learn(predicted_s, timing.epoch_s)
    return TimedEpochs(timing, 0.0, 0.0, None)


def _draft_profile(state: State, update: Update, attempt: Attempt, timed: TimedEpochs) -> list[str]:
    """Make a provisional profile from a running leg's epochs. Returns the ids of other updates that need replanning."""
    timing, is_new = timed.timing, _profile(state, update, timed.timing) is None
    pace = predictions.pace(state, update, timed.earlier)
    epoch_s = _first_line(state, update, timing.epoch_s / (pace or 1.0))
    profile = Profile(timing.power_limit_w, epoch_s, LinearFit(), startup_s=attempt.lead_s)
    profile.watts = _watts(timed, attempt.lead_s + attempt.epochs_s, attempt.energy.total_j)
    _add_profile(state, update.profile, timing.hardware, profile)
    return _updates_like(state, update) if is_new else []


def _learn_epochs(state: State, update: Update, timed: TimedEpochs, until_s: float, until_j: float) -> list[str]:
    """Learn epoch time and watts from epochs that had their worker to themselves.

    `until_s` and `until_j` are the leg's time and energy at the end of those epochs. Returns the ids of other updates
    that need replanning.
    """
    timing, stale, pace = timed.timing, list[str](), predictions.pace(state, update, timed.earlier)
    if (profile := _profile(state, update, timing)) is None:
        profile, stale = Profile(timing.power_limit_w, LinearFit(), LinearFit()), _updates_like(state, update)
        _add_profile(state, update.profile, timing.hardware, profile)
    accuracy, before_s = state.accuracy.setdefault(update.profile, Accuracy()), profile.epoch_s.at(update.samples)
    if pace is not None and profile.legs:
        accuracy.paced.learn(before_s * pace, timing.epoch_s)
    elif timing.epochs > 2:
        accuracy.paced.learn(timed.early_epoch_s, timing.epoch_s)
    if not profile.legs or before_s <= INSTANT_S:
        profile.epoch_s = _first_line(state, update, timing.epoch_s / (pace or 1.0), without=profile)
    elif pace is None:
        _learn_level(state, update, profile, timing.epoch_s)
    else:
        factor = _bounded(timing.epoch_s / (pace * before_s))
        profile.epoch_s.rescale(moving_average(1.0, factor) if profile.linked else factor)
    if timed.earlier and (earlier := _profile(state, update, timed.earlier)) and earlier is not profile:
        profile.linked = earlier.linked = True
    profile.watts = moving_average(profile.watts if profile.legs else None, _watts(timed, until_s, until_j))
    profile.legs += 1
    return stale


def _first_line(state: State, update: Update, epoch_s: float, *, without: Profile | None = None) -> LinearFit:
    """A first fit of epoch time against samples: it gives `epoch_s` at the update's size.

    Its shape is copied from the model's most measured profile, if there is one.
    """
    others = (each.epoch_s for each in _all_profiles(state, update) if each.legs and each is not without)
    best = max(others, key=lambda each: len(each.points), default=None)
    if best is None or best.at(update.samples) <= INSTANT_S:
        line = LinearFit()
        line.learn(update.samples, epoch_s, fixed_share=FIXED_SHARE)
    else:
        line = LinearFit(best.per_sample, best.fixed, best.points)
        line.rescale(epoch_s / best.at(update.samples))
    return line


def _learn_level(state: State, update: Update, profile: Profile, epoch_s: float) -> None:
    """Correct all of a model's profiles by the error that this epoch time shows in one of them.

    If the ratio between two profiles has not been measured within one update, the ratio itself may be wrong. Then the
    other profile gets only half of the correction.
    """
    factor = _bounded(epoch_s / profile.epoch_s.at(update.samples))
    for each in _all_profiles(state, update):
        implied_s = each.epoch_s.at(update.samples) * (factor if each.linked and profile.linked else factor**0.5)
        each.epoch_s.learn(update.samples, epoch_s if each is profile else implied_s, fixed_share=FIXED_SHARE)


def _all_profiles(state: State, update: Update) -> list[Profile]:
    return [profile for own in state.profiles.get(update.profile, {}).values() for profile in own]


def _learn_alone(profile: Profile, update: Update, attempt: Attempt, event: LegEnded) -> None:
    """Learn start-up time, handover, load and cores, which need a whole leg that never shared its worker."""
    around_s, resumed = max(0.0, event.busy_s - attempt.epochs_s), attempt.leg.resume is not None
    if not resumed:
        profile.startup_s = moving_average(profile.startup_s if profile.legs > 1 else None, around_s)
    elif attempt.leg.workers[0] != update.last_worker:
        # Resuming on the same worker is untypically fast, since its files are cached.
        profile.handover_s = moving_average(profile.handover_s, around_s)
    if event.load is not None:
        profile.load = moving_average(profile.load, event.load)
    if event.cores is not None:
        profile.cores = moving_average(profile.cores or None, event.cores)
    profile.packed_pace = moving_average(profile.packed_pace, 1.0)
    profile.shared_energy += (1 - profile.shared_energy) / 10


def _add_profile(state: State, name: str, hardware: str, profile: Profile) -> None:
    by_hardware = state.profiles.setdefault(name, {})
    others = [each for each in by_hardware.get(hardware, ()) if each.power_limit_w != profile.power_limit_w]
    by_hardware[hardware] = [*others, profile]
    if others or len(by_hardware) > 1:
        state.compared = [*(each for each in state.compared if each != name), name][-COMPARED:]


def _updates_like(state: State, update: Update) -> list[str]:
    """The ids of other open updates that use the same profiles, and may start soon."""
    names = state.updates if update.alone else state.models[update.model].lane[:2]
    return [name for name in names if name != update.id and state.updates[name].profile == update.profile]


def _hardware(state: State, attempt: Attempt) -> str:
    return state.classes[attempt.worker_class].hardware.name


def _profile(state: State, update: Update, timing: Timing) -> Profile | None:
    return predictions.profile_of(state, update.profile, timing.hardware, timing.power_limit_w)


def _watts(timed: TimedEpochs, until_s: float, until_j: float) -> float:
    took_s = until_s - timed.before_s
    return max(until_j - timed.before_j, 0.0) / took_s if took_s > INSTANT_S else 0.0


def _bounded(factor: float) -> float:
    return min(max(factor, 1 / LARGEST_FACTOR), LARGEST_FACTOR)
