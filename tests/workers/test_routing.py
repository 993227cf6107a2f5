"""Which leg machine of a worker gets an order."""

import pytest

from tacl.core.domain import Energy, Leg
from tacl.core.instructions import StopLeg
from tacl_workers.leg import machine
from tacl_workers.sharing import routing

KINDS = {
    "packed": {"packed": True},
    "packed and opportunistic": {"packed": True, "guaranteed": False},
    "guaranteed": {},
    "neighbour": {"guaranteed": False},
}


def leg(attempt, kind):
    return Leg(attempt, attempt, "m", ("w",), 9, 9, 1.0, "m", **KINDS[kind])


def running(*kinds):
    states = [machine.LegState() for _ in kinds]
    for number, (state, kind) in enumerate(zip(states, kinds, strict=True)):
        if kind:
            machine.apply(state, machine.Ordered(leg(str(number), kind)), 0.0, Energy())
    return states


@pytest.mark.parametrize(
    ("present", "new", "executor"),
    [
        (("packed", "packed and opportunistic", None), "packed", 2),
        (("packed", None), "packed and opportunistic", 1),
        (("packed", None), "neighbour", 1),
        ((None, "guaranteed"), "packed", 1),
        ((None, "packed and opportunistic"), "guaranteed", 1),
        (("neighbour", "guaranteed", None), "guaranteed", 1),
        (("packed and opportunistic", "neighbour"), "packed", 1),
    ],
)
def test_only_packed_legs_run_together_and_an_opportunistic_leg_is_replaced_first(present, new, executor):
    assert routing.executor_for(running(*present), leg("new", new)) == executor


def test_on_a_full_worker_a_packed_leg_waits_for_the_one_that_is_being_stopped():
    states = running("packed", "packed", "packed")
    machine.apply(states[routing.executor_for(states, StopLeg("1"))], StopLeg("1"), 0.0, Energy())
    assert routing.executor_for(states, leg("new", "packed")) == 1
    assert routing.executor_for(states, leg("2", "packed")) == 2
