"""One real worker: it feeds its machine, and carries out what that decides."""

import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import structlog
from msgspec.structs import replace

from tacl.config.model import ModelConfig
from tacl.domain import NEVER, Energy, Leg, Reading
from tacl.errors import TaclError
from tacl.events import LegEnded, Report
from tacl.instructions import Order
from tacl.messages import new_id
from tacl.store import Store
from tacl.units import show_duration, show_energy
from tacl_workers import machine, seats
from tacl_workers.devices.slots import Slot, Usage
from tacl_workers.leg import LegRun
from tacl_workers.link import Link
from tacl_workers.process import Seat

log = structlog.get_logger()


class Worker:
    """Its methods may be called from any thread. `link` is set before the first order."""

    link: Link

    def __init__(
        self, slot: Slot, seat: Seat, store: Store, scratch: Path, model_of: Callable[[str], ModelConfig | None]
    ) -> None:
        self.slot, self.state = slot, machine.State()
        self._seat, self._store, self._scratch, self._model_of = seat, store, scratch, model_of
        self._lock = threading.Lock()
        self._run: LegRun | None = None
        self._usage: Usage | None = None

    def status(self) -> tuple[tuple[str, ...], Reading]:
        """For heartbeats, so it takes no lock."""
        usage = self._usage
        return seats.attempts([self.state]), Reading(usage.watts if usage else 0.0)

    def order(self, order: Order) -> None:
        if not isinstance(order, Leg):
            self.feed(order)
        elif model := self._model_of(order.model):
            rules = machine.Rules(model.checkpoint_every, model.timeout or NEVER, model.stall)
            self.feed(machine.Ordered(order, rules))
        else:
            self.feed(machine.Ordered(order))

    def tick(self) -> None:
        with self._lock:
            active = bool(self._run and self._usage and self._run.tend() | self._usage.gpu_is_working)
        self.feed(machine.Ticked(active))

    def feed(self, event: machine.Event) -> None:
        with self._lock:
            events, reports = deque([event]), list[Report]()
            while events:
                event, energy = events.popleft(), Energy()
                if usage := self._usage:
                    if isinstance(event, machine.Exited):
                        event = replace(event, peak_memory_gb=usage.close(event.peak_memory_gb))
                        self._usage = None
                    energy = usage.energy
                for todo in machine.apply(self.state, event, time.monotonic(), energy):
                    try:
                        self._carry_out(todo, reports)
                    except (TaclError, OSError) as error:
                        if self.state.run is None:
                            log.error("power limit not restored", worker=self.slot.id, why=str(error))
                        else:
                            events.append(machine.Broke(self.state.run.leg.attempt, str(error)))
                            if isinstance(todo, machine.StoreCheckpoint):
                                break
            self.link.send(self.slot.id, reports, goodbye=self.state.gone)

    def close(self) -> None:
        """Give the last leg a moment to clear its folder."""
        if run := self._run:
            run.kill()
            run.thread.join(0.5)

    def _carry_out(self, todo: machine.Instruction, reports: list[Report]) -> None:
        match todo:
            case machine.Launch(leg):
                self._launch(leg)
            case machine.SetLimit(power_limit_w):
                self.slot.set_limit(power_limit_w)
            case machine.Answer(word):
                self._running.answer(word)
            case machine.StoreCheckpoint(epoch):
                self._running.store_checkpoint(epoch)
            case machine.Kill():
                self._running.kill()
            case _:
                reports.append(todo)
                if isinstance(todo, LegEnded) and self._run and todo.attempt == self._run.leg.attempt:
                    self._log_end(todo)

    @property
    def _running(self) -> LegRun:
        assert self._run is not None
        return self._run

    def _launch(self, leg: Leg) -> None:
        self.link.hold(self.slot.id, leg.attempt)
        model, root = self._model_of(leg.model), self._scratch / new_id()
        self._run = LegRun(leg, model, store=self._store, slot=self.slot, seat=self._seat, root=root, feed=self.feed)
        self._usage = Usage(self.slot, self._run.cpu_s)
        self._run.thread.start()
        epochs = f"{leg.first_epoch + 1}-{leg.until_epoch} of {leg.epochs}" if leg.epochs else "whole"
        log.info("leg started", model=leg.model, worker=self.slot.id, update=leg.update, epochs=epochs)

    def _log_end(self, ended: LegEnded) -> None:
        label = "estimated" if not ended.energy.measured_j else "partly estimated"
        log.info(
            f"leg {ended.result.replace('_', ' ')}",
            model=self._running.leg.model,
            worker=self.slot.id,
            took=show_duration(ended.busy_s),
            energy=f"{show_energy(ended.energy.total_j)} {label if ended.energy.estimated_j else 'measured'}",
            **({"why": ended.error.partition("\n")[0]} if ended.error else {}),
        )
