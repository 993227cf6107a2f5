"""Asking for an update, taking that back, and asking again."""

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from tacl.errors import TaclError
from tacl_ops.cli.options import AsJson, ConfigPath, Exit, ModelName, Timeout, duration_s, model_names, print_json

if TYPE_CHECKING:
    from tacl.client import Client

CANCEL_S = 10.0

Wait = Annotated[
    bool, typer.Option("--wait", help="Wait for the end; exit with 1 unless it makes a version or nothing is new.")
]


def submit(
    model: ModelName,
    within: Annotated[str | None, typer.Option(help='A bound such as "10m".', show_default="the model's")] = None,
    key: Annotated[str | None, typer.Option(help="A repeat with this key asks again only after a failure.")] = None,
    params: Annotated[str, typer.Option(help="A JSON object, for the trainer's TACL_PARAMS.")] = "{}",
    wait: Wait = False,
    timeout: Timeout = None,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Ask for a model to learn its unlearnt data now, whatever its trigger says. Prints the request's id."""
    import json

    from tacl.client import Client

    try:
        settings = json.loads(params)
    except (ValueError, RecursionError) as error:
        raise TaclError(f"--params is not JSON: {error}") from None
    timeout_s, client = duration_s("--timeout", timeout), Client(config)
    request = client.submit(model, key=key, within=within, params=settings)
    _see_through(client, request, timeout_s, wait=wait, as_json=as_json)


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
    as_json: AsJson = False,
) -> None:
    """Cancel open requests, and stop their training. Their data stays unlearnt."""
    from tacl.client import Client
    from tacl.config import load
    from tacl.views.history.reader import Reader
    from tacl_ops.operate.steering import open_requests
    from tacl_ops.operate.text import counted, printable

    client, reader = Client(config), Reader(loaded := load(config))
    requests = list(dict.fromkeys(request for name in names for request in open_requests(reader, loaded, name)))
    state = reader.state
    updates = [state.updates[name] for name in {state.requests[each] for each in requests if each in state.requests}]
    watched = {update.model for update in updates if any(each.batch for each in update.requests)}
    client.cancel(*requests)
    if not client.has_scheduler():
        _say("no scheduler is running; it is cancelled when one starts")
        raise typer.Exit(Exit.NOT_RUNNING)
    give_up_s = time.monotonic() + CANCEL_S
    try:
        outcomes = [client.wait(request, max(give_up_s - time.monotonic(), 0)) for request in requests]
    except TimeoutError:
        raise TaclError("too late: it is being published, and the store is slow to answer") from None
    if as_json:
        print_json(outcomes)
    else:
        for outcome in outcomes:
            ending = "cancelled" if outcome.status == "cancelled" else f"too late, it had ended as {outcome.status}"
            print(printable(f"{outcome.model}: request {outcome.request}: {ending}"))
        if not outcomes:
            print("nothing is open")
    if others := len({each.id for update in updates for each in update.requests}.difference(requests)):
        models = " ".join(sorted({update.model for update in updates}))
        _say(f'{counted(others, "request")} merged with it will start again; "tacl cancel {models}" cancels all')
    for model in sorted(watched):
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
    as_json: AsJson = False,
) -> None:
    """Ask again for an update that came to nothing, with its bound and parameters, and any data held for failing."""
    from tacl.client import Client
    from tacl.config import load
    from tacl.views.history.reader import Reader
    from tacl_ops.operate.steering import prepare_retry

    timeout_s, client, loaded = duration_s("--timeout", timeout), Client(config), load(config)
    failed = prepare_retry(Reader(loaded), loaded, name, _say)
    within_s = None if failed.due_s is None else round(failed.due_s - failed.arrival_s, 3)
    request = client.submit(failed.model, within=within_s, params=failed.params)
    _see_through(client, request, timeout_s, wait=wait, as_json=as_json)


def _see_through(client: "Client", request: str, timeout_s: float | None, *, wait: bool, as_json: bool) -> None:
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
