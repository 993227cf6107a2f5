"""Workers whose trainers only let time pass. They drive the real leg machine, and speak the real protocol."""

import threading
import time
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from tacl.bus import Bus
from tacl.bus.messages import new_id
from tacl.core.domain import NEVER, Energy, Hardware, Leg, Reading, WorkerInfo
from tacl.core.events import LegEnd, Report
from tacl.core.instructions import LegOrder, StopLeg
from tacl_workers.leg import machine
from tacl_workers.link import Link
from tacl_workers.sharing import routing

GOODBYE_S = 3.0
DEFAULT_SETTINGS = machine.LegSettings()


class Pace(NamedTuple):
    """How a simulated trainer behaves. A plain one takes one `epoch_s`. With an `error`, it fails on starting."""

    epoch_s: float = 0.0
    watts: float = 100.0
    startup_s: float = 0.0
    error: str = ""
    # The load and the peak memory that the leg reports at its end.
    load: float | None = None
    memory_gb: float | None = None


# Is called at the start of a leg, and again when the leg's power limit changes.
PaceOf = Callable[[WorkerInfo, Leg], Pace]


class Split(NamedTuple):
    """A leg's part of a shared worker: its speed over its speed alone, and if opportunistic its share of the time."""

    speed: float = 1.0
    share: float | None = None
    # The watts that it saves, since a worker draws its base power once for all its packed legs.
    spared_w: float = 0.0


# Is called whenever the legs on a shared worker change. None for a leg that does not fit, which ends that leg.
SplitOf = Callable[[WorkerInfo, list[Leg]], Sequence[Split | None]]


class _SimulatedExecutor:
    """One leg state machine, with its simulated trainer's energy and next step."""

    def __init__(self, worker: WorkerInfo) -> None:
        self.worker, self.state = worker, machine.LegState()
        self.pace, self.split = Pace(), Split()
        self.metered_s = self.joules = 0.0
        # The step under way: its timer's number, the seconds at full speed that are left of it, and what ends it.
        self.timer, self.left_s = -1, 0.0
        self.event: machine.Event | None = None

    @property
    def watts(self) -> float:
        return self.pace.watts * self.split.speed - self.split.spared_w

    def exit(self, attempt: str, result: LegEnd) -> machine.Exited:
        return machine.Exited(attempt, result, peak_memory_gb=self.pace.memory_gb, load=self.pace.load)


