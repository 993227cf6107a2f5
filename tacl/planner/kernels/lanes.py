"""A lane is one model's requests. They run in order, and neighbouring ones may merge into a group."""

from tacl.planner.kernels.arrays import INF, NONE, Row, Table
from tacl.planner.kernels.jit import kernel


@kernel
def leader_of(jobs: Table, row: int) -> int:
    while jobs[row].joined:
        row = jobs[row].before
    return row


@kernel
def may_toggle(context: Row, jobs: Table, row: int) -> bool:
    """Whether the plan is free to merge this row with the one before it, or not to."""
    job = jobs[row]
    return bool(context.merging and job.like_before and not job.sealed and not jobs[job.before].sealed)


@kernel
def regroup(context: Row, jobs: Table, leader: int) -> None:
    """Recompute a leader's totals over its group. If it is running, `repair.advance` has set its `ready_s`."""
    job = jobs[leader]
    job.last, job.first_due_s, job.joined_samples = leader, job.due_s, 0.0
    epochs, arrival_s, row = job.epochs, job.arrival_s, job.after
    while row != NONE and jobs[row].joined:
        member = jobs[row]
        job.last, job.first_due_s = row, min(job.first_due_s, member.due_s)
        job.joined_samples += member.samples
        epochs, arrival_s, row = max(epochs, member.epochs), max(arrival_s, member.arrival_s), member.after
    if job.running_class == NONE:
        job.left, job.ready_s = epochs - job.epochs_done, max(arrival_s, context.now_s)
        job.margin_s = context.overhead_s
    else:
        job.left = max(0, epochs - job.boundary_epoch)


@kernel
def earliest_s(jobs: Table, legs: Table, leader: int, slot: int) -> float:
    """The earliest start of a leg: the end of the update's previous leg, or of the model's previous update."""
    job = jobs[leader]
    if slot > 0:
        return float(legs[leader, slot - 1].end_s)
    if job.before == NONE:
        return float(job.ready_s)
    return float(max(job.ready_s, jobs[leader_of(jobs, job.before)].end_s))


@kernel
def latest_s(jobs: Table, legs: Table, leader: int, next_slot: int) -> float:
    """The latest end of a leg: the start of the leg in `next_slot`, or else of the model's next update."""
    job = jobs[leader]
    if next_slot < job.leg_count:
        return float(legs[leader, next_slot].start_s)
    following = jobs[job.last].after
    return INF if following == NONE or not jobs[following].leg_count else float(legs[following, 0].start_s)
