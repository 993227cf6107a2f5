"""Decides when and where each update runs. It is pure: time arrives in the calls, and randomness comes from a seed."""

from functools import cache

from tacl.core.domain import Costs, Hardware, Penalty, Tariff, WorkerInfo
from tacl.core.events import Proposal
from tacl.estimates.modes import Mode
from tacl.machine.state import State
from tacl.planner.kernels.jit import compiling, interpreted
from tacl.planner.observation import Bound, ClassInfo, ClusterInfo, Observation, UpdateInfo, observe
from tacl.planner.options import Options
from tacl.planner.planner import Planner
from tacl.planner.prices import FEWEST
from tacl.planner.shard import PlannedLeg

__all__ = ["AnnealingPolicy", "Observation", "Options", "PlannedLeg", "Planner", "interpreted", "observe", "warm_up"]

# The published TA-CLM method, which runs each update in one leg and merges no requests.
WHOLE = Options(legs=False, merging=False, penalty=Penalty("exponential"))


class AnnealingPolicy:
    """The planner as a simulator policy. It makes the scheduler's calls, with no time passing between them."""

    def __init__(self, seed: int = 0, *, whole: bool = False) -> None:
        self.planner = Planner(seed, WHOLE if whole else Options())

    def propose(self, state: State, changed: set[str] | None) -> list[Proposal]:
        self.planner.absorb(observe(state, changed))
        while True:
            self.planner.improve()
            if (proposals := self.planner.proposals(state.now_s)) or self.wake_s > state.now_s:
                return proposals

    @property
    def wake_s(self) -> float:
        return self.planner.wake_s


@cache
def warm_up() -> None:
    """Compile every kernel, or load it from numba's cache, by planning a few made-up updates."""
    bound, mode = Bound(0.0, 10.0, 1.0, Penalty()), Mode("any", None, 1.0, 1.0, 0.0, 0.0, 0.0)
    update = UpdateInfo(
        None, (bound,), ("", {}), 1.0, 1.0, 2, 0, [mode], movable=True, unknown=False, sealed=True, waiting=True
    )
    updates: dict[str, UpdateInfo | None] = dict.fromkeys(map(str, range(FEWEST)), update)
    planner = Planner()
    worker = WorkerInfo("any", "any", Hardware("any", "cpu", 1.0))
    cluster = ClusterInfo({"any": 1}, Costs(), Tariff(), {"any": ClassInfo(worker, [worker])})
    with compiling():
        planner.absorb(Observation(0.0, updates, {}, cluster))
        planner.proposals(0.0)
