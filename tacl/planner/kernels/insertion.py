"""The insertion step: give some epochs of an update their cheapest one or two legs in the free windows."""

from tacl.planner.kernels.arrays import EPS_S, INF, MAX_LEGS, NONE, Plan, Row, Table
from tacl.planner.kernels.costs import expects_merge, penalty, recount, running_cost, starting_cost, step_at, time_leg
from tacl.planner.kernels.intrinsics import copy_row
from tacl.planner.kernels.jit import kernel
from tacl.planner.kernels.lanes import earliest_s, latest_s
from tacl.planner.kernels.windows import book, list_windows


@kernel
def _window_cost(context: Row, tariff: Table, window: Row, start_s: float, takes_s: float) -> float:
    cost = running_cost(context, tariff, window.watts, window.price, start_s, start_s + takes_s)
    return float(cost + window.surcharge * takes_s)


@kernel
def _is_best(
    context: Row, jobs: Table, insertion: Row, cost: float, start_s: float, end_s: float, margin_s: float
) -> bool:
    """Whether legs with this running cost and span are the cheapest so far. If so, their cost is recorded."""
    if cost >= insertion.cost:
        return False
    if insertion.slot == 0:
        cost += starting_cost(context, jobs, insertion.job, start_s)
    if insertion.ends:
        cost += penalty(context, jobs, insertion.job, end_s, insertion.margin_s + margin_s)
    if cost >= insertion.cost:
        return False
    insertion.cost, insertion.start_s = cost, start_s
    return True


@kernel
def _try_at(
    context: Row, tariff: Table, jobs: Table, insertion: Row, window: Row, start_s: float, takes_s: float
) -> bool:
    if start_s < window.from_s or start_s + takes_s > window.to_s + EPS_S:
        return False
    cost = _window_cost(context, tariff, window, start_s, takes_s) + window.fee
    return _is_best(
        context, jobs, insertion, cost, start_s, start_s + takes_s, takes_s * window.margin_rate + window.risk_s
    )


@kernel
def _try_one_leg(plan: Plan, insertion: Row, index: int) -> None:
    """Try one leg in a window. Its cost is about piecewise linear in its start, so only the corners are tried."""
    context, tariff, jobs, window = plan.context[0], plan.tariff, plan.jobs, plan.windows[index]
    job, takes_s = jobs[insertion.job], window.lead_s + insertion.epochs * window.epoch_s
    if window.from_s + takes_s > window.to_s + EPS_S:
        return
    better = _try_at(context, tariff, jobs, insertion, window, window.from_s, takes_s)
    may_merge = insertion.slot == 0 and expects_merge(jobs, insertion.job)
    if may_merge or len(tariff) > 1:
        if window.stays:  # Any later start is a new leg.
            takes_s += window.handover_s
            window.fee = window.start_fee
        last_s = (
            min(window.to_s, job.first_due_s - insertion.margin_s - takes_s * window.margin_rate - window.risk_s)
            - takes_s
        )
        if last_s > window.from_s:
            newest = jobs[job.last]
            if may_merge and newest.arrival_s + newest.longest_gap_s < last_s:
                better |= _try_at(
                    context, tariff, jobs, insertion, window, newest.arrival_s + newest.longest_gap_s, takes_s
                )
            for step in range(step_at(context, tariff, window.from_s) + 1, len(tariff)):
                change_s, falls = tariff[step].start_s, tariff[step].price < tariff[step - 1].price
                if change_s > last_s + takes_s:
                    break
                start_s = min(change_s if falls else change_s - takes_s, last_s)
                better |= _try_at(context, tariff, jobs, insertion, window, start_s, takes_s)
            better |= _try_at(context, tariff, jobs, insertion, window, last_s, takes_s)
        if window.stays:
            window.fee = 0.0
    if better:
        insertion.window, insertion.second_window, insertion.first_epochs = index, NONE, insertion.epochs


@kernel
def _split_range(insertion: Row, one: Row, two: Row, by_s: float, padded: float) -> tuple[float, float]:
    """The fewest and the most epochs for the first window that let the second leg end by `by_s`.

    `padded` is 1 if the legs' margins must fit as well, and else 0.
    """
    one_s, two_s = one.epoch_s * (1 + padded * one.margin_rate), two.epoch_s * (1 + padded * two.margin_rate)
    all_second_s = (
        two.handover_s * (1 + padded * two.margin_rate)
        + insertion.epochs * two_s
        + padded * one.margin_rate * one.lead_s
    )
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
def _round_inwards(fewest: float, most: float, epochs: int) -> tuple[int, int]:
    """The whole numbers of epochs in a range that leave each of two legs at least one epoch."""
    return epochs - int(epochs - min(max(fewest, 1.0), epochs)), int(max(min(most, epochs - 1), 0.0))


@kernel
def _cannot_win(insertion: Row, one: Row, two: Row, fewest: int, most: int) -> bool:
    """Whether two legs must cost more than the best so far, if the first has from `fewest` to `most` epochs."""
    fixed = one.fee + two.start_fee + one.lead_s * one.least_rate + two.handover_s * two.least_rate
    one_cost, two_cost = one.epoch_s * one.least_rate, two.epoch_s * two.least_rate
    epochs = most if one_cost < two_cost else fewest
    return bool(
        fixed + epochs * one_cost + (insertion.epochs - epochs) * two_cost > insertion.cost + 1e-6 * abs(insertion.cost)
    )


