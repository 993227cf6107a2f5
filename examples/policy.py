"""A policy of your own. From this folder: tacl simulate --policy policy:decide --compare tacl"""

from tacl_ops.sim.snapshot import Snapshot


def decide(pool: Snapshot) -> None:
    """Earliest bound first, on the thriftiest free worker that meets it, or else on the fastest."""
    for job in sorted(pool.ready(), key=lambda job: job.due_s):
        modes = [mode for mode in pool.modes(job) if pool.free[mode.worker_class]]
        in_time = [mode for mode in modes if pool.now_s + job.epochs * mode.epoch_s <= job.due_s]
        if in_time:
            pool.start(job, min(in_time, key=lambda mode: mode.epoch_s * mode.watts))
        elif modes:
            pool.start(job, min(modes, key=lambda mode: mode.epoch_s))
