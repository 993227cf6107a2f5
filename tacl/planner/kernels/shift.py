"""The shift move: reorder legs on and between tracks, and let the legs behind them slide earlier or later.

A leg is named by its node: its leader's row × MAX_LEGS + its slot. Only the legs of even classes are on tracks.
"""

from tacl.planner.kernels.arrays import EPS_S, INF, MAX_LEGS, NONE, WORKER, Plan, Row, Table
from tacl.planner.kernels.costs import epoch_s_of, recount, time_leg
from tacl.planner.kernels.jit import below, kernel, uniform
from tacl.planner.kernels.lanes import earliest_s, latest_s


@kernel
def leg_of(legs: Table, node: int) -> Row:
    return legs[node // MAX_LEGS, node % MAX_LEGS]


@kernel
def _join(legs: Table, track: Row, before: int, after: int) -> None:
    if before == NONE:
        track.first = after
    else:
        leg_of(legs, before).after = after
    if after == NONE:
        track.last = before
    else:
        leg_of(legs, after).before = before


@kernel
def link(legs: Table, tracks: Table, node: int, track: int, before: int) -> None:
    """Put a leg on a track, behind the leg `before` or else first."""
    after = tracks[track].first if before == NONE else leg_of(legs, before).after
    _join(legs, tracks[track], before, node)
    _join(legs, tracks[track], node, after)
    leg_of(legs, node).track, leg_of(legs, node).worker_class = track, tracks[track].worker_class


@kernel
def _move(legs: Table, tracks: Table, node: int, track: int, before: int) -> int:
    """Move a leg behind the leg `before` on a track, and return the leg that it was behind."""
    leg = leg_of(legs, node)
    was_behind = leg.before
    _join(legs, tracks[leg.track], leg.before, leg.after)
    link(legs, tracks, node, track, was_behind if before == node else before)
    return int(was_behind)


@kernel
def _retime(plan: Plan, track: int, moved: int, other_moved: int) -> float:
    """Start each leg of a track as soon as it may. Returns the rise in cost, which is infinite if one cannot fit."""
    context, jobs, legs = plan.context[0], plan.jobs, plan.legs
    free_s, node, rise = plan.tracks[track].open_s, plan.tracks[track].first, 0.0
    while node != NONE:
        leader, slot = node // MAX_LEGS, node % MAX_LEGS
        job, leg = jobs[leader], legs[leader, slot]
        start_s = max(free_s, leg.not_before_s, earliest_s(jobs, legs, leader, slot))
        if start_s != leg.start_s or node in (moved, other_moved):
            undo = plan.undo[context.undo_count]
            context.undo_count += 1
            undo.node, undo.start_s, undo.end_s, undo.margin_s = node, leg.start_s, leg.end_s, leg.margin_s
            undo.cost, undo.job_cost, undo.job_end_s, undo.job_penalty = leg.cost, job.cost, job.end_s, job.penalty
            time_leg(plan, leader, slot, start_s)
            if leg.end_s > latest_s(jobs, legs, leader, slot + 1) + EPS_S:
                return INF
            recount(context, jobs, legs, leader)
            rise += job.cost - undo.job_cost
        free_s, node = leg.end_s, leg.after
    return rise


@kernel
def _undo_times(plan: Plan) -> None:
    for index in range(plan.context[0].undo_count - 1, -1, -1):
        undo = plan.undo[index]
        job, leg = plan.jobs[undo.node // MAX_LEGS], leg_of(plan.legs, undo.node)
        leg.start_s, leg.end_s, leg.cost, leg.margin_s = undo.start_s, undo.end_s, undo.cost, undo.margin_s
        job.cost, job.end_s, job.penalty = undo.job_cost, undo.job_end_s, undo.job_penalty


@kernel
def _draw_level(plan: Plan, node: int, track: int) -> int:
    """A power limit at which the leg can run on the track, if there is one."""
    leader, workers, levels = node // MAX_LEGS, plan.tracks[track], plan.modes.shape[2]
    first = leg_of(plan.legs, node).level
    if levels > 1 and uniform(plan.context[0]) < 0.5:
        first = below(plan.context[0], levels)
    for step in range(levels if workers.open_s < INF else 0):
        level = first - step if step <= first else step
        mode = plan.modes[leader, workers.worker_class, level]
        if mode.parts == WORKER and epoch_s_of(plan.jobs[leader], mode) < INF:
            return int(level)
    return NONE


@kernel
def _draw_track(plan: Plan) -> int:
    last = plan.classes[len(plan.classes) - 1]
    return below(plan.context[0], last.first_track + last.track_count)


@kernel
def _last_before(legs: Table, track: Row, at_s: float) -> int:
    """The last leg of the track that starts before that time."""
    node = track.last
    while node != NONE and leg_of(legs, node).start_s >= at_s:
        node = leg_of(legs, node).before
    return int(node)


@kernel
def shift(plan: Plan, allowance: float) -> None:
    """Make one move, and keep it if the cost rises by at most `allowance`.

    A leg goes to another place. It may push out the leg that is there, to its own old place or to a third.
    """
    context, legs, tracks = plan.context[0], plan.legs, plan.tracks
    node = plan.order[below(context, context.leg_count)]
    job, leg = plan.jobs[node // MAX_LEGS], leg_of(legs, node)
    if leg.track == NONE:
        return
    home, away, takes_s = leg.track, _draw_track(plan), leg.end_s - leg.start_s
    if uniform(context) < 0.5:
        at_s = leg.start_s + takes_s * (4 * uniform(context) - 1.5)
    else:
        at_s = job.ready_s + uniform(context) * (max(job.first_due_s, leg.end_s) + takes_s - job.ready_s)
    there, chance = _last_before(legs, tracks[away], at_s), uniform(context)
    pushed = there if chance < 0.7 and there != node else NONE
    third = _draw_track(plan) if chance < 0.25 and pushed != NONE else home
    level, pushed_level = _draw_level(plan, node, away), 0 if pushed == NONE else _draw_level(plan, pushed, third)
    if level == NONE or pushed_level == NONE:
        return

    other, behind = leg_of(legs, node if pushed == NONE else pushed), NONE
    was_behind = _move(legs, tracks, node, away, there)
    level, leg.level = leg.level, level
    if pushed != NONE:
        target = was_behind
        if third != home:
            target = tracks[third].last if chance < 0.08 else _last_before(legs, tracks[third], other.end_s)
        elif was_behind == pushed:
            target = node
        behind = _move(legs, tracks, pushed, third, target)
        pushed_level, other.level = other.level, pushed_level

    context.undo_count = 0
    rise = _retime(plan, away, node, pushed)
    if home != away and rise < INF:
        rise += _retime(plan, home, node, pushed)
    if third not in (home, away) and rise < INF:
        rise += _retime(plan, third, node, pushed)
    if not rise <= allowance:
        _undo_times(plan)
        if pushed != NONE:
            _move(legs, tracks, pushed, away, behind)
            other.level = pushed_level
        _move(legs, tracks, node, home, was_behind)
        leg.level = level
