"""`tacl pause`, `tacl resume` and `tacl drain`."""

import math
import time
from typing import Annotated

import typer

from tacl_ops.cli.options import ConfigPath, Exit, Timeout, Url, connect, duration_s, model_names

Models = Annotated[list[str], typer.Argument(metavar="MODEL", help="Names in tacl.toml.", autocompletion=model_names)]


def pause(models: Models, config: ConfigPath = None, url: Url = None) -> None:
    """Start no more training of a model. A running leg goes on, requests gather, and their bounds run on."""
    from tacl.actions import control

    for each in connect(config, url).call(control.pause, models=models):
        going_on = f'; its running leg goes on, unless you "tacl cancel {each.model}"' if each.is_training else ""
        print(f"{each.model} is paused{going_on}")


def resume(models: Models, config: ConfigPath = None, url: Url = None) -> None:
    """Let a paused model train again."""
    from tacl.actions import control

    for each in connect(config, url).call(control.resume, models=models):
        print(f"{each.model} may train again")


def drain(
    names: Annotated[list[str], typer.Argument(metavar="WORKER", help='Names, or patterns such as "host7-*".')],
    undo: Annotated[bool, typer.Option("--undo", help="Give them work again.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return once all of them are idle.")] = False,
    timeout: Timeout = None,
    config: ConfigPath = None,
    url: Url = None,
) -> None:
    """Let workers end their legs, and give them no more, also after they restart."""
    from tacl.actions import control
    from tacl.actions.context import ONE_WAIT_S
    from tacl_ops.operate.text import printable

    timeout_s, session = duration_s("--timeout", timeout), connect(config, url)
    waits = not undo and (wait or timeout_s is not None)
    give_up_s = time.monotonic() + (0 if not waits else math.inf if timeout_s is None else timeout_s)
    while True:
        wait_s = min(max(give_up_s - time.monotonic(), 0), ONE_WAIT_S)
        workers = session.call(control.drain, workers=names, undo=undo, wait_s=wait_s)
        names = [each.worker for each in workers if each.is_busy]
        if not names or time.monotonic() >= give_up_s:
            break
        for each in workers:
            if not each.is_busy:
                print(printable(f"{each.worker} is drained"), flush=True)
    for each in workers:
        ending = "takes work again" if undo else "is draining: its leg goes on" if each.is_busy else "is drained"
        print(printable(f"{each.worker} {ending}"))
    if waits and names:
        raise typer.Exit(Exit.TIMED_OUT)
