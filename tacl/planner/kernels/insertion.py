"""The insertion step: give some epochs of an update their cheapest one or two legs in the free windows."""

from tacl.planner.kernels.costs import hopes_to_merge, penalty, recount, running_cost, starting_cost, step_at, time_leg
from tacl.planner.kernels.jit import kernel
from tacl.planner.kernels.lanes import earliest_s, latest_s
from tacl.planner.kernels.tables import EPS_S, INF, MAX_LEGS, NONE, Plan, Row, Table
from tacl.planner.kernels.windows import book, list_windows


@kernel
def _quote(context: Row, tariff: Table, window: Row, start_s: float, takes_s: float) -> float:
    cost = running_cost(context, tariff, window.watts, window.price, start_s, start_s + takes_s)
    return float(cost + window.surcharge * takes_s)


@kernel
def _beats(context: Row, jobs: Table, hole: Row, cost: float, start_s: float, end_s: float, margin_s: float) -> bool:
    """Whether legs of this running cost and span are the best yet. If so, the caller notes what they are."""
    if cost >= hole.cost:
        return False
    if hole.slot == 0:
        cost += starting_cost(context, jobs, hole.job, start_s)
    if hole.ends:
        cost += penalty(context, jobs, hole.job, end_s, hole.margin_s + margin_s)
    if cost >= hole.cost:
        return False
    hole.cost, hole.start_s = cost, start_s
    return True


@kernel
def _try_at(context: Row, tariff: Table, jobs: Table, hole: Row, window: Row, start_s: float, takes_s: float) -> bool:
    if start_s < window.from_s or start_s + takes_s > window.to_s + EPS_S:
        return False
    cost = _quote(context, tariff, window, start_s, takes_s) + window.fee
    return _beats(context, jobs, hole, cost, start_s, start_s + takes_s, takes_s * window.pad + window.risk_s)


@kernel
def _try_one_leg(plan: Plan, hole: Row, index: int) -> None:
    """The cost is piecewise linear in the start, or nearly so: the best start is at a corner."""
    context, tariff, jobs, window = plan.context[0], plan.tariff, plan.jobs, plan.windows[index]
    job, takes_s = jobs[hole.job], window.lead_s + hole.epochs * window.epoch_s
    if window.from_s + takes_s > window.to_s + EPS_S:
        return
    better = _try_at(context, tariff, jobs, hole, window, window.from_s, takes_s)
    hopes = hole.slot == 0 and hopes_to_merge(jobs, hole.job)
    if hopes or len(tariff) > 1:
        if window.stays:  # Any later start is a new leg.
            takes_s += window.handover_s
            window.fee = window.start_fee
        last_s = min(window.to_s, job.first_due_s - hole.margin_s - takes_s * window.pad - window.risk_s) - takes_s
        if last_s > window.from_s:
            newest = jobs[job.last]
            if hopes and newest.arrival_s + newest.longest_gap_s < last_s:
                better |= _try_at(context, tariff, jobs, hole, window, newest.arrival_s + newest.longest_gap_s, takes_s)
            for step in range(step_at(context, tariff, window.from_s) + 1, len(tariff)):
                change_s, falls = tariff[step].start_s, tariff[step].price < tariff[step - 1].price
                if change_s > last_s + takes_s:
                    break
                start_s = min(change_s if falls else change_s - takes_s, last_s)
                better |= _try_at(context, tariff, jobs, hole, window, start_s, takes_s)
            better |= _try_at(context, tariff, jobs, hole, window, last_s, takes_s)
        if window.stays:
            window.fee = 0.0
    if better:
        hole.window, hole.second_window, hole.first_epochs = index, NONE, hole.epochs


@kernel
def _shares(hole: Row, one: Row, two: Row, by_s: float, padded: float) -> tuple[float, float]:
    """The fewest and the most epochs for the first window that let the second leg end by `by_s`.

    `padded` is 1 if the legs' margins must fit as well, and else 0.
    """
    one_s, two_s = one.epoch_s * (1 + padded * one.pad), two.epoch_s * (1 + padded * two.pad)
    all_second_s = two.handover_s * (1 + padded * two.pad) + hole.epochs * two_s + padded * one.pad * one.lead_s
    fewest, most = -INF, INF
    # The second leg starts when its window opens, or when the first ends; it must be in time either way.
    for over_s, gain_s in (
        (two.from_s + all_second_s - by_s - EPS_S, two_s - one_s + one.epoch_s),
        (one.from_s + one.lead_s + all_second_s - by_s - EPS_S, two_s - one_s),
    ):
        if gain_s > 0:
            fewest = max(fewest, over_s / gain_s)
        elif over_s > 0:
            return INF, -INF
        elif gain_s < 0:
            most = min(most, over_s / gain_s)
    return fewest, most


