"""An executor runs one leg at a time. A worker has one for each leg that it runs at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tacl_workers.devices.usage import Usage
from tacl_workers.leg.machine import LegState
from tacl_workers.leg.run import LegRun


@dataclass(eq=False)
class Executor:
    state: LegState = field(default_factory=LegState)
    # The latest leg, which may still be clearing its folder.
    run: LegRun | None = None
    usage: Usage | None = None
    # The leg's speed beside the worker's other legs, as a share of its speed alone.
    share: float = 1.0


def utilisation(executors: Sequence[Executor]) -> float | None:
    """How busy these legs keep their worker, from 0 to 1."""
    known = [part for executor in executors if (usage := executor.usage) and (part := usage.utilisation) is not None]
    return min(1.0, sum(known)) if known else None
