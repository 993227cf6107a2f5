"""One worker on real hardware. It feeds events to its legs' state machines, and carries out their instructions."""

import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import structlog
from msgspec.structs import replace

from tacl.bus.messages import new_id
from tacl.config.model import ModelConfig
from tacl.core.domain import NEVER, Energy, Leg, Reading
from tacl.core.events import LegEnded, Report
from tacl.core.instructions import LegOrder, StopLeg
from tacl.core.units import show_duration, show_energy
from tacl.errors import TaclError
from tacl.store import Store
from tacl_workers.devices.slots import Slot
from tacl_workers.devices.usage import Usage
from tacl_workers.leg import machine
from tacl_workers.leg.process import GuardSettings
from tacl_workers.leg.run import LegRun
from tacl_workers.link import Link
from tacl_workers.sharing import routing
from tacl_workers.sharing.enforcer import Enforcer
from tacl_workers.sharing.executor import Executor, utilisation
from tacl_workers.sharing.mps import Mps

log = structlog.get_logger()


class LocalWorker:
    """Runs one leg, or up to `most_legs` packed legs, or one leg and `neighbours` opportunistic ones in its gaps.

    Its methods may be called from any thread. Set `link` before the first order.
    """

    link: Link

    def __init__(
        self,
        slot: Slot,
        guard_settings: GuardSettings,
        store: Store,
        scratch: Path,
        model_of: Callable[[str], ModelConfig | None],
        *,
        most_legs: int = 1,
        neighbours: int = 0,
        mps: Mps | None = None,
        until_s: float = NEVER,
    ) -> None:
        self.slot, self._executors = slot, [Executor(machine.LegState(until_s=until_s))]
        self._most_executors, self._paced, self._mps = most_legs + neighbours, neighbours > 0, mps
        self._guard_settings, self._store, self._scratch, self._model_of = guard_settings, store, scratch, model_of
        self._enforcer = Enforcer(slot, neighbours, scratch)
        self._lock = threading.Lock()
        self._ticked_s = time.monotonic()
        # It has left: its last reports and its WorkerLeft are queued in the link.
        self.gone = False

    @property
    def states(self) -> list[machine.LegState]:
        return [executor.state for executor in self._executors]

    @property
    def busy(self) -> bool:
        return any(state.run for state in self.states)

    def status(self) -> tuple[tuple[str, ...], Reading]:
        """Its attempts and its power and load, for a heartbeat. It takes no lock, so it never blocks."""
        if not (usages := [usage for executor in self._executors if (usage := executor.usage)]):
            return routing.attempts(self.states), Reading(0.0)
        known = [watts for usage in usages if (watts := usage.watts) is not None]
        reading = Reading(sum(known) if known else None, utilisation(self._executors), self._enforcer.shares)
        return routing.attempts(self.states), reading

    def order(self, order: LegOrder) -> None:
        if not isinstance(order, Leg):
            self.feed(order)
        elif model := self._model_of(order.model):
            settings = machine.LegSettings(model.checkpoint_every, model.timeout or NEVER, model.stall)
            self.feed(machine.Ordered(order, settings))
        else:
            self.feed(machine.Ordered(order))

    def tick(self) -> None:
        with self._lock:
            now_s, reports = time.monotonic(), list[Report]()
            took_s, self._ticked_s = now_s - self._ticked_s, now_s
            for executor in (busy := self._busy_executors()):
                assert executor.run and executor.usage
                # On a shared GPU, activity may be another leg's. It counts only if this leg's processes cannot be
                # measured.
                on_gpu = self.slot.hardware.device == "gpu" and (len(busy) == 1 or executor.run.runs_elsewhere)
                active = executor.run.check_activity() or (on_gpu and bool(executor.usage.utilisation))
                self._apply(executor, machine.Tick(active, took_s * (1 - executor.share)), reports)
            self._coordinate(reports)
            if not self._executors[0].state.leaving and (loaded := self._enforcer.load(self._busy_executors(), now_s)):
                reports.append(loaded)
            self._send(reports)

    def feed(self, event: machine.Event) -> None:
        with self._lock:
            reports = list[Report]()
            if not self.busy:
                self._ticked_s = time.monotonic()
            if isinstance(event, machine.Ordered):
                self._keep_an_executor_free()
            for executor in self._executors_for(event):
                self._apply(executor, event, reports)
            if isinstance(event, machine.Ordered | machine.Exited | StopLeg):
                self._coordinate(reports)
            self._send(reports)

    def close(self) -> None:
        """Kill any legs, and give them a moment to remove their folders."""
        runs = [executor.run for executor in self._executors if executor.run]
        for run in runs:
            run.kill()
        for run in runs:
            run.thread.join(0.5)

    def _send(self, reports: list[Report]) -> None:
        gone = all(state.gone for state in self.states)
        self.link.send(self.slot.id, reports, goodbye=gone)
        self.gone = gone

    def _busy_executors(self) -> list[Executor]:
        return [executor for executor in self._executors if executor.usage]

    def _keep_an_executor_free(self) -> None:
        first = self._executors[0].state
        if (
            len(self._executors) < self._most_executors
            and all(state.run for state in self.states)
            and not first.leaving
        ):
            self._executors.append(Executor(machine.LegState(until_s=first.until_s)))

    def _executors_for(self, event: machine.Event) -> list[Executor]:
        if isinstance(event, machine.Ordered | StopLeg):
            return [
                self._executors[routing.executor_for(self.states, event if isinstance(event, StopLeg) else event.leg)]
            ]
        if isinstance(event, machine.Leaving | machine.Tick):
            return self._executors
        return [
            executor
            for executor in self._executors
            if executor.state.run and executor.state.run.leg.attempt == event.attempt
        ]

    def _coordinate(self, reports: list[Report]) -> None:
        for event in self._enforcer.coordinate(self._busy_executors(), time.monotonic()):
            for executor in self._executors_for(event):
                self._apply(executor, event, reports)

    def _apply(self, executor: Executor, event: machine.Event, reports: list[Report]) -> None:
        events = deque([event])
        while events:
            event, energy = events.popleft(), Energy()
            if usage := executor.usage:
                if isinstance(event, machine.Exited):
                    usage.close()
                    peak_gb = usage.peak_memory_gb(event.host_memory_gb)
                    event = replace(event, peak_memory_gb=peak_gb, load=usage.load(event.cores))
                    executor.usage = None
                energy = usage.energy
            for todo in machine.apply(executor.state, event, time.monotonic(), energy):
                try:
                    self._carry_out(executor, todo, reports)
                except (TaclError, OSError) as error:
                    if executor.state.run is None:
                        log.error("power limit not restored", worker=self.slot.id, why=str(error))
                    else:
                        events.append(machine.LegFailed(executor.state.run.leg.attempt, str(error)))
                        if isinstance(todo, machine.StoreCheckpoint):
                            break

    def _carry_out(self, executor: Executor, todo: machine.Instruction, reports: list[Report]) -> None:
        run = executor.run
        match todo:
            case machine.Launch(leg):
                self._launch(executor, leg)
            case machine.SetLimit(power_limit_w):
                # The limit stays for as long as any leg has one: a packed leg, or the successor of this one.
                others = (
                    each.state.run.power_limit_w for each in self._executors if each is not executor and each.state.run
                )
                self.slot.set_limit(power_limit_w or next(filter(None, others), None))
            case machine.Answer(word):
                assert run is not None
                run.answer(word)
            case machine.StoreCheckpoint(epoch):
                assert run is not None
                run.store_checkpoint(epoch)
            case machine.Kill():
                assert run is not None
                run.kill()
            case _:
                reports.append(todo)
                if isinstance(todo, LegEnded) and run and todo.attempt == run.leg.attempt:
                    self._log_end(run.leg, todo)

    def _launch(self, executor: Executor, leg: Leg) -> None:
        self.link.hold(self.slot.id, leg.attempt)
        executor.run = LegRun(
            leg,
            self._model_of(leg.model),
            store=self._store,
            slot=self.slot,
            guard_settings=self._guard_settings,
            root=self._scratch / new_id(),
            feed=self.feed,
            paced=self._paced,
            mps=self._mps,
        )
        executor.usage = Usage(self.slot, executor.run.cpu_s)
        executor.run.thread.start()
        epochs = f"{leg.first_epoch + 1}-{leg.until_epoch} of {leg.epochs}" if leg.epochs else "whole"
        log.info("leg started", model=leg.model, worker=self.slot.id, update=leg.update, epochs=epochs)

    def _log_end(self, leg: Leg, ended: LegEnded) -> None:
        label = "estimated" if not ended.energy.measured_j else "partly estimated"
        log.info(
            f"leg {ended.result.replace('_', ' ')}",
            model=leg.model,
            worker=self.slot.id,
            took=show_duration(ended.busy_s),
            energy=f"{show_energy(ended.energy.total_j)} {label if ended.energy.estimated_j else 'measured'}",
            **({"why": ended.error.partition("\n")[0]} if ended.error else {}),
        )
