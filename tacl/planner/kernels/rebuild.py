"""The ruin-and-recreate move: take a few updates that meet in time out of the plan, and insert them again."""

from tacl.planner.kernels.arrays import EPS_S, INF, MAX_LEGS, MAX_TAKEN, NONE, Plan, Row
from tacl.planner.kernels.costs import lead_s_of, step_at, time_leg
from tacl.planner.kernels.insertion import insert
from tacl.planner.kernels.intrinsics import copy_row
from tacl.planner.kernels.jit import below, kernel, uniform
from tacl.planner.kernels.lanes import leader_of, may_toggle, regroup
from tacl.planner.kernels.windows import book, draw_time_value

# The part of an update that a move takes out: all of it, or what lies after or before some time.
ALL, AFTER, BEFORE = 0, 1, 2
# After this many draws for an update that runs at the move's time, any update will do.
DRAWS = 24


@kernel
def _draw_leader(plan: Plan) -> int:
    return leader_of(plan.jobs, plan.leaders[below(plan.context[0], plan.context[0].leader_count)])


@kernel
def _draw_seed(plan: Plan) -> int:
    """The update that a move is built around: any, but more often the newest or a late one."""
    context = plan.context[0]
    if context.focus != NONE and uniform(context) < 0.2:
        return leader_of(plan.jobs, context.focus)
    seed = _draw_leader(plan)
    for _ in range(4 if context.penalty > 0 else 0):
        other = _draw_leader(plan)
        if plan.jobs[other].penalty > 0:
            return other
    return seed


@kernel
def _take(plan: Plan, count: int, row: int) -> int:
    """Add a row to the move, and save it for undoing. Returns the move's number of rows."""
    for index in range(count):
        if plan.insertions[index].job == row:
            return count
    plan.insertions[count].job = row
    copy_row(plan.jobs[row], plan.saved_jobs[count])
    for slot in range(plan.jobs[row].leg_count):
        copy_row(plan.legs[row, slot], plan.saved_legs[count, slot])
    return count + 1


@kernel
def _take_neighbours(plan: Plan, count: int, wanted: int, at_s: float) -> int:
    """Add updates that run at `at_s`, or that follow the last one taken in its lane, until the move has `wanted`."""
    context, jobs = plan.context[0], plan.jobs
    for draw in range(DRAWS * (wanted - count)):
        following = jobs[jobs[leader_of(jobs, plan.insertions[count - 1].job)].last].after
        if following != NONE and jobs[following].leg_count and uniform(context) < 0.5:
            count = _take(plan, count, following)
        else:
            other = _draw_leader(plan)
            for slot in range(jobs[other].leg_count):
                leg = plan.legs[other, slot]
                if leg.start_s - EPS_S <= at_s <= leg.end_s + EPS_S or draw % DRAWS == DRAWS - 1:
                    count = _take(plan, count, other)
                    break
        if count == wanted:
            break
    return count


@kernel
def _ruin(plan: Plan, insertion: Row, part: int, at_s: float) -> None:
    """Take out all of an update's legs, those that begin before a time, or its epochs after that time."""
    job, legs, leader = plan.jobs[insertion.job], plan.legs, insertion.job
    kept, insertion.epochs = 0, job.left
    for slot in range(job.leg_count):
        leg = legs[leader, slot]
        if (part == BEFORE and slot > 0 and leg.start_s >= at_s) or (
            part == AFTER and slot < job.leg_count - 1 and leg.end_s <= at_s + EPS_S
        ):
            copy_row(leg, legs[leader, kept])
            kept, insertion.epochs = kept + 1, insertion.epochs - leg.epochs
            continue
        book(plan.classes, plan.marks, leg, -1)
        if part == AFTER and job.movable and leg.start_s < at_s and kept < MAX_LEGS - 1:
            mode = plan.modes[leader, leg.worker_class, leg.level]
            begun_s = leg.start_s + (0.0 if leg.stays else lead_s_of(job, mode, slot))
            leg.epochs = min(leg.epochs - 1, int(leg.epochs * (at_s - begun_s) / max(leg.end_s - begun_s, EPS_S)))
            if leg.epochs > 0:
                time_leg(plan, leader, slot, leg.start_s)
                book(plan.classes, plan.marks, leg, 1)
                kept, insertion.epochs = kept + 1, insertion.epochs - leg.epochs
    job.leg_count, job.end_s, insertion.slot = kept, INF, 0 if part == BEFORE else kept


