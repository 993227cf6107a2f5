"""`tacl report` and `tacl export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tacl.errors import TaclError
from tacl_ops.cli.options import AsJson, ConfigPath, Since, SomeModels, Until, Url, connect, print_json, with_time_zone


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
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Add up energy, cost, carbon and bounds, by model and period."""
    from tacl.actions.report import report
    from tacl_ops.operate import report_text

    if as_csv and as_json:
        raise TaclError("give one of --csv and --json")
    span = {"since": with_time_zone(since), "until": with_time_zone(until)}
    made = connect(config, url).call(report, models=models or (), period=by.value, **span)
    if as_json:
        print_json(made.lines)
    else:
        print(report_text.as_csv(made) if as_csv else report_text.as_text(made) + "\n", end="")


def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder for the scenario.")],
    since: Since = "7d",
    until: Until = None,
    config: ConfigPath = None,
    url: Url = None,
) -> None:
    """Turn what has run here into a scenario, to try other policies, bounds or workers with tacl simulate."""
    import shlex

    from tacl.actions.export import export
    from tacl.store.recording import state_of
    from tacl_ops.operate.export import scenario_of
    from tacl_ops.operate.text import printable
    from tacl_ops.simulator.folder import write_scenario

    found = connect(config, url).call(export, since=with_time_zone(since), until=with_time_zone(until))
    scenario, notes = scenario_of(state_of(found.state), found.past, found.from_s, found.to_s)
    write_scenario(scenario, folder)
    print(printable("\n".join(notes), lines=True))
    print(f"\nEdit the tables in {folder} as you like, then: tacl simulate {shlex.quote(str(folder))}")
