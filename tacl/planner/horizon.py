"""Which updates are planned at all. In a long backlog only the most urgent are, and the rest wait their turn."""

from heapq import heappop, heappush
from itertools import takewhile

from tacl.core.domain import NEVER
from tacl.planner.changes import Changes, Job
from tacl.planner.terms import PATIENCE_S

# So many updates may wait in the plan: a number, and more for each worker that could run them.
WAITING, WAITING_PER_WORKER = 256, 4
# Updates this brief are not worth a search, so just enough are planned to keep the workers busy.
BRIEF_S = 0.5
# A model's requests beyond these are planned, and merged, once they have moved up.
LANE_LENGTH = 256

# The classes that an update can use, and whether it is brief.
Kind = tuple[frozenset[str], bool]


def is_brief(job: Job) -> bool:
    return job.unknown or job.fastest_s < BRIEF_S


class Queue:
    """Updates of one kind that are free to start, by when they must."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.planned: dict[str, float] = {}
        self.parked: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []

    def park(self, name: str, urgency_s: float) -> None:
        if self.parked.get(name) != urgency_s:
            self.parked[name] = urgency_s
            heappush(self._heap, (urgency_s, name))

    def exchange(self) -> tuple[list[str], list[str]]:
        """Plan the most urgent, in place of less urgent ones if there is no room. Returns who came and who went."""
        came, went = [], []
        while self._heap:
            urgency_s, name = self._heap[0]
            if self.parked.get(name) != urgency_s:
                heappop(self._heap)
                continue
            if len(self.planned) >= self.room:
                last = max(self.planned, key=self.planned.__getitem__)
                if self.planned[last] <= urgency_s:
                    break
                self.park(last, self.planned.pop(last))
                went.append(last)
            self.planned[name] = self.parked.pop(name)
            came.append(name)
        return came, went


class Horizon:
    """Kinds queue apart, so that a backlog for some classes leaves no other idle."""

    def __init__(self) -> None:
        self._workers: dict[str, int] = {}
        self._jobs: dict[str, Job] = {}
        self._lanes: dict[str, tuple[str, ...]] = {}
        self._inside: set[str] = set()
        self._queues: dict[Kind, Queue] = {}
        self._queue_of: dict[str, Queue] = {}

    def narrow(self, changes: Changes) -> Changes:
        """The changes to what lies within the horizon. An update that drops out of it seems to have ended."""
        news, jobs, models = changes.jobs, dict[str, Job | None](), dict.fromkeys(changes.lanes)
        if changes.setting:
            news, self._workers = dict.fromkeys(self._jobs) | news, changes.setting.workers
            self._lanes, self._queues, self._queue_of = {}, {}, {}
        self._lanes |= changes.lanes
        for name, job in news.items():
            self.dequeue(name)
            if job is None:
                self._jobs.pop(name, None)
                self._inside.discard(name)
            else:
                self._jobs[name] = job
                if job.model is None or self._lanes[job.model][0] == name:
                    self._enqueue(name, job)
            if job is None or name in self._inside:
                jobs[name] = job
        for queue in self._queues.values():
            came, went = queue.exchange()
            for name in went:
                model = self._jobs[name].model
                for each in (name,) if model is None else self._lanes[model]:
                    self._inside.discard(each)
                    jobs[each] = None
            for name in came:
                self._inside.add(name)
                job = jobs[name] = self._jobs[name]
                if job.model is not None:
                    models[job.model] = None
        lanes = {model: self._admit_lane(model, jobs) for model in models}
        return changes._replace(jobs=jobs, lanes=lanes)

    def dequeue(self, name: str) -> None:
        """It waits no longer."""
        if queue := self._queue_of.pop(name, None):
            queue.planned.pop(name, None)
            queue.parked.pop(name, None)

    def _enqueue(self, name: str, job: Job) -> None:
        if not job.waiting or job.epochs_done or job.seat:
            self._inside.add(name)
            return
        classes, brief = kind = frozenset(mode.worker_class for mode in job.modes), is_brief(job)
        if kind not in self._queues:
            workers = sum(self._workers[each] for each in classes)
            self._queues[kind] = Queue(1 + workers if brief else WAITING + WAITING_PER_WORKER * workers)
        queue = self._queue_of[name] = self._queues[kind]
        arrival_s, due_s = job.bounds[0][:2]
        urgency_s = arrival_s if job.unknown else (arrival_s + PATIENCE_S if due_s == NEVER else due_s) - job.fastest_s
        if name in self._inside:
            queue.planned[name] = urgency_s
        else:
            queue.park(name, urgency_s)

    def _admit_lane(self, model: str, jobs: dict[str, Job | None]) -> tuple[str, ...]:
        """Let a planned update's followers in, and return the part of the lane that is planned."""
        lane = self._lanes[model]
        if lane[0] not in self._inside:
            jobs |= dict.fromkeys(self._inside.intersection(lane))
            self._inside.difference_update(lane)
            return ()
        names = [*lane[:LANE_LENGTH], *takewhile(self._inside.__contains__, lane[LANE_LENGTH:])]
        jobs |= {name: self._jobs[name] for name in names if name in self._jobs and name not in self._inside}
        self._inside.update(name for name in names if name in self._jobs)
        return tuple(names)
