"""Guessed modes, for hardware or a power limit that a model has not tried. These only read the state."""

from __future__ import annotations

from math import exp, inf, log, sqrt
from statistics import fmean
from typing import TYPE_CHECKING

from tacl.estimates.modes import Mode, Needs
from tacl.estimates.profiles import FIRST_SCATTER, find

if TYPE_CHECKING:
    from tacl.machine.state import State, Update, WorkerClass

# Guesses for an update of which nothing is known. It starts at once, so they only rank the classes.
UNKNOWN_RUN_S = 60.0
UNKNOWN_WATTS = {"gpu": 20.0, "cpu": 50.0}
# An untried mode may be this many times slower than a tried one: at another power limit, on other hardware, and on a
# CPU instead of a GPU.
SLOWER_LIMIT, SLOWER_HARDWARE, SLOWER_CPU = 2.0, 4.0, 50.0
# An untried mode is assumed to need this share of the least energy so far, so that it is tried where there is slack.
OPTIMISTIC_ENERGY = 0.5
# The assumed spread, over models, of the logarithm of the ratio between two classes, until some are measured.
FIRST_SPREAD = 0.25
# A leg runs this many epochs before it can be ended because its first one was slow.
TRIAL_EPOCHS = 2

HardwareLimit = tuple[str, float | None]


def without_profile(state: State, update: Update, options: list[tuple[WorkerClass, float | None]]) -> list[Mode]:
    """Modes for a model with no profile at all. The class that is likely to be fastest is made to look cheapest."""
    # Each class at its highest limit.
    highest = {
        workers.name: (workers, limit) for workers, limit in sorted(options, key=lambda option: option[1] or inf)
    }
    by_speed = sorted(highest.values(), key=lambda option: (_slowness(state, option), -option[0].hardware.memory_gb))
    modes = []
    for rank, (workers, limit) in enumerate(by_speed):
        watts = UNKNOWN_WATTS[workers.hardware.device] * (1 + rank / len(by_speed))
        # Once the update runs, no other guess may look better than its present class.
        if update.attempt and update.attempt.worker_class != workers.name:
            watts *= SLOWER_CPU
        epoch_s = UNKNOWN_RUN_S / update.epochs
        modes.append(Mode(workers.name, limit, epoch_s, watts, 0.0, state.costs.handover_s, FIRST_SCATTER, tried=False))
    return modes


def untried(
    state: State, update: Update, workers: WorkerClass, limit: float | None, tried: list[Mode], *, movable: bool
) -> Mode:
    """A guessed mode, scaled from the most similar tried one by other models' ratios if there are any.

    With no ratios the guess is optimistic if the bound allows a short trial, or if every tried mode would be late.
    Otherwise it is pessimistic.
    """

    def similarity(mode: Mode) -> int:
        other = state.classes[mode.worker_class].hardware
        return (other.name == workers.hardware.name) + (other.device == workers.hardware.device)

    like = max(tried, key=lambda mode: (similarity(mode), -mode.epoch_s))
    from_gpu = similarity(like) == 0 and workers.hardware.device == "cpu"
    worst = SLOWER_CPU if from_gpu else SLOWER_LIMIT if similarity(like) == 2 else SLOWER_HARDWARE
    left = max(update.epochs - update.epochs_done, 1)
    time_s = update.due_s - state.now_s - like.handover_s
    slack_s = time_s - left * min(mode.epoch_s for mode in tried)
    trial_s = TRIAL_EPOCHS * worst * like.epoch_s + 2 * like.handover_s
    epoch_j, scatter, risk_s = OPTIMISTIC_ENERGY * min(mode.epoch_s * mode.watts for mode in tried), FIRST_SCATTER, 0.0
    ratios = _ratios(
        state, (state.classes[like.worker_class].hardware.name, like.power_limit_w), (workers.hardware.name, limit)
    )
    if ratios:
        slower, scatter = _typical([time for time, _ in ratios])
        more_energy, spread = _typical([energy for _, energy in ratios])
        epoch_j = like.epoch_s * like.watts * more_energy * exp(-spread)
    elif slack_s < 0 < time_s and not from_gpu:
        slower = max(0.6 * time_s / max(left * like.epoch_s, 1e-9), 1 / worst)
    elif movable and slack_s > trial_s and left > TRIAL_EPOCHS and not from_gpu:
        slower, scatter, risk_s = 1.0, like.scatter, trial_s
    else:
        slower = worst
    epoch_s = like.epoch_s * slower
    return like._replace(
        worker_class=workers.name,
        power_limit_w=limit,
        epoch_s=epoch_s,
        watts=epoch_j * update.epochs / max(epoch_s * update.epochs + like.startup_s, 1e-9),
        scatter=scatter,
        sample_s=like.sample_s * slower,
        max_samples=inf,
        tried=False,
        needs=Needs(memory_gb=state.models[update.model].policy.memory_gb or None),
        risk_s=risk_s,
    )


def _typical(logarithms: list[float]) -> tuple[float, float]:
    """The geometric mean of some ratios, given as logarithms, and its relative error."""
    mean = fmean(logarithms)
    return exp(mean), sqrt((FIRST_SPREAD**2 + sum((each - mean) ** 2 for each in logarithms)) / len(logarithms))


def _ratios(state: State, known: HardwareLimit, wanted: HardwareLimit) -> list[tuple[float, float]]:
    """For each model with both profiles, the logarithms of `wanted`'s time and energy over those of `known`."""
    ratios = []
    for name in state.compared:
        one, two = (find(state.profiles, name, *option) for option in (known, wanted))
        if one and two:
            samples = two.epoch_s.points[-1][0] if two.epoch_s.points else 1.0
            figures = two.epoch_s.at(samples), one.epoch_s.at(samples), two.watts, one.watts
            if min(figures) > 1e-9:
                slower = log(figures[0] / figures[1])
                ratios.append((slower, slower + log(figures[2] / figures[3])))
    return ratios


def _slowness(state: State, option: tuple[WorkerClass, float | None]) -> float:
    """Below 0 if other models have run faster on this class and limit than on other hardware."""
    own = option[0].hardware.name, option[1]
    others = {each.hardware.name for each in state.classes.values()} - {own[0]}
    ratios = [time for other in sorted(others) for time, _ in _ratios(state, (other, None), own)]
    return fmean(ratios) if ratios else 0.0
