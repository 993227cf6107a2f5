"""One real worker: it feeds its machines, and carries out what they decide."""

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
from tacl_workers.leg.process import Seat
from tacl_workers.leg.run import LegRun
from tacl_workers.link import Link
from tacl_workers.sharing import seats
from tacl_workers.sharing.enforcer import Enforcer
from tacl_workers.sharing.mps import Mps
from tacl_workers.sharing.place import Place, utilisation

log = structlog.get_logger()


class Worker:
    """It runs one leg, or up to `most_legs` packed ones, and up to `neighbours` in the gaps of a single one.

    Its methods may be called from any thread. `link` is set before the first order.
    """

    link: Link

    def __init__(
        self,
        slot: Slot,
        seat: Seat,
        store: Store,
        scratch: Path,
        model_of: Callable[[str], ModelConfig | None],
        *,
        most_legs: int = 1,
        neighbours: int = 0,
        mps: Mps | None = None,
        until_s: float = NEVER,
    ) -> None:
        self.slot, self._places = slot, [Place(machine.State(until_s=until_s))]
        self._most_places, self._paced, self._mps = most_legs + neighbours, neighbours > 0, mps
        self._seat, self._store, self._scratch, self._model_of = seat, store, scratch, model_of
        self._enforcer = Enforcer(slot, neighbours, scratch)
        self._lock = threading.Lock()
        self._ticked_s = time.monotonic()
        # Its last reports and its goodbye are with the link.
        self.gone = False

    @property
    def states(self) -> list[machine.State]:
        return [place.state for place in self._places]

    @property
    def busy(self) -> bool:
        return any(state.run for state in self.states)

    def status(self) -> tuple[tuple[str, ...], Reading]:
        """For heartbeats, so it takes no lock."""
        if not (usages := [usage for place in self._places if (usage := place.usage)]):
            return seats.attempts(self.states), Reading(0.0)
        known = [watts for usage in usages if (watts := usage.watts) is not None]
        reading = Reading(sum(known) if known else None, utilisation(self._places), self._enforcer.shares)
        return seats.attempts(self.states), reading

    def order(self, order: LegOrder) -> None:
        if not isinstance(order, Leg):
            self.feed(order)
        elif model := self._model_of(order.model):
            rules = machine.Rules(model.checkpoint_every, model.timeout or NEVER, model.stall)
            self.feed(machine.Ordered(order, rules))
        else:
            self.feed(machine.Ordered(order))

    def tick(self) -> None:
        with self._lock:
            now_s, reports = time.monotonic(), list[Report]()
            took_s, self._ticked_s = now_s - self._ticked_s, now_s
            for place in (taken := self._taken()):
                assert place.run and place.usage
                # In company a busy GPU is no sign of this leg's life, unless its processes can give none.
                on_gpu = self.slot.hardware.device == "gpu" and (len(taken) == 1 or place.run.runs_elsewhere)
                active = place.run.tend() or (on_gpu and bool(place.usage.utilisation))
                self._apply(place, machine.Ticked(active, took_s * (1 - place.share)), reports)
            self._coordinate(reports)
            if not self._places[0].state.leaving and (loaded := self._enforcer.load(self._taken(), now_s)):
                reports.append(loaded)
            self._send(reports)

    def feed(self, event: machine.Event) -> None:
        with self._lock:
            reports = list[Report]()
            if not self.busy:
                self._ticked_s = time.monotonic()
            if isinstance(event, machine.Ordered):
                self._keep_a_place_free()
            for place in self._places_for(event):
                self._apply(place, event, reports)
            if isinstance(event, machine.Ordered | machine.Exited | StopLeg):
                self._coordinate(reports)
            self._send(reports)

    def close(self) -> None:
        """Give the last legs a moment to clear their folders."""
        runs = [place.run for place in self._places if place.run]
        for run in runs:
            run.kill()
        for run in runs:
            run.thread.join(0.5)

    def _send(self, reports: list[Report]) -> None:
        gone = all(state.gone for state in self.states)
        self.link.send(self.slot.id, reports, goodbye=gone)
        self.gone = gone

    def _taken(self) -> list[Place]:
        return [place for place in self._places if place.usage]

    def _keep_a_place_free(self) -> None:
        first = self._places[0].state
        if len(self._places) < self._most_places and all(state.run for state in self.states) and not first.leaving:
            self._places.append(Place(machine.State(until_s=first.until_s)))

    def _places_for(self, event: machine.Event) -> list[Place]:
        if isinstance(event, machine.Ordered | StopLeg):
            return [self._places[seats.seat_for(self.states, event if isinstance(event, StopLeg) else event.leg)]]
        if isinstance(event, machine.Leaving | machine.Ticked):
            return self._places
        return [place for place in self._places if place.state.run and place.state.run.leg.attempt == event.attempt]

    def _coordinate(self, reports: list[Report]) -> None:
        for ending in self._enforcer.coordinate(self._taken(), time.monotonic()):
            for place in self._places_for(ending):
                self._apply(place, ending, reports)

    def _apply(self, place: Place, event: machine.Event, reports: list[Report]) -> None:
        events = deque([event])
        while events:
            event, energy = events.popleft(), Energy()
            if usage := place.usage:
                if isinstance(event, machine.Exited):
                    usage.close()
                    peak_gb = usage.peak_memory_gb(event.host_memory_gb)
                    event = replace(event, peak_memory_gb=peak_gb, load=usage.load(event.cores))
                    place.usage = None
                energy = usage.energy
            for todo in machine.apply(place.state, event, time.monotonic(), energy):
                try:
                    self._carry_out(place, todo, reports)
                except (TaclError, OSError) as error:
                    if place.state.run is None:
                        log.error("power limit not restored", worker=self.slot.id, why=str(error))
                    else:
                        events.append(machine.Broke(place.state.run.leg.attempt, str(error)))
                        if isinstance(todo, machine.StoreCheckpoint):
                            break

    def _carry_out(self, place: Place, todo: machine.Instruction, reports: list[Report]) -> None:
        run = place.run
        match todo:
            case machine.Launch(leg):
                self._launch(place, leg)
            case machine.SetLimit(power_limit_w):
                # The limit stays for as long as any leg has one: a packed leg, or the successor of this one.
                others = (each.state.run.power_limit_w for each in self._places if each is not place and each.state.run)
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

    def _launch(self, place: Place, leg: Leg) -> None:
        self.link.hold(self.slot.id, leg.attempt)
        place.run = LegRun(
            leg,
            self._model_of(leg.model),
            store=self._store,
            slot=self.slot,
            seat=self._seat,
            root=self._scratch / new_id(),
            feed=self.feed,
            paced=self._paced,
            mps=self._mps,
        )
        place.usage = Usage(self.slot, place.run.cpu_s)
        place.run.thread.start()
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
