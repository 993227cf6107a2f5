"""What is particular to a worker that the scheduler has started from a pool."""

import os
import socket
import threading
import time
from contextlib import suppress

import msgspec
import structlog
from msgspec.structs import replace

from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.config import NAME
from tacl.config.worker import WorkerConfig
from tacl.core.pools import IDENTITY_VARIABLES, Identity
from tacl.core.units import show_duration
from tacl.errors import TaclError
from tacl_workers.devices.slots import Slot, discover

LOOK_S = 2.0

log = structlog.get_logger()


def identity() -> Identity | None:
    """Who this worker is, from the environment that the scheduler set. None for a worker that a person started."""
    if not os.environ.get("TACL_RENTAL"):
        return None
    given = dict(zip(Identity.__struct_fields__, map(os.environ.get, IDENTITY_VARIABLES), strict=True))
    with suppress(msgspec.ValidationError):
        if NAME.fullmatch((found := msgspec.convert(given, Identity, strict=False)).worker):
            return found
    raise TaclError(f"a pool's worker needs {', '.join(IDENTITY_VARIABLES)} as its scheduler set them")


def slot(settings: WorkerConfig, own: Identity) -> Slot:
    """The hardware of a pool's job, which is one worker: all the cores that the job was given, or its GPU."""
    slots = discover(replace(settings, gpus=()), 1) if own.device == "cpu" else discover(settings, 0)
    if not slots:
        raise TaclError('its pool has device = "gpu", but it was given no GPU; ask for one in the pool\'s template')
    if len(slots) > 1:
        log.warning("a pool's worker uses one GPU, so ask for no more in its template", given=len(slots))
    slots[0].id = own.worker
    return slots[0]


def address(settings: WorkerConfig) -> str:
    """The host at which a gang's other members reach this one. Each is a job of its own, maybe on another machine."""
    host = os.environ.get("TACL_ADDRESS") or settings.address or socket.gethostname()
    return f"[{host}]" if host.count(":") > 1 and "[" not in host else host


def stop_when_unwanted(bus: Bus, dismissed: threading.Event, leave_after_s: float, stop: threading.Event) -> None:
    """Set `stop` once the worker is dismissed, or no scheduler has been seen to lead for that long."""
    led_s, source = time.monotonic(), Log(bus.connection)
    while not dismissed.wait(LOOK_S) and not stop.is_set():
        with suppress(TaclError):
            if source.has_leader():
                led_s = time.monotonic()
        if time.monotonic() - led_s >= leave_after_s:
            log.warning("leaving", why=f"there has been no scheduler for {show_duration(leave_after_s)}")
            break
    stop.set()
