"""`tacl worker`."""

import signal
import threading
import time
from datetime import datetime
from math import inf
from typing import Annotated

import typer

from tacl.core.units import Seconds
from tacl.errors import TaclError
from tacl_ops.cli.options import ConfigPath
from tacl_ops.cli.signals import until_signalled

# No allocation lasts this many seconds, and every Unix time since 2001 is larger.
FIRST_UNIX_TIME_S = 1e9


def worker(
    config_path: ConfigPath = None,
    workers: Annotated[
        int | None,
        typer.Option(min=0, help="How many CPU workers share out the cores.", show_default="1"),
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Hand over and be gone by then: 4h, 2030-01-31T18:00, or Unix seconds."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The start of its workers' names.", show_default="the host's name")
    ] = None,
) -> None:
    """Offer this machine's GPUs and CPU. SIGTERM hands running legs over; SIGUSR1 lets them end first."""
    gone_by_s = inf if until is None else time.monotonic() + seconds_until(until, time.time())
    stop, drain, leaving, more_gpus = until_signalled(), threading.Event(), threading.Event(), threading.Event()

    def drain_for(reason: threading.Event) -> None:
        reason.set()
        drain.set()

    signal.signal(signal.SIGUSR1, lambda *_: drain_for(leaving))

    from tacl import config
    from tacl.bus.own_pool import require_own_pool
    from tacl.system import logs
    from tacl_workers import agent, rented
    from tacl_workers.devices import late_gpus

    logs.configure("worker")
    identity = rented.identity()
    # When a GPU comes late, the running legs end, and the workers start again with it.
    while not stop.is_set() and not leaving.is_set():
        require_own_pool(loaded := config.load(config_path))
        if loaded.worker.gpus != () and identity is None:
            late_gpus.watch_for(lambda: drain_for(more_gpus), stop)
        agent.run(loaded, stop, workers, drain=drain, gone_by_s=gone_by_s, name=name, identity=identity)
        if not more_gpus.is_set():
            return
        more_gpus.clear()
        drain.clear()


def seconds_until(text: str, now_s: float) -> float:
    """The seconds from now until the time that --until gives. A time with no offset is local."""
    try:
        seconds = Seconds(text)
    except ValueError:
        try:
            return datetime.fromisoformat(text).timestamp() - now_s
        except ValueError:
            raise TaclError(
                f"--until: {text!r} is not a duration such as 4h, or a time such as 2030-01-31T18:00"
            ) from None
    return seconds - now_s if seconds >= FIRST_UNIX_TIME_S else seconds
