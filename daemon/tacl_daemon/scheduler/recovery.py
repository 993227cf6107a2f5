"""Detects that Redis has lost data, and restores profiles and pauses from the archive in the store.

The rest mends itself: heartbeats bring the workers back, and watchers ask again for all that is unlearnt.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import structlog
from msgspec.structs import replace

from tacl.bus.leader import Lease
from tacl.bus.log import BEGINNING, Log, in_order
from tacl.bus.messages import encode, message
from tacl.config import Config
from tacl.core.events import RolledBack, Ticked
from tacl.errors import TaclError
from tacl.machine.state import Model
from tacl.store import Store
from tacl.store.archive import Archive

T = TypeVar("T")
# No entry has an earlier position.
EARLIEST = "0-1"

log = structlog.get_logger()


class Recovery:
    """It lasts as long as the process, and remembers how far the log had got under earlier leases."""

    def __init__(self, source: Log) -> None:
        self._log, self._reached, self._has_led = source, BEGINNING, False

    def note(self, position: str) -> None:
        self._reached = max(self._reached, position, key=in_order)

    def follow(self) -> None:
        """For a standby: note only whether a log exists, since a harmless failover may undo its last entries."""
        self._reached = BEGINNING if self._log.position() == BEGINNING else EARLIEST

    def begin(self, lease: Lease, config: Config) -> None:
        """Check for lost data, and repair what can be. Call this with a new lease, before the state is rebuilt."""
        position, archive = self._log.position(), Archive(config)
        patience_s = config.scheduler.lease / 4
        if not self._has_led or position == BEGINNING:
            archived = _in_time(patience_s, archive.position)
            self.note(archived or BEGINNING)
        if lease.log_was_lost or in_order(position) < in_order(self._reached):
            log.error(
                "Redis has lost data",
                what="its log is gone" if position == BEGINNING else "its log is older than it was",
                detail="versions are safe, and unlearnt data is requested again; submitted requests may be lost",
            )
            lease.append([message(Ticked())])
            if position != BEGINNING:
                models = _in_time(patience_s, partial(_overtaken_models, self._log, Store(config.store))) or []
                lease.append([message(RolledBack(model)) for model in models])
            elif last := _in_time(patience_s, archive.last_state):
                paused = {name: Model(each.policy, paused=True) for name, each in last.models.items() if each.paused}
                lease.compact(BEGINNING, encode(replace(last.learnt(), models=paused, drained=last.drained)))
                log.info("profiles restored from the archive", profiles=len(last.profiles))
        self._reached, self._has_led = BEGINNING if position == BEGINNING else EARLIEST, True


def _overtaken_models(source: Log, store: Store) -> list[str]:
    """The models whose started update has already ended according to the store, so that its files are gone."""
    updates = source.latest_segment().state_after().updates.values()
    return [each.model for each in updates if each.pinned and not store.model(each.model).pinning(each.id)]


def _in_time(patience_s: float, work: Callable[[], T]) -> T | None:
    """The work's result, or None if it fails or takes too long. A bad store must not keep a scheduler from leading."""
    results: list[T] = []

    def attempt() -> None:
        try:
            results.append(work())
        except (OSError, TaclError) as error:
            log.warning("cannot compare Redis with the store", error=str(error))

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(patience_s)
    return results[0] if results else None
