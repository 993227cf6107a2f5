"""One target's deliveries. They run on a thread of their own, so a target that hangs delays no other."""

import threading
from collections.abc import Callable

import structlog

from tacl.bus.log import in_order
from tacl.bus.outbox import MOST_WAITING, Outbox
from tacl.config.notify import NotifyConfig, url_of
from tacl.core.backoff import backoff_s
from tacl.core.domain import NEVER
from tacl.core.notifications import Notification
from tacl.core.units import show_duration
from tacl.errors import TaclError
from tacl_daemon.notify.batching import Batcher

FIRST_PAUSE_S, LONGEST_PAUSE_S = 2.0, 300.0
# After this many failures in a row, the target shows in `tacl status`.
FAILURES_TO_SHOW = 3

log = structlog.get_logger()


class Sender:
    """A target's position in the outbox moves only after it has accepted a message, so delivery is at least once."""

    def __init__(
        self, name: str, target: NotifyConfig, namespace: str, outbox: Outbox, position: str, now_s: Callable[[], float]
    ) -> None:
        self.name, self.target = name, target
        self._namespace, self._outbox, self._now_s = namespace, outbox, now_s
        self._batcher = Batcher()
        # What the target wants of the outbox up to `_read`, and has not had yet, by position.
        self._read, self._waiting = position, list[tuple[str, Notification]]()
        self._due_s = NEVER
        self._failures, self._retry_s, self._error = 0, -NEVER, ""
        self._thread: threading.Thread | None = None
        self._is_checked = False

    @property
    def problem(self) -> str | None:
        """A sentence for `tacl status`, if the target keeps failing."""
        if self._failures < FAILURES_TO_SHOW:
            return None
        kept = ""
        for _, oldest in self._waiting[:1]:
            age = show_duration(max(self._now_s() - oldest.at_s, 0.0))
            kept = f"; it is tried again, with {len(self._waiting):,} waiting for up to {age}"
        return f"notify.{self.name} cannot be reached: {self._error.rstrip('.')}{kept}"

    def poll(self, outbox_end: str) -> None:
        """Start a delivery if the outbox has news or a message is due. It returns at once."""
        has_news = in_order(outbox_end) > in_order(self._read)
        has_work = has_news or self._now_s() >= self._due_s or not self._is_checked
        if has_work and self._now_s() >= self._retry_s and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._work, args=(outbox_end,), daemon=True)
            self._thread.start()

    def _work(self, outbox_end: str) -> None:
        try:
            self._collect(outbox_end)
            if self._now_s() >= self._due_s or not self._is_checked:
                self._deliver()
        except Exception as error:
            # Another error's text could hold the URL.
            reason = str(error) if isinstance(error, TaclError) else f"{type(error).__name__} inside tacl or Apprise"
            if reason != self._error:
                log.error("cannot notify; will try again", target=self.name, error=reason)
            self._failures, self._error = self._failures + 1, reason
            self._retry_s = self._now_s() + backoff_s(self._failures, FIRST_PAUSE_S, LONGEST_PAUSE_S)

    def _collect(self, outbox_end: str) -> None:
        for position, notification in self._outbox.after(self._read):
            self._read = position
            if self.target.wants(notification):
                self._waiting.append((position, notification))
        # What came before this target was configured may have been trimmed.
        self._read = max(self._read, outbox_end, key=in_order)
        del self._waiting[:-MOST_WAITING]
        self._due_s = self._batcher.due_s((each for _, each in self._waiting), self.target)
        if not self._waiting:
            self._outbox.mark_delivered(self.name, self._read)

    def _deliver(self) -> None:
        from tacl_daemon.notify.channel import Channel  # Apprise takes half a second to import.

        channel = Channel(url_of(self.name, self.target))
        self._is_checked = True
        while self._waiting and self._now_s() >= self._due_s:
            batch = [each for _, each in self._waiting[: channel.most_events]]
            channel.deliver(batch, self._namespace)
            self._batcher.note_sent(batch, self.target, self._now_s())
            is_last = len(batch) == len(self._waiting)
            position = self._read if is_last else self._waiting[len(batch) - 1][0]
            self._waiting, self._due_s = self._waiting[len(batch) :], NEVER if is_last else self._due_s
            log.info("notified", target=self.name, events=len(batch))
            self._outbox.mark_delivered(self.name, position)
        self._failures, self._error = 0, ""
