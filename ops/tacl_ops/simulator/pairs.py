"""The speeds of two legs that share a device, worked out from their speeds when neither is throttled.

If the neighbour runs for a share s of the time, the guaranteed leg runs at 1 − s × (1 − its unthrottled speed), and the
neighbour at s × its own. The worker is assumed to have found the largest share within the tolerance.
"""

from tacl.core.domain import TOLERANCE, Leg
from tacl_ops.simulator.scenario import Scenario
from tacl_workers.simulated import Split


def split(scenario: Scenario, worker_class: str, legs: list[Leg]) -> list[Split | None]:
    """The speed of each of the legs, in order. A neighbour that does not fit gets None."""
    if len(legs) < 2:
        return [Split()] * len(legs)
    main_leg, neighbour_leg = sorted(legs, key=lambda leg: not leg.guaranteed)
    main_speed = _speed(scenario, worker_class, main_leg.profile, neighbour_leg.profile)
    neighbour_speed = _speed(scenario, worker_class, neighbour_leg.profile, main_leg.profile)
    if not (main_speed and neighbour_speed) or len(main_leg.workers) > 1:
        return [Split() if leg is main_leg else None for leg in legs]
    share = 1.0
    if main_leg.hurried:
        share = 0.0
    elif main_leg.guaranteed and main_speed < 1:
        share = min(TOLERANCE / (1 + TOLERANCE) / (1 - main_speed), 1.0)
    return [
        Split(1 - share * (1 - main_speed)) if leg is main_leg else Split(share * neighbour_speed, share)
        for leg in legs
    ]


def utilisation(scenario: Scenario, worker_class: str, profile: str) -> float:
    """The share of the device that a profile uses alone.

    Two copies are assumed to fill the device, so a profile that runs at speed f beside itself uses 1 / (2f) of it.
    """
    speed = _speed(scenario, worker_class, profile, profile)
    return min(0.5 / speed, 1.0) if speed else 1.0


def _speed(scenario: Scenario, worker_class: str, profile: str, neighbour: str) -> float:
    row = scenario.pairs.get((worker_class, profile, neighbour))
    return min(row.speed, 1.0) if row else 0.0
