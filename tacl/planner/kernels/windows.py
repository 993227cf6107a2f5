"""Each class's use over time, as sorted marks at which it changes, and the windows in which it has room for a leg."""

import math

from tacl.planner.kernels.arrays import EPS_S, INF, NONE, WINDOWS_PER_CLASS, WORKER, Plan, Row, Table
from tacl.planner.kernels.costs import epoch_s_of, lead_s_of, least_rate, step_at
from tacl.planner.kernels.intrinsics import slide_rows
from tacl.planner.kernels.jit import below, kernel, uniform


@kernel
def mark(classes: Table, marks: Table, worker_class: int, at_s: float, change: int) -> None:
    """Add `change` to the use from `at_s` on. Marks at one time add up, and vanish when they cancel."""
    workers, own = classes[worker_class], marks[worker_class]
    place, left = 0, workers.mark_count
    while left:  # A binary search whose steps have no branch that the processor could mispredict.
        place += (own[place + left // 2].at_s < at_s) * (left - left // 2)
        left //= 2
    here = own[place]
    if place == workers.mark_count or here.at_s != at_s:
        slide_rows(own, place, workers.mark_count, 1)
        here.at_s, here.change = at_s, change
        workers.mark_count += 1
    elif here.change + change:
        here.change += change
    else:
        slide_rows(own, place + 1, workers.mark_count, -1)
        workers.mark_count -= 1


@kernel
def book(classes: Table, marks: Table, leg: Row, change: int) -> None:
    """Add a leg to its class's use (`change` = 1), or remove it (−1)."""
    mark(classes, marks, leg.worker_class, leg.start_s, change * leg.parts)
    mark(classes, marks, leg.worker_class, leg.end_s, -change * leg.parts)


@kernel
def open_s(job: Row, classes: Table, worker_class: int) -> float:
    """The earliest that the job can have new workers of the class, however much room there is."""
    return float(max(classes[worker_class].open_s, job.gang_ready_s if job.gang_class == worker_class else -INF))


@kernel
def first_room_s(plan: Plan, leg: Row, from_s: float) -> float:
    """The earliest start, from that time on, at which the class has room for the whole of a leg that is not booked."""
    workers, takes_s = plan.classes[leg.worker_class], leg.end_s - leg.start_s
    spare, start_s = workers.capacity * WORKER - leg.parts, from_s
    for index in range(workers.mark_count - 1):
        here, until_s = plan.marks[leg.worker_class, index], plan.marks[leg.worker_class, index + 1].at_s
        if here.at_s >= start_s + takes_s - EPS_S:
            break
        spare -= here.change
        if spare < 0 and until_s > max(here.at_s, start_s) + EPS_S:
            start_s = until_s
    return start_s


@kernel
def _level_for(plan: Plan, leader: int, worker_class: int, price: float, time_value: float) -> int:
    """The power limit with the cheapest epoch, if a second is worth `time_value` on top of the class's price."""
    job, workers = plan.jobs[leader], plan.classes[worker_class]
    best, least = NONE, INF
    for level in range(plan.modes.shape[2]):
        mode = plan.modes[leader, worker_class, level]
        epoch_s = epoch_s_of(job, mode)
        rate = mode.watts * price + mode.rent + (workers.price + workers.surcharge) * mode.parts / WORKER + time_value
        cost = epoch_s * rate if epoch_s < INF else INF
        if cost < least:
            best, least = level, cost
    return best


@kernel
def draw_time_value(context: Row, job: Row) -> float:
    """A random worth of a second to the job: half of the time 0, and else up to more than all its energy."""
    if uniform(context) < 0.5:
        return 0.0
    return float(job.least_cost / max(job.due_s - job.arrival_s, 1.0) * math.exp(8 * uniform(context) - 2))


@kernel
def _offer(plan: Plan, insertion: Row, first: int, worker_class: int, level: int, from_s: float, to_s: float) -> bool:
    """Add a free window to those of its class, which begin at index `first`. Returns whether all epochs fit in it."""
    job = plan.jobs[insertion.job]
    stays = from_s <= insertion.from_s + EPS_S
    if insertion.slot == 0:
        stays = stays and worker_class == job.running_class and not job.must_pause
    else:
        before = plan.legs[insertion.job, insertion.slot - 1]
        stays = stays and worker_class == before.worker_class
        level = before.level if stays else level
    mode = plan.modes[insertion.job, worker_class, level]
    epoch_s, lead_s = epoch_s_of(job, mode), 0.0 if stays else lead_s_of(job, mode, insertion.slot)
    room_s = to_s - from_s - lead_s + EPS_S
    holds_all = room_s >= insertion.epochs * epoch_s
    if not holds_all and (room_s < epoch_s or not insertion.splits or from_s > job.first_due_s):
        return False
    index = insertion.window_count
    if index - first < WINDOWS_PER_CLASS:
        insertion.window_count += 1
    else:
        index = first + 1 + below(plan.context[0], WINDOWS_PER_CLASS - 1)
    window, workers = plan.windows[index], plan.classes[worker_class]
    window.worker_class, window.level, window.stays = worker_class, level, stays
    window.from_s, window.to_s = insertion.from_s if stays else from_s, to_s
    window.epoch_s, window.lead_s, window.handover_s = epoch_s, lead_s, mode.handover_s
    window.watts, window.margin_rate, window.risk_s = mode.watts, mode.margin_rate, mode.risk_s
    window.start_fee = job.leg_fee + mode.fee
    window.fee = 0.0 if stays else window.start_fee
    window.price = workers.price * mode.parts / WORKER
    window.surcharge = workers.surcharge * mode.parts / WORKER + mode.rent
    window.least_rate = least_rate(plan.context[0], window.watts, window.price, window.from_s) + window.surcharge
    return bool(holds_all)


@kernel
def _next_stretch(context: Row, tariff: Table, max_price: float, from_s: float, to_s: float) -> tuple[float, float]:
    """The first span between two times in which the price is at most `max_price`. It is empty if there is none."""
    if max_price == INF:
        return from_s, to_s
    step = step_at(context, tariff, from_s)
    while step < len(tariff) and tariff[step].price > max_price and tariff[step].start_s < to_s:
        step += 1
    if step == len(tariff):
        return to_s, to_s
    from_s = max(from_s, tariff[step].start_s)
    while step < len(tariff) and tariff[step].price <= max_price and tariff[step].start_s < to_s:
        step += 1
    return from_s, to_s if step == len(tariff) else min(to_s, tariff[step].start_s)


@kernel
def list_windows(plan: Plan, insertion: Row, time_value: float, max_price: float) -> None:
    """Find the windows that could take some of the insertion's epochs, with a power limit for each class."""
    context, job = plan.context[0], plan.jobs[insertion.job]
    price = plan.tariff[step_at(context, plan.tariff, insertion.from_s)].price if max_price == INF else max_price
    end_s = insertion.to_s if max_price == INF else min(insertion.to_s, job.first_due_s)
    insertion.window_count = 0
    for worker_class in range(len(plan.classes)):
        workers, first = plan.classes[worker_class], insertion.window_count
        level = _level_for(plan, insertion.job, worker_class, price, time_value)
        if level == NONE or not workers.capacity:
            continue
        spare, index = workers.capacity * WORKER - plan.modes[insertion.job, worker_class, level].parts, 0
        from_s = first_s = insertion.from_s
        if insertion.slot == 0 and (worker_class != job.running_class or job.must_pause):
            from_s = first_s = max(from_s, open_s(job, plan.classes, worker_class))
        elif insertion.slot > 0 and worker_class != plan.legs[insertion.job, insertion.slot - 1].worker_class:
            from_s = first_s = max(from_s, workers.open_s)
        while from_s < end_s:
            # Go on to the next mark that leaves no room for longer than a rounding error.
            to_s = INF
            while index < workers.mark_count and to_s == INF:
                here = plan.marks[worker_class, index]
                spare, index = spare - here.change, index + 1
                if spare < 0 and plan.marks[worker_class, index].at_s > here.at_s + EPS_S:
                    to_s = here.at_s
            holds_all, until_s = False, min(to_s, end_s)
            while from_s < until_s:
                cheap_s, from_s = _next_stretch(context, plan.tariff, max_price, from_s, until_s)
                holds_all = cheap_s < from_s and _offer(plan, insertion, first, worker_class, level, cheap_s, from_s)
            if to_s == INF or (holds_all and to_s > job.first_due_s):
                break
            while spare < 0:
                here = plan.marks[worker_class, index]
                spare, index = spare - here.change, index + 1
            from_s = max(here.at_s, first_s)
