"""Watches each model's data, and asks for an update when its trigger fires."""

import threading
import time

import structlog

from tacl.bus import Bus
from tacl.config import Config, Reloader
from tacl.errors import TaclError
from tacl.store import Store
from tacl_daemon.watcher.model import ModelWatcher

log = structlog.get_logger()

RELOAD_S, STOP_S = 1.0, 5.0


def run(config: Config, stop: threading.Event) -> None:
    """Until `stop`. Each model has a thread, so that one whose source hangs holds up no other."""
    bus, store, reloader = Bus.of(config), Store(config.store), Reloader(config)
    bus.now_s()  # A wrong address is an error now; a later outage is waited out.
    watchers: dict[str, ModelWatcher] = {}
    log.info("watching", models=len(config.models))
    try:
        while not stop.is_set():
            models = reloader.config.models
            for name in watchers.keys() - models.keys():
                watchers.pop(name).stop()
            for name, model in models.items():
                if name not in watchers:
                    watchers[name] = ModelWatcher(name, model, store, bus)
                    watchers[name].start()
                watchers[name].reconfigure(model)
            while not stop.wait(RELOAD_S) and not _reloaded(reloader):
                pass
    finally:
        for watcher in watchers.values():
            watcher.stop()
        give_up = time.monotonic() + STOP_S
        for watcher in watchers.values():
            watcher.join(max(give_up - time.monotonic(), 0))
        bus.close()


def _reloaded(reloader: Reloader) -> bool:
    try:
        return reloader.poll()
    except TaclError as error:
        log.error("config not reloaded", error=str(error))
        return False
