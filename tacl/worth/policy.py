"""Decides when a model is scored, retrained or rolled back to an earlier version.

A loss is a score's distance from a perfect one. The excess is how much lower a new version's loss is expected to be,
and a gain is how much lower it turned out. Both are shares of a loss, so models compare whatever their metrics. Regret
is the excess summed over time. The plain period is the time between updates if the budget were spent evenly on all
models, and a model's decay is what an update gains after one plain period. Costs are in the budget's unit.
"""

from collections.abc import Iterable, Mapping
from math import inf, sqrt
from typing import NamedTuple

from msgspec import Struct

# The prior for the decay is GUESSED_GAIN, with the weight of GUESS_WEIGHT updates. The decay never falls under
# LEAST_DECAY times that guess, since a stable model may begin to drift.
GUESSED_GAIN, GUESS_WEIGHT, LEAST_DECAY = 0.05, 0.7, 0.05
# Each update multiplies the weight of earlier gains by this.
EVIDENCE_KEPT = 0.9
# A new version is scored beside its predecessor this many times. Those scores also set the usual loss.
PAIRS = 2
# How far each of those scores moves the usual loss.
USUAL_STEP = 0.2
# The expected excess is a geometric mean of the learnt and the observed one, with this weight on the learnt.
# UNSEEN_EXCESS is added to the observed one, for what scores cannot rule out.
DECAY_WEIGHT, UNSEEN_EXCESS = 0.25, 0.03
# A score's weight halves in this many plain periods.
SCORE_HALF_LIFE = 4.0
# A model whose decay is under this has its excess discounted, unless the observed excess is ten times this.
SMALL_DECAY = 0.03
# No update pays while both the learnt and the observed excess are under this.
LEAST_EXCESS = 0.015
# Scoring gets about SCORING_SHARE of what updates cost. A new version is scored at once, unless scoring is costly: over
# COSTLY_SCORING of an update's cost.
SCORING_SHARE, COSTLY_SCORING = 0.15, 0.15
# Where scoring is costly, one bad update could stop a model's updates for long, so no gain counts as less than this.
LEAST_RARE_GAIN = -0.02
# This many earlier versions are compared with the live one in turn. One goes live once its gains add up to the lead.
RIVALS, WINNING_LEAD = 6, 0.12
# Budget left at a period's end is lost, so spending starts this much faster than evenly, up to FASTEST_PACE times.
HEAD_START, FASTEST_PACE = 0.75, 2.0


class Belief(Struct):
    """The estimate of how one model goes stale. The functions here change it in place."""

    live: int
    # When the latest update took its data, and up to when `regret` has been added up.
    trained_s: float
    at_s: float
    # The expected excess, summed over the time since that update.
    regret: float = 0.0
    # The summed gains of new versions over their predecessors, and how much newer their data was in total.
    gained: float = 0.0
    gained_over_s: float = 0.0
    # The usual loss of a new version, and the live version's latest loss. None until there is a score.
    usual: float | None = None
    latest: float | None = None
    # How often the model was scored since the latest update, and when last.
    scorings: int = 0
    scored_s: float | None = None
    predecessor: int | None = None
    # The time between the data of the last two updates.
    gap_s: float = 0.0
    # The versions to roll back to, in the order that they are compared, and the first one's lead over the live one.
    rivals: list[int] = []
    lead: float = 0.0


class ModelCosts(NamedTuple):
    """What one model's update and scoring cost, how much the model counts, and whether it may be rolled back."""

    update_cost: float
    scoring_cost: float = 0.0
    importance: float = 1.0
    go_back: bool = False


class SharedBudget(NamedTuple):
    """The figures that all models under one budget share."""

    # The period of a plain schedule that would spend the budget on all of them alike.
    plain_s: float
    # The regret that one unit of the budget must remove.
    threshold: float


def plain_period_s(update_costs: Iterable[float], limit: float, period_s: float) -> float:
    return max(sum(update_costs) / limit * period_s, 1e-3)


def pace(left: float, left_s: float, limit: float, period_s: float) -> float:
    """The amount to spend per second, with `left` of the limit and `left_s` of its period remaining."""
    even = max(left, 0.0) / max(left_s, 1e-3)
    return min(even * (1 + HEAD_START * left_s / period_s), FASTEST_PACE * limit / period_s)


def threshold(demands: Iterable[float], per_s: float) -> float:
    """The threshold at which models with these demands spend `per_s` per second in all."""
    return (sum(demands) / (per_s * (1 - SCORING_SHARE))) ** 2 if per_s > 0 else inf


def demand(belief: Belief, costs: ModelCosts, plain_s: float) -> float:
    """What the model would spend per second at a threshold of 1."""
    return sqrt(_slope(belief, plain_s) * costs.importance * costs.update_cost / 2)


def decay(belief: Belief, plain_s: float) -> float:
    """What an update gains after one plain period."""
    learnt = (GUESSED_GAIN * GUESS_WEIGHT + belief.gained) / (GUESS_WEIGHT + belief.gained_over_s / plain_s)
    return max(learnt, LEAST_DECAY * GUESSED_GAIN)


def observed_excess(belief: Belief) -> float | None:
    """How far the live version's latest loss is above the usual one, as a share of that."""
    if belief.latest is None or belief.usual is None:
        return None
    return max(belief.latest - belief.usual, 0.0) / max(belief.usual, belief.latest / 10, 1e-300)


def learnt_excess(belief: Belief, plain_s: float) -> float:
    """The excess that the live version's age and the model's decay predict."""
    return decay(belief, plain_s) * sqrt((belief.at_s - belief.trained_s) / plain_s)


