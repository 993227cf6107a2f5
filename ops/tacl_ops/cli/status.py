"""Seeing how things stand, and how they came to."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from tacl.errors import TaclError, Unreachable
from tacl_ops.cli.options import AsJson, ConfigPath, Exit, Since, SomeModels, model_names, period_s, print_json

if TYPE_CHECKING:
    from tacl.views.history.records import RequestRecord
    from tacl.views.status import Status

WATCH_S = 1.0


def status(
    models: SomeModels = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep showing it, until Ctrl-C.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 4 if a model needs attention.")] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Show whether each model is fresh, the open updates and the workers.

    Exits with 3 if a part of tacl is not running.
    """
    from tacl.bus import Bus
    from tacl.config import load
    from tacl.views.status import gather
    from tacl_ops.operate.status_text import status_text

    loaded, bus = load(config), None
    for name in models or ():
        loaded.model(name)

    def look() -> "Status":
        nonlocal bus
        try:
            bus = bus or Bus.of(loaded)
            return gather(bus, loaded, models)
        except TaclError as error:
            bus, found = None, gather(None, loaded, models)
            found.problems.insert(0, str(error))
            return found

    if watch:
        _watch(look, as_json=as_json)
    found = look()
    if as_json:
        print_json(found)
    else:
        print(status_text(found))
    if found.problems or found.starting:
        raise typer.Exit(Exit.NOT_RUNNING)
    if check and any(model.needs_attention for model in found.models.values()):
        raise typer.Exit(Exit.NEEDS_ATTENTION)


def explain(
    name: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|ID", help="A model, or the start of an update's or request's id.", autocompletion=model_names
        ),
    ],
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Say why an update waits or ran where it did, when it ends, and what a looser bound would save."""
    import msgspec

    from tacl.config import load
    from tacl.views.history.reader import Reader
    from tacl_ops.operate.history_text import explanation_text
    from tacl_ops.operate.lookup import explained, worth_of
    from tacl_ops.operate.text import printable

    reader = Reader(loaded := load(config))
    if (worth := worth_of(reader, loaded, name)) and not as_json:
        print(printable("\n".join(["The automatic trigger:", *(f"  {line}" for line in worth.lines())]), lines=True))
        if not reader.find(lambda each: each.model == name and not each.trial, 1).requests:
            return
        print()
    told = explained(reader, loaded, name)
    if told.requests[0].end_s is None and not reader.has_scheduler():
        told.summary = f"No scheduler is running, so nothing moves. When one last did: {told.summary}"
    if as_json:
        print_json(msgspec.to_builtins(told) | {"worth": worth} if worth else told)
    else:
        print(explanation_text(told))


def history(
    models: SomeModels = None,
    last: Annotated[int, typer.Option("--last", "-n", min=1, max=10**6, help="How many of the latest to show.")] = 20,
    since: Since = None,
    trouble: Annotated[bool, typer.Option("--trouble", help="Only the late, failed and rejected.")] = False,
    trials: Annotated[bool, typer.Option("--trials", help="Tuning trials, in place of updates.")] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """List updates: how each ended, what it took and where it ran."""
    from tacl.config import load
    from tacl.views.history.reader import Reader
    from tacl.views.history.updates import updates_of
    from tacl_ops.operate.history_text import history_text

    def wanted(request: "RequestRecord") -> bool:
        troubled = request.late or request.status in ("failed", "rejected")
        return request.trial == trials and (not models or request.model in models) and (troubled or not trouble)

    reader = Reader(loaded := load(config))
    past = reader.find(wanted, last, period_s(since, None, reader.now_s())[0])
    updates = updates_of(past.legs, past.requests)[-last:]
    for name in () if updates else models or ():
        loaded.model(name)
    if as_json:
        print_json(updates)
    else:
        print(history_text(updates) if updates else f"no {'such ' * bool(since or trouble or trials)}update yet")


def workers(config: ConfigPath = None, as_json: AsJson = False) -> None:
    """List the workers, and what each is doing."""
    from tacl.config import load
    from tacl.core.units import show_duration, show_moment
    from tacl.views.history.reader import Reader
    from tacl.views.scheduler import WorkerView, name_order, worker_views
    from tacl_ops.operate.text import table, toned

    reader = Reader(load(config))
    if not reader.has_scheduler():
        raise Unreachable(
            'no scheduler is running, so it is not known which workers are; start "tacl up" or "tacl scheduler"'
        )
    views, now_s = sorted(worker_views(reader.state, {}), key=lambda each: name_order(each.id)), reader.now_s()
    views += [
        WorkerView(name, "", "drained, away") for name in reader.state.drained if name not in reader.state.workers
    ]
    if as_json:
        print_json(views)
        return
    rows = []
    for each in views:
        doing = (
            [f"{each.model}, update {each.update}, for {show_duration(now_s - each.since_s)}"] if each.since_s else []
        )
        doing += [f"packed with {other.model}, update {other.update}" for other in each.packed]
        doing += [f"beside it {other.model}, update {other.update}" for other in each.neighbours]
        doing += [f"leaves {show_moment(each.until_s, now_s)}"] if each.until_s else []
        rows.append((each.id, each.worker_class, toned(each.state), "; ".join(doing)))
    print(table(("Worker", "Class", "State", "Doing"), rows) if rows else 'there is no worker; start "tacl worker"')


def _watch(look: "Callable[[], Status]", *, as_json: bool) -> None:
    """On a terminal it is redrawn in place. Elsewhere each is printed, and JSON takes one line."""
    import msgspec
    from rich.console import Console
    from rich.text import Text

    from tacl_ops.operate.status_text import status_text

    console = Console()
    if console.is_terminal and not as_json:
        with console.screen() as screen:
            while True:
                screen.update(Text.from_ansi(status_text(look(), cropped=True), no_wrap=True, overflow="ellipsis"))
                time.sleep(WATCH_S)
    while True:
        print(msgspec.json.encode(look()).decode() if as_json else status_text(look()) + "\n", flush=True)
        time.sleep(WATCH_S)
