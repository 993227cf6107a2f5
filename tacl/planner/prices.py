"""What a second on each class of workers is worth to future requests, estimated from the recent ones.

A plan that expected no more requests would postpone work to efficient workers that those requests will also want.
The prices are the duals of a small linear programme: serve the recent requests in time, for the least energy, with
the worker-seconds that the shard had while they arrived.
"""

import math

import numpy as np

from tacl.planner.kernels.arrays import INF, Table
from tacl.planner.kernels.jit import entry_point, kernel

# Prices come from the last REMEMBERED requests, and are zero until there have been FEWEST.
REMEMBERED, FEWEST = 128, 8
# The future may be busier or quieter than the past, so prices are averaged over these loads.
LOADS = (0.85, 1.0, 1.15)
# A rush of this load also counts, with this weight, once every class is nearly full and bounds are at risk.
RUSH, RUSH_WEIGHT = 1.4, 0.35
# In overload a request is dropped once it costs this multiple of its least energy, which keeps prices finite.
GIVE_UP = 30.0
# Prices reach their full height this share of a typical bound ahead: no new request can want the present.
RAMP_BOUNDS = 0.12
ROUNDS = 12


@kernel
def _cheapest_mix(takes_s: Table, joules: Table, bound_s: float, prices: Table, used_s: Table, past: int) -> None:
    """Add to `used_s` the seconds that a past request would use of each class at these prices.

    It takes one mode, or a mix of a fast and a slow mode that just meets its bound.
    """
    modes = takes_s.shape[1]
    least, best_fast, best_slow, best_share = INF, -1, -1, 0.0
    for mode in range(modes):
        least = min(least, GIVE_UP * joules[past, mode])
    for fast in range(modes):
        fast_s = takes_s[past, fast]
        if fast_s > bound_s:
            continue
        fast_cost = joules[past, fast] + prices[fast // 2] * fast_s
        for slow in range(modes):
            slow_s = takes_s[past, slow]
            if slow == fast or bound_s < slow_s < INF:
                share = 0.0 if slow == fast else (bound_s - fast_s) / (slow_s - fast_s)
                cost = (1 - share) * fast_cost + share * (joules[past, slow] + prices[slow // 2] * slow_s)
                if cost < least:
                    least, best_fast, best_slow, best_share = cost, fast, slow, share
    if best_fast >= 0:
        used_s[best_fast // 2] += (1 - best_share) * takes_s[past, best_fast]
        used_s[best_slow // 2] += best_share * takes_s[past, best_slow]


@entry_point
def adjust(
    takes_s: Table, joules: Table, bounds_s: Table, had_s: Table, prices: Table, step_w: float, used_s: Table
) -> None:
    """Raise the prices of the classes that are over-used and lower the others, in shrinking steps.

    Prices are in watts, `had_s` is each class's worker-seconds, and `used_s` is scratch space.
    """
    for done in range(ROUNDS):
        for worker_class in range(len(prices)):
            used_s[worker_class] = 0.0
        for past in range(len(bounds_s)):
            _cheapest_mix(takes_s, joules, bounds_s[past], prices, used_s, past)
        for worker_class in range(len(prices)):
            excess = min(used_s[worker_class] / max(had_s[worker_class], 1e-9) - 1, 1.0)
            prices[worker_class] = max(0.0, prices[worker_class] + step_w * excess / (1 + done))


class ClassPrices:
    """A shard's class prices. Of each recent request it keeps the most efficient and the fastest mode by class."""

    def __init__(self, classes: int) -> None:
        self._takes_s = np.zeros((REMEMBERED, 2 * classes))
        self._joules = np.zeros((REMEMBERED, 2 * classes))
        self._bounds_s, self._arrivals_s = np.zeros(REMEMBERED), np.zeros(REMEMBERED)
        self._by_load = np.zeros((len(LOADS) + 1, classes))
        self._watts = np.zeros(classes)
        self._count, self._last_s, self._gap_s = 0, -INF, 0.0
        self.ramp_s = 1.0

    def note(self, arrival_s: float, bound_s: float, takes_s: Table, watts: Table) -> None:
        """Record a request. `takes_s` and `watts` are by class and power level. It cannot run where the time is inf."""
        joules = np.where(takes_s < INF, np.minimum(takes_s, 1e300) * watts, INF)
        classes, place = np.arange(len(takes_s)), self._count % REMEMBERED
        efficient, fast = joules.argmin(axis=1), takes_s.argmin(axis=1)
        self._takes_s[place, 0::2], self._joules[place, 0::2] = takes_s[classes, efficient], joules[classes, efficient]
        self._takes_s[place, 1::2] = np.where(fast == efficient, INF, takes_s[classes, fast])
        self._joules[place, 1::2] = joules[classes, fast]
        self._bounds_s[place], self._arrivals_s[place] = bound_s, arrival_s
        self._count, self._last_s = self._count + 1, max(self._last_s, arrival_s)

    def learn(self, capacities: Table) -> None:
        """Update the prices. `capacities` is the number of workers of each class."""
        count = min(self._count, REMEMBERED)
        if count < FEWEST:
            return
        takes_s, joules, bounds_s = self._takes_s[:count], self._joules[:count], self._bounds_s[:count]
        gaps_s, bound_s = np.diff(np.sort(self._arrivals_s[:count])), float(np.median(bounds_s))
        # Bursts predict less demand than a steady stream, so use the wait from a random moment if that is longer.
        span_s = count * max(gaps_s.mean(), 0.5 * (gaps_s @ gaps_s) / max(gaps_s.sum(), 1e-9))
        typical_w = joules.min(axis=1).sum() / max(takes_s.min(axis=1).sum(), 1e-9)
        self._gap_s, self.ramp_s = span_s / count, max(RAMP_BOUNDS * bound_s, 1e-3)
        used_s = np.empty(len(capacities))
        for load, prices in zip((*LOADS, RUSH), self._by_load, strict=True):
            adjust(
                takes_s,
                joules,
                bounds_s,
                capacities * (max(span_s, bound_s / 4) / load),
                prices,
                0.1 * typical_w,
                used_s,
            )
        usual_w, rush_w = self._by_load[:-1].mean(axis=0), self._by_load[-1]
        # The lowest price that a request can pay at the highest usual load. It is 0 while some class has room.
        busy_w = self._by_load[-2]
        least_w = np.where(takes_s <= bounds_s[:, None], busy_w.repeat(2), busy_w.max()).min(axis=1).mean()
        self._watts = usual_w + (rush_w - usual_w) * RUSH_WEIGHT * min(1.0, (least_w / max(typical_w, 1e-9)) ** 2)

    def watts(self, now_s: float) -> Table:
        """Each class's price, in watts. The prices fade once requests have stopped coming."""
        silent_gaps = (now_s - self._last_s) / self._gap_s if self._gap_s > 0 else INF
        return self._watts * math.exp(min(0.0, 1 - silent_gaps / 4))
