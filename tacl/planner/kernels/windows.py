"""Each class's use over time, as sorted marks at which it changes, and the windows in which it has room for a leg."""

import math

from tacl.planner.kernels.costs import epoch_s_of, lead_s_of, step_at
from tacl.planner.kernels.jit import below, kernel, uniform
from tacl.planner.kernels.tables import EPS_S, INF, NONE, WINDOWS_PER_CLASS, WORKER, Plan, Row, Table


@kernel
def mark(classes: Table, marks: Table, worker_class: int, at_s: float, change: int) -> None:
    """Add `change` to the use from `at_s` on. Marks at one time add up, and vanish when they cancel."""
    count = classes[worker_class].mark_count
    place, high = 0, count
    while place < high:
        middle = (place + high) // 2
        if marks[worker_class, middle].at_s < at_s:
            place = middle + 1
        else:
            high = middle
    here = marks[worker_class, place]
    if place == count or here.at_s != at_s:
        for index in range(count, place, -1):
            marks[worker_class, index] = marks[worker_class, index - 1]
        here.at_s, here.change = at_s, change
        classes[worker_class].mark_count += 1
    elif here.change + change:
        here.change += change
    else:
        for index in range(place, count - 1):
            marks[worker_class, index] = marks[worker_class, index + 1]
        classes[worker_class].mark_count -= 1


@kernel
def book(classes: Table, marks: Table, leg: Row, change: int) -> None:
    """Take the leg's parts for its time (+1), or give it back (−1)."""
    mark(classes, marks, leg.worker_class, leg.start_s, change * leg.parts)
    mark(classes, marks, leg.worker_class, leg.end_s, -change * leg.parts)


@kernel
def open_s(job: Row, classes: Table, worker_class: int) -> float:
    """The earliest that the job can have new workers of the class, however much room there is."""
    return float(max(classes[worker_class].open_s, job.gather_s if job.gather_class == worker_class else -INF))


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
def _level_for(plan: Plan, leader: int, worker_class: int, price: float, hurry: float) -> int:
    """The power limit with the cheapest epoch, if a second is worth `hurry` on top of the class's price."""
    job, workers = plan.jobs[leader], plan.classes[worker_class]
    best, least = NONE, INF
    for level in range(plan.modes.shape[2]):
        mode = plan.modes[leader, worker_class, level]
        epoch_s = epoch_s_of(job, mode)
        rate = mode.watts * price + mode.rent + (workers.price + workers.surcharge) * mode.parts / WORKER + hurry
        cost = epoch_s * rate if epoch_s < INF else INF
        if cost < least:
            best, least = level, cost
    return best


@kernel
def draw_hurry(context: Row, job: Row) -> float:
    """What a second might be worth to the job: often nothing, and else anything up to more than all its energy."""
    if uniform(context) < 0.5:
        return 0.0
    return float(job.worth / max(job.due_s - job.arrival_s, 1.0) * math.exp(8 * uniform(context) - 2))


@kernel
def _offer(plan: Plan, hole: Row, first: int, worker_class: int, level: int, from_s: float, to_s: float) -> bool:
    """List one free window of a class whose windows begin at index `first`. Says whether it holds all the epochs."""
    job = plan.jobs[hole.job]
    stays = from_s <= hole.from_s + EPS_S
    if hole.slot == 0:
        stays = stays and worker_class == job.held_class and not job.must_pause
    else:
        before = plan.legs[hole.job, hole.slot - 1]
        stays = stays and worker_class == before.worker_class
        level = before.level if stays else level
    mode = plan.modes[hole.job, worker_class, level]
    epoch_s, lead_s = epoch_s_of(job, mode), 0.0 if stays else lead_s_of(job, mode, hole.slot)
    room_s = to_s - from_s - lead_s + EPS_S
    holds_all = room_s >= hole.epochs * epoch_s
    if not holds_all and (room_s < epoch_s or not hole.splits or from_s > job.first_due_s):
        return False
    index = hole.window_count
    if index - first < WINDOWS_PER_CLASS:
        hole.window_count += 1
    else:
        index = first + 1 + below(plan.context[0], WINDOWS_PER_CLASS - 1)
    window, workers = plan.windows[index], plan.classes[worker_class]
    window.worker_class, window.level, window.stays = worker_class, level, stays
    window.from_s, window.to_s = hole.from_s if stays else from_s, to_s
    window.epoch_s, window.lead_s, window.handover_s = epoch_s, lead_s, mode.handover_s
    window.watts, window.pad, window.risk_s = mode.watts, mode.pad, mode.risk_s
    window.start_fee = job.leg_fee + mode.fee
    window.fee = 0.0 if stays else window.start_fee
    window.price = workers.price * mode.parts / WORKER
    window.surcharge = workers.surcharge * mode.parts / WORKER + mode.rent
    return bool(holds_all)


@kernel
def _next_stretch(context: Row, tariff: Table, ceiling: float, from_s: float, to_s: float) -> tuple[float, float]:
    """The first stretch between two times in which the price is at most `ceiling`. It is empty if there is none."""
    if ceiling == INF:
        return from_s, to_s
    step = step_at(context, tariff, from_s)
    while step < len(tariff) and tariff[step].price > ceiling and tariff[step].start_s < to_s:
        step += 1
    if step == len(tariff):
        return to_s, to_s
    from_s = max(from_s, tariff[step].start_s)
    while step < len(tariff) and tariff[step].price <= ceiling and tariff[step].start_s < to_s:
        step += 1
    return from_s, to_s if step == len(tariff) else min(to_s, tariff[step].start_s)


@kernel
def list_windows(plan: Plan, hole: Row, hurry: float, ceiling: float) -> None:
    """Find the windows that could take some of the hole's epochs, with a power limit for each class."""
    context, job = plan.context[0], plan.jobs[hole.job]
    price = plan.tariff[step_at(context, plan.tariff, hole.from_s)].price if ceiling == INF else ceiling
    end_s = hole.to_s if ceiling == INF else min(hole.to_s, job.first_due_s)
    hole.window_count = 0
    for worker_class in range(len(plan.classes)):
        workers, first = plan.classes[worker_class], hole.window_count
        level = _level_for(plan, hole.job, worker_class, price, hurry)
        if level == NONE or not workers.capacity:
            continue
        spare, index = workers.capacity * WORKER - plan.modes[hole.job, worker_class, level].parts, 0
        from_s = first_s = hole.from_s
        if hole.slot == 0 and (worker_class != job.held_class or job.must_pause):
            from_s = first_s = max(from_s, open_s(job, plan.classes, worker_class))
        elif hole.slot > 0 and worker_class != plan.legs[hole.job, hole.slot - 1].worker_class:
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
                cheap_s, from_s = _next_stretch(context, plan.tariff, ceiling, from_s, until_s)
                holds_all = cheap_s < from_s and _offer(plan, hole, first, worker_class, level, cheap_s, from_s)
            if to_s == INF or (holds_all and to_s > job.first_due_s):
                break
            while spare < 0:
                here = plan.marks[worker_class, index]
                spare, index = spare - here.change, index + 1
            from_s = max(here.at_s, first_s)
