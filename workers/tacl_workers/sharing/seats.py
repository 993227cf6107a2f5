"""A worker that takes neighbours has a leg machine for each leg that it can run at once. This routes its orders."""

from collections.abc import Sequence

from tacl.core.domain import Leg
from tacl.core.instructions import Order
from tacl_workers.leg.machine import State


def attempts(seats: Sequence[State]) -> tuple[str, ...]:
    """What its heartbeat shows."""
    return tuple(attempt for seat in seats if (attempt := seat.attempt))


def seat_for(seats: Sequence[State], order: Order) -> int:
    """Which machine gets the order. A new leg that comes to an occupied one ends the leg there, and waits for that."""
    if len(seats) == 1:
        return 0
    for number, seat in enumerate(seats):
        if order.attempt in seat.ended or order.attempt in (seat.attempt, seat.run and seat.run.leg.attempt):
            return number
    if not isinstance(order, Leg):
        return 0
    return min(range(len(seats)), key=lambda number: _reluctance(seats[number], order))


def _reluctance(seat: State, leg: Leg) -> int:
    """A guaranteed leg never runs beside another, so it takes that one's place. Else the least is disturbed."""
    if seat.run is None:
        return 1
    guaranteed = (seat.waiting or seat.run).leg.guaranteed
    if guaranteed and leg.guaranteed:
        return 0
    if seat.run.verdict and not seat.waiting:
        return 2
    return 4 if guaranteed else 3
