"""The policies that tacl is compared with. Each runs an update whole, at the highest power limit."""

from collections.abc import Callable
from statistics import fmean

from tacl.core.domain import NEVER
from tacl.estimates.modes import Mode
from tacl_ops.simulator.snapshot import Job, Snapshot


def random(pool: Snapshot) -> None:
    _first_come(pool, lambda modes: _any_worker(pool, modes))


def fastest(pool: Snapshot) -> None:
    _first_come(pool, lambda modes: min(modes, key=lambda mode: mode.epoch_s))


def thriftiest(pool: Snapshot) -> None:
    _first_come(pool, lambda modes: min(modes, key=lambda mode: mode.epoch_s * mode.watts))


def deferrable(pool: Snapshot) -> None:
    """Hold and merge a model's requests until their summed, weighted waiting time equals a run's fixed time."""
    for job in pool.ready():
        if not any(pool.free.values()):
            return
        group = [job, *pool.behind(job)]
        if job.model and (start_s := _start_s(pool, group)) > pool.now_s:
            pool.wake_at(start_s)
            continue
        while not (modes := pool.modes(job, sum(each.samples for each in group))):
            group.pop()  # Together they would fit no worker's memory.
        if modes := _free_and_uncapped(pool, modes):
            pool.start(job, _any_worker(pool, modes), merge=len(group) - 1)


def _start_s(pool: Snapshot, group: list[Job]) -> float:
    fixed_s = max(job.epochs for job in group) * fmean(mode.epoch_s for mode in pool.modes(group[0], 0.0))
    weight = sum(job.weight for job in group)
    return (fixed_s + sum(job.weight * job.arrival_s for job in group)) / weight if weight and fixed_s else 0.0


def _first_come(pool: Snapshot, choose: Callable[[list[Mode]], Mode]) -> None:
    for job in pool.ready():
        if not any(pool.free.values()):
            return
        if modes := _free_and_uncapped(pool, pool.modes(job)):
            pool.start(job, choose(modes))


def _free_and_uncapped(pool: Snapshot, modes: list[Mode]) -> list[Mode]:
    rising = sorted(modes, key=lambda mode: mode.power_limit_w or NEVER)
    return list({mode.worker_class: mode for mode in rising if pool.free[mode.worker_class]}.values())


def _any_worker(pool: Snapshot, modes: list[Mode]) -> Mode:
    return pool.rng.choices(modes, [pool.free[mode.worker_class] for mode in modes])[0]