class SimulatedWorkers:
    """Workers on any clock, with no I/O. `send` gets a worker's name, its reports, and whether it has left."""

    def __init__(
        self,
        workers: Sequence[WorkerInfo],
        pace_of: PaceOf,
        send: Callable[[str, list[Report], bool], None],
        on_finish: Callable[[Leg], None] = lambda leg: None,
        split_of: SplitOf = lambda worker, legs: [Split()] * len(legs),
    ) -> None:
        self._executors = {worker.id: [_SimulatedExecutor(worker)] for worker in workers}
        self._pace_of, self._send, self._on_finish, self._split_of = pace_of, send, on_finish, split_of
        self._timers: list[tuple[float, int, _SimulatedExecutor, machine.Event, bool]] = []
        self._numbers = count()
        self.on_launch: Callable[[str, str], None] = lambda worker, attempt: None

    @property
    def wake_s(self) -> float:
        return self._timers[0][0] if self._timers else NEVER

    def status(self, worker: str) -> tuple[tuple[str, ...], Reading]:
        executors = self._executors[worker]
        running = [(run.leg.attempt, executor) for executor in executors if (run := executor.state.run)]
        watts = sum((executor.watts for _, executor in running), 0.0)
        shares = {attempt: executor.split.share for attempt, executor in running if executor.split.share is not None}
        return routing.attempts([executor.state for executor in executors]), Reading(watts, shares=shares)

    def add(self, worker: WorkerInfo) -> None:
        self._executors[worker.id] = [_SimulatedExecutor(worker)]

    def remove(self, worker: str) -> None:
        """Drop a worker without any report, as if its machine had crashed."""
        for executor in self._executors.pop(worker):
            executor.state = machine.LegState()

    def order(
        self, worker: str, order: LegOrder, now_s: float, settings: machine.LegSettings = DEFAULT_SETTINGS
    ) -> None:
        executors = self._executors[worker]
        info = executors[0].worker
        if len(executors) < info.most_legs + info.neighbours and all(each.state.run for each in executors):
            executors.append(_SimulatedExecutor(info))
        executor = executors[routing.executor_for([each.state for each in executors], order)]
        self._feed(executor, machine.Ordered(order, settings) if isinstance(order, Leg) else order, now_s)

    def leave(self, now_s: float) -> None:
        """Every worker stops at once, and reports that it has left."""
        for event in (machine.Leaving(grace_s=0.0), machine.Tick()):
            for executors in self._executors.values():
                for executor in executors:
                    self._feed(executor, event, now_s)
        self.advance(now_s)

    def advance(self, now_s: float, most: float = NEVER) -> None:
        """Carry out the events that are due by `now_s`, but at most `most` of them."""
        while self.wake_s <= now_s and most > 0:
            at_s, number, executor, event, paced = heappop(self._timers)
            if not paced or number == executor.timer:
                executor.event = None if paced else executor.event
                self._feed(executor, event, at_s)
            most -= 1

    def _feed(self, executor: _SimulatedExecutor, event: machine.Event, now_s: float) -> None:
        state, worker = executor.state, executor.worker
        if run := state.run:
            now_s = self._meter(executor, now_s)
            finishing = isinstance(event, machine.Exited) and event.result == "finished" and not run.kill_reason
            if finishing and isinstance(event, machine.Exited) and event.attempt == run.leg.attempt:
                self._on_finish(run.leg)
        reports: list[Report] = []
        for todo in machine.apply(state, event, now_s, Energy(estimated_j=executor.joules if run else 0.0)):
            match todo:
                case machine.Launch(leg):
                    executor.pace, executor.split, executor.metered_s, executor.joules = (
                        self._pace_of(worker, leg),
                        Split(),
                        now_s,
                        0.0,
                    )
                    self.on_launch(worker.id, leg.attempt)
                    self._simulate_trainer(executor, todo, now_s)
                case machine.SetLimit():
                    if run and state.run is run:
                        executor.pace = self._pace_of(worker, run.leg)
                case machine.Answer() | machine.StoreCheckpoint() | machine.Kill():
                    self._simulate_trainer(executor, todo, now_s)
                case _:
                    reports.append(todo)
        if (worker.neighbours or worker.most_legs > 1) and (state.run is not run or isinstance(event, machine.Ordered)):
            self._divide_speed(worker, now_s)
        gone = state.gone and all(each.state.gone for each in self._executors[worker.id])
        if reports or gone:
            self._send(worker.id, reports, gone)

    def _meter(self, executor: _SimulatedExecutor, now_s: float) -> float:
        now_s = max(now_s, executor.metered_s)
        took_s = now_s - executor.metered_s
        executor.joules += executor.watts * took_s
        executor.metered_s, executor.left_s = now_s, executor.left_s - took_s * executor.split.speed
        return now_s

    def _divide_speed(self, worker: WorkerInfo, now_s: float) -> None:
        running = [
            (executor, run)
            for executor in self._executors[worker.id]
            if (run := executor.state.run) and not run.kill_reason
        ]
        for (executor, run), split in zip(
            running, self._split_of(worker, [run.leg for _, run in running]), strict=True
        ):
            if split is None:
                self._schedule_now(executor, StopLeg(run.leg.attempt), now_s)
            if (split := split or Split(0.0, 0.0)) != executor.split:
                self._meter(executor, now_s)
                executor.split = split
                if executor.event:
                    self._schedule_step(executor, max(executor.left_s, 0.0), executor.event, now_s)

    def _simulate_trainer(self, executor: _SimulatedExecutor, todo: machine.Instruction, now_s: float) -> None:
        """Set a timer for what a trainer would do next."""
        run, pace = executor.state.run, executor.pace
        assert run is not None
        leg, attempt = run.leg, run.leg.attempt
        match todo:
            case machine.Launch() if pace.error:
                self._schedule_step(executor, pace.startup_s, machine.Exited(attempt, "failed", pace.error), now_s)
            case machine.Launch() if leg.epochs is None or leg.rank:
                epochs = leg.until_epoch - leg.first_epoch if leg.epochs else 1
                self._schedule_step(
                    executor, pace.startup_s + epochs * pace.epoch_s, executor.exit(attempt, "finished"), now_s
                )
            case machine.Launch():
                self._schedule_step(executor, pace.startup_s, machine.TrainerSaid(attempt, "start"), now_s)
            case machine.Answer("go") if run.phase == "closing":
                self._schedule_now(executor, executor.exit(attempt, "finished"), now_s)
            case machine.Answer("go"):
                self._schedule_step(executor, pace.epoch_s, machine.TrainerSaid(attempt, "epoch", run.epoch + 1), now_s)
            case machine.Answer("save"):
                self._schedule_now(executor, machine.TrainerSaid(attempt, "saved"), now_s)
            case machine.StoreCheckpoint(epoch):
                self._schedule_now(executor, machine.CheckpointStored(attempt, epoch), now_s)
                self._schedule_now(executor, machine.CheckpointLogged(attempt, epoch), now_s)
            case _:
                self._schedule_now(executor, executor.exit(attempt, "interrupted"), now_s)

    def _schedule_step(self, executor: _SimulatedExecutor, work_s: float, event: machine.Event, now_s: float) -> None:
        """Replace the trainer's next step: the event comes after `work_s` seconds of work at full speed."""
        executor.timer, executor.left_s, executor.event = next(self._numbers), work_s, event
        if executor.split.speed:
            heappush(self._timers, (now_s + work_s / executor.split.speed, executor.timer, executor, event, True))

    def _schedule_now(self, executor: _SimulatedExecutor, event: machine.Event, now_s: float) -> None:
        heappush(self._timers, (now_s, next(self._numbers), executor, event, False))


def alike(number: int, hardware: Hardware | None = None) -> list[WorkerInfo]:
    """`number` workers of one class, in a new session. They run every model."""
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

    def deliver(worker: str, order: LegOrder) -> None:
        with changed:
            pool.order(worker, order, time.monotonic())
            changed.notify()

    pool = SimulatedWorkers(
        workers, pace_of, lambda worker, reports, gone: link.send(worker, reports, goodbye=gone), on_finish
    )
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
            pool.leave(time.monotonic())
        link.close(GOODBYE_S)
