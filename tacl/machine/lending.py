"""Borrowed legs: trials and queued updates use what the plan leaves over, and the plan does not count on them."""

from heapq import heappush
from itertools import islice
from math import inf

from msgspec.structs import replace

from tacl.core.domain import TOLERANCE
from tacl.core.events import Loaded, LoanProposed
from tacl.core.instructions import Instruction, Replan
from tacl.estimates import outlook
from tacl.estimates.outlook import Mode
from tacl.machine import applier, gangs, legs, seating, sharing, updates
from tacl.machine.state import State, Update, Worker, WorkerClass

# A worker takes a guest while it is less used than this, by a reading no older than that, and one in a window.
BUSY, STALE_S, WINDOW_S = 0.8, 45.0, 30.0
# An update borrows only if this many of its epochs should fit before its planned start.
WORTH_EPOCHS = 2.0
# No event looks at more of a queue, or at more of a class's latest readings.
MOST_BORROWERS, MOST_HOSTS = 8, 64


def on_loaded(state: State, event: Loaded) -> list[Instruction]:
    worker = state.workers.get(event.worker)
    if worker and sorted(event.attempts) == sorted(worker.attempts):
        state.classes[worker.worker_class].hosts.pop(event.worker, None)
        worker.load, worker.load_s = event if event.paced and event.utilisation < BUSY else None, state.now_s
        seating.refile(state, worker)
    return []


def on_loan_proposed(state: State, event: LoanProposed, *, attempt: str) -> list[Instruction]:
    """A bound that presses takes the worker of an opportunistic leg. Else the update waits for a host."""
    repeated = attempt in state.attempts or attempt in state.stopped
    if repeated or applier.objection(state, event.start, now=False) or state.updates[event.update].attempt:
        return []
    update = state.updates[event.update]
    if update.workers > 1 and gangs.overtakes(state, update, event.start.worker_class):
        return applier.on_start_proposed(state, event.start, attempt=attempt)
    patient = outlook.patient_until_s(state, update, event.start.worker_class, event.start.power_limit_w) > state.now_s
    for mode in [] if patient and (update.due_s == inf or not event.urgent) else _wanted(state, update, event):
        workers = state.classes[mode.worker_class]
        latest = map(state.workers.__getitem__, islice(reversed(workers.yielding), MOST_HOSTS))
        if worker := next(
            (each for each in latest if sharing.can_yield(state, each, update, urgent=event.urgent)), None
        ):
            start = event.start
            if mode.worker_class != start.worker_class:
                start = replace(start, worker_class=mode.worker_class, power_limit_w=mode.power_limit_w)
            if applier.objection(state, start, now=False) is None:
                if workers.available:  # One has come free since the proposal.
                    return applier.on_start_proposed(state, start, attempt=attempt)
                [holder, *_] = state.attempts_on(worker)
                seating.reseat(state, holder, borrowed=True)
                return [*applier.on_start_proposed(state, start, attempt=attempt), Replan(holder.leg.update)]
    if outlook.is_movable(state, update) and update.yields < outlook.MOST_YIELDS and not event.start.merge:
        updates.await_loan(state, update, event)
    return []


def lend(state: State, entry_id: str) -> list[Instruction]:
    """Start those that wait to borrow. Updates go before trials, searches take turns, and the oldest goes first."""
    todo: list[Instruction] = []
    turns = sorted(state.spare, key=lambda name: _precedence(state.updates[next(iter(state.spare[name]))]))
    for name in turns:
        for update in map(state.updates.__getitem__, islice(state.spare.get(name, ()), MOST_BORROWERS)):
            if hosts := _for_trial(state, update) if update.trial else _for_update(state, update):
                updates.leave_queue(state, update)
                if name in state.spare:
                    state.spare[name] = state.spare.pop(name)
                    turns.append(name)
                todo += _begin(state, update, hosts, state.next_attempt(entry_id))
                break
            if update.trial:
                break
    return todo


def _precedence(update: Update) -> int:
    return 2 if update.loan is None else 0 if update.loan.urgent else 1


def _begin(state: State, update: Update, hosts: list[Worker], attempt_id: str) -> list[Instruction]:
    todo: list[Instruction] = [Replan(update.id)]
    if (host := hosts[0]).attempts:
        host.lendable_s = state.now_s + WINDOW_S
    if host.attempt and (holder := state.update_of(host.attempt)).attempt and holder.attempt.leg.guaranteed:
        holder.pace = holder.planned_pace = max(holder.pace or 1.0, 1 + TOLERANCE)
        todo.append(Replan(holder.id))
    names = sorted(worker.info.id for worker in hosts)
    return legs.begin(state, update, attempt_id, names, update.epochs, None, borrowed=True) + todo


