"""Carries the previous plan over to the present: drops what is done, and slides the rest until it is valid."""

from tacl.planner.kernels.arrays import EPS_S, INF, MAX_LEGS, NONE, WORKER, Plan, Row, Table
from tacl.planner.kernels.costs import epoch_s_of, recount, time_leg
from tacl.planner.kernels.intrinsics import copy_row
from tacl.planner.kernels.jit import kernel
from tacl.planner.kernels.lanes import earliest_s, may_toggle, regroup
from tacl.planner.kernels.shift import leg_of, link
from tacl.planner.kernels.windows import book, first_room_s, mark, open_s

# An epoch that ends within this time is taken to be over: it is too late to stop after it.
BOUNDARY_S = 1e-4


@kernel
def advance(context: Row, job: Row) -> None:
    """Estimate which epoch a running update is in, since the planner is not told of every epoch."""
    behind_s = context.now_s + BOUNDARY_S - job.boundary_s
    if behind_s >= 0 and job.boundary_epoch < job.until_epoch:
        epochs = int(min(behind_s / job.epoch_s + 1, job.until_epoch - job.boundary_epoch))
        job.boundary_epoch += epochs
        job.boundary_s += epochs * job.epoch_s
        job.switched = False
    job.ready_s = job.boundary_s
    if job.boundary_s <= context.now_s:  # It has overrun, and is expected to go on for as long again.
        job.ready_s = context.now_s + max(context.now_s - job.boundary_s, context.overhead_s / 4, BOUNDARY_S)
    job.margin_s = context.overhead_s + job.margin_rate * max(0.0, job.ready_s - job.seen_s)


@kernel
def _trim(plan: Plan, leader: int) -> None:
    """Make a leader's legs add up to the epochs that it has left, or drop them if they can no longer run."""
    job, legs = plan.jobs[leader], plan.legs
    surplus, kept = -job.left, 0
    for slot in range(job.leg_count):
        surplus += legs[leader, slot].epochs
    for slot in range(job.leg_count):
        leg = legs[leader, slot]
        done = min(surplus, leg.epochs)
        surplus, leg.epochs = surplus - done, leg.epochs - done
        if leg.epochs:
            mode = plan.modes[leader, leg.worker_class, leg.level]
            if (
                epoch_s_of(job, mode) == INF
                or not plan.classes[leg.worker_class].capacity
                or (kept and not job.movable)
            ):
                kept = 0
                break
            leg.stays = leg.stays and leg.worker_class == job.running_class and not job.must_pause
            leg.parts = mode.parts
            copy_row(leg, legs[leader, kept])
            kept += 1
    job.leg_count = kept


@kernel
def _unmerge(jobs: Table, leader: int) -> None:
    row = leader
    while row != jobs[leader].last:
        row = jobs[row].after
        jobs[row].joined = False


@kernel
def list_leaders(plan: Plan) -> None:
    """List the leaders, lane by lane, and drop the legs that they can no longer use."""
    context, jobs = plan.context[0], plan.jobs
    context.leader_count = 0
    for head in range(len(jobs)):
        if not jobs[head].used or jobs[head].before != NONE:
            continue
        row, rank = head, 0
        while row != NONE:
            job = jobs[row]
            job.joined = job.joined and row != head and (job.sealed or may_toggle(context, jobs, row))
            job.lane, job.rank, job.cost, job.penalty = head, rank, 0.0, 0.0
            row, rank = job.after, rank + 1
        row, planned = head, True
        while row != NONE:
            job = jobs[row]
            if job.joined or not planned:
                job.leg_count = 0
            if not job.joined:
                if job.running_class != NONE:
                    advance(context, job)
                regroup(context, jobs, row)
                _trim(plan, row)
                if not job.leg_count and not job.sealed and job.last != row:  # The merge may be what does not fit.
                    _unmerge(jobs, row)
                    regroup(context, jobs, row)
                planned = planned and (job.leg_count > 0 or job.left == 0)
                job.slack_s = INF
                job.end_s = INF if job.left else job.ready_s
                plan.leaders[context.leader_count] = row
                context.leader_count += 1
            row = job.after


@kernel
def _find_uneven(plan: Plan) -> None:
    context, classes = plan.context[0], plan.classes
    for workers in classes:
        workers.uneven = workers.open_s > context.now_s
    for departure in plan.departures:
        classes[departure.worker_class].uneven = True
    for index in range(context.leader_count):
        leader = plan.leaders[index]
        job = plan.jobs[leader]
        if job.running_class != NONE and job.running_parts != WORKER:
            classes[job.running_class].uneven = True
        if job.gang_ready_s > context.now_s:
            classes[job.gang_class].uneven = True
        for slot in range(job.leg_count):
            if plan.legs[leader, slot].parts != WORKER:
                classes[plan.legs[leader, slot].worker_class].uneven = True


