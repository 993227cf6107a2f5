"""`tacl submit`, `tacl cancel` and `tacl retry`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tacl.errors import TaclError
from tacl_ops.cli.options import (
    AsJson,
    ConfigPath,
    Exit,
    ModelName,
    Timeout,
    Url,
    connect,
    duration_s,
    model_names,
    print_json,
)

if TYPE_CHECKING:
    from tacl.client import Client

Wait = Annotated[
    bool, typer.Option("--wait", help="Wait for the end; exit with 1 unless it makes a version or nothing is new.")
]


def submit(
    model: ModelName,
    within: Annotated[str | None, typer.Option(help='A bound such as "10m".', show_default="the model's")] = None,
    key: Annotated[str | None, typer.Option(help="A repeat with this key asks again only after a failure.")] = None,
    params: Annotated[str, typer.Option(help="A JSON object, for the trainer's TACL_PARAMS.")] = "{}",
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Start from nothing, and learn all its data again.")
    ] = False,
    wait: Wait = False,
    timeout: Timeout = None,
    config: ConfigPath = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Ask for a model to learn its unlearnt data now, whatever its trigger says. Prints the request's id."""
    import json

    from tacl.client import Client

    try:
        settings = json.loads(params)
    except (ValueError, RecursionError) as error:
        raise TaclError(f"--params is not JSON: {error}") from None
    timeout_s, client = duration_s("--timeout", timeout), Client(config, url=url)
    request = client.submit(model, key=key, within=within, params=settings, from_scratch=from_scratch)
    print_or_wait(client, request, timeout_s, wait=wait, as_json=as_json)


def cancel(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL|ID",
            help="A model, for all its open requests; or the start of an update's or request's id.",
            autocompletion=model_names,
        ),
    ],
    config: ConfigPath = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Cancel open requests, and stop their training. Their data stays unlearnt."""
    from tacl.actions import control
    from tacl_ops.operate.text import counted, printable

    done = connect(config, url).call(control.cancel, names=names)
    outcomes = done.outcomes
    if as_json:
        print_json(outcomes)
    else:
        for outcome in outcomes:
            ending = "cancelled" if outcome.status == "cancelled" else f"too late, it had ended as {outcome.status}"
            print(printable(f"{outcome.model}: request {outcome.request}: {ending}"))
        if not outcomes:
            print("nothing is open")
    if done.restarted:
        others, models = counted(done.restarted, "request"), " ".join(done.restarted_models)
        _say(f'{others} merged with it will start again; "tacl cancel {models}" cancels all')
    for model in done.watched_models:
        _say(f'the watcher will ask for that data again; "tacl pause {model}" keeps it from training')
    if any(outcome.status != "cancelled" for outcome in outcomes):
        raise typer.Exit(Exit.FAILED)


def retry(
    name: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|ID", help="A model, for its last update; or the start of an id.", autocompletion=model_names
        ),
    ],
    wait: Wait = False,
    timeout: Timeout = None,
    config: ConfigPath = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Ask again for an update that came to nothing, with its bound and parameters, and any data held for failing."""
    from tacl.actions import control
    from tacl.client import Client

    timeout_s = duration_s("--timeout", timeout)
    again = connect(config, url).call(control.retry, name=name)
    for hold in again.released:
        _say(f"hold {hold.id} ({hold.amount}) counts as new data again")
    print_or_wait(Client(config, url=url), again.request, timeout_s, wait=wait, as_json=as_json)


def print_or_wait(client: "Client", request: str, timeout_s: float | None, *, wait: bool, as_json: bool) -> None:
    from tacl.core.outcomes import ended_well
    from tacl.core.units import show_duration
    from tacl_ops.operate.text import printable

    if not as_json:
        print(request, flush=True)
    if not client.has_scheduler():
        _say("no scheduler is running; the request is kept until one starts")
    try:
        outcome = client.wait(request, timeout_s) if wait or timeout_s is not None else None
    except TimeoutError:
        if as_json:
            print_json({"request": request})
        _say(f"request {request} is still open after {show_duration(timeout_s or 0)}, and goes on")
        raise typer.Exit(Exit.TIMED_OUT) from None
    if as_json:
        print_json(outcome or {"request": request})
    elif outcome and outcome.status == "published":
        took = show_duration(outcome.latency_s) + (", past its bound" if outcome.late else "")
        print(f"{outcome.model}: version {outcome.version} published after {took}")
    elif outcome and outcome.status == "candidate":
        took = show_duration(outcome.latency_s) + (", past its bound" if outcome.late else "")
        print(f"{outcome.model}: version {outcome.version} trained after {took}, and not live: {outcome.reason}")
        print(f'"tacl promote {outcome.model} {outcome.version}" makes it live')
    elif outcome and ended_well(outcome):
        print(f"{outcome.model}: nothing to do: {printable(outcome.reason)}")
    if outcome and not ended_well(outcome):
        raise TaclError(f"{outcome.model}: {outcome.status}: {outcome.reason}")


def _say(text: str) -> None:
    print(f"tacl: {text}", file=sys.stderr)
