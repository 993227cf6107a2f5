"""Compiles the planner on a thread of its own, so that a scheduler's first start need not wait for it."""

import threading

from tacl import planner

# Long enough to load the compiled planner from its cache.
LOAD_S = 2.0

_at_work = threading.Lock()


def start() -> None:
    """Return when the planner is compiled, or after `LOAD_S`."""
    thread = threading.Thread(target=_compile, daemon=True)
    thread.start()
    thread.join(LOAD_S)


def is_running() -> bool:
    return _at_work.locked()


def _compile() -> None:
    with _at_work:
        planner.warm_up()
