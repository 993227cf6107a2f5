"""A worker has one leg machine, a seat, for each leg that it runs. This module routes the worker's orders to them.

The caller starts with one seat, and adds an idle one whenever none is free and it has fewer than `most_legs` plus
`neighbours`.
"""

from collections.abc import Sequence

from tacl.core.domain import Leg
from tacl.core.instructions import LegOrder
from tacl_workers.leg.machine import State


def is_planned(leg: Leg) -> bool:
    """Whether the plan counts on the leg's speed, so that it is never throttled. Any other leg is a neighbour."""
    return leg.guaranteed or leg.packed


def attempts(seats: Sequence[State]) -> tuple[str, ...]:
    """The attempts that the worker's heartbeat shows."""
    return tuple(attempt for seat in seats if (attempt := seat.attempt))


def seat_for(seats: Sequence[State], order: LegOrder) -> int:
    """Which seat gets the order. A new leg that comes to an occupied seat ends the leg there, and waits for that."""
    if len(seats) == 1:
        return 0
    for number, seat in enumerate(seats):
        if order.attempt in seat.ended or order.attempt in (seat.attempt, seat.run and seat.run.leg.attempt):
            return number
    if not isinstance(order, Leg):
        return 0
    return min(range(len(seats)), key=lambda number: _disturbance(seats[number], order))


def _disturbance(seat: State, leg: Leg) -> int:
    """Two planned legs run together only if both are packed. Otherwise the newer one takes the older one's seat."""
    if seat.run is None:
        return 1
    seated = (seat.waiting or seat.run).leg
    if is_planned(seated) and is_planned(leg) and not (seated.packed and leg.packed):
        return 0
    if seat.run.verdict and not seat.waiting:
        return 2
    return 4 if is_planned(seated) else 3
