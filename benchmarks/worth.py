"""The automatic trigger's policy, for a judge that replays a fleet of models from a table of recorded losses.

    PYTHONPATH=. python JUDGE benchmarks.worth:policy --share 0.333

The judge calls `policy` with its fleet, and what that returns after each batch. A batch counts as one second, and the
whole replay as one period of the budget. `without_going_back` is the same with `go_back = false`.
"""

from functools import partial

from tacl.worth import policy as shipped

# What the judge charges for scoring one version, as a share of an update.
SCORING = 0.005


def policy(fleet, go_back=True):
    beliefs = [shipped.Belief(live=0, trained_s=0.0, at_s=0.0) for _ in range(fleet.models)]

    def decide():
        now_s, costs = fleet.batch + 1, [fleet.update_energy(model) for model in range(fleet.models)]
        terms = [shipped.ModelCosts(cost, 2 * SCORING * cost, go_back=go_back) for cost in costs]
        plain_s = shipped.plain_period_s(costs, fleet.budget, fleet.batches)
        for belief in beliefs:
            shipped.advance(belief, now_s, plain_s)
        pace = shipped.pace(fleet.budget - fleet.spent, fleet.batches - now_s, fleet.budget, fleet.batches)
        demands = (shipped.demand(belief, own, plain_s) for belief, own in zip(beliefs, terms, strict=True))
        shared = shipped.SharedBudget(plain_s, shipped.threshold(demands, pace))
        for model, (belief, own) in enumerate(zip(beliefs, terms, strict=True)):
            if fleet.spent + own.scoring_cost < fleet.budget:
                losses = {version: fleet.score(model, version) for version in shipped.to_score(belief, own, shared)}
                if (better := shipped.scored(belief, losses, own)) is not None:
                    fleet.serve(model, better)
                    shipped.went_back(belief, better, losses[better])
            if shipped.payoff(belief, own, shared) >= 1 and fleet.spent + own.update_cost < fleet.budget:
                shipped.retrained(belief, fleet.train(model), now_s)

    return decide


without_going_back = partial(policy, go_back=False)
