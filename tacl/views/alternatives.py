"""Compares the ways to run an update: why one was chosen, what that saved, and what a looser bound would save.

All figures come from the profiles. The planner also weighs every other update, so a reason is only the likeliest one.
"""

from itertools import pairwise, permutations
from math import inf
from statistics import median
from typing import NamedTuple

from msgspec import Struct

from tacl.core.tariff import mean_price
from tacl.core.units import show_duration, show_energy
from tacl.estimates import predictions
from tacl.estimates.modes import Mode
from tacl.machine.state import Attempt, State, Update

# Smaller relative differences in energy or cost are not mentioned.
NOTABLE = 0.03
# A suggested bound is this much longer than the run that it allows.
ROOM = 1.1
DAY_S, STEP_S = 86_400, 900


class Alternative(Struct):
    """Running the whole update on one class at one power limit. It has figures only if it is `measured`."""

    worker_class: str
    power_limit_w: float | None
    measured: bool
    run_s: float | None
    energy_j: float | None
    idle_workers: int
    # On a pool: the rent of workers that run only this update, including their start-up.
    rent: float | None = None


class Saving(Struct):
    """With a bound of `within_s`, the update's energy or cost (`what`) would be lower by the fraction `share`."""

    within_s: float
    what: str
    share: float
    how: str


class Choice(NamedTuple):
    """Why a leg runs where it does, and how much energy that saves."""

    why: str
    # The saving for each epoch against running every request separately on the fastest class, and the energy spent on
    # moving to this worker.
    epoch_saves_j: float | None = None
    handover_j: float = 0.0

    def saved_j(self, epochs: int) -> float | None:
        return None if self.epoch_saves_j is None else epochs * self.epoch_saves_j - self.handover_j


def label(worker_class: str, power_limit_w: float | None) -> str:
    return worker_class if power_limit_w is None else f"{worker_class} at {power_limit_w:g} W"


def choice_of(state: State, update: Update, attempt: Attempt) -> Choice:
    """Explain where a leg runs. Call it when the leg starts, since the answer depends on which workers are busy."""
    if update.trial:
        return Choice("it is a tuning trial or a scoring, and the worker had time to spare")
    if attempt.borrowed:
        return Choice("its class was busy, so it began on what this worker had to spare")
    modes = predictions.modes(state, update)
    own = next((mode for mode in modes if mode[:2] == (attempt.worker_class, attempt.leg.power_limit_w)), None)
    if own is None or not own.tried:
        return Choice("it had not run there before, so this leg measures it")
    tried = [mode for mode in modes if mode.tried]
    fastest, most_efficient = min(tried, key=lambda mode: mode.epoch_s), min(tried, key=_epoch_j)
    # Unmerged, each request would pay the fixed part of an epoch, which does not depend on the new samples.
    new_samples = max(update.samples - update.requests[0].old_samples, 0.0)
    repeated_s = (len(update.requests) - 1) * max(fastest.epoch_s - fastest.sample_s * new_samples, 0.0)
    saves_j = (fastest.epoch_s + repeated_s) * fastest.watts - _epoch_j(own)
    moved = attempt.leg.resume is not None and len(tried) > 1
    why = _why(state, update, own, fastest, most_efficient, len(modes))
    if company := [each.leg.model for each in state.packed_with(attempt)]:
        why = f"{why}; it was packed with {', '.join(sorted(set(company))[:5])}, as the worker had room"
    return Choice(why, saves_j * update.workers, moved * own.handover_s * own.watts)


def _why(state: State, update: Update, own: Mode, fastest: Mode, most_efficient: Mode, count: int) -> str:
    if count == 1:
        return "no other class can run it"
    if (rent := _epoch_rent(state, own)) < (other_rent := _epoch_rent(state, most_efficient)):
        return f"it pays {_less(rent, other_rent):.0%} less rent here than on {label(*most_efficient[:2])}"
    if (less := _less(_epoch_j(most_efficient), _epoch_j(own))) < NOTABLE:
        if (less := _less(_epoch_j(own), _epoch_j(fastest))) < NOTABLE:
            return "no class is known to need less energy"
        return f"it needs the least energy here, {less:.0%} less than on {label(*fastest[:2])}"
    other = f"{label(*most_efficient[:2])} needs {less:.0%} less energy"
    over_s = state.now_s + most_efficient.run_s(update.epochs - update.epochs_done, resumed=False) - update.due_s
    if over_s > 0:
        return f"{other}, but all of it there would end {show_duration(over_s)} past the bound"
    if most_efficient.worker_class != own.worker_class and not state.has_spare(most_efficient.worker_class):
        return f"{other}, but every such worker was busy"
    return f"{other}, but the plan needed it for other updates, or needed a margin before the bound"