def _wanted(state: State, update: Update, terms: LoanProposed) -> list[Mode]:
    """The ways on its planned class; and if it is urgent, then those elsewhere that would meet its bound."""
    modes, left = outlook.modes(state, update), update.epochs - update.epochs_done
    own = [mode for mode in modes if mode.worker_class == terms.start.worker_class]
    timely = (mode for mode in modes if state.now_s + mode.startup_s + left * mode.epoch_s <= update.due_s)
    return own + sorted((mode for mode in timely if terms.urgent and mode not in own), key=lambda mode: mode.epoch_s)


def _for_update(state: State, update: Update) -> list[Worker]:
    terms = update.loan
    assert terms is not None
    classes = state.classes.values() if terms.urgent else [state.classes.get(terms.start.worker_class)]
    if not any(workers and workers.hosts for workers in classes):
        return []
    if not (terms.urgent or update.alone or update.sealed) and len(state.models[update.model].lane) > 1:
        return []  # Its start would rule out a merge.
    for mode in _wanted(state, update, terms):
        workers = state.classes[mode.worker_class]
        profile = outlook.profile_of(state, update.profile, workers.hardware.name, None)
        if mode.power_limit_w is None and profile and (host := _host(state, update, workers)):
            spare_s = (terms.start_s - state.now_s) * (1 - (host.load.utilisation if host.load else 0.0))
            needs_s = mode.startup_s + mode.handover_s + min(WORTH_EPOCHS, update.epochs) * mode.epoch_s
            thrifty = not host.attempts or profile.shared_energy <= 1 + TOLERANCE
            if spare_s >= needs_s and (thrifty or terms.urgent):
                return [host]
    return []


def _for_trial(state: State, update: Update) -> list[Worker]:
    usable = [state.classes[mode.worker_class] for mode in outlook.modes(state, update)]
    # The first trial settles its search's hardware, so it waits for that on which the model needs the least energy.
    home = min(usable, key=lambda workers: _cost(state, update, workers), default=None)
    usable = [workers for workers in usable if home and workers.hardware.name == home.hardware.name]
    for workers in usable:
        names = workers.idle if update.workers > 1 else islice(workers.idle, 1)
        idle = gangs.members(state, workers, names, update.workers)[: update.workers]
        if len(idle) == update.workers:
            from_s = max(worker.lendable_s for worker in idle)
            if from_s <= state.now_s:
                return idle
            if not state.now_s < state.lend_s <= from_s:
                state.lend_s = from_s
                heappush(state.timers, (from_s, "lend", ""))
    return next(([host] for workers in usable if update.workers == 1 and (host := _host(state, update, workers))), [])


def _host(state: State, update: Update, workers: WorkerClass) -> Worker | None:
    """A worker that a gang has reserved and does not use yet, or else the least used one that has room."""
    latest = map(state.workers.__getitem__, islice(reversed(workers.hosts), MOST_HOSTS))
    hosts = sorted(latest, key=lambda each: (each.load.utilisation if each.load else 0.0, each.info.id))
    return next((host for host in hosts if not host.attempts or _has_room(state, host, update)), None)


def _has_room(state: State, host: Worker, update: Update) -> bool:
    if host.load is None or host.lendable_s > state.now_s or state.now_s - host.load_s > STALE_S:
        return False
    needs_gb = sharing.guest_memory_gb(state, update, host)
    if needs_gb is None or needs_gb > host.load.free_gb:
        return False
    for attempt in state.attempts_on(host):
        other = state.updates[attempt.leg.update]
        if attempt.borrowed:
            if sharing.guest_memory_gb(state, other, host) is None:
                return False
        elif not sharing.is_sociable(state, other) or sharing.is_hurried(state, other, attempt):
            return False
    return True


def _cost(state: State, update: Update, workers: WorkerClass) -> tuple[float, float]:
    profile = outlook.profile_of(state, update.model, workers.hardware.name, None)
    epoch_j = profile.epoch_s.at(update.samples) * profile.watts if profile else inf
    return epoch_j, outlook.UNKNOWN_WATTS[workers.hardware.device]
