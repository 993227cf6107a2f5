"""Turns the signals that stop a long-running command into an event."""

import gc
import os
import signal
import threading

USUAL_GC_THRESHOLD = 700, 10, 10


def until_signalled() -> threading.Event:
    """An event that SIGTERM, SIGHUP or Ctrl-C sets. Under `tacl up`, the death of that process sets it too."""
    # `main` makes garbage collection rare to speed short commands up. A command that runs for months needs it.
    gc.set_threshold(*USUAL_GC_THRESHOLD)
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
