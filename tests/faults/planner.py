"""A planner that proposes anything at all that might be allowed. It is quick, and bolder than the real one."""

from collections import defaultdict

from faults.kernel import kernel
from tacl.core.domain import NEVER
from tacl.core.events import GuaranteeProposed, ResizeProposed, StartProposed

# An update is started at most this often in this time. A worker with no room ends a borrowed leg at once, and hundreds
# of such starts in a row would take most of a run's time and show nothing new.
BURST, BURST_S = 4, 2.0


class RandomPlanner:
    """Like the real one, it proposes nothing twice unless it has been told of the update again."""

    def __init__(self, *_, **__):
        self._jobs, self._lanes, self._classes, self._unheeded = {}, {}, {}, set()
        self._starts_s, self.wake_s = defaultdict(lambda: [-NEVER] * BURST), NEVER

    def absorb(self, changes):
        self._classes = changes.cluster.classes if changes.cluster else self._classes
        jobs = ({} if changes.cluster else self._jobs) | changes.updates
        self._jobs = {name: job for name, job in jobs.items() if job}
        self._lanes |= changes.lanes
        self._unheeded |= changes.updates.keys()

    def improve(self):
        return False

    def proposals(self, now_s):
        draw, made, self.wake_s = kernel.random, [], NEVER
        for name, job in self._jobs.items():
            lane = self._lanes[job.model] if job.model else (name,)
            if name not in self._unheeded or lane[:1] != (name,):
                continue
            until = draw.choice([job.epochs, draw.randint(job.epochs_done, job.epochs) + 1])
            if job.waiting and job.modes and not (job.search and job.placement):
                merge = () if job.sealed else lane[1 : draw.randint(1, 4)]
                if now_s < (allowed_s := self._starts_s[name][-BURST] + BURST_S):
                    self.wake_s = min(self.wake_s, allowed_s)
                elif start := self._start(name, job, until, merge):
                    self._starts_s[name].append(now_s)
                    made.append(start)
                    self._unheeded.remove(name)
                continue
            self._unheeded.remove(name)
            if job.running and job.movable and draw.random() < 0.1:
                made.append(ResizeProposed(name, until, draw.choice([None, 100.0])))
            elif job.running and job.placement.kind == "opportunistic" and draw.random() < 0.3:
                made.append(GuaranteeProposed(name))
        return made

    def _start(self, name, job, until, merge):
        draw = kernel.random
        for mode in draw.sample(job.modes, len(job.modes)):
            placed = {
                info: {
                    other: each
                    for other, each in self._jobs.items()
                    if each.placement and info.id in each.placement.workers
                }
                for info in self._classes[mode.worker_class].members
            }
            for own in placed.values():
                own.pop(name, None)
            terms = mode.power_limit_w, until, merge
            kind = "borrowed" if job.search else draw.choice(["guaranteed", "guaranteed", "opportunistic"])
            packed = mode.needs.packs and not job.search
            free = [info for info, own in placed.items() if not own]
            for info, own in placed.items():
                placements = [each.placement for each in own.values()]
                may_share = job.width == 1 and job.may_neighbour and all(each.may_host for each in own.values())
                if packed and 0 < len(own) < info.most_legs and self._packs(mode, placements, info):
                    return StartProposed(name, (info.id,), *terms, kind, packed=True)
                if may_share and len(own) == 1 and info.neighbours and not (free or job.placement or merge):
                    return StartProposed(name, (info.id,), None, job.epochs, kind="borrowed")
                # Only borrowed legs are stopped, so that all end some time.
                if own and not job.search and all(placement.kind == "borrowed" for placement in placements):
                    free.append(info)
            if len(free) >= job.width:
                chosen = free[: job.width]
                evict = tuple(other for info in chosen for other in placed[info])
                return StartProposed(name, tuple(info.id for info in chosen), *terms, kind, packed, evict)
        return None

    def _packs(self, mode, placements, info):
        memory_gb = sum(
            needs.memory_gb or 0.0 for needs in (mode.needs, *(placement.needs for placement in placements))
        )
        alike = all(
            placement.packed and placement.needs.packs and placement.power_limit_w == mode.power_limit_w
            for placement in placements
        )
        return alike and memory_gb <= info.hardware.memory_gb
