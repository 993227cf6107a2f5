"""Holding a model or a worker back."""

from typing import Annotated

import typer

from tacl.errors import TaclError
from tacl_ops.cli.options import ConfigPath, Exit, Timeout, duration_s, model_names

Models = Annotated[list[str], typer.Argument(metavar="MODEL", help="Names in tacl.toml.", autocompletion=model_names)]


def pause(models: Models, config: ConfigPath = None) -> None:
    """Start no more training of a model. A running leg goes on, requests gather, and their bounds run on."""
    _set_paused(models, config, paused=True)


def resume(models: Models, config: ConfigPath = None) -> None:
    """Let a paused model train again."""
    _set_paused(models, config, paused=False)


def drain(
    names: Annotated[list[str], typer.Argument(metavar="WORKER", help='Names, or patterns such as "host7-*".')],
    undo: Annotated[bool, typer.Option("--undo", help="Give them work again.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return once all of them are idle.")] = False,
    timeout: Timeout = None,
    config: ConfigPath = None,
) -> None:
    """Let workers end their legs, and give them no more, also after they restart."""
    from tacl.client import Client
    from tacl.config import load
    from tacl.machine import State
    from tacl.views.history.reader import Reader
    from tacl_ops.operate.steering import see_heeded, wait_until, workers_named
    from tacl_ops.operate.text import printable

    timeout_s, client, reader = duration_s("--timeout", timeout), Client(config), Reader(load(config))
    workers = workers_named(reader.state, names)

    def busy(state: State) -> set[str]:
        return {name for name in workers if name in state.workers and state.workers[name].attempts}

    client.drain(*workers, undo=undo)
    see_heeded(reader, lambda state: all((name in state.drained) != undo for name in workers))
    waited = not undo and (wait or timeout_s is not None)
    done = not waited or wait_until(reader, lambda state: not busy(state), timeout_s)
    working = busy(reader.state)
    for name in workers:
        ending = "takes work again" if undo else "is draining: its leg goes on" if name in working else "is drained"
        print(printable(f"{name} {ending}"))
    if not done:
        raise typer.Exit(Exit.TIMED_OUT)


def _set_paused(models: list[str], config: ConfigPath, *, paused: bool) -> None:
    from tacl.client import Client
    from tacl.config import load
    from tacl.views.history.reader import Reader
    from tacl_ops.operate.steering import see_heeded

    loaded = load(config)
    for name in models:
        loaded.model(name)
    client, reader = Client(config), Reader(loaded)
    if unknown := [name for name in models if name not in reader.state.models]:
        raise TaclError(
            f'the scheduler has not loaded model "{unknown[0]}" yet; try again once "tacl status" shows its state'
        )
    for name in models:
        (client.pause if paused else client.resume)(name)
    see_heeded(
        reader, lambda state: all(state.models[name].paused == paused for name in models if name in state.models)
    )
    training = {update.model for update in reader.state.updates.values() if update.attempt}
    for name in models:
        going_on = f'; its running leg goes on, unless you "tacl cancel {name}"' * (name in training)
        print(f"{name} is paused{going_on}" if paused else f"{name} may train again")
