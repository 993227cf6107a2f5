"""Notifications, while this scheduler leads: from the state machine and the store, through the outbox, to targets."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import structlog

from tacl.bus import Bus
from tacl.bus.log import BEGINNING
from tacl.bus.outbox import MOST_WAITING, Outbox
from tacl.config import Config
from tacl.errors import TaclError
from tacl.store import ModelStore, Store
from tacl.store.records import Record
from tacl.views.live import StoreView
from tacl.views.status import Reports, assess
from tacl_daemon.notify import events
from tacl_daemon.notify.problems import ProblemTracker
from tacl_daemon.notify.sender import Sender

POLL_S, STATUS_S = 0.5, 20.0
# If Redis does not know how far a model's records were read, as after it was lost, those of this long are read.
LOOK_BACK_S = 86_400.0

log = structlog.get_logger()


class NotificationService:
    """It works on threads of its own, and no error in them reaches the scheduler."""

    def __init__(
        self,
        bus: Bus,
        config: Callable[[], Config],
        stored: Mapping[str, StoreView],
        now_s: Callable[[], float],
        reports: Callable[[], Reports | None],
    ) -> None:
        """`stored` is kept up to date by the caller, and tells which models have new records."""
        self._outbox, self._config, self._stored, self._now_s = Outbox(bus.connection), config, stored, now_s
        self._reports, self._problem_tracker = reports, ProblemTracker()
        self._store = Store(config().store)
        self._senders: dict[str, Sender] = {}
        self._records_read: dict[str, int] | None = None
        self._outbox_end = BEGINNING
        # The end of the outbox and the targets' positions when it was last trimmed.
        self._trimmed_at: tuple[str, dict[str, str]] | None = None
        self._is_started = False

    @property
    def problems(self) -> list[str]:
        return [problem for sender in self._senders.values() if (problem := sender.problem)]

    def start_if_configured(self, over: threading.Event) -> None:
        if self._config().notify and not self._is_started:
            self._is_started = True
            # Apart, so that a store that hangs does not stop deliveries.
            for step, pause_s in (
                (self._poll_senders, POLL_S),
                (self._read_store, POLL_S),
                (self._check_status, STATUS_S),
            ):
                threading.Thread(target=_repeat, args=(step, pause_s, over), daemon=True).start()

    def _check_status(self) -> None:
        if reports := self._reports():
            news = self._problem_tracker.news(assess(reports, self._now_s()))
            self._outbox.append(events.wanted(news, self._config()))

    def _poll_senders(self) -> None:
        config = self._config()
        senders = {name: each for name, each in self._senders.items() if config.notify.get(name) == each.target}
        if not config.notify:
            self._senders = {}
            return
        delivered, self._outbox_end = self._outbox.delivered(), self._outbox.end(self._outbox_end)
        for name in config.notify.keys() - senders.keys():
            position = delivered.get(name, BEGINNING)
            senders[name] = Sender(name, config.notify[name], config.namespace, self._outbox, position, self._now_s)
        self._senders = senders
        for sender in senders.values():
            sender.poll(self._outbox_end)
        if (progress := (self._outbox_end, delivered)) != self._trimmed_at:
            self._trimmed_at = progress
            if lost := self._outbox.trim(delivered, senders):
                log.error("notifications dropped", count=lost, detail=f"over {MOST_WAITING:,} wait for a target")

    def _read_store(self) -> None:
        if self._records_read is None:
            self._records_read = self._outbox.records_read()
        config = self._config()
        for model in config.models if config.notify else ():
            view, read = self._stored.get(model), self._records_read.get(model)
            if view is None or view.last_record == read or (view.error and not view.last_record):
                continue
            with suppress(OSError, TaclError):  # The model's state shows what is wrong with its store.
                new = _records_between(self._store.model(model), read, view.last_record)
                found = events.wanted((events.of_record(model, record) for record in new), config)
                self._outbox.add(model, view.last_record, found[::-1])
                self._records_read[model] = view.last_record


def _records_between(store: ModelStore, read: int | None, last: int) -> Iterator[Record]:
    """The records after `read` up to `last`, newest first. `read` is past `last` if the store was restored."""
    is_known = read is not None and read < last
    for number in range(last, (read or 0) if is_known else 0, -1):
        record = store.record(number)
        if not is_known and record.at_s < time.time() - LOOK_BACK_S:
            return
        yield record


def _repeat(step: Callable[[], None], pause_s: float, over: threading.Event) -> None:
    while not over.is_set():
        try:
            step()
        except TaclError:
            pass  # Redis is away, which the scheduler reports.
        except Exception:
            log.exception("internal error")
        over.wait(pause_s)
