"""The scheduler's state machine: events in, instructions out, with no I/O, clock or randomness.

It records what happened and checks proposals. Every choice is the planner's.
"""

from collections.abc import Callable
from heapq import heappop
from typing import Any

from tacl.core import events
from tacl.core.instructions import Instruction, Replan
from tacl.machine import applier, learning, membership, occupancy, rentals, reports, requests, updates
from tacl.machine.state import State

__all__ = ["State", "apply"]

_HANDLERS: dict[type, Callable[[State, Any], list[Instruction]]] = {
    events.Ticked: lambda state, event: [],
    events.Configured: requests.on_configured,
    events.TariffChanged: requests.on_tariff_changed,
    events.Requested: requests.on_requested,
    events.Cancelled: requests.on_cancelled,
    events.Paused: requests.on_paused,
    events.Drained: membership.on_drained,
    events.ProfileGiven: learning.on_profile_given,
    events.WorkerJoined: rentals.on_worker_joined,
    events.WorkerLeft: rentals.on_worker_left,
    events.ResizeProposed: applier.on_resize_proposed,
    events.GuaranteeProposed: applier.on_guarantee_proposed,
    events.ReserveProposed: applier.on_reserve_proposed,
    events.ReturnProposed: rentals.on_return_proposed,
    events.RentalEnded: rentals.on_rental_ended,
    events.StartDelayed: rentals.on_start_delayed,
    events.PoolLimited: rentals.on_pool_limited,
    events.Loaded: occupancy.on_loaded,
    events.Measured: updates.on_measured,
    events.Pinned: applier.on_pinned,
    events.PinDelayed: updates.on_pin_delayed,
    events.EpochDone: reports.on_epoch_done,
    events.Checkpointed: reports.on_checkpointed,
    events.PauseRequested: reports.on_pause_requested,
    events.LegEnded: reports.on_leg_ended,
    events.Concluded: updates.on_concluded,
    events.Aborted: updates.on_aborted,
    events.RolledBack: updates.on_rolled_back,
}
_TIMERS: dict[str, Callable[[State, str], list[Instruction]]] = {
    "bound": requests.on_bound_passed,
    "retry": updates.on_retry_due,
    "size": requests.on_size_checked,
    "pool": rentals.on_timer,
}


def apply(state: State, entry: events.Entry) -> list[Instruction]:
    """Change `state` in place. The same entries in the same order always give the same instructions."""
    if entry.at_s > state.now_s:
        state.now_s = entry.at_s
    todo: list[Instruction] = []
    event = entry.event
    while state.timers and state.timers[0][0] <= state.now_s:
        _, kind, subject = heappop(state.timers)
        todo += _TIMERS[kind](state, subject)
    if isinstance(event, events.StartProposed):
        todo += applier.on_start_proposed(state, event, attempt=entry.id)
    elif isinstance(event, events.RentProposed):
        todo += rentals.on_rent_proposed(state, event, rental=entry.id)
    else:
        todo += _HANDLERS[type(event)](state, event)
    if state.to_replan:
        todo += map(Replan, state.to_replan)
        state.to_replan = []
    return todo
