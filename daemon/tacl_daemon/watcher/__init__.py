"""Watches each model's data, and asks for an update when its trigger fires."""

import threading
import time
from contextlib import suppress

import structlog

from tacl.bus import safety
from tacl.bus.watching import WatcherBus
from tacl.config import Config, Reloader
from tacl.errors import TaclError
from tacl.store import Store
from tacl_daemon.watcher.model import ModelWatcher

log = structlog.get_logger()

RELOAD_S, STOP_S = 1.0, 5.0


def run(config: Config, stop: threading.Event) -> None:
    """Until `stop`. Each model has a thread, so that one whose source hangs holds up no other.

    For a model that another watcher holds, this one stands by.
    """
    bus, store, reloader = WatcherBus.of(config), Store(config.store), Reloader(config)
    safety.require(bus.connection)  # A wrong address is an error now; a later outage is waited out.
    watchers: dict[str, ModelWatcher] = {}
    held: set[str] = set()
    said, trouble, reloaded = None, None, False
    try:
        while not stop.is_set():
            models, lease_s = reloader.config.models, reloader.config.scheduler.lease
            try:
                held, trouble = bus.hold(models, lease_s), None
            except TaclError as error:
                if trouble != (trouble := type(error)):
                    log.warning("cannot renew the lease", error=str(error))
            held &= models.keys()
            if said != (said := (len(held), len(models) - len(held))):
                log.info("watching", models=said[0], **({"standing_by_for": said[1]} if said[1] else {}))
            for name in watchers.keys() - held:
                watchers.pop(name).stop()
                if name not in models:
                    with suppress(TaclError):
                        bus.release([name])
                        bus.forget(name)
            for name in held:
                if name not in watchers:
                    watchers[name] = ModelWatcher(name, models[name], store, bus)
                    watchers[name].start()
                elif reloaded:
                    watchers[name].reconfigure(models[name])
                watchers[name].among = len(held)
            stop.wait(min(RELOAD_S, lease_s / 4))
            reloaded = _reloaded(reloader)
    finally:
        for watcher in watchers.values():
            watcher.stop()
        give_up = time.monotonic() + STOP_S
        for watcher in watchers.values():
            watcher.join(max(give_up - time.monotonic(), 0))
        with suppress(TaclError):
            bus.release(held)
        bus.close()


def _reloaded(reloader: Reloader) -> bool:
    try:
        return reloader.poll()
    except TaclError as error:
        log.error("config not reloaded", error=str(error))
        return False
