"""Asking for an update, and seeing how things stand."""

import sys
from typing import Annotated

import typer

from tacl.errors import TaclError
from tacl_ops.cli.options import AsJson, ConfigPath, ModelName, print_json


def status(config: ConfigPath = None, as_json: AsJson = False) -> None:
    """Show each model's live version and new data, the open updates and the workers.

    Exits with 1 if a part of tacl is not running.
    """
    from tacl.bus import Bus
    from tacl.config import load
    from tacl.status import gather

    loaded = load(config)
    try:
        found = gather(Bus.of(loaded), loaded)
    except TaclError as error:
        found = gather(None, loaded)
        found.problems.insert(0, str(error))
    if as_json:
        print_json(found)
    else:
        from tacl_ops.status_text import show

        show(found)
    if found.problems:
        raise typer.Exit(1)


def submit(
    model: ModelName,
    within: Annotated[str | None, typer.Option(help='A bound such as "10m".', show_default="the model's")] = None,
    key: Annotated[str | None, typer.Option(help="A repeat with the same key is the same request.")] = None,
    params: Annotated[str, typer.Option(help="A JSON object, for the trainer's TACL_PARAMS.")] = "{}",
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the end; exit with 1 unless it is published.")] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Ask for a model to learn its unlearnt data now, whatever its trigger says. Prints the request's id."""
    import json

    from tacl.client import Client
    from tacl.units import show_duration

    try:
        settings = json.loads(params)
    except (ValueError, RecursionError) as error:
        raise TaclError(f"--params is not JSON: {error}") from None
    client = Client(config)
    request = client.submit(model, key=key, within=within, params=settings)
    if not as_json:
        print(request, flush=True)
    if not client.has_scheduler():
        print("tacl: no scheduler is running; the request is kept until one starts", file=sys.stderr)
    outcome = client.wait(request) if wait else None
    if as_json:
        print_json(outcome or {"request": request})
    elif outcome and outcome.status == "published":
        took = show_duration(outcome.latency_s) + (", past its bound" if outcome.late else "")
        print(f"{model}: version {outcome.version} published after {took}")
    if outcome and outcome.status != "published":
        raise TaclError(f"{model}: {outcome.status}: {outcome.reason}")
