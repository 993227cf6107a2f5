"""Decides when a model is scored, retrained or taken back to an earlier version.

A loss is a score's distance from a perfect one. An excess or a gain is a share of a loss, so models compare whatever
their metrics. Costs are in the budget's unit.
"""

from collections.abc import Iterable, Mapping
from math import inf, sqrt
from typing import NamedTuple

from msgspec import Struct

# Until scores say otherwise, an update on the plain schedule is taken to gain this much, with the weight of so many
# such updates. Whatever they say, this share of that guess stays, since a stable model may begin to drift.
GUESSED_GAIN, GUESS_WEIGHT, LEAST_DECAY = 0.05, 0.7, 0.05
# What each update leaves of the evidence from earlier ones.
MEMORY = 0.9
# A new version is scored beside its predecessor this many times. Those scores also set the usual loss.
PAIRS = 2
# How far one of them moves the usual loss.
USUAL_STEP = 0.2
# The learnt decay's weight in a geometric mean with the observed excess, and the excess that scores cannot rule out.
DECAY_WEIGHT, UNSEEN_EXCESS = 0.25, 0.03
# A score's weight halves in so many plain periods.
SCORE_HALF_LIFE = 4.0
# A model whose updates gain less than this has its excess discounted, unless that is ten times as large.
SMALL_DECAY = 0.03
# No update is worth its cost while both its age and its scores put the live version this close to a new one.
LEAST_EXCESS = 0.015
# Scoring takes about this share of what updates do. A new version is scored at once, unless scoring is dear:
# over the second share of an update.
SCORING_SHARE, DEAR_SCORING = 0.15, 0.15
# Where scoring is that dear, one bad update could leave a model alone for long, so no gain counts as less than this.
LEAST_RARE_GAIN = -0.02
# So many earlier versions take turns as the live one's rival. One goes live once its gains add up to the lead.
RIVALS, WINNING_LEAD = 6, 0.12
# What is left at a period's end is lost, so spending starts this much faster than evenly, up to a limit.
HEAD_START, FASTEST_PACE = 0.75, 2.0


class Belief(Struct):
    """All that is known of how one model goes stale. The functions here change it in place."""

    live: int
    # When the latest update took its data, and up to when `regret` has been added up.
    trained_s: float
    at_s: float
    # The expected excess, summed over the time since that update.
    regret: float = 0.0
    # What new versions gained on their predecessors, and how much newer their data was, both summed.
    gained: float = 0.0
    gained_over_s: float = 0.0
    # The loss of a new version, and the live one's last. None: not scored yet.
    usual: float | None = None
    latest: float | None = None
    # How often it was scored since that update, and when last.
    scorings: int = 0
    scored_s: float | None = None
    predecessor: int | None = None
    gap_s: float = 0.0
    # The versions that it may go back to, in the order of their turns, and how far the first is ahead of the live one.
    rivals: list[int] = []
    lead: float = 0.0


class ModelCosts(NamedTuple):
    update_cost: float
    scoring_cost: float = 0.0
    importance: float = 1.0
    go_back: bool = False


class SharedBudget(NamedTuple):
    """What the models under one budget have in common."""

    # The period of a plain schedule that would spend the budget on all of them alike.
    plain_s: float
    # The regret that one unit of the budget must remove.
    threshold: float


def plain_period_s(update_costs: Iterable[float], limit: float, period_s: float) -> float:
    return max(sum(update_costs) / limit * period_s, 1e-3)


def pace(left: float, left_s: float, limit: float, period_s: float) -> float:
    """What to spend a second, with so much of the limit and of its period left."""
    even = max(left, 0.0) / max(left_s, 1e-3)
    return min(even * (1 + HEAD_START * left_s / period_s), FASTEST_PACE * limit / period_s)


def threshold(demands: Iterable[float], per_s: float) -> float:
    """That at which models with these demands spend so much a second."""
    return (sum(demands) / (per_s * (1 - SCORING_SHARE))) ** 2 if per_s > 0 else inf


def demand(belief: Belief, costs: ModelCosts, plain_s: float) -> float:
    """What the model spends a second at a threshold of 1."""
    return sqrt(_slope(belief, plain_s) * costs.importance * costs.update_cost / 2)


def decay(belief: Belief, plain_s: float) -> float:
    """What an update gains after one plain period."""
    learnt = (GUESSED_GAIN * GUESS_WEIGHT + belief.gained) / (GUESS_WEIGHT + belief.gained_over_s / plain_s)
    return max(learnt, LEAST_DECAY * GUESSED_GAIN)


def observed_excess(belief: Belief) -> float | None:
    if belief.latest is None or belief.usual is None:
        return None
    return max(belief.latest - belief.usual, 0.0) / max(belief.usual, belief.latest / 10, 1e-300)


def learnt_excess(belief: Belief, plain_s: float) -> float:
    return decay(belief, plain_s) * sqrt((belief.at_s - belief.trained_s) / plain_s)


def excess(belief: Belief, plain_s: float) -> float:
    """How much better a new version is expected to be. It takes both decay and poor scores to make that large."""
    learnt = learnt_excess(belief, plain_s)
    if (observed := observed_excess(belief)) is None:
        return learnt
    weight = (1 - DECAY_WEIGHT) * 0.5 ** ((belief.at_s - (belief.scored_s or 0.0)) / plain_s / SCORE_HALF_LIFE)
    return float(learnt ** (1 - weight) * (observed + UNSEEN_EXCESS) ** weight)