def excess(belief: Belief, plain_s: float) -> float:
    """How much better a new version is expected to be. It takes both decay and poor scores to make that large."""
    learnt = learnt_excess(belief, plain_s)
    if (observed := observed_excess(belief)) is None:
        return learnt
    weight = (1 - DECAY_WEIGHT) * 0.5 ** ((belief.at_s - (belief.scored_s or 0.0)) / plain_s / SCORE_HALF_LIFE)
    return float(learnt ** (1 - weight) * (observed + UNSEEN_EXCESS) ** weight)


def confidence(belief: Belief, plain_s: float) -> float:
    """The weight of the excess, from 0 to 1. Where updates gain little, a poor score is more likely noise."""
    return min(max(decay(belief, plain_s), (observed_excess(belief) or 0.0) / 10) / SMALL_DECAY, 1.0)


def advance(belief: Belief, now_s: float, plain_s: float) -> None:
    """Add to `belief.regret` the loss that retraining would have avoided since the last call."""
    if now_s > belief.at_s:
        passed_s, belief.at_s = now_s - belief.at_s, now_s
        belief.regret += excess(belief, plain_s) * confidence(belief, plain_s) * passed_s


def payoff(belief: Belief, costs: ModelCosts, shared: SharedBudget) -> float:
    """An update's benefit over what the budget demands for its cost. From 1 on, the update pays.

    The present excess counts beside the regret, so that a sudden fall in the score is answered soon.
    """
    now, age_s = excess(belief, shared.plain_s), belief.at_s - belief.trained_s
    worth = (belief.regret + now * confidence(belief, shared.plain_s) * age_s / 2) / 2 * costs.importance
    at_most = max(learnt_excess(belief, shared.plain_s), observed_excess(belief) or 0.0)
    return min(worth / max(shared.threshold * costs.update_cost, 1e-300), at_most / LEAST_EXCESS)


def to_score(belief: Belief, costs: ModelCosts, shared: SharedBudget) -> tuple[int, ...]:
    """The versions to score on the newest data, the live one first. Empty if scoring is not worth its cost yet."""
    is_new = belief.scorings < PAIRS
    if belief.scored_s is not None:
        share = costs.scoring_cost / max(costs.update_cost, 1e-300)
        own_s = sqrt(2 * shared.threshold * costs.update_cost / costs.importance / _slope(belief, shared.plain_s))
        pause_s = min(own_s, 3 * shared.plain_s) * share / SCORING_SHARE
        is_urgent = is_new and share * (1 + belief.scorings) <= COSTLY_SCORING
        if belief.at_s < belief.scored_s + pause_s and not is_urgent:
            return ()
    if is_new and belief.predecessor is not None:
        return belief.live, belief.predecessor
    return (belief.live, *belief.rivals[: costs.go_back])


def gain(loss: float, other: float) -> float:
    """How much lower `loss` is than `other`, as a share of their mean."""
    return 2 * (other - loss) / (other + loss) if other + loss else 0.0


def scored(belief: Belief, losses: Mapping[int, float], costs: ModelCosts) -> int | None:
    """Record versions' losses on the same data, which none has learnt. Returns a version to roll back to, if any."""
    if (loss := losses.get(belief.live)) is None:
        return None
    belief.scorings, belief.scored_s = belief.scorings + 1, belief.at_s
    belief.latest = loss
    if belief.scorings <= PAIRS:
        belief.usual = loss if belief.usual is None else belief.usual + USUAL_STEP * (loss - belief.usual)
        if belief.predecessor is not None and belief.predecessor in losses:
            least = LEAST_RARE_GAIN if costs.scoring_cost > COSTLY_SCORING * costs.update_cost else -inf
            belief.gained += max(gain(loss, losses[belief.predecessor]), least) / PAIRS
            belief.gained_over_s += belief.gap_s / PAIRS
    if not (costs.go_back and belief.rivals and belief.rivals[0] in losses):
        return None
    belief.lead += gain(losses[belief.rivals[0]], loss)
    if belief.lead <= 0:
        belief.rivals, belief.lead = [*belief.rivals[1:], belief.rivals[0]], 0.0
    return belief.rivals[0] if belief.lead > WINNING_LEAD else None


def retrained(belief: Belief, version: int, data_s: float) -> None:
    """Record an update that took its data at `data_s`. If the gate rejected it, `version` is the old live one."""
    is_new = version != belief.live
    belief.gap_s, belief.trained_s = max(data_s - belief.trained_s, 0.0), data_s
    belief.at_s, belief.regret = max(belief.at_s, data_s), 0.0
    if is_new:
        belief.gained, belief.gained_over_s = belief.gained * EVIDENCE_KEPT, belief.gained_over_s * EVIDENCE_KEPT
        belief.rivals = sorted([belief.live, *belief.rivals], reverse=True)[:RIVALS]
        belief.predecessor, belief.live, belief.latest, belief.scorings, belief.lead = belief.live, version, None, 0, 0
    else:
        belief.gained_over_s += belief.gap_s  # The update gained nothing.


def went_back(belief: Belief, version: int, loss: float | None) -> None:
    """Record a rollback to `version`, whose last loss was `loss`."""
    belief.rivals = [rival for rival in (*belief.rivals, belief.live) if rival != version]
    belief.live, belief.latest, belief.lead, belief.predecessor = version, loss, 0.0, None


def _slope(belief: Belief, plain_s: float) -> float:
    """The growth of the excess per second, if it grew evenly. Soon after an update, this follows from the decay."""
    young_s, age_s = plain_s / 4, belief.at_s - belief.trained_s
    return (2 * belief.regret + decay(belief, plain_s) / plain_s * young_s**2) / (age_s**2 + young_s**2)
