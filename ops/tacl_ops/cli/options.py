"""Options and habits that several commands share."""

import os
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

ConfigPath = Annotated[
    Path | None,
    typer.Option("--config", "-c", envvar="TACL_CONFIG", help="The config file.", show_default="./tacl.toml"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A model's name in tacl.toml.")]


def until_signalled() -> threading.Event:
    """An event that SIGTERM, SIGHUP or Ctrl-C sets. Under `tacl up`, the death of that process sets it too."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        # nohup asks for SIGHUP to be ignored. The thread keeps the handler off a lock that the main thread may hold.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())

    def follow_parent() -> None:
        os.read(0, 1)  # The pipe ends when its only writer does.
        stop.set()

    if os.environ.pop("TACL_SUPERVISED", None):
        threading.Thread(target=follow_parent, daemon=True).start()
    return stop


def print_json(value: object) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value)).decode())
