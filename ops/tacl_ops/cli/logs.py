"""`tacl logs`."""

import sys
from typing import Annotated

import typer

from tacl.errors import TaclError
from tacl_ops.cli.options import ConfigPath, ModelName


def logs(
    model: ModelName,
    update: Annotated[str | None, typer.Argument(help="An update's id.", show_default="the latest")] = None,
    config_path: ConfigPath = None,
) -> None:
    """Print what an update's trainer wrote, on whichever machines it ran."""
    from tacl import config
    from tacl.store import Store

    settings = config.load(config_path)
    settings.model(model)
    found = Store(settings.store).model(model).logs(update)
    if not found and update:
        raise TaclError(f'model "{model}" has no log of an update {update!r}; leave the id out for the latest')
    if not found:
        raise TaclError(f'model "{model}" has no log yet; "tacl status" says when it will train')
    for number, log in enumerate(found, 1):
        print(f"--- update {log.update}, leg {number} of {len(found)} ---", file=sys.stderr, flush=True)
        typer.echo(log.text, nl=bool(log.text) and not log.text.endswith("\n"))
