"""Finds a command's processes. That means reading all of /proc, so a machine's legs share one reading a second."""

import time
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache

import psutil

EVERY_S = 1.0


def period() -> int:
    """A number that changes whenever a new reading of /proc is due."""
    return int(time.monotonic() / EVERY_S)


@lru_cache(maxsize=1)
def _children(_period: int) -> dict[int, list[psutil.Process]]:
    children = defaultdict(list)
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
    return dict(children)


def descendants(pid: int, *, fresh: bool = False) -> list[psutil.Process]:
    """All processes below this one, parents before their children. `fresh` forces a new reading."""
    if fresh:
        _children.cache_clear()
    children = _children(period())
    found = list(children.get(pid, ()))
    for process in found:
        found += [child for child in children.get(process.pid, ()) if child not in found]
    return found
