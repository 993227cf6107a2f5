"""The automatic trigger's policy, on fleets whose losses are made up."""

import math
import random

import pytest

from tacl.worth import policy
from tacl.worth.policy import Belief, ModelCosts, SharedBudget

STEPS = 200


def replay(losses, budget, *, importance=None, go_back=False, scored=True):
    """`losses[m](version, step)` is a model's loss. An update costs 1. Return the updates, returns and spending."""
    beliefs = [Belief(0, 0.0, 0.0) for _ in losses]
    terms = [ModelCosts(1.0, 0.01, own, go_back) for own in importance or [1.0] * len(losses)]
    updates, returns, spent = [[] for _ in losses], [], 0.0
    plain_s = policy.plain_period_s([1.0] * len(losses), budget, STEPS)
    for step in range(1, STEPS):
        for belief in beliefs:
            policy.advance(belief, step, plain_s)
        demands = [policy.demand(*each, plain_s) for each in zip(beliefs, terms, strict=True)]
        shared = SharedBudget(
            plain_s, policy.threshold(demands, policy.pace(budget - spent, STEPS - step, budget, STEPS))
        )
        for loss, belief, own, steps in zip(losses, beliefs, terms, updates, strict=True):
            versions = policy.to_score(belief, own, shared) if scored else ()
            found = {version: loss(version, step) for version in versions}
            spent += 0.005 * len(found)
            if (better := policy.scored(belief, found, own)) is not None:
                policy.went_back(belief, better, found[better])
                returns.append((step, better))
            if policy.payoff(belief, own, shared) >= 1:
                policy.retrained(belief, step, step)
                steps.append(step)
                spent += 1
    return updates, returns, spent


def drifting(version, step):
    return 1 + 0.03 * (step - version)


def stable(seed):
    return lambda version, step: 1 + random.Random(f"{seed} {step}").gauss(0, 0.03)


@pytest.mark.parametrize("seed", range(5))
def test_the_budget_goes_to_the_model_that_drifts(seed):
    (drifts, stays), _, spent = replay([drifting, stable(seed)], 40)
    assert len(stays) <= len(drifts) / 6
    assert 34 <= spent <= 41


def test_a_hard_week_teaches_no_decay():
    belief, terms = Belief(1, 0.0, 0.0), ModelCosts(1.0)
    for version in range(2, 12):
        policy.retrained(belief, version, version * 10.0)
        for _ in range(policy.PAIRS):
            policy.scored(belief, {version: 2.0**version, version - 1: 2.0**version}, terms)
    assert policy.decay(belief, 10.0) < policy.GUESSED_GAIN / 4


def test_nothing_is_spent_on_a_model_that_nothing_would_help():
    [updates], _, _ = replay([lambda version, step: 1.0], 100)
    assert len(updates) <= 10


def test_without_scores_models_share_a_plain_schedule_by_importance():
    (small, other, large), _, spent = replay([None] * 3, 60, importance=[1, 1, 4], scored=False)
    assert abs(len(small) - len(other)) <= 1
    assert len(large) >= 2 * len(small) >= 16
    assert spent <= 61


@pytest.mark.parametrize("go_back", [False, True])
def test_it_goes_back_when_a_season_returns_and_only_if_allowed(go_back):
    _, returns, _ = replay([lambda version, step: 1 + (version // 40 + step // 40) % 2], 3, go_back=go_back)
    assert bool(returns) == go_back
    assert all(version // 40 % 2 == step // 40 % 2 for step, version in returns)


@pytest.mark.parametrize("seed", range(20))
def test_extreme_losses_leave_every_figure_a_number(seed):
    rng = random.Random(seed)
    updates, _, spent = replay([lambda *_: rng.choice([0.0, 0.0, 1e-200, 1.0, 1e200])] * 2, 20, go_back=True)
    assert math.isfinite(spent) and any(updates)
