"""The two daemons, each on its own."""

import os

from tacl_ops.cli.options import ConfigPath
from tacl_ops.cli.signals import until_signalled


def scheduler(config: ConfigPath = None) -> None:
    """Run the scheduler. A second one stands by, and takes over if the first dies."""
    from tacl.bus.own_pool import require_own_pool
    from tacl.config import load
    from tacl.system import logs

    logs.configure("scheduler")
    loaded, stop = load(config), until_signalled()
    require_own_pool(loaded)
    from tacl_daemon import scheduler
    from tacl_daemon.scheduler import compiler

    scheduler.run(loaded, stop)
    if compiler.is_running():
        os._exit(0)  # A normal exit would free the compiler's memory while its thread still uses it.


def watch(config: ConfigPath = None) -> None:
    """Run the watcher, which requests an update when a model's trigger fires."""
    from tacl.bus.own_pool import require_own_pool
    from tacl.config import load
    from tacl.system import logs
    from tacl_daemon.watcher import run

    logs.configure("watcher")
    loaded, stop = load(config), until_signalled()
    require_own_pool(loaded)
    run(loaded, stop)
