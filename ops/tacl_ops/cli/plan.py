"""`tacl plan`."""

from pathlib import Path
from typing import Annotated

import typer

from tacl.errors import TaclError

LONGEST_BUDGET_S = 86_400


def plan(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A scenario.")],
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="The search's wall time.")] = 3.0,
    whole: Annotated[bool, typer.Option("--whole", help="Run each request in one leg, and merge none.")] = False,
    out: Annotated[Path, typer.Option(help="Where legs.csv, summary.json and report.html go.")] = Path("plan"),
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seeds the search.")] = 0,
) -> None:
    """Plan a scenario once, with every request known beforehand."""
    if not 0 <= budget <= LONGEST_BUDGET_S:
        raise TaclError(f"--budget is {budget:g}; give a number of seconds from 0 to {LONGEST_BUDGET_S:,}")
    from rich.console import Console

    from tacl_ops.simulator import report as reports
    from tacl_ops.simulator.folder import read_scenario
    from tacl_ops.simulator.offline import plan_once

    scenario = read_scenario(folder)
    out.mkdir(parents=True, exist_ok=True)
    with Console(stderr=True).status("Planning (the first run also compiles the planner)"):
        ledger = plan_once(scenario, budget, whole=whole, seed=seed)
    Console().print(reports.terminal_table(reports.write(out, scenario, {"plan": ledger}, seed)))
    typer.echo(f"Open {out / 'report.html'} for the timeline. The ledger is {out / 'legs.csv'}.")