def confidence(belief: Belief, plain_s: float) -> float:
    """From 0 to 1. Where updates have gained next to nothing, a poor score is more likely noise or hard data."""
    return min(max(decay(belief, plain_s), (observed_excess(belief) or 0.0) / 10) / SMALL_DECAY, 1.0)


def advance(belief: Belief, now_s: float, plain_s: float) -> None:
    if now_s > belief.at_s:
        passed_s, belief.at_s = now_s - belief.at_s, now_s
        belief.regret += excess(belief, plain_s) * confidence(belief, plain_s) * passed_s


def payoff(belief: Belief, costs: ModelCosts, shared: SharedBudget) -> float:
    """From 1 on, an update pays. The present excess counts beside the regret, to answer a sudden fall soon."""
    now, age_s = excess(belief, shared.plain_s), belief.at_s - belief.trained_s
    worth = (belief.regret + now * confidence(belief, shared.plain_s) * age_s / 2) / 2 * costs.importance
    at_most = max(learnt_excess(belief, shared.plain_s), observed_excess(belief) or 0.0)
    return min(worth / max(shared.threshold * costs.update_cost, 1e-300), at_most / LEAST_EXCESS)


def to_score(belief: Belief, costs: ModelCosts, shared: SharedBudget) -> tuple[int, ...]:
    """The versions to score on the newest data, the live one first. None, if that is not worth its cost yet."""
    is_new = belief.scorings < PAIRS
    if belief.scored_s is not None:
        share = costs.scoring_cost / max(costs.update_cost, 1e-300)
        own_s = sqrt(2 * shared.threshold * costs.update_cost / costs.importance / _slope(belief, shared.plain_s))
        pause_s = min(own_s, 3 * shared.plain_s) * share / SCORING_SHARE
        is_urgent = is_new and share * (1 + belief.scorings) <= DEAR_SCORING
        if belief.at_s < belief.scored_s + pause_s and not is_urgent:
            return ()
    if is_new and belief.predecessor is not None:
        return belief.live, belief.predecessor
    return (belief.live, *belief.rivals[: costs.go_back])


def gain(loss: float, other: float) -> float:
    """How much lower `loss` is than the other, as a share of their mean."""
    return 2 * (other - loss) / (other + loss) if other + loss else 0.0


def scored(belief: Belief, losses: Mapping[int, float], costs: ModelCosts) -> int | None:
    """Take in versions' losses on the same data, which none has learnt. Return a version to go back to, if any."""
    if (loss := losses.get(belief.live)) is None:
        return None
    belief.scorings, belief.scored_s = belief.scorings + 1, belief.at_s
    belief.latest = loss
    if belief.scorings <= PAIRS:
        belief.usual = loss if belief.usual is None else belief.usual + USUAL_STEP * (loss - belief.usual)
        if belief.predecessor is not None and belief.predecessor in losses:
            least = LEAST_RARE_GAIN if costs.scoring_cost > DEAR_SCORING * costs.update_cost else -inf
            belief.gained += max(gain(loss, losses[belief.predecessor]), least) / PAIRS
            belief.gained_over_s += belief.gap_s / PAIRS
    if not (costs.go_back and belief.rivals and belief.rivals[0] in losses):
        return None
    belief.lead += gain(losses[belief.rivals[0]], loss)
    if belief.lead <= 0:
        belief.rivals, belief.lead = [*belief.rivals[1:], belief.rivals[0]], 0.0
    return belief.rivals[0] if belief.lead > WINNING_LEAD else None


def retrained(belief: Belief, version: int, data_s: float) -> None:
    """An update that took its data at that time has ended. If the gate turned it down, `version` is still live."""
    is_new = version != belief.live
    belief.gap_s, belief.trained_s = max(data_s - belief.trained_s, 0.0), data_s
    belief.at_s, belief.regret = max(belief.at_s, data_s), 0.0
    if is_new:
        belief.gained, belief.gained_over_s = belief.gained * MEMORY, belief.gained_over_s * MEMORY
        belief.rivals = sorted([belief.live, *belief.rivals], reverse=True)[:RIVALS]
        belief.predecessor, belief.live, belief.latest, belief.scorings, belief.lead = belief.live, version, None, 0, 0
    else:
        belief.gained_over_s += belief.gap_s  # It bought nothing.


def went_back(belief: Belief, version: int, loss: float | None) -> None:
    """An earlier version is live again, and this was its last loss."""
    belief.rivals = [rival for rival in (*belief.rivals, belief.live) if rival != version]
    belief.live, belief.latest, belief.lead, belief.predecessor = version, loss, 0.0, None


def _slope(belief: Belief, plain_s: float) -> float:
    """How fast the excess grows, were it to grow evenly. Soon after an update, this goes by the decay."""
    young_s, age_s = plain_s / 4, belief.at_s - belief.trained_s
    return (2 * belief.regret + decay(belief, plain_s) / plain_s * young_s**2) / (age_s**2 + young_s**2)
