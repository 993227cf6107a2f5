"""Decides which of a worker's executors gets an order. Each executor has one leg state machine.

The caller starts with one executor. It adds an idle one whenever all are busy and there are fewer than `most_legs` plus
`neighbours`.
"""

from collections.abc import Sequence

from tacl.core.domain import Leg
from tacl.core.instructions import LegOrder
from tacl_workers.leg.machine import LegState


def is_unthrottled(leg: Leg) -> bool:
    """Whether the plan counts on the leg's full speed. Every other leg only fills a guaranteed leg's gaps."""
    return leg.guaranteed or leg.packed


def attempts(states: Sequence[LegState]) -> tuple[str, ...]:
    """The attempts that the worker's heartbeat shows."""
    return tuple(attempt for state in states if (attempt := state.attempt))


def executor_for(states: Sequence[LegState], order: LegOrder) -> int:
    """The index of the executor that gets the order. A new leg sent to a busy one ends the leg that runs there."""
    if len(states) == 1:
        return 0
    for number, state in enumerate(states):
        if order.attempt in state.ended or order.attempt in (state.attempt, state.run and state.run.leg.attempt):
            return number
    if not isinstance(order, Leg):
        return 0
    return min(range(len(states)), key=lambda number: _disturbance(states[number], order))


def _disturbance(state: LegState, leg: Leg) -> int:
    """Ranks the executors for a new leg, lowest first.

    Two unthrottled legs run together only if both are packed; otherwise the new one must replace the old one. After
    that come an idle executor, one whose leg is being killed, and one with an opportunistic leg.
    """
    if state.run is None:
        return 1
    current = (state.waiting or state.run).leg
    if is_unthrottled(current) and is_unthrottled(leg) and not (current.packed and leg.packed):
        return 0
    if state.run.kill_reason and not state.waiting:
        return 2
    return 4 if is_unthrottled(current) else 3
