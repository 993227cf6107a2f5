"""`tacl simulate`."""

from pathlib import Path
from typing import Annotated

import typer

POLICIES = "tacl, whole, random, fastest, thriftiest, deferrable, or your own as module:function"


def simulate(
    folder: Annotated[
        Path | None, typer.Argument(metavar="DIR", help="A scenario.", show_default="a day on 100 GPUs")
    ] = None,
    out: Annotated[Path, typer.Option(help="Where legs.csv, summary.json and report.html go.")] = Path("simulation"),
    policy: Annotated[str, typer.Option(help=f"Whose ledger to write: {POLICIES}.")] = "tacl",
    compare: Annotated[
        list[str] | None,
        typer.Option(
            help='A policy to set beside it, "all" or "none". Repeatable.', show_default="the four simple ones"
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The same seed gives the same ledger.")] = 0,
    example: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Only write the built-in scenario there, to edit.")
    ] = None,
) -> None:
    """Try tacl on a cluster that a folder of tables describes, beside other policies."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    from tacl_ops.simulator import report as reports
    from tacl_ops.simulator.folder import read_scenario, write_scenario
    from tacl_ops.simulator.policies import BASELINES, BUILT_IN, run_policies
    from tacl_ops.simulator.reference import reference_day

    if example:
        write_scenario(reference_day(), example)
        typer.echo(f"Wrote {example}. Edit its tables, then give that folder to tacl simulate.")
        return
    scenario = read_scenario(folder) if folder else reference_day()
    groups = {"all": BUILT_IN, "none": ()}
    names = dict.fromkeys([policy, *(name for word in compare or BASELINES for name in groups.get(word, [word]))])
    out.mkdir(parents=True, exist_ok=True)
    errors = Console(stderr=True)
    if names.keys() & {"tacl", "whole"}:
        from tacl.planner import warm_up

        with errors.status("Loading the planner. Its first run compiles it, which takes a few seconds."):
            warm_up()
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        bars = {name: progress.add_task(escape(name), total=len(scenario.requests)) for name in names}
        ledgers = run_policies(scenario, names, seed, lambda name: progress.advance(bars[name]))
    Console().print(reports.terminal_table(reports.write(out, scenario, ledgers, seed)))
    typer.echo(f"Open {out / 'report.html'} for the timeline. The ledger is {out / 'legs.csv'}.")
