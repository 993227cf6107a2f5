"""A planner that proposes anything at all that might be allowed. It is quick, and bolder than the real one."""

from faults.kernel import kernel
from tacl.core.domain import NEVER
from tacl.core.events import LoanProposed, ResizeProposed, StartProposed


class RandomPlanner:
    """Like the real one, it proposes nothing twice unless it has been told of the update again."""

    wake_s = NEVER

    def __init__(self, *_, **__):
        self._jobs, self._lanes, self._idle, self._asked = {}, {}, {}, set()

    def absorb(self, changes):
        self._jobs = ({} if changes.setting else self._jobs) | changes.jobs
        self._lanes |= changes.lanes
        self._idle, self._lenders = dict(changes.idle), changes.lenders
        self._asked -= changes.jobs.keys()

    def improve(self):
        return False

    def proposals(self, now_s):
        draw, made = kernel.random, []
        for name, job in list(self._jobs.items()):
            lane = self._lanes[job.model] if job and job.model else (name,)
            modes = [mode for mode in job.modes if self._idle.get(mode.worker_class)] if job else []
            if job and job.waiting and not (modes and lane[:1] == (name,)):
                lending = [mode for mode in job.modes if mode.worker_class in self._lenders]
                if lending and job.may_borrow and name not in self._asked:
                    self._asked.add(name)
                    start = StartProposed(name, *draw.choice(lending)[:2], job.epochs)
                    made.append(LoanProposed(start, now_s + 1000, urgent=draw.random() < 0.3))
                continue
            del self._jobs[name]
            until = draw.choice([job.epochs, draw.randint(job.epochs_done, job.epochs) + 1]) if job else 0
            if job and job.waiting:
                mode, merge = draw.choice(modes), () if job.sealed else lane[1 : draw.randint(1, 4)]
                self._idle[mode.worker_class] -= 1
                made.append(StartProposed(name, mode.worker_class, mode.power_limit_w, until, merge))
            elif job and job.running and job.movable and draw.random() < 0.1:
                made.append(ResizeProposed(name, until, draw.choice([None, 100.0])))
        return made