@kernel
def _whole(fewest: float, most: float, epochs: int) -> tuple[int, int]:
    """Round a range inwards, and leave each of two legs an epoch."""
    return epochs - int(epochs - min(max(fewest, 1.0), epochs)), int(max(min(most, epochs - 1), 0.0))


@kernel
def _try_two_legs(context: Row, tariff: Table, jobs: Table, hole: Row, one: Row, two: Row) -> bool:
    """The cost is about linear in the split, so only its limits and the point where the legs meet are tried."""
    job, begun_s = jobs[hole.job], one.from_s + one.lead_s
    if two.to_s <= begun_s + one.epoch_s:
        return False
    fewest, most = _shares(hole, one, two, two.to_s, 0.0)
    most = min(most, (one.to_s - begun_s + EPS_S) / one.epoch_s)
    low, high = _whole(fewest, most, hole.epochs)
    if low > high:
        return False
    if hole.ends:
        by_s = job.first_due_s - hole.margin_s - one.risk_s - two.risk_s
        timely_fewest, timely_most = _shares(hole, one, two, by_s, 1.0)
        timely_low, timely_high = _whole(max(fewest, timely_fewest), min(most, timely_most), hole.epochs)
        if timely_low <= timely_high:
            low, high = timely_low, timely_high
        elif hole.cost < job.miss * 0.5 and one.pad + two.pad + one.risk_s + two.risk_s == 0:
            return False
    meet = int(min(max((two.from_s - begun_s) / one.epoch_s, low), high))
    better, tried = False, NONE
    for epochs in (low, meet, high):
        if epochs == tried:
            continue
        tried = epochs
        one_s, two_s = one.lead_s + epochs * one.epoch_s, two.handover_s + (hole.epochs - epochs) * two.epoch_s
        second_s = max(one.from_s + one_s, two.from_s)
        cost = _quote(context, tariff, one, one.from_s, one_s) + _quote(context, tariff, two, second_s, two_s)
        margin_s = one_s * one.pad + two_s * two.pad + one.risk_s + two.risk_s
        if _beats(context, jobs, hole, cost + one.fee + two.start_fee, one.from_s, second_s + two_s, margin_s):
            hole.first_epochs, hole.second_start_s, better = epochs, second_s, True
    return better


@kernel
def _add_leg(plan: Plan, hole: Row, window: Row, epochs: int, start_s: float, stays: bool) -> None:
    job, legs = plan.jobs[hole.job], plan.legs
    if stays and hole.slot > 0:
        leg = legs[hole.job, hole.slot - 1]
        book(plan.classes, plan.marks, leg, -1)
        leg.epochs += epochs
        start_s = leg.start_s
    else:
        for slot in range(job.leg_count, hole.slot, -1):
            legs[hole.job, slot] = legs[hole.job, slot - 1]
        leg = legs[hole.job, hole.slot]
        leg.worker_class, leg.level, leg.epochs, leg.stays = window.worker_class, window.level, epochs, stays
        job.leg_count += 1
        hole.slot += 1
    time_leg(plan, hole.job, hole.slot - 1, start_s)
    book(plan.classes, plan.marks, leg, 1)


@kernel
def fill(plan: Plan, hole: Row, hurry: float, ceiling: float) -> bool:
    """Place `hole.epochs` epochs of `hole.job` before its leg `hole.slot`, or say that no window has room.

    `hurry` picks the power limits, and only hours whose price is at most `ceiling` are used.
    """
    context, jobs, windows = plan.context[0], plan.jobs, plan.windows
    job = jobs[hole.job]
    hole.from_s = earliest_s(jobs, plan.legs, hole.job, hole.slot)
    hole.to_s = latest_s(jobs, plan.legs, hole.job, hole.slot)
    hole.ends, hole.cost, hole.margin_s = hole.slot == job.leg_count, INF, job.margin_s
    hole.splits = job.movable and hole.epochs > 1 and job.leg_count + 2 <= MAX_LEGS
    if job.leg_count == MAX_LEGS:
        return False
    for slot in range(job.leg_count):
        hole.margin_s += plan.legs[hole.job, slot].margin_s
    list_windows(plan, hole, hurry, ceiling)
    for one in range(hole.window_count):
        _try_one_leg(plan, hole, one)
    for one in range(hole.window_count if hole.splits else 0):
        for two in range(hole.window_count):
            if one != two and _try_two_legs(context, plan.tariff, jobs, hole, windows[one], windows[two]):
                hole.window, hole.second_window = one, two
    if hole.cost == INF:
        return False
    window = windows[hole.window]
    _add_leg(plan, hole, window, hole.first_epochs, hole.start_s, window.stays and hole.start_s == window.from_s)
    if hole.second_window != NONE:
        _add_leg(plan, hole, windows[hole.second_window], hole.epochs - hole.first_epochs, hole.second_start_s, False)
    recount(context, jobs, plan.legs, hole.job)
    return True
