"""A plan gives an update one worker. Each further one of a gang is planned for a stand-in, known to the plan alone."""

from tacl.planner.changes import Changes, Job

_MARK = "\0"


class StandIns:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def is_one(self, name: str) -> bool:
        return bool(self._counts) and name.rpartition(_MARK)[0] in self._counts

    def add_to(self, changes: Changes) -> Changes:
        if changes.setting:
            self._counts = {}
        more: dict[str, Job | None] = {}
        for name, job in changes.jobs.items():
            own = job.stand_ins if job else ()
            for number in range(max(self._counts.pop(name, 0), len(own))):
                more[f"{name}{_MARK}{number}"] = own[number] if number < len(own) else None
            if own:
                self._counts[name] = len(own)
        return changes._replace(jobs=changes.jobs | more) if more else changes
