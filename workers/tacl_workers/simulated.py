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
from tacl_workers.sharing import seats

GOODBYE_S = 3.0
RULES = machine.Rules()


class Pace(NamedTuple):
    """How a leg goes. A trainer that runs whole takes one `epoch_s`. With an `error`, it fails after starting up."""

    epoch_s: float = 0.0
    watts: float = 100.0
    startup_s: float = 0.0
    error: str = ""
    # What it reports at its end.
    load: float | None = None
    memory_gb: float | None = None


# It is asked at the start of a leg, and again when the leg's power limit changes.
PaceOf = Callable[[WorkerInfo, Leg], Pace]


class Split(NamedTuple):
    """What a leg gets beside others: its speed over that alone, and for an opportunistic one its share."""

    speed: float = 1.0
    share: float | None = None
    # The watts that it is spared, since its worker draws them once for all its packed legs.
    spared_w: float = 0.0


# It is asked whenever the legs on a worker that can run several change. None ends a leg: it does not fit.
SplitOf = Callable[[WorkerInfo, list[Leg]], Sequence[Split | None]]


class _Seat:
    """One leg machine, and its trainer's meter and next step."""

    def __init__(self, worker: WorkerInfo) -> None:
        self.worker, self.state = worker, machine.State()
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


class Pool:
    """The workers on any clock, with no I/O. `send` gets their reports, and whether the worker has left."""

    def __init__(
        self,
        workers: Sequence[WorkerInfo],
        pace_of: PaceOf,
        send: Callable[[str, list[Report], bool], None],
        on_finish: Callable[[Leg], None] = lambda leg: None,
        split_of: SplitOf = lambda worker, legs: [Split()] * len(legs),
    ) -> None:
        self._seats = {worker.id: [_Seat(worker)] for worker in workers}
        self._pace_of, self._send, self._on_finish, self._split_of = pace_of, send, on_finish, split_of
        self._timers: list[tuple[float, int, _Seat, machine.Event, bool]] = []
        self._numbers = count()
        self.on_launch: Callable[[str, str], None] = lambda worker, attempt: None

    @property
    def wake_s(self) -> float:
        return self._timers[0][0] if self._timers else NEVER

    def status(self, worker: str) -> tuple[tuple[str, ...], Reading]:
        own = self._seats[worker]
        running = [(run.leg.attempt, seat) for seat in own if (run := seat.state.run)]
        watts = sum((seat.watts for _, seat in running), 0.0)
        shares = {attempt: seat.split.share for attempt, seat in running if seat.split.share is not None}
        return seats.attempts([seat.state for seat in own]), Reading(watts, shares=shares)

    def add(self, worker: WorkerInfo) -> None:
        self._seats[worker.id] = [_Seat(worker)]

    def remove(self, worker: str) -> None:
        """It vanishes, with no word."""
        for seat in self._seats.pop(worker):
            seat.state = machine.State()

    def order(self, worker: str, order: LegOrder, now_s: float, rules: machine.Rules = RULES) -> None:
        own = self._seats[worker]
        info = own[0].worker
        if len(own) < info.most_legs + info.neighbours and all(each.state.run for each in own):
            own.append(_Seat(info))
        seat = own[seats.seat_for([each.state for each in own], order)]
        self._feed(seat, machine.Ordered(order, rules) if isinstance(order, Leg) else order, now_s)

    def leave(self, now_s: float) -> None:
        """Every worker stops at once, and says goodbye."""
        for event in (machine.Leaving(grace_s=0.0), machine.Ticked()):
            for own in self._seats.values():
                for seat in own:
                    self._feed(seat, event, now_s)
        self.advance(now_s)

    def advance(self, now_s: float, most: float = NEVER) -> None:
        """Let what is due by then happen, up to `most` events."""
        while self.wake_s <= now_s and most > 0:
            at_s, number, seat, event, paced = heappop(self._timers)
            if not paced or number == seat.timer:
                seat.event = None if paced else seat.event
                self._feed(seat, event, at_s)
            most -= 1

    def _feed(self, seat: _Seat, event: machine.Event, now_s: float) -> None:
        state, worker = seat.state, seat.worker
        if run := state.run:
            now_s = self._meter(seat, now_s)
            finishing = isinstance(event, machine.Exited) and event.result == "finished" and not run.verdict
            if finishing and isinstance(event, machine.Exited) and event.attempt == run.leg.attempt:
                self._on_finish(run.leg)
        reports: list[Report] = []
        for todo in machine.apply(state, event, now_s, Energy(estimated_j=seat.joules if run else 0.0)):
            match todo:
                case machine.Launch(leg):
                    seat.pace, seat.split, seat.metered_s, seat.joules = self._pace_of(worker, leg), Split(), now_s, 0.0
                    self.on_launch(worker.id, leg.attempt)
                    self._act(seat, todo, now_s)
                case machine.SetLimit():
                    if run and state.run is run:
                        seat.pace = self._pace_of(worker, run.leg)
                case machine.Answer() | machine.StoreCheckpoint() | machine.Kill():
                    self._act(seat, todo, now_s)
                case _:
                    reports.append(todo)
        if (worker.neighbours or worker.most_legs > 1) and (state.run is not run or isinstance(event, machine.Ordered)):
            self._share_out(worker, now_s)
        gone = state.gone and all(each.state.gone for each in self._seats[worker.id])
        if reports or gone:
            self._send(worker.id, reports, gone)

    def _meter(self, seat: _Seat, now_s: float) -> float:
        now_s = max(now_s, seat.metered_s)
        took_s = now_s - seat.metered_s
        seat.joules += seat.watts * took_s
        seat.metered_s, seat.left_s = now_s, seat.left_s - took_s * seat.split.speed
        return now_s

    def _share_out(self, worker: WorkerInfo, now_s: float) -> None:
        running = [(seat, run) for seat in self._seats[worker.id] if (run := seat.state.run) and not run.verdict]
        for (seat, run), split in zip(running, self._split_of(worker, [run.leg for _, run in running]), strict=True):
            if split is None:
                self._soon(seat, StopLeg(run.leg.attempt), now_s)
            if (split := split or Split(0.0, 0.0)) != seat.split:
                self._meter(seat, now_s)
                seat.split = split
                if seat.event:
                    self._step(seat, max(seat.left_s, 0.0), seat.event, now_s)

    def _act(self, seat: _Seat, todo: machine.Instruction, now_s: float) -> None:
        """Set a timer for what a trainer would do next."""
        run, pace = seat.state.run, seat.pace
        assert run is not None
        leg, attempt = run.leg, run.leg.attempt
        match todo:
            case machine.Launch() if pace.error:
                self._step(seat, pace.startup_s, machine.Exited(attempt, "failed", pace.error), now_s)
            case machine.Launch() if leg.epochs is None or leg.rank:
                epochs = leg.until_epoch - leg.first_epoch if leg.epochs else 1
                self._step(seat, pace.startup_s + epochs * pace.epoch_s, seat.exit(attempt, "finished"), now_s)
            case machine.Launch():
                self._step(seat, pace.startup_s, machine.Said(attempt, "start"), now_s)
            case machine.Answer("go") if run.phase == "closing":
                self._soon(seat, seat.exit(attempt, "finished"), now_s)
            case machine.Answer("go"):
                self._step(seat, pace.epoch_s, machine.Said(attempt, "epoch", run.epoch + 1), now_s)
            case machine.Answer("save"):
                self._soon(seat, machine.Said(attempt, "saved"), now_s)
            case machine.StoreCheckpoint(epoch):
                self._soon(seat, machine.Stored(attempt, epoch), now_s)
                self._soon(seat, machine.Logged(attempt, epoch), now_s)
            case _:
                self._soon(seat, seat.exit(attempt, "interrupted"), now_s)

    def _step(self, seat: _Seat, work_s: float, event: machine.Event, now_s: float) -> None:
        """The trainer has this much to do at full speed, in place of any earlier step."""
        seat.timer, seat.left_s, seat.event = next(self._numbers), work_s, event
        if seat.split.speed:
            heappush(self._timers, (now_s + work_s / seat.split.speed, seat.timer, seat, event, True))

    def _soon(self, seat: _Seat, event: machine.Event, now_s: float) -> None:
        heappush(self._timers, (now_s, next(self._numbers), seat, event, False))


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

    def deliver(worker: str, order: LegOrder) -> None:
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
            pool.leave(time.monotonic())
        link.close(GOODBYE_S)
