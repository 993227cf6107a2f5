"""Workers whose trainers only let time pass. They drive the real leg machine, and speak the real protocol."""

import threading
import time
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from tacl.bus import Bus
from tacl.domain import NEVER, Energy, Hardware, Leg, Reading, WorkerInfo
from tacl.events import Report
from tacl.instructions import Order
from tacl.messages import new_id
from tacl_workers import machine, seats
from tacl_workers.link import Link

GOODBYE_S = 3.0


class Pace(NamedTuple):
    """How a leg goes. A trainer that runs whole takes one `epoch_s`. With an `error`, it fails after starting up."""

    epoch_s: float = 0.0
    watts: float = 100.0
    startup_s: float = 0.0
    error: str = ""


# It is asked at the start of a leg, and again when the leg's power limit changes.
PaceOf = Callable[[WorkerInfo, Leg], Pace]


class _Trainer:
    def __init__(self, leg: Leg, pace: Pace, now_s: float) -> None:
        self.leg, self.pace, self.metered_s, self.joules = leg, pace, now_s, 0.0


class Pool:
    """The workers on any clock, with no I/O. `send` gets their reports, and whether the worker has left."""

    def __init__(
        self,
        workers: Sequence[WorkerInfo],
        pace_of: PaceOf,
        send: Callable[[str, list[Report], bool], None],
        on_finish: Callable[[Leg], None] = lambda leg: None,
    ) -> None:
        self._infos = {worker.id: worker for worker in workers}
        self.states = {worker.id: machine.State() for worker in workers}
        self._pace_of, self._send, self._on_finish = pace_of, send, on_finish
        self._trainers: dict[str, _Trainer] = {}
        self._timers: list[tuple[float, int, str, machine.Event]] = []
        self._numbers = count()
        self.on_launch: Callable[[str, str], None] = lambda worker, attempt: None

    @property
    def wake_s(self) -> float:
        return self._timers[0][0] if self._timers else NEVER

    def status(self, worker: str) -> tuple[tuple[str, ...], Reading]:
        trainer = self._trainers.get(worker)
        return seats.attempts([self.states[worker]]), Reading(trainer.pace.watts if trainer else 0.0)

    def order(self, worker: str, order: Order, now_s: float) -> None:
        self.feed(worker, machine.Ordered(order) if isinstance(order, Leg) else order, now_s)

    def advance(self, now_s: float, most: float = NEVER) -> None:
        """Let what is due by then happen, up to `most` events."""
        while self.wake_s <= now_s and most > 0:
            at_s, _, worker, event = heappop(self._timers)
            self.feed(worker, event, at_s)
            most -= 1

    def feed(self, worker: str, event: machine.Event, now_s: float) -> None:
        state, trainer = self.states[worker], self._trainers.get(worker)
        if trainer and state.run:
            now_s = max(now_s, trainer.metered_s)
            trainer.joules += trainer.pace.watts * (now_s - trainer.metered_s)
            trainer.metered_s = now_s
            finishing = isinstance(event, machine.Exited) and event.result == "finished" and not state.run.verdict
            if finishing and isinstance(event, machine.Exited) and event.attempt == trainer.leg.attempt:
                self._on_finish(trainer.leg)
        reports: list[Report] = []
        for todo in machine.apply(state, event, now_s, Energy(estimated_j=trainer.joules if trainer else 0.0)):
            match todo:
                case machine.Launch(leg):
                    self._trainers[worker] = _Trainer(leg, self._pace_of(self._infos[worker], leg), now_s)
                    self.on_launch(worker, leg.attempt)
                    self._act(worker, todo, now_s)
                case machine.SetLimit():
                    if trainer and state.run and state.run.leg.attempt == trainer.leg.attempt:
                        trainer.pace = self._pace_of(self._infos[worker], state.run.leg)
                case machine.Answer() | machine.StoreCheckpoint() | machine.Kill():
                    self._act(worker, todo, now_s)
                case _:
                    reports.append(todo)
        if state.run is None:
            self._trainers.pop(worker, None)
        if reports or state.gone:
            self._send(worker, reports, state.gone)

    def _act(self, worker: str, todo: machine.Instruction, now_s: float) -> None:
        """Set a timer for what a trainer would do next."""
        run, pace = self.states[worker].run, self._trainers[worker].pace
        assert run is not None
        attempt, after_s = run.leg.attempt, 0.0
        event: machine.Event
        match todo:
            case machine.Launch() if pace.error:
                after_s, event = pace.startup_s, machine.Exited(attempt, "failed", pace.error)
            case machine.Launch() if run.leg.epochs is None:
                after_s, event = pace.startup_s + pace.epoch_s, machine.Exited(attempt, "finished")
            case machine.Launch():
                after_s, event = pace.startup_s, machine.Said(attempt, "start")
            case machine.Answer("go") if run.phase == "closing":
                event = machine.Exited(attempt, "finished")
            case machine.Answer("go"):
                after_s, event = pace.epoch_s, machine.Said(attempt, "epoch", run.epoch + 1)
            case machine.Answer("save"):
                event = machine.Said(attempt, "saved")
            case machine.StoreCheckpoint(epoch):
                heappush(self._timers, (now_s, next(self._numbers), worker, machine.Stored(attempt, epoch)))
                event = machine.Logged(attempt, epoch)
            case _:
                event = machine.Exited(attempt, "interrupted")
        heappush(self._timers, (now_s + after_s, next(self._numbers), worker, event))


def alike(number: int, hardware: Hardware | None = None) -> list[WorkerInfo]:
    """That many workers of one class, in a new session. They run every model."""
    session, hardware = new_id(), hardware or Hardware("simulated", "cpu", 16.0)
    return [WorkerInfo(f"{hardware.name}-{slot}", session, hardware) for slot in range(number)]


def run(
    bus: Bus,
    workers: Sequence[WorkerInfo],
    stop: threading.Event,
    pace_of: PaceOf = lambda worker, leg: Pace(),
    on_finish: Callable[[Leg], None] = lambda leg: None,
) -> None:
    """Serve in real time until `stop`. All get the first one's session. `on_finish` may put a model in the store."""
    workers = [replace(worker, session=workers[0].session) for worker in workers]
    changed = threading.Condition()

    def deliver(worker: str, order: Order) -> None:
        with changed:
            pool.order(worker, order, time.monotonic())
            changed.notify()

    pool = Pool(workers, pace_of, lambda worker, reports, gone: link.send(worker, reports, goodbye=gone), on_finish)
    link = Link(bus, workers, status=pool.status, deliver=deliver)
    pool.on_launch = link.hold
    link.open()
    try:
        while not stop.is_set():
            with changed:
                pool.advance(time.monotonic(), most=1000)
                changed.wait(min(max(pool.wake_s - time.monotonic(), 1e-4), 0.1))
    finally:
        with changed:
            now_s = time.monotonic()
            for worker in workers:
                pool.feed(worker.id, machine.Leaving(grace_s=0.0), now_s)
                pool.feed(worker.id, machine.Ticked(), now_s)
            pool.advance(now_s)
        link.close(GOODBYE_S)
