"""Watches the state machine, and records each leg, request and rental that ends. A replay records the same."""

import copy
import pickle
from collections import Counter, deque
from collections.abc import Iterable
from math import inf, isfinite
from typing import NamedTuple

from msgspec.structs import replace

from tacl.core import events
from tacl.core.domain import TRIAL_PREFIX, Leg, Outcome, Params
from tacl.core.instructions import Instruction, Replan, Send, Settle, StopWorker
from tacl.core.pools import PoolPolicy
from tacl.core.tariff import between, mean_price, splice
from tacl.machine import billing
from tacl.machine.state import Attempt, Rental, Request, State, StoppedAttempt, Update
from tacl.views.alternatives import Choice, choice_of
from tacl.views.history.records import UNSERVED, Digest, LegRecord, LegResult, PeakWorkers, RentalRecord, RequestRecord

# This many of the latest legs, requests and rentals stay in memory for the status page, even after `cut`.
RECENT = 20_000
LONGEST_TEXT = 2000
_NO_PARAMS: Params = {}


class _Running(NamedTuple):
    """A running leg. These are the state's own objects, so they keep their final figures after the state drops them."""

    update: Update
    attempt: Attempt
    hardware: str
    choice: Choice


class Recorder:
    """Collects history records in a Digest, from the events and instructions of the state machine."""

    def __init__(self, state: State) -> None:
        """Start recording, including the requests, legs and rentals that are open in this state."""
        self.state, self._tariff = state, state.tariff
        self._digest = Digest(state.now_s)
        self._requests: dict[str, Request] = {}
        self._running: dict[str, _Running] = {}
        # Legs since the last cut that were stopped or lost, and whose workers may yet report their last energy.
        self._unreported: dict[str, tuple[LegRecord, StoppedAttempt]] = {}
        self.recent_legs: deque[LegRecord] = deque(maxlen=RECENT)
        self.recent_requests: deque[RequestRecord] = deque(maxlen=RECENT)
        self.recent_rentals: deque[RentalRecord] = deque(maxlen=RECENT)
        # By worker, the state's own Rental and its pool's policy, for each rented worker that has joined.
        self._rentals: dict[str, tuple[Rental, PoolPolicy]] = {}
        for worker in state.rentals:
            self._begin_rental(worker)
        self._remember_requests(state.updates.values())
        self._count_pool()
        for update in state.updates.values():
            self._begin_leg(update)

    def note(self, event: events.Event, instructions: list[Instruction]) -> None:
        """Call this right after `apply`, with its event and result. It may be skipped if there were no instructions."""
        if isinstance(event, events.EpochDone) and not any(isinstance(each, Send | Settle) for each in instructions):
            return
        if isinstance(event, events.LegEnded) and event.attempt in self._unreported:
            record, stopped = self._unreported[event.attempt]
            record.energy, record.reported_later = stopped.energy, not stopped.unreported
        updates, admits = self.state.updates, isinstance(event, events.Requested | events.Configured)
        if isinstance(event, events.WorkerJoined):
            self._count_pool()
            self._begin_rental(event.worker.id)
        elif isinstance(event, events.TariffChanged):
            self._tariff = splice(self._tariff, event.tariff, self.state.now_s)
        for each in instructions:
            if isinstance(each, Replan):
                self._end_leg(each.update, event)
                if admits and each.update is None:
                    self._remember_requests(updates.values())
                elif admits and each.update in updates:
                    self._remember_requests([updates[each.update]])
            elif isinstance(each, Send) and isinstance(each.order, Leg):
                self._end_leg(each.order.update, event)
                if each.order.update not in self._running:
                    self._begin_leg(updates[each.order.update])
            elif isinstance(each, Settle):
                self._end_request(each.outcome)
            elif isinstance(each, StopWorker):
                self._end_rental(each)

    def cut(self) -> Digest:
        """Return the digest of all that has ended since the last cut, and start a new one."""
        now_s, digest, self._unreported = self.state.now_s, self._digest, {}
        digest.tariff = between(self._tariff, digest.from_s, now_s)
        oldest_s = min((each.attempt.started_s for each in self._running.values()), default=now_s)
        oldest_s = min([oldest_s, *(rental.started_s for rental, _ in self._rentals.values())])
        self._digest, self._tariff = Digest(now_s), between(self._tariff, oldest_s, inf)
        self._count_pool()
        return digest

    def pickled(self) -> bytes:
        """A copy of the recorder and its state, without the recent records.

        Pickle keeps the objects that they share.
        """
        own = copy.copy(self)
        own.recent_legs, own.recent_requests, own.recent_rentals = deque(maxlen=0), deque(maxlen=0), deque(maxlen=0)
        return pickle.dumps(own)

    def so_far(self, now_s: float) -> Digest:
        """The digest since the last cut, plus the open requests, legs and rentals, and the tariff's future prices."""
        digest, updates = self._digest, self.state.updates.values()
        legs = digest.legs + self.running_legs(max(now_s, self.state.now_s))
        requests, rentals = digest.requests + self.open_requests(updates), digest.rentals + self.open_rentals(now_s)
        return Digest(digest.from_s, legs, requests, digest.pool, self._tariff, rentals)

    def open_rentals(self, now_s: float) -> list[RentalRecord]:
        state, records = self.state, []
        for worker, (rental, _) in self._rentals.items():
            policy = state.pools[rental.pool].policy
            more = policy.hourly_price * billing.unbilled_s(state, worker, now_s) / 3600
            idle = 0.0 if state.workers[worker].attempts else more
            own = replace(rental, rent=rental.rent + more, idle_rent=rental.idle_rent + idle)
            records.append(self._rental(worker, own, policy, max(now_s, state.now_s)))
        return records

    def running_legs(self, now_s: float) -> list[LegRecord]:
        return [self._leg(running, "running", now_s) for running in self._running.values()]

    def open_requests(self, updates: Iterable[Update]) -> list[RequestRecord]:
        now_s = self.state.now_s
        return [
            _request(request, update.id, update.phase, None, late=request.missed_s <= now_s)
            for update in updates
            for request in update.requests
        ]

    def _remember_requests(self, updates: Iterable[Update]) -> None:
        self._requests |= {request.id: request for update in updates for request in update.requests}

    def _begin_rental(self, worker: str) -> None:
        if (rental := self.state.rentals.get(worker)) and worker in self.state.workers:
            self._rentals[worker] = rental, self.state.pools[rental.pool].policy

    def _end_rental(self, stop: StopWorker) -> None:
        if (own := self._rentals.get(stop.worker)) and own[0].id == stop.rental:
            del self._rentals[stop.worker]
            self._digest.rentals.append(record := self._rental(stop.worker, *own, self.state.now_s))
            self.recent_rentals.append(record)

    def _rental(self, worker: str, rental: Rental, policy: PoolPolicy, end_s: float) -> RentalRecord:
        unit, span_s = self._tariff.unit, (rental.started_s, end_s)
        price = None if unit is None else mean_price(self._tariff, *span_s)
        costs = rental.rent, rental.idle_rent, policy.idle_watts, price, unit
        return RentalRecord(rental.id, rental.pool, worker, rental.started_s, end_s, *costs)

    def _begin_leg(self, update: Update) -> None:
        if update.phase == "running" and (attempt := update.attempt):
            hardware = self.state.classes[attempt.worker_class].hardware.name
            self._running[update.id] = _Running(update, attempt, hardware, choice_of(self.state, update, attempt))

    def _end_leg(self, update_id: str | None, event: events.Event) -> None:
        running = self._running.get(update_id) if update_id else None
        if running is None or running.update.attempt is running.attempt:
            return
        del self._running[running.update.id]
        attempt, leg = running.attempt, running.attempt.leg
        own = attempt.closing or (
            event if isinstance(event, events.LegEnded) and event.attempt == leg.attempt else None
        )
        preempted = isinstance(event, events.StartProposed) or not leg.guaranteed
        preempted &= running.update.id in self.state.updates
        result: LegResult = own.result if own else "interrupted" if preempted else "stopped"
        if not own and isinstance(event, events.WorkerLeft) and event.worker in leg.workers:
            result = "lost" if event.lost else "interrupted"
        elif not own and isinstance(event, events.WorkerJoined) and event.worker.id in leg.workers:
            result = "lost"
        elif not own and isinstance(event, events.RentalEnded) and event.worker in leg.workers:
            result = "interrupted" if event.preempted else "lost"
        record = self._leg(running, result, self.state.now_s)
        record.error = _clipped(own.error) if own else ""
        if stopped := self.state.stopped.get(record.attempt):
            self._unreported[record.attempt] = record, stopped
        self._digest.legs.append(record)
        self.recent_legs.append(record)

    def _leg(self, running: _Running, result: LegResult, end_s: float) -> LegRecord:
        update, attempt, hardware, choice = running
        leg, unit = attempt.leg, self._tariff.unit
        last_epoch = update.epochs if result == "finished" else update.epochs_done
        return LegRecord(
            attempt=leg.attempt,
            update=update.id,
            request=update.requests[0].id,
            model=update.model,
            workers=leg.workers,
            hardware=hardware,
            start_s=attempt.started_s,
            end_s=end_s,
            result=result,
            first_epoch=leg.first_epoch,
            last_epoch=last_epoch,
            epochs=leg.epochs,
            samples=leg.samples,
            energy=attempt.energy,
            why=choice.why,
            power_limit_w=leg.power_limit_w,
            price=None if unit is None else mean_price(self._tariff, attempt.started_s, end_s),
            unit=unit,
            saved_j=choice.saved_j(last_epoch - leg.first_epoch),
            trial=update.trial is not None,
            guaranteed=leg.guaranteed,
            packed=leg.packed and attempt.has_shared,
            rent=billing.rent_of(self.state, attempt, end_s),
        )

    def _end_request(self, outcome: Outcome) -> None:
        now_s, reason = self.state.now_s, _clipped(outcome.reason)
        if request := self._requests.pop(outcome.request, None):
            record = _request(request, outcome.update, outcome.status, now_s, outcome.late, outcome.version, reason)
        else:  # It was never admitted.
            facts = outcome.request, outcome.model, outcome.request, outcome.status, now_s - outcome.latency_s
            trial = outcome.request.startswith(TRIAL_PREFIX)
            record = RequestRecord(*facts, None, now_s, late=False, reason=reason, trial=trial)
        self._digest.requests.append(record)
        self.recent_requests.append(record)

    def _count_pool(self) -> None:
        pool, counts = self._digest.pool, Counter[str]()
        for workers in (each for each in self.state.classes.values() if each.pool is None):
            name = workers.hardware.name
            counts[name] += workers.count
            if name not in pool or counts[name] > pool[name].workers:
                pool[name] = PeakWorkers(workers.hardware, counts[name])


def _request(
    request: Request,
    update: str,
    status: str,
    end_s: float | None,
    late: bool,
    version: int | None = None,
    reason: str = "",
) -> RequestRecord:
    return RequestRecord(
        id=request.id,
        model=request.model,
        update=update,
        status=status,
        arrival_s=request.arrival_s,
        due_s=request.due_s if isfinite(request.due_s) else None,
        end_s=end_s,
        late=late,
        cause=request.cause,
        version=version,
        reason=reason,
        profile=request.profile,
        samples=request.samples,
        old_samples=request.old_samples,
        epochs=request.epochs,
        weight=request.weight,
        penalty=request.penalty,
        alone=request.alone,
        trial=request.trial is not None,
        workers=request.workers,
        params=request.params if status in UNSERVED and not request.trial else _NO_PARAMS,
    )


def _clipped(text: str) -> str:
    """Shorten a long error in the middle, since it starts with its cause and ends with the trainer's last output."""
    half = LONGEST_TEXT // 2
    return text if len(text) <= LONGEST_TEXT else f"{text[:half]}\n…\n{text[-half:]}"