@kernel
def _draw_max_price(plan: Plan, job: Row) -> float:
    """A random cap on the energy price, drawn from the prices before the update's bound. Half of the time, none."""
    context, max_price = plan.context[0], INF
    if len(plan.tariff) > 1 and job.first_due_s > job.ready_s and uniform(context) < 0.5:
        for _ in range(1 + below(context, 6)):
            at_s = job.ready_s + uniform(context) * (job.first_due_s - job.ready_s)
            max_price = min(max_price, plan.tariff[step_at(context, plan.tariff, at_s)].price)
    return max_price


@kernel
def _next_insertion(plan: Plan, count: int) -> int:
    """A random one of the insertions still to make, but never one before an earlier update of its model."""
    chosen, highest = NONE, 0.0
    for index in range(count):
        chance = uniform(plan.context[0])
        if plan.insertions[index].epochs and chance > highest:
            chosen, highest = index, chance
    for index in range(count if chosen != NONE else 0):
        one, other = plan.jobs[plan.insertions[index].job], plan.jobs[plan.insertions[chosen].job]
        if plan.insertions[index].epochs and one.lane == other.lane and one.rank < other.rank:
            chosen = index
    return chosen


@kernel
def _restore(plan: Plan, count: int) -> None:
    for index in range(count):
        row = plan.insertions[index].job
        for slot in range(plan.jobs[row].leg_count):
            book(plan.classes, plan.marks, plan.legs[row, slot], -1)
        copy_row(plan.saved_jobs[index], plan.jobs[row])
        for slot in range(plan.jobs[row].leg_count):
            copy_row(plan.saved_legs[index, slot], plan.legs[row, slot])
            book(plan.classes, plan.marks, plan.legs[row, slot], 1)


@kernel
def _draw_toggle(plan: Plan, leader: int) -> int:
    """A row to merge or split off: the leader, a row of its group, or the row after the group."""
    context, jobs = plan.context[0], plan.jobs
    row, newest = leader, jobs[jobs[leader].last]
    for _ in range(below(context, newest.rank - jobs[leader].rank + (1 if newest.after == NONE else 2))):
        row = jobs[row].after
    return row if may_toggle(context, jobs, row) else NONE


@kernel
def rebuild(plan: Plan, allowance: float, joiner: int) -> None:
    """Make one move, and keep it if the cost rises by at most `allowance`.

    With a `joiner`, the move is just to merge that row into the update before it.
    """
    context, jobs = plan.context[0], plan.jobs
    seed, toggled = joiner, joiner
    if joiner == NONE:
        seed = _draw_seed(plan)
        toggled = _draw_toggle(plan, seed) if uniform(context) < 0.3 else NONE
    job = jobs[seed]
    if not job.leg_count:
        return
    leg, chance = plan.legs[seed, below(context, job.leg_count)], uniform(context)
    at_s = job.ready_s + uniform(context) * (max(job.end_s, job.first_due_s) - job.ready_s)
    at_s = leg.start_s if chance < 0.3 else leg.end_s if chance < 0.5 else at_s
    if toggled == NONE:
        count, chance = _take(plan, 0, seed), uniform(context)
        part = ALL if chance < 0.6 else AFTER if chance < 0.85 else BEFORE
    else:
        count, part = _take(plan, _take(plan, 0, leader_of(jobs, jobs[toggled].before)), toggled), ALL
        if not jobs[toggled].joined and not jobs[toggled].leg_count:
            return
    if joiner == NONE:
        wanted = min(count + int(4 * uniform(context) ** 1.2 + 0.85), MAX_TAKEN, max(count, context.leader_count))
        count = _take_neighbours(plan, count, wanted, at_s)

    for index in range(count):
        allowance += jobs[plan.insertions[index].job].cost
        jobs[plan.insertions[index].job].cost = jobs[plan.insertions[index].job].penalty = 0.0
        _ruin(plan, plan.insertions[index], part, at_s)
    if toggled != NONE:
        jobs[toggled].joined = not jobs[toggled].joined
        for index in range(2):
            insertion = plan.insertions[index]
            regroup(context, jobs, insertion.job)
            insertion.epochs = 0 if jobs[insertion.job].joined else jobs[insertion.job].left

    # Random class prices keep the first update from taking all that the others need.
    rate = job.least_cost / max(job.due_s - job.arrival_s, 1.0) * uniform(context) if uniform(context) < 0.5 else 0.0
    for placed in range(count):
        index = _next_insertion(plan, count)
        if index == NONE:
            break
        for workers in plan.classes:
            workers.surcharge = rate * uniform(context) if placed < count - 1 else 0.0
        insertion = plan.insertions[index]
        if not insert(
            plan, insertion, draw_time_value(context, jobs[insertion.job]), _draw_max_price(plan, jobs[insertion.job])
        ):
            allowance = -INF
            break
        allowance, insertion.epochs = allowance - jobs[insertion.job].cost, 0
    if not allowance >= 0:
        _restore(plan, count)
