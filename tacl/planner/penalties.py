"""What the planner charges an update besides its energy: for lateness, for each leg and for waiting."""

from typing import NamedTuple

from tacl.core.domain import NEVER, Costs
from tacl.planner.observation import Bound
from tacl.planner.options import Options

J_PER_WH = 3600.0
# The cost of a miss under the indicator penalty.
PROHIBITIVE = 1e6
# A plan ends this many standard deviations of the time estimate before the bound.
MARGIN_SIGMAS = 2.5
# A leg is charged this share of its update's energy on top of its handover, so that a move must really pay.
LEG_SHARE = 0.001
# An update under this much energy should not wait, so each minute of waiting is charged a quarter of it.
TRIVIAL_J = 1.0 * J_PER_WH
WAITING_W = TRIVIAL_J / 4 / 60
# An update with no bound gets a soft one: PATIENCE_S, or PATIENCE_RUNS times its run time if that is longer.
PATIENCE_S, PATIENCE_RUNS = 86_400.0, 4.0


class Lateness(NamedTuple):
    """Being x late costs miss + per_s × x + eta × (exp(x / scale_s) − 1)."""

    due_s: float
    miss: float = 0.0
    per_s: float = 0.0
    eta: float = 0.0
    scale_s: float = 1.0


def lateness(bound: Bound, costs: Costs, options: Options, *, fastest_s: float, most_cost: float) -> Lateness:
    """The cost of missing a bound. `most_cost` is the cost of the update's energy in its most expensive mode."""
    penalty, weight = options.penalty or bound.penalty, bound.weight
    # However little lateness costs, sooner is better than later.
    least_per_s = 1e-6 * most_cost / max(fastest_s, 1e-3)
    if bound.due_s == NEVER:
        patience_s = max(PATIENCE_S, PATIENCE_RUNS * fastest_s)
        return Lateness(bound.arrival_s + patience_s, per_s=10 * most_cost / patience_s)
    per_s = max(weight * costs.late_cost_per_hour / 3600, least_per_s)
    match penalty.kind:
        case "default":
            miss = weight * costs.miss_cost
            # In whatever unit the tariff is, a miss outweighs any energy saving.
            return Lateness(bound.due_s, max(miss, 20 * most_cost) if miss else 0.0, per_s)
        case "indicator":
            return Lateness(bound.due_s, max(weight * PROHIBITIVE, 20 * most_cost), per_s)
        case "linear":
            return Lateness(bound.due_s, per_s=max(weight * penalty.eta / 3600, least_per_s))
        case "exponential":
            return Lateness(bound.due_s, 0.0, least_per_s, weight * penalty.eta, penalty.scale_s)
