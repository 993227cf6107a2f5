"""The view and the actions that a user's policy function is given. docs/simulator.md describes them."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import chain, count, islice, takewhile
from random import Random
from typing import NamedTuple

from tacl.core.domain import NEVER, Tariff
from tacl.core.events import Proposal, RentProposed, ResizeProposed, ReturnProposed, StartProposed
from tacl.estimates import predictions
from tacl.estimates.modes import Mode
from tacl.machine import State, updates
from tacl.machine.state import Update

# The autoscaler stops a worker that has been idle for this long, as that of Kubernetes does.
LINGER_S = 600.0


class Job(NamedTuple):
    """An update. `worker_class`, `power_limit_w` and `until_epoch` describe its leg, while one runs."""

    id: str
    model: str
    profile: str
    arrival_s: float
    due_s: float
    weight: float
    samples: float
    epochs: int
    epochs_done: int
    worker_class: str | None
    power_limit_w: float | None
    until_epoch: int | None
    workers: int


class Snapshot:
    """The pool at one instant. Nothing changes until the function returns and the applier has checked its proposals."""

    def __init__(self, state: State, waiting: dict[str, None], rng: Random) -> None:
        self._state, self._waiting = state, waiting
        self.now_s: float = state.now_s
        self.tariff: Tariff = state.tariff
        self.rng = rng
        # The number of idle workers by class, less those that `start` has taken.
        self.free = {name: len(workers.idle) for name, workers in state.classes.items()}
        self._taken: set[str] = set()
        self.proposals: list[Proposal] = []
        self.wake_s = NEVER

    @property
    def price(self) -> float:
        return self.tariff.prices[max(bisect_right(self.tariff.starts_s, self.now_s) - 1, 0)]

    def ready(self) -> Iterator[Job]:
        """The jobs that may start now, the one that has waited longest first."""
        for update in map(self._state.updates.__getitem__, self._waiting):
            if update.alone or self._state.models[update.model].lane[0] == update.id:
                yield _job(update)

    def running(self) -> Iterator[Job]:
        return (_job(self._state.updates[name]) for name in self._state.attempts.values())

    def behind(self, job: Job) -> list[Job]:
        """The later jobs of its model that could merge with it, oldest first."""
        first = self._state.updates[job.id]
        lane = [] if first.alone else self._state.models[job.model].lane[1:]
        later = map(self._state.updates.__getitem__, lane)
        return [_job(update) for update in takewhile(lambda update: updates.can_merge(first, update), later)]

    def modes(self, job: Job, samples: float | None = None) -> list[Mode]:
        """The modes in which the job, or a merged one of `samples`, fits in memory. Their workers may be busy."""
        return predictions.modes(self._state, self._state.updates[job.id], samples)

    def start(self, job: Job, mode: Mode, *, until_epoch: int | None = None, merge: int = 0) -> None:
        """Run the job, with the first `merge` jobs behind it, to its end or until that many epochs are done."""
        merged = self.behind(job)[:merge] if merge else []
        until_epoch = max(each.epochs for each in (job, *merged)) if until_epoch is None else int(until_epoch)
        names = tuple(each.id for each in merged)
        idle = self._state.classes[mode.worker_class].idle if mode.worker_class in self._state.classes else {}
        # The worker where the job last ran still has its files.
        last = self._state.updates[job.id].last_worker
        options = chain([last] if last in idle and last else [], (name for name in idle if name != last))
        workers = tuple(islice((name for name in options if name not in self._taken), job.workers))
        # A gang that lacks workers keeps the free ones from other jobs, and starts when the policy next asks for it.
        if len(workers) == job.workers or job.workers == 1:
            self._taken.update(workers)
            self.proposals.append(StartProposed(job.id, workers, mode.power_limit_w, until_epoch, names))
        self.free[mode.worker_class] = max(self.free.get(mode.worker_class, 0) - job.workers, 0)

    def resize(self, job: Job, *, until_epoch: int, power_limit_w: float | None) -> None:
        """Change a running leg from its next epoch boundary."""
        if (until_epoch, power_limit_w) != (job.until_epoch, job.power_limit_w):
            self.proposals.append(ResizeProposed(job.id, int(until_epoch), power_limit_w))

    def wake_at(self, time_s: float) -> None:
        """Have the policy called again by that time, even if nothing happens."""
        self.wake_s = min(self.wake_s, max(time_s, math.nextafter(self.now_s, NEVER)))


class FunctionPolicy:
    """Makes a policy of a function that takes a Snapshot. An autoscaler starts and stops workers for it."""

    def __init__(self, decide: Callable[[Snapshot], object], seed: int) -> None:
        self._decide, self._rng = decide, Random(seed)
        # An ordered set of the updates that hold no worker.
        self._waiting: dict[str, None] = {}
        self._idle_since_s: dict[str, float] = {}
        self.wake_s = NEVER

    def propose(self, state: State, changed: set[str] | None) -> list[Proposal]:
        names = self._waiting.keys() | state.updates.keys() if changed is None else changed
        fresh = []
        for name in names:
            if (update := state.updates.get(name)) is None or not update.is_startable:
                self._waiting.pop(name, None)
            elif name not in self._waiting:
                fresh.append((update.requests[0].arrival_s, len(name), name))
        self._waiting.update((name, None) for *_, name in sorted(fresh))
        snapshot = Snapshot(state, self._waiting, self._rng)
        self._idle_since_s = {
            name: since_s
            for name, since_s in self._idle_since_s.items()
            if name in state.workers and not state.workers[name].attempts
        }
        self._decide(snapshot)
        if state.pools and not snapshot.proposals:
            self._scale(state, snapshot)
        self.wake_s = snapshot.wake_s
        return snapshot.proposals

    def _scale(self, state: State, snapshot: Snapshot) -> None:
        """Start a worker, from the cheapest pool, for each job that finds none. Stop those that have long been idle."""
        classes = {name: each for name, each in state.classes.items() if each.pool}
        pools = {name: state.pools[each.pool or ""] for name, each in classes.items()}
        spare = {name: pool.rented - classes[name].count + len(classes[name].idle) for name, pool in pools.items()}
        room = {name: pool.capacity(state.now_s) - pool.rented for name, pool in pools.items()}
        taken = set(state.rentals)
        for job in snapshot.ready():
            usable = [mode.worker_class for mode in snapshot.modes(job) if mode.worker_class in pools]
            usable = [name for name in usable if spare[name] + room[name] >= job.workers]
            if name := min(usable, key=lambda name: (not spare[name], pools[name].policy.hourly_price), default=""):
                missing, pool = max(job.workers - spare[name], 0), classes[name].pool or ""
                spare[name], room[name] = spare[name] + missing - job.workers, room[name] - missing
                names = list(islice((each for n in count(1) if (each := f"{pool}-{n}") not in taken), missing))
                taken.update(names)
                snapshot.proposals += [RentProposed(pool, each) for each in names]
        idle = [name for each in classes.values() for name in each.idle]
        self._idle_since_s = {name: self._idle_since_s.get(name, state.now_s) for name in idle}
        for name, since_s in self._idle_since_s.items():
            if since_s + LINGER_S <= state.now_s:
                snapshot.proposals.append(ReturnProposed(name))
            else:
                snapshot.wake_at(since_s + LINGER_S)


def _job(update: Update) -> Job:
    first, attempt = update.requests[0], update.attempt
    return Job(
        id=update.id,
        model=update.model,
        profile=update.profile,
        arrival_s=first.arrival_s,
        due_s=update.due_s,
        weight=sum(request.weight for request in update.requests),
        samples=update.samples,
        epochs=update.epochs,
        epochs_done=update.epochs_done,
        worker_class=attempt.worker_class if attempt else None,
        power_limit_w=attempt.leg.power_limit_w if attempt else None,
        until_epoch=attempt.leg.until_epoch if attempt else None,
        workers=update.workers,
    )
