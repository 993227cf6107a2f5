"""`tacl status`, `explain`, `history` and `workers`."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from tacl_ops.cli.options import (
    AsJson,
    ConfigPath,
    Exit,
    Since,
    SomeModels,
    Url,
    connect,
    model_names,
    print_json,
    with_time_zone,
)

if TYPE_CHECKING:
    from tacl.views.status import Status

WATCH_S = 1.0


def status(
    models: SomeModels = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep showing it, until Ctrl-C.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 4 if a model needs attention.")] = False,
    config: ConfigPath = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show whether each model is fresh, the open updates and the workers.

    Exits with 3 if a part of tacl is not running.
    """
    from tacl.actions.status import status
    from tacl.errors import Unreachable
    from tacl.views.status import Status
    from tacl_ops.operate.status_text import status_text

    session = connect(config, url)

    def look() -> Status:
        try:
            return session.call(status, models=models or ())
        except Unreachable as error:  # The API is away.
            return Status(time.time(), [str(error)], {})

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
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Say why an update waits or ran where it did, when it ends, and what a looser bound would save."""
    import msgspec

    from tacl.actions.history import explain
    from tacl_ops.operate.history_text import explanation_text
    from tacl_ops.operate.text import printable

    found = connect(config, url).call(explain, name=name)
    if as_json:
        print_json((msgspec.to_builtins(found.update) or {}) | ({"worth": found.worth} if found.worth else {}))
        return
    parts = []
    if found.worth:
        lines = "The automatic trigger:", *(f"  {line}" for line in found.worth.lines())
        parts.append(printable("\n".join(lines), lines=True))
    if found.update:
        parts.append(explanation_text(found.update))
    print("\n\n".join(parts))


def history(
    models: SomeModels = None,
    last: Annotated[int, typer.Option("--last", "-n", min=1, max=10**6, help="How many of the latest to show.")] = 20,
    since: Since = None,
    trouble: Annotated[bool, typer.Option("--trouble", help="Only the late, failed and rejected.")] = False,
    trials: Annotated[bool, typer.Option("--trials", help="Tuning trials, in place of updates.")] = False,
    config: ConfigPath = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List updates: how each ended, what it took and where it ran."""
    from tacl.actions.history import history
    from tacl_ops.operate.history_text import history_text

    updates = connect(config, url).call(
        history, models=models or (), last=last, since=with_time_zone(since), trouble=trouble, trials=trials
    )
    if as_json:
        print_json(updates)
    else:
        print(history_text(updates) if updates else f"no {'such ' * bool(since or trouble or trials)}update yet")


def workers(config: ConfigPath = None, url: Url = None, as_json: AsJson = False) -> None:
    """List the workers, and what each is doing."""
    from tacl.actions.history import workers
    from tacl.core.units import show_duration, show_moment
    from tacl_ops.operate.text import table, toned

    found = connect(config, url).call(workers)
    views, now_s = found.workers, found.at_s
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
    """Show the status every second: redrawn in place on a terminal, else printed again, as JSON on one line."""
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