@kernel
def open_tracks(plan: Plan) -> None:
    """Give each running update a track up to the end of the leg that it is in, and list all other legs."""
    context, jobs, classes, tracks = plan.context[0], plan.jobs, plan.classes, plan.tracks
    _find_uneven(plan)
    for workers in classes:
        workers.track_count = 0
    for index in range(context.leader_count):
        if jobs[plan.leaders[index]].running_class != NONE:
            classes[jobs[plan.leaders[index]].running_class].track_count += 1
    count = 0
    for worker_class in range(len(classes)):
        workers = classes[worker_class]
        workers.first_track = count
        count += 0 if workers.uneven else max(workers.track_count, workers.capacity)
        for index in range(workers.first_track, count):
            track = tracks[index]
            track.worker_class, track.first, track.last = worker_class, NONE, NONE
            # After the cluster shrank, a shard may run more legs than it has workers. Nothing may follow those legs.
            track.open_s = track.free_s = context.now_s if index - workers.first_track < workers.capacity else INF
        workers.track_count = 0
    context.leg_count = 0
    for index in range(context.leader_count):
        leader = plan.leaders[index]
        job, first = jobs[leader], plan.legs[leader, 0]
        stays = job.leg_count > 0 and first.stays
        if stays:
            time_leg(plan, leader, 0, job.ready_s)
        if job.running_class != NONE and not classes[job.running_class].uneven:
            workers = classes[job.running_class]
            track = tracks[workers.first_track + workers.track_count]
            workers.track_count += 1
            track.open_s = track.free_s = max(track.open_s, first.end_s if stays else job.ready_s)
        if job.leg_count == (1 if stays else 0) and (stays or not job.left):
            recount(context, jobs, plan.legs, leader)
        for slot in range(1 if stays else 0, job.leg_count):
            plan.order[context.leg_count] = leader * MAX_LEGS + slot
            context.leg_count += 1
    for workers in classes:
        workers.track_count = 0 if workers.uneven else max(workers.track_count, workers.capacity)


@kernel
def _first_start_s(plan: Plan, node: int, from_s: float) -> float:
    leg = leg_of(plan.legs, node)
    workers = plan.classes[leg.worker_class]
    if workers.uneven:
        leader = node // MAX_LEGS
        from_s = max(from_s, open_s(plan.jobs[leader], plan.classes, leg.worker_class))
        time_leg(plan, leader, node % MAX_LEGS, from_s)
        return first_room_s(plan, leg, from_s)
    free_s = INF
    for index in range(workers.first_track, workers.first_track + workers.capacity):
        free_s = min(free_s, plan.tracks[index].free_s)
    return max(free_s, from_s)


@kernel
def schedule_leg(plan: Plan, node: int) -> None:
    """Put a leg where its class has room, as early as it may start unless its planned start is cheaper.

    Legs must come in the order of their planned starts. Then none is delayed unless the facts have changed.
    """
    context, jobs, legs, tracks = plan.context[0], plan.jobs, plan.legs, plan.tracks
    leader, slot, leg = node // MAX_LEGS, node % MAX_LEGS, leg_of(legs, node)
    job, workers, planned_s = jobs[leader], plan.classes[leg.worker_class], leg.start_s
    start_s = _first_start_s(plan, node, earliest_s(jobs, legs, leader, slot))
    if planned_s > start_s + EPS_S and workers.uneven:
        planned_s = _first_start_s(plan, node, planned_s)
    time_leg(plan, leader, slot, start_s)
    recount(context, jobs, legs, leader)
    leg.not_before_s = -INF
    if planned_s > start_s + EPS_S:
        early_cost = job.cost
        time_leg(plan, leader, slot, planned_s)
        recount(context, jobs, legs, leader)
        if job.cost < early_cost - 1e-9 * job.least_cost:
            leg.not_before_s = planned_s
        else:
            time_leg(plan, leader, slot, start_s)
            recount(context, jobs, legs, leader)
    if workers.uneven:
        leg.track = NONE
        book(plan.classes, plan.marks, leg, 1)
        return
    chosen, free_s = NONE, -INF
    for index in range(workers.first_track, workers.first_track + workers.capacity):
        if free_s < tracks[index].free_s <= leg.start_s:
            chosen, free_s = index, tracks[index].free_s
    link(legs, tracks, node, chosen, tracks[chosen].last)
    tracks[chosen].free_s = leg.end_s


@kernel
def book_fixed(plan: Plan, every_class: bool) -> None:
    """Rebuild the marks of the uneven classes, or of every class, from the running legs and departing workers."""
    context, classes = plan.context[0], plan.classes
    for workers in classes:
        workers.mark_count = 0
    for departure in plan.departures:
        mark(classes, plan.marks, departure.worker_class, departure.at_s, departure.gone * WORKER)
    for index in range(context.leader_count):
        leader = plan.leaders[index]
        job = plan.jobs[leader]
        if job.running_class != NONE and (every_class or classes[job.running_class].uneven):
            mark(classes, plan.marks, job.running_class, context.now_s, job.running_parts)
            mark(classes, plan.marks, job.running_class, job.ready_s, -job.running_parts)
            if job.leg_count and plan.legs[leader, 0].stays:
                book(classes, plan.marks, plan.legs[leader, 0], 1)


@kernel
def book_all(plan: Plan) -> None:
    """Rebuild every class's marks from all its legs."""
    book_fixed(plan, True)
    for index in range(plan.context[0].leg_count):
        book(plan.classes, plan.marks, leg_of(plan.legs, plan.order[index]), 1)
