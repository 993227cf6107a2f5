"""A plan gives an update one worker. Each further one that a gang holds is taken up by a stand-in."""

from tacl.domain import NEVER, Penalty
from tacl.planner.changes import Bound, Changes, Job, Running


class StandIns:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def add_to(self, changes: Changes) -> Changes:
        if changes.setting:
            self._counts = {}
        more: dict[str, Job | None] = {}
        for name, job in changes.jobs.items():
            holds = job.holds if job else ()
            for number in range(max(self._counts.pop(name, 0), len(holds))):
                more[f"{name}\0{number}"] = _stand_in(holds[number], changes.now_s) if number < len(holds) else None
            if holds:
                self._counts[name] = len(holds)
        return changes._replace(jobs=changes.jobs | more) if more else changes


def _stand_in(held: Running, now_s: float) -> Job:
    """One epoch, which ends with the gang."""
    bounds, running = (Bound(now_s, NEVER, 0.0, Penalty()),), held._replace(until_epoch=1)
    return Job(
        None,
        bounds,
        (),
        0,
        0,
        1,
        0,
        [held.mode],
        movable=False,
        unknown=False,
        sealed=True,
        waiting=False,
        running=running,
    )
