"""What the training has taken, and what else it might have."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tacl.errors import TaclError
from tacl_ops.cli.options import AsJson, ConfigPath, Since, SomeModels, Until, period_s, print_json


class Period(StrEnum):
    all = "all"
    day = "day"
    week = "week"
    month = "month"


def report(
    models: SomeModels = None,
    since: Since = "30d",
    until: Until = None,
    by: Annotated[Period, typer.Option(help="One row for each model and each of these, in local time.")] = Period.all,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV. An empty cell is not known.")] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Add up energy, cost, carbon and bounds, by model and period."""
    from tacl.config import load
    from tacl.views.history.reader import Reader
    from tacl_ops.operate import report

    if as_csv and as_json:
        raise TaclError("give one of --csv and --json")
    reader = Reader(loaded := load(config))
    made = report.make(reader, loaded, models or [], *period_s(since, until, reader.now_s()), by.value)
    if as_json:
        print_json(report.lines_of(made))
    else:
        print(report.as_csv(made) if as_csv else report.as_text(made) + "\n", end="")


def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder for the scenario.")],
    since: Since = "7d",
    until: Until = None,
    config: ConfigPath = None,
) -> None:
    """Turn what has run here into a scenario, to try other policies, bounds or workers with tacl simulate."""
    import shlex

    from tacl.config import load
    from tacl.views.history.reader import Reader
    from tacl_ops.operate.export import scenario_of
    from tacl_ops.operate.text import printable
    from tacl_ops.simulator.folder import write_scenario

    reader = Reader(load(config))
    from_s, to_s = period_s(since, until, reader.now_s())
    scenario, notes = scenario_of(reader.state, reader.since(from_s), from_s, to_s)
    write_scenario(scenario, folder)
    print(printable("\n".join(notes), lines=True))
    print(f"\nEdit the tables in {folder} as you like, then: tacl simulate {shlex.quote(str(folder))}")
