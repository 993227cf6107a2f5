"""`tacl replay`."""

from pathlib import Path
from typing import Annotated

import typer

from tacl_ops.cli.options import ConfigPath


def replay(
    recording: Annotated[
        Path | None, typer.Argument(help="A file that --save wrote.", show_default="this project's log")
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Also write the log and its decisions to this file.")] = None,
    show: Annotated[bool, typer.Option("--show", help="Print each entry and the decisions on it.")] = False,
    config: ConfigPath = None,
) -> None:
    """Run the log through the state machine again, without the planner, and check that it decides the same."""
    from tacl_ops.operate import replay

    segments = replay.from_file(recording) if recording else replay.from_project(config)
    if not replay.check(segments, save, show=show):
        raise typer.Exit(1)
