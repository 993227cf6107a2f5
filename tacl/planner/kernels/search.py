"""The kernels that Python calls: annealing at one temperature, and reading what the plan asks for now."""

import math

from tacl.planner.kernels.arrays import EPS_S, INF, NONE, Plan, Table
from tacl.planner.kernels.costs import epoch_s_of, lead_s_of
from tacl.planner.kernels.insertion import insert
from tacl.planner.kernels.intrinsics import by_reference
from tacl.planner.kernels.jit import entry_point, kernel, uniform
from tacl.planner.kernels.lanes import leader_of, may_toggle
from tacl.planner.kernels.rebuild import rebuild
from tacl.planner.kernels.repair import book_all, book_fixed, list_leaders, open_tracks, schedule_leg
from tacl.planner.kernels.shift import leg_of, shift


@kernel
def _sort_by_start(legs: Table, nodes: Table, spare: Table, count: int) -> None:
    """Sort the first `count` nodes by their legs' starts, and keep ties in order. numba's own sorts allocate."""
    width = 1
    while width < count:
        for low in range(0, count, 2 * width):
            middle, high = min(low + width, count), min(low + 2 * width, count)
            left, right = low, middle
            for place in range(low, high):
                if right == high or (
                    left < middle and leg_of(legs, nodes[left]).start_s <= leg_of(legs, nodes[right]).start_s
                ):
                    spare[place], left = nodes[left], left + 1
                else:
                    spare[place], right = nodes[right], right + 1
        for place in range(count):
            nodes[place] = spare[place]
        width *= 2


@kernel
def _repair(plan: Plan) -> float:
    """Make the plan valid at the present time, and return its cost."""
    context = plan.context[0]
    list_leaders(plan)
    open_tracks(plan)
    book_fixed(plan, False)
    _sort_by_start(plan.legs, plan.order, plan.spare_order, context.leg_count)
    for index in range(context.leg_count):
        schedule_leg(plan, plan.order[index])
    cost = context.penalty = 0.0
    for index in range(context.leader_count):
        cost += plan.jobs[plan.leaders[index]].cost
        context.penalty += plan.jobs[plan.leaders[index]].penalty
    return cost


@entry_point
def sweep(arrays: Plan, temperature: float, shifts: int, rebuilds: int) -> float:
    """Repair the plan, insert new updates, make this many moves at one temperature, and return the plan's cost."""
    plan = by_reference(arrays)
    context, insertion, inserted = plan.context[0], plan.insertions[0], False
    cost = _repair(plan)
    # Insert each update that has no legs yet, and merge it into the one before it if that pays.
    for index in range(context.leader_count):
        row = plan.leaders[index]
        if plan.jobs[row].leg_count or not plan.jobs[row].left:
            continue
        if not inserted:
            book_all(plan)
            inserted = True
        for workers in plan.classes:
            workers.surcharge = 0.0
        insertion.job, insertion.slot, insertion.epochs = row, 0, plan.jobs[row].left
        if insert(plan, insertion, 0.0, INF) and may_toggle(context, plan.jobs, row):
            rebuild(plan, 0.0, row)
    if inserted:
        cost = _repair(plan)
    last = plan.classes[len(plan.classes) - 1]
    if shifts and context.leg_count and last.first_track + last.track_count:
        for _ in range(shifts):
            shift(plan, -temperature * math.log(uniform(context)))
        cost = _repair(plan)
    if rebuilds and context.leader_count:
        book_all(plan)
        for _ in range(rebuilds):
            rebuild(plan, -temperature * math.log(uniform(context)), NONE)
        cost = _repair(plan)
    return cost


@entry_point
def list_due(plan: Plan, rows: Table) -> int:
    """Write the leaders that need a start or a resize now to `rows`, and return their number.

    It also sets `context.wake_s` to when the next one will, and gives each lane's first update the lane's least slack.
    """
    context, count = plan.context[0], 0
    context.wake_s = INF
    for index in range(context.leader_count):
        row = leader_of(plan.jobs, plan.leaders[index])
        job, leg, due_s = plan.jobs[row], plan.legs[row, 0], INF
        plan.jobs[job.lane].slack_s = min(plan.jobs[job.lane].slack_s, job.slack_s)
        if job.running_class != NONE:
            stays = job.leg_count > 0 and leg.stays
            until_epoch = job.boundary_epoch + (leg.epochs if stays else 0)
            if stays and leg.level != job.running_level:
                due_s = context.now_s
            elif until_epoch != job.until_epoch:
                # Plans change, so the worker is told late, but early enough for a run that is ahead of its estimate.
                end_s = job.boundary_s + (min(until_epoch, job.until_epoch) - job.boundary_epoch) * job.epoch_s
                due_s = (
                    end_s - 1.5 * job.epoch_s - 2 * context.overhead_s - (0.05 + job.margin_rate) * (end_s - job.seen_s)
                )
        elif job.leg_count and job.startable and job.before == NONE:
            due_s = leg.start_s
        if due_s <= context.now_s + EPS_S:
            rows[count] = row
            count += 1
        else:
            context.wake_s = min(context.wake_s, due_s)
    return count


@entry_point
def begin(contexts: Table, jobs: Table, modes: Table, legs: Table, row: int) -> None:
    """Record that a leader's first leg starts now."""
    job, leg = jobs[row], legs[row, 0]
    mode = modes[row, leg.worker_class, leg.level]
    job.until_epoch, job.epoch_s, job.margin_rate = (
        job.epochs_done + leg.epochs,
        epoch_s_of(job, mode),
        mode.margin_rate,
    )
    job.boundary_epoch = job.epochs_done + 1 if job.movable else job.until_epoch
    job.seen_s, job.switched, job.sealed, job.gang_ready_s = contexts[0].now_s, False, True, -INF
    job.boundary_s = job.seen_s + lead_s_of(job, mode, 0) + (job.boundary_epoch - job.epochs_done) * job.epoch_s
    job.running_class, job.running_level, job.running_parts, leg.stays = leg.worker_class, leg.level, mode.parts, True
    while row != job.last:
        row = jobs[row].after
        jobs[row].sealed = True