@kernel
def _try_two_legs(context: Row, tariff: Table, jobs: Table, insertion: Row, one: Row, two: Row) -> bool:
    """Try a leg in each of two windows, and return whether they are the cheapest so far.

    The cost is about linear in the split, so only its limits and the point where the legs meet are tried.
    """
    job, begun_s = jobs[insertion.job], one.from_s + one.lead_s
    if two.to_s <= begun_s + one.epoch_s or _cannot_win(insertion, one, two, 1, insertion.epochs - 1):
        return False
    fewest, most = _split_range(insertion, one, two, two.to_s, 0.0)
    most = min(most, (one.to_s - begun_s + EPS_S) / one.epoch_s)
    low, high = _round_inwards(fewest, most, insertion.epochs)
    if low > high:
        return False
    if insertion.ends:
        by_s = job.first_due_s - insertion.margin_s - one.risk_s - two.risk_s
        timely_fewest, timely_most = _split_range(insertion, one, two, by_s, 1.0)
        timely_low, timely_high = _round_inwards(max(fewest, timely_fewest), min(most, timely_most), insertion.epochs)
        if timely_low <= timely_high:
            low, high = timely_low, timely_high
        elif insertion.cost < job.miss * 0.5 and one.margin_rate + two.margin_rate + one.risk_s + two.risk_s == 0:
            return False
    if _cannot_win(insertion, one, two, low, high):
        return False
    meet = int(min(max((two.from_s - begun_s) / one.epoch_s, low), high))
    better, tried = False, NONE
    for epochs in (low, meet, high):
        if epochs == tried:
            continue
        tried = epochs
        one_s, two_s = one.lead_s + epochs * one.epoch_s, two.handover_s + (insertion.epochs - epochs) * two.epoch_s
        second_s = max(one.from_s + one_s, two.from_s)
        cost = _window_cost(context, tariff, one, one.from_s, one_s) + _window_cost(
            context, tariff, two, second_s, two_s
        )
        margin_s = one_s * one.margin_rate + two_s * two.margin_rate + one.risk_s + two.risk_s
        if _is_best(context, jobs, insertion, cost + one.fee + two.start_fee, one.from_s, second_s + two_s, margin_s):
            insertion.first_epochs, insertion.second_start_s, better = epochs, second_s, True
    return better


@kernel
def _add_leg(plan: Plan, insertion: Row, window: Row, epochs: int, start_s: float, stays: bool) -> None:
    job, legs = plan.jobs[insertion.job], plan.legs
    if stays and insertion.slot > 0:
        leg = legs[insertion.job, insertion.slot - 1]
        book(plan.classes, plan.marks, leg, -1)
        leg.epochs += epochs
        start_s = leg.start_s
    else:
        for slot in range(job.leg_count, insertion.slot, -1):
            copy_row(legs[insertion.job, slot - 1], legs[insertion.job, slot])
        leg = legs[insertion.job, insertion.slot]
        leg.worker_class, leg.level, leg.epochs, leg.stays = window.worker_class, window.level, epochs, stays
        job.leg_count += 1
        insertion.slot += 1
    time_leg(plan, insertion.job, insertion.slot - 1, start_s)
    book(plan.classes, plan.marks, leg, 1)


@kernel
def insert(plan: Plan, insertion: Row, time_value: float, max_price: float) -> bool:
    """Give the insertion's epochs their cheapest legs. Returns False if no window has room.

    `time_value`, the worth of a second, picks the power limits. Only times whose price is at most `max_price` are used.
    """
    context, jobs, windows = plan.context[0], plan.jobs, plan.windows
    job = jobs[insertion.job]
    insertion.from_s = earliest_s(jobs, plan.legs, insertion.job, insertion.slot)
    insertion.to_s = latest_s(jobs, plan.legs, insertion.job, insertion.slot)
    insertion.ends, insertion.cost, insertion.margin_s = insertion.slot == job.leg_count, INF, job.margin_s
    insertion.splits = job.movable and insertion.epochs > 1 and job.leg_count + 2 <= MAX_LEGS
    if job.leg_count == MAX_LEGS:
        return False
    for slot in range(job.leg_count):
        insertion.margin_s += plan.legs[insertion.job, slot].margin_s
    list_windows(plan, insertion, time_value, max_price)
    for one in range(insertion.window_count):
        _try_one_leg(plan, insertion, one)
    for one in range(insertion.window_count if insertion.splits else 0):
        for two in range(insertion.window_count):
            if one != two and _try_two_legs(context, plan.tariff, jobs, insertion, windows[one], windows[two]):
                insertion.window, insertion.second_window = one, two
    if insertion.cost == INF:
        return False
    window = windows[insertion.window]
    _add_leg(
        plan,
        insertion,
        window,
        insertion.first_epochs,
        insertion.start_s,
        window.stays and insertion.start_s == window.from_s,
    )
    if insertion.second_window != NONE:
        _add_leg(
            plan,
            insertion,
            windows[insertion.second_window],
            insertion.epochs - insertion.first_epochs,
            insertion.second_start_s,
            False,
        )
    recount(context, jobs, plan.legs, insertion.job)
    return True
