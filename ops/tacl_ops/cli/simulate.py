"""`tacl simulate`."""

from pathlib import Path
from typing import Annotated

import typer


def simulate(folder: Path, out: Annotated[Path, typer.Option()], policy: str = "tacl", seed: int = 0) -> None:
    """Try tacl on a cluster that a folder of tables describes."""
    from tacl_ops.sim import engine, ledger
    from tacl_ops.sim.folder import read_scenario
    from tacl_ops.sim.policies import make_policy

    scenario = read_scenario(folder)
    rows = engine.simulate(scenario, make_policy(policy, seed))
    out.mkdir(parents=True, exist_ok=True)
    ledger.write_ledger(out / "legs.csv", rows)
    print(ledger.measure(scenario, rows))
