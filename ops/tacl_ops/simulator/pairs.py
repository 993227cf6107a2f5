"""How two legs fare on one device, where only their unthrottled speeds are known.

At share s the guaranteed leg runs at 1 − s × (1 − its pair speed), and its neighbour at s × its own. The coordinator
is taken to have settled on the largest share within the tolerance.
"""

from tacl.core.domain import TOLERANCE, Leg
from tacl_ops.simulator.scenario import Scenario
from tacl_workers.simulated import Split


def split(scenario: Scenario, worker_class: str, legs: list[Leg]) -> list[Split | None]:
    """For each leg in turn. A neighbour that does not fit gets None."""
    if len(legs) < 2:
        return [Split()] * len(legs)
    host, guest = sorted(legs, key=lambda leg: not leg.guaranteed)
    host_speed = _speed(scenario, worker_class, host.profile, guest.profile)
    guest_speed = _speed(scenario, worker_class, guest.profile, host.profile)
    if not (host_speed and guest_speed) or len(host.workers) > 1:
        return [Split() if leg is host else None for leg in legs]
    share = 1.0
    if host.hurried:
        share = 0.0
    elif host.guaranteed and host_speed < 1:
        share = min(TOLERANCE / (1 + TOLERANCE) / (1 - host_speed), 1.0)
    return [Split(1 - share * (1 - host_speed)) if leg is host else Split(share * guest_speed, share) for leg in legs]


def utilisation(scenario: Scenario, worker_class: str, profile: str) -> float:
    """Alone. Two copies are taken to fill the device, so one that runs at speed f beside itself uses 1 / 2f of it."""
    speed = _speed(scenario, worker_class, profile, profile)
    return min(0.5 / speed, 1.0) if speed else 1.0


def _speed(scenario: Scenario, worker_class: str, profile: str, neighbour: str) -> float:
    row = scenario.pairs.get((worker_class, profile, neighbour))
    return min(row.speed, 1.0) if row else 0.0
