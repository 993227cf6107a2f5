"""GPUs that are not ready when a worker starts, as after a reboot."""

import threading
from collections.abc import Callable

from tacl_workers.devices.nvml import find_gpus

LOOK_S = 30.0


def watch_for(on_found: Callable[[], None], stop: threading.Event) -> None:
    """If the driver or a GPU does not answer now, look again until there are more GPUs, and then call `on_found`."""
    at_first, problems = find_gpus()

    def look() -> None:
        while not stop.wait(LOOK_S):
            if len(find_gpus()[0]) > len(at_first):
                on_found()
                return

    if problems:
        threading.Thread(target=look, daemon=True).start()
