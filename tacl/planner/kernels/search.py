"""The annealer at one temperature, and what its plan asks for now. These are the kernels that Python calls."""

import math

import numpy as np

from tacl.planner.kernels.costs import epoch_s_of, lead_s_of
from tacl.planner.kernels.insertion import fill
from tacl.planner.kernels.jit import entry_point, kernel, uniform
from tacl.planner.kernels.lanes import leader_of, may_toggle
from tacl.planner.kernels.rebuild import rebuild
from tacl.planner.kernels.settle import book_all, book_fixed, gather, lay, open_tracks
from tacl.planner.kernels.shift import leg_of, shift
from tacl.planner.kernels.tables import EPS_S, INF, NONE, Plan, Table


@entry_point
def _settle(plan: Plan) -> float:
    """Make the plan valid at the present time, lay its legs in order and return its cost."""
    context = plan.context[0]
    gather(plan)
    open_tracks(plan)
    book_fixed(plan, False)
    starts_s, nodes = np.empty(context.leg_count), plan.order[: context.leg_count].copy()
    for index in range(context.leg_count):
        starts_s[index] = leg_of(plan.legs, nodes[index]).start_s
    for index, place in enumerate(np.argsort(starts_s, kind="mergesort")):
        plan.order[index] = nodes[place]
        lay(plan, nodes[place])
    cost = context.penalty = 0.0
    for index in range(context.leader_count):
        cost += plan.jobs[plan.leaders[index]].cost
        context.penalty += plan.jobs[plan.leaders[index]].penalty
    return cost


@kernel
def _insert_new(plan: Plan) -> bool:
    """Place every update that has no legs yet, and merge it with the one before if that pays."""
    context, jobs, hole = plan.context[0], plan.jobs, plan.holes[0]
    booked = False
    for index in range(context.leader_count):
        row = plan.leaders[index]
        job = jobs[row]
        if job.leg_count or not job.left:
            continue
        if not booked:
            book_all(plan)
            booked = True
        for workers in plan.classes:
            workers.surcharge = 0.0
        hole.job, hole.slot, hole.epochs = row, 0, job.left
        if fill(plan, hole, 0.0, INF) and may_toggle(context, jobs, row):
            rebuild(plan, 0.0, row)
    return booked


@entry_point
def sweep(plan: Plan, temperature: float, shifts: int, rebuilds: int) -> float:
    """Bring the plan up to date, make so many moves under Metropolis's rule, and return its cost."""
    context = plan.context[0]
    cost = _settle(plan)
    if _insert_new(plan):
        cost = _settle(plan)
    last = plan.classes[len(plan.classes) - 1]
    if shifts and context.leg_count and last.first_track + last.track_count:
        for _ in range(shifts):
            shift(plan, -temperature * math.log(uniform(context)))
        cost = _settle(plan)
    if rebuilds and context.leader_count:
        book_all(plan)
        for _ in range(rebuilds):
            rebuild(plan, -temperature * math.log(uniform(context)), NONE)
        cost = _settle(plan)
    return cost


@entry_point
def list_due(plan: Plan, rows: Table) -> int:
    """Write the leaders that need a start or a resize now to `rows`, and note when the next one will.

    The first of each lane is also given the least slack of those behind it.
    """
    context, count = plan.context[0], 0
    context.wake_s = INF
    for index in range(context.leader_count):
        row = leader_of(plan.jobs, plan.leaders[index])
        job, leg, due_s = plan.jobs[row], plan.legs[row, 0], INF
        plan.jobs[job.lane].slack_s = min(plan.jobs[job.lane].slack_s, job.slack_s)
        if job.held_class != NONE:
            stays = job.leg_count > 0 and leg.stays
            until_epoch = job.boundary_epoch + (leg.epochs if stays else 0)
            if stays and leg.level != job.held_level:
                due_s = context.now_s
            elif until_epoch != job.until_epoch:
                # Plans change, so the worker is told late, but early enough for a run that is ahead of its estimate.
                end_s = job.boundary_s + (min(until_epoch, job.until_epoch) - job.boundary_epoch) * job.epoch_s
                due_s = end_s - 1.5 * job.epoch_s - 2 * context.overhead_s - (0.05 + job.pad) * (end_s - job.seen_s)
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
    """Take a leader's first leg as started now."""
    job, leg = jobs[row], legs[row, 0]
    mode = modes[row, leg.worker_class, leg.level]
    job.until_epoch, job.epoch_s, job.pad = job.epochs_done + leg.epochs, epoch_s_of(job, mode), mode.pad
    job.boundary_epoch = job.epochs_done + 1 if job.movable else job.until_epoch
    job.seen_s, job.switched, job.sealed, job.gather_s = contexts[0].now_s, False, True, -INF
    job.boundary_s = job.seen_s + lead_s_of(job, mode, 0) + (job.boundary_epoch - job.epochs_done) * job.epoch_s
    job.held_class, job.held_level, job.held_parts, leg.stays = leg.worker_class, leg.level, mode.parts, True
    while row != job.last:
        row = jobs[row].after
        jobs[row].sealed = True