def _epoch_rent(state: State, mode: Mode) -> float:
    pool = state.pools.get(state.classes[mode.worker_class].pool or "")
    return pool.policy.hourly_price * mode.epoch_s / 3600 if pool else 0.0


def alternatives_of(state: State, update: Update) -> list[Alternative]:
    """Every way to run the whole update, the lowest energy first."""
    ways = []
    for mode in predictions.modes(state, update):
        run_s = mode.run_s(update.epochs, resumed=False)
        known_s, joules = (run_s, run_s * mode.watts * update.workers) if mode.tried else (None, None)
        idle = len(state.classes[mode.worker_class].idle)
        ways.append(Alternative(mode.worker_class, mode.power_limit_w, mode.tried, known_s, joules, idle))
        if mode.tried and (pool := state.pools.get(state.classes[mode.worker_class].pool or "")):
            up_s = run_s + pool.expected_boot_s
            ways[-1].rent = pool.policy.hourly_price * update.workers * up_s / 3600 or None
    return sorted(ways, key=lambda way: inf if way.energy_j is None else way.energy_j)


def savings_of(state: State, update: Update, within_s: float) -> list[Saving]:
    """What looser bounds would save on an update like this one, assuming that the best workers were free."""
    modes = [mode for mode in predictions.modes(state, update) if mode.tried]
    if not modes or within_s == inf:
        return []
    points = sorted(
        (run_s := mode.run_s(update.epochs, resumed=False), run_s * mode.watts * update.workers, mode) for mode in modes
    )
    least_j = now_j = _least_j(points, within_s, movable=predictions.is_movable(state, update))
    savings = []
    for run_s, joules, mode in points:
        if _less(joules, least_j) >= NOTABLE:
            how = f"{show_energy(now_j - joules)}, by running it all on {label(*mode[:2])}"
            savings.append(Saving(ROOM * run_s, "energy", _less(joules, now_j), how))
            least_j = joules
    run_s, joules, mode = min(points, key=lambda point: (point[0] > within_s, point[1]))
    savings += _by_waiting(state, min(run_s, within_s), within_s)
    arrivals_s = state.models[update.model].recent_arrivals_s
    if not update.alone and len(arrivals_s) > 2 and len(update.requests) == 1:
        new_j = update.epochs * mode.sample_s * update.requests[0].samples * mode.watts * update.workers
        gap_s = median(later - earlier for earlier, later in pairwise(arrivals_s))
        share, needs_s = _less(joules + new_j, 2 * joules), ROOM * (gap_s + run_s * (1 + new_j / (joules or 1)))
        if share >= NOTABLE and needs_s > within_s:
            how = f"by merging two requests, which come about {show_duration(gap_s)} apart"
            savings.append(Saving(needs_s, "energy", share, how))
    return sorted(savings, key=lambda saving: saving.within_s)


def _by_waiting(state: State, run_s: float, within_s: float) -> list[Saving]:
    """The saving from a bound long enough to wait for the cheapest hours of the next day, if it is notable."""
    tariff, now_s = state.tariff, state.now_s
    if len(tariff.prices) == 1 or within_s > DAY_S:
        return []
    prices = [(mean_price(tariff, now_s + s, now_s + s + run_s), s) for s in range(0, DAY_S, STEP_S)]
    price, wait_s = min(prices, key=lambda each: (round(each[0], 9), each[1]))
    share = _less(price, min(price for price, wait_s in prices if wait_s + run_s <= within_s))
    how = f"a request made now could wait {show_duration(wait_s)} for a lower tariff"
    return [Saving(wait_s + ROOM * run_s, "cost", share, how)] if share >= NOTABLE else []


def _least_j(points: list[tuple[float, float, Mode]], within_s: float, *, movable: bool) -> float:
    """The least energy with which the update ends within `within_s`, or that of its fastest run if it cannot.

    A movable update may divide its epochs between two of the `points`.
    """
    fitting = [joules for run_s, joules, _ in points if run_s <= within_s] or [points[0][1]]
    for (fast_s, fast_j, _), (slow_s, slow_j, _) in permutations(points if movable else (), 2):
        if fast_s <= within_s < slow_s:
            fitting.append(fast_j + (slow_j - fast_j) * (within_s - fast_s) / (slow_s - fast_s))
    return min(fitting)


def _epoch_j(mode: Mode) -> float:
    return mode.epoch_s * mode.watts


def _less(smaller: float, larger: float) -> float:
    """The fraction by which `smaller` is below `larger`."""
    return 1 - smaller / larger if larger > 0 else 0.0
