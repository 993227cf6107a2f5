"""Policies by name."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tacl.errors import TaclError
from tacl_ops.simulator import baselines
from tacl_ops.simulator.engine import Policy, simulate
from tacl_ops.simulator.ledger import SimulationLedger
from tacl_ops.simulator.scenario import Scenario
from tacl_ops.simulator.snapshot import FunctionPolicy, Snapshot

BASELINES = {
    "random": baselines.random,
    "fastest": baselines.fastest,
    "thriftiest": baselines.thriftiest,
    "deferrable": baselines.deferrable,
}
BUILT_IN = ("tacl", "whole", *BASELINES)


def make_policy(name: str, seed: int) -> Policy:
    """A fresh policy, for one run."""
    if name in ("tacl", "whole"):
        from tacl.planner import AnnealingPolicy

        return AnnealingPolicy(seed) if name == "tacl" else AnnealingPolicy(seed, whole=True)
    return FunctionPolicy(BASELINES.get(name) or _users_function(name), seed)


def run_policies(
    scenario: Scenario, names: Iterable[str], seed: int, on_served: Callable[[str], object] = lambda name: None
) -> dict[str, SimulationLedger]:
    """Each policy's ledger. A wrong name is refused before any of them runs."""
    policies = {name: make_policy(name, seed) for name in names}
    return {
        name: simulate(scenario, policy, partial(on_served, name), hooked=name not in BASELINES)
        for name, policy in policies.items()
    }


def _users_function(name: str) -> Callable[[Snapshot], Any]:
    if ":" not in name:
        raise TaclError(f'there is no policy "{name}"; choose {", ".join(BUILT_IN)}, or your own as module:function')
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        hint = "name it as Python would import it from this folder, such as policy:decide for policy.py"
        raise TaclError(f'cannot load policy "{name}": {error}; {hint}') from None
    if not callable(function):
        raise TaclError(f'policy "{name}" is not a function')
    return function  # type: ignore[no-any-return]
