"""`tacl worker`."""

import signal
import threading
from typing import Annotated

import typer

from tacl_ops.cli.options import ConfigPath, until_signalled


def worker(
    config_path: ConfigPath = None,
    workers: Annotated[
        int | None,
        typer.Option(min=0, help="How many CPU workers share out the cores.", show_default="1"),
    ] = None,
) -> None:
    """Offer this machine's GPUs and CPU. SIGTERM hands running legs over; SIGUSR1 lets them end first."""
    stop, drain = until_signalled(), threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: drain.set())

    from tacl import config, logs
    from tacl_workers import agent

    logs.configure("worker")
    agent.run(config.load(config_path), stop, workers, drain=drain)
