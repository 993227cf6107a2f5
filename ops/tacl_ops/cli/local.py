"""The commands that run everything on this machine."""

from pathlib import Path
from typing import Annotated

import typer

from tacl_ops.cli.options import ConfigPath
from tacl_ops.cli.signals import until_signalled


def demo(
    fleet: Annotated[bool, typer.Option("--fleet", help="Show the status page over a simulated GPU cluster.")] = False,
    workers: Annotated[int, typer.Option(min=4, max=2000, help="The GPUs in that fleet.")] = 100,
) -> None:
    """Watch a real model go stale and be retrained. Needs no server, and takes about a minute."""
    stop = until_signalled()
    if fleet:
        from tacl_ops.local.demo import fleet as simulated

        simulated.run(stop, workers, typer.echo)
    else:
        from tacl_ops.local import demo

        demo.run(stop)


def init(folder: Annotated[Path, typer.Argument(help="Where to put it.")] = Path()) -> None:
    """Write a small working project: tacl.toml, a training script and sample data."""
    from tacl_ops.local import starter

    print(starter.write(folder))


def up(
    config: ConfigPath = None,
    workers: Annotated[
        int | None, typer.Option(min=0, max=1024, help="CPU workers, which share out the cores.", show_default="1")
    ] = None,
) -> None:
    """Run everything on this machine: Redis if none is named, the scheduler, the watcher and the workers."""
    from tacl.config import load
    from tacl.system import logs
    from tacl_ops.local import up

    logs.configure("up")
    try:
        up.run(load(config), until_signalled(), workers)
    except up.PartFailed:
        raise typer.Exit(1) from None
