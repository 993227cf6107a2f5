"""Which updates are planned at all. In a long backlog only the most urgent are, and the rest are queued."""

from heapq import heappop, heappush
from itertools import takewhile

from tacl.core.domain import NEVER
from tacl.planner.observation import Observation, UpdateInfo
from tacl.planner.penalties import PATIENCE_S

# The plan holds this many waiting updates, plus a number for each worker that could run them.
WAITING, WAITING_PER_WORKER = 256, 4
# Updates shorter than this are not worth a search, so just enough are planned to keep the workers busy.
BRIEF_S = 0.5
# Only this many requests of one model are planned, and can merge, at a time.
LANE_LENGTH = 256

# The classes that an update can use, and whether it is brief.
Kind = tuple[frozenset[str], bool]


def is_brief(update: UpdateInfo) -> bool:
    return update.unknown or update.fastest_s < BRIEF_S


class Backlog:
    """The waiting updates of one kind, by their latest possible start. At most `room` of them are planned."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.planned: dict[str, float] = {}
        self.queued: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []

    def add(self, name: str, urgency_s: float) -> None:
        if self.queued.get(name) != urgency_s:
            self.queued[name] = urgency_s
            heappush(self._heap, (urgency_s, name))

    def exchange(self) -> tuple[list[str], list[str]]:
        """Plan the most urgent updates, in place of less urgent ones if need be. Returns those added and removed."""
        came, went = [], []
        while self._heap:
            urgency_s, name = self._heap[0]
            if self.queued.get(name) != urgency_s:
                heappop(self._heap)
                continue
            if len(self.planned) >= self.room:
                last = max(self.planned, key=self.planned.__getitem__)
                if self.planned[last] <= urgency_s:
                    break
                self.add(last, self.planned.pop(last))
                went.append(last)
            self.planned[name] = self.queued.pop(name)
            came.append(name)
        return came, went


class Horizon:
    """Each kind of update has its own backlog, so that a queue for some classes leaves no other class idle."""

    def __init__(self) -> None:
        self._workers: dict[str, int] = {}
        self._updates: dict[str, UpdateInfo] = {}
        self._lanes: dict[str, tuple[str, ...]] = {}
        self._inside: set[str] = set()
        self._backlogs: dict[Kind, Backlog] = {}
        self._backlog_of: dict[str, Backlog] = {}

    def narrow(self, observation: Observation) -> Observation:
        """Keep only the updates within the horizon. An update that drops out of it is reported as ended."""
        observed, updates, models = (
            observation.updates,
            dict[str, UpdateInfo | None](),
            dict.fromkeys(observation.lanes),
        )
        if observation.cluster:
            observed, self._workers = dict.fromkeys(self._updates) | observed, observation.cluster.workers
            self._lanes, self._backlogs, self._backlog_of = {}, {}, {}
        self._lanes |= observation.lanes
        for name, update in observed.items():
            self.dequeue(name)
            if update is None:
                self._updates.pop(name, None)
                self._inside.discard(name)
            else:
                self._updates[name] = update
                if update.model is None or self._lanes[update.model][0] == name:
                    self._enqueue(name, update)
            if update is None or name in self._inside:
                updates[name] = update
        for backlog in self._backlogs.values():
            came, went = backlog.exchange()
            for name in went:
                model = self._updates[name].model
                for each in (name,) if model is None else self._lanes[model]:
                    self._inside.discard(each)
                    updates[each] = None
            for name in came:
                self._inside.add(name)
                update = updates[name] = self._updates[name]
                if update.model is not None:
                    models[update.model] = None
        lanes = {model: self._admit_lane(model, updates) for model in models}
        return observation._replace(updates=updates, lanes=lanes)

    def dequeue(self, name: str) -> None:
        """Take an update out of its backlog, because it has started, changed or ended."""
        if backlog := self._backlog_of.pop(name, None):
            backlog.planned.pop(name, None)
            backlog.queued.pop(name, None)

    def _enqueue(self, name: str, update: UpdateInfo) -> None:
        if not update.waiting or update.epochs_done or update.placement:
            self._inside.add(name)
            return
        classes, brief = kind = frozenset(mode.worker_class for mode in update.modes), is_brief(update)
        if kind not in self._backlogs:
            workers = sum(self._workers[each] for each in classes)
            self._backlogs[kind] = Backlog(1 + workers if brief else WAITING + WAITING_PER_WORKER * workers)
        backlog = self._backlog_of[name] = self._backlogs[kind]
        arrival_s, due_s = update.bounds[0][:2]
        urgency_s = (
            arrival_s if update.unknown else (arrival_s + PATIENCE_S if due_s == NEVER else due_s) - update.fastest_s
        )
        if name in self._inside:
            backlog.planned[name] = urgency_s
        else:
            backlog.add(name, urgency_s)

    def _admit_lane(self, model: str, updates: dict[str, UpdateInfo | None]) -> tuple[str, ...]:
        """Add the updates behind a model's planned one to `updates`. Returns the planned part of its lane."""
        lane = self._lanes[model]
        if lane[0] not in self._inside:
            updates |= dict.fromkeys(self._inside.intersection(lane))
            self._inside.difference_update(lane)
            return ()
        names = [*lane[:LANE_LENGTH], *takewhile(self._inside.__contains__, lane[LANE_LENGTH:])]
        updates |= {name: self._updates[name] for name in names if name in self._updates and name not in self._inside}
        self._inside.update(name for name in names if name in self._updates)
        return tuple(names)
