"""What the search minimises: energy at the tariff and lateness, plus charges that stand for future requests."""

import math

from tacl.planner.kernels.arrays import INF, NONE, WORKER, Plan, Row, Table
from tacl.planner.kernels.jit import kernel

ON_TIME_S = 1e-3
SHORTEST_LEG_S = 1e-4
# Past this the exponential penalty goes on along its tangent.
LARGEST_EXPONENT = 20.0
# An overdue request's cost per second rises by its first value every this many bounds, so none waits for ever.
AGEING_BOUNDS = 10.0


@kernel
def step_at(context: Row, tariff: Table, at_s: float) -> int:
    """The index of the tariff's step at that time. Most tariffs have even steps, so a guess is tried first."""
    low, high = 0, len(tariff) - 1
    if at_s >= tariff[high].start_s:
        return high
    guess = int(max(high - (tariff[high].start_s - at_s) * context.steps_per_s + 1e-9, 0.0))
    if guess < high and tariff[guess].start_s <= at_s < tariff[guess + 1].start_s:
        return guess
    while high - low > 1:
        middle = (low + high) // 2
        if tariff[middle].start_s <= at_s:
            low = middle
        else:
            high = middle
    return low


@kernel
def _spent(context: Row, tariff: Table, at_s: float) -> float:
    """The cost of drawing one watt from the tariff's start until that time."""
    step = tariff[step_at(context, tariff, at_s)]
    return float(step.spent + step.price * (at_s - step.start_s))


@kernel
def _ramped_s(context: Row, at_s: float) -> float:
    """The seconds from now until then, each weighted by how likely a future request is to want it."""
    ahead_s = at_s - context.now_s
    rising_s = min(ahead_s, context.ramp_s)
    return float(ahead_s - rising_s + 0.5 * rising_s * rising_s / context.ramp_s)


@kernel
def running_cost(context: Row, tariff: Table, watts: float, class_price: float, start_s: float, end_s: float) -> float:
    if len(tariff) == 1:
        per_watt = tariff[0].price * (end_s - start_s)
    else:
        per_watt = _spent(context, tariff, end_s) - _spent(context, tariff, start_s)
    return float(watts * per_watt + class_price * (_ramped_s(context, end_s) - _ramped_s(context, start_s)))


@kernel
def least_rate(context: Row, watts: float, class_price: float, from_s: float) -> float:
    """A lower bound on `running_cost` per second, from that time on."""
    ramp = min((from_s - context.now_s) / context.ramp_s, 1.0)
    return float(min(watts * context.least_price, watts * context.most_price) + class_price * ramp)


@kernel
def _lateness_cost(context: Row, job: Row, late_s: float) -> float:
    if late_s <= ON_TIME_S:
        return 0.0
    cost = job.per_s * late_s
    if context.now_s > job.due_s:
        cost *= 1 + (context.now_s - job.due_s) / (AGEING_BOUNDS * max(job.due_s - job.arrival_s, 1.0))
    if job.eta > 0:
        exponent = min(late_s / job.scale_s, LARGEST_EXPONENT)
        cost += job.eta * (math.exp(exponent) * (1 + late_s / job.scale_s - exponent) - 1)
    return float(job.miss + cost)


@kernel
def penalty(context: Row, jobs: Table, leader: int, end_s: float, margin_s: float) -> float:
    """The lateness cost of all requests in the leader's group. Using up the margin costs up to half a miss."""
    if end_s + margin_s <= jobs[leader].first_due_s + ON_TIME_S:
        return 0.0
    cost, row = 0.0, leader
    while True:
        job = jobs[row]
        late_s = end_s - job.due_s
        expected = worst = _lateness_cost(context, job, late_s)
        if margin_s > 0:
            worst = _lateness_cost(context, job, late_s + margin_s) * min(1.0, 1 + late_s / margin_s) ** 2
        cost += 0.5 * (expected + worst)
        if row == jobs[leader].last:
            return cost
        row = job.after


@kernel
def _no_request_by(newest: Row, at_s: float) -> float:
    """The chance that the model's next request has not come by that time."""
    waited_s = min(max(at_s - newest.arrival_s, 0.0), newest.longest_gap_s)
    return float(1 - newest.merge_odds * waited_s / (waited_s + newest.gap_s))


@kernel
def expects_merge(jobs: Table, leader: int) -> bool:
    newest = jobs[jobs[leader].last]
    return bool(newest.merge_saving > 0 and newest.after == NONE and not newest.sealed)


@kernel
def starting_cost(context: Row, jobs: Table, leader: int, start_s: float) -> float:
    """The charge for waiting until `start_s`, plus the expected saving of the merge that starting then gives up."""
    job = jobs[leader]
    cost = job.wait_rate * (start_s - context.now_s)
    if expects_merge(jobs, leader):
        newest = jobs[job.last]
        cost += newest.merge_saving * _no_request_by(newest, start_s) / _no_request_by(newest, context.now_s)
    return float(cost)


@kernel
def epoch_s_of(job: Row, mode: Row) -> float:
    """The time of one epoch for the leader's whole group. It is infinite if the group cannot run in this mode."""
    if not mode.usable or job.joined_samples > mode.spare_samples:
        return INF
    return float(mode.epoch_s + mode.sample_s * job.joined_samples)


@kernel
def lead_s_of(job: Row, mode: Row, slot: int) -> float:
    """The start-up or handover time of a leg on a new worker."""
    return float(mode.handover_s if slot > 0 or job.epochs_done > 0 or job.running_class != NONE else mode.startup_s)


@kernel
def time_leg(plan: Plan, leader: int, slot: int, start_s: float) -> None:
    """Put a leg at `start_s`, and work out its end, margin and cost."""
    job, leg = plan.jobs[leader], plan.legs[leader, slot]
    mode = plan.modes[leader, leg.worker_class, leg.level]
    takes_s = leg.epochs * epoch_s_of(job, mode) + (0.0 if leg.stays else lead_s_of(job, mode, slot))
    leg.start_s, leg.end_s, leg.parts = start_s, start_s + max(takes_s, SHORTEST_LEG_S), mode.parts
    leg.margin_s = takes_s * mode.margin_rate + mode.risk_s
    price = plan.classes[leg.worker_class].price * mode.parts / WORKER
    leg.cost = running_cost(plan.context[0], plan.tariff, mode.watts, price, start_s, leg.end_s) + mode.rent * takes_s
    if not leg.stays:
        leg.cost += job.leg_fee + mode.fee


@kernel
def recount(context: Row, jobs: Table, legs: Table, leader: int) -> None:
    """Bring a leader's end, penalty and cost up to date with its legs."""
    job = jobs[leader]
    cost, margin_s, job.end_s = 0.0, job.margin_s, job.ready_s
    for slot in range(job.leg_count):
        leg = legs[leader, slot]
        cost += leg.cost
        margin_s += leg.margin_s
        job.end_s = leg.end_s
    if job.leg_count:
        cost += starting_cost(context, jobs, leader, legs[leader, 0].start_s)
    job.slack_s = job.first_due_s - job.end_s - margin_s
    job.penalty = penalty(context, jobs, leader, job.end_s, margin_s)
    job.cost = cost + job.penalty
