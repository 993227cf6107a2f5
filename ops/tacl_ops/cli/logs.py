"""`tacl logs`."""

from typing import Annotated

import typer

from tacl_ops.cli.options import AsJson, ConfigPath, ModelName, Url, connect


def logs(
    model: ModelName,
    update: Annotated[
        str | None, typer.Argument(help="An update's id, or its start.", show_default="the latest")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing: until that update ends, or with no id until Ctrl-C.")
    ] = False,
    config: ConfigPath = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Print what an update's trainer wrote, on whichever machines it ran."""
    from tacl_ops.operate import logs

    (logs.follow if follow else logs.show)(connect(config, url), model, update, as_json=as_json)
