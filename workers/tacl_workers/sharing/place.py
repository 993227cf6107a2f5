"""Room for one leg on a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tacl_workers.devices.usage import Usage
from tacl_workers.leg.machine import State
from tacl_workers.leg.run import LegRun


@dataclass(eq=False)
class Place:
    state: State = field(default_factory=State)
    # The latest leg, which may still be clearing its folder.
    run: LegRun | None = None
    usage: Usage | None = None
    # The share of its speed alone that the other legs leave to its leg.
    share: float = 1.0


def utilisation(places: Sequence[Place]) -> float | None:
    """How busy these legs keep their worker, from 0 to 1."""
    known = [part for place in places if (usage := place.usage) and (part := usage.utilisation) is not None]
    return min(1.0, sum(known)) if known else None
