"""`tacl logs`."""

from typing import Annotated

import typer

from tacl_ops.cli.options import AsJson, ConfigPath, ModelName


def logs(
    model: ModelName,
    update: Annotated[
        str | None, typer.Argument(help="An update's id, or its start.", show_default="the latest")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing: until that update ends, or with no id until Ctrl-C.")
    ] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Print what an update's trainer wrote, on whichever machines it ran."""
    from tacl.config import load
    from tacl_ops.operate import logs

    loaded = load(config)
    loaded.model(model)
    (logs.follow if follow else logs.show)(loaded, model, update, as_json=as_json)
