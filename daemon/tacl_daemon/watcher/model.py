"""One model's watch: its source, its trigger and its offers, a step at a time."""

import time
from collections.abc import Callable, Iterable

import structlog

from tacl.bus import Bus
from tacl.config.model import ModelConfig
from tacl.core.domain import NEVER
from tacl.store import Store
from tacl.store.ledger import Ledger
from tacl.system import remote
from tacl.views.data import REJECTIONS_TO_ALERT, Amount, DataView, Hold
from tacl_daemon.releases import announcer
from tacl_daemon.watcher.catalogue.catalog import Catalog
from tacl_daemon.watcher.changes import Changes
from tacl_daemon.watcher.notifications import Notifications
from tacl_daemon.watcher.offers import Offers
from tacl_daemon.watcher.triggers import Triggers

log = structlog.get_logger()

# The least pause between looks when nothing is under way, and between readings of a store on S3.
IDLE_S, REMOTE_S = 1.0, 5.0
# All models together take this many looks a second: those that nothing can wake, and those that are only checked on.
POLLING_LOOKS, QUIET_LOOKS, LONGEST_QUIET_S = 100, 3, 150.0
# A trigger waits this long for files that are about to be complete, and this long for a backlog of them.
GATHER_S, BACKLOG_S = 1.0, 600.0
# With this many requests open, new data gathers until one of them ends.
MOST_OPEN = 500
_SOURCE_KEYS = ("data", "marker", "header", "lines")


class ModelWatch:
    """For one thread. `step` does what is due, and says when to call it again."""

    def __init__(
        self,
        name: str,
        model: ModelConfig,
        store: Store,
        bus: Bus,
        notifications: Notifications,
        wake: Callable[[], None],
    ) -> None:
        self.name, self.model, self._store, self._bus = name, model, store.model(name), bus
        self._notifications, self._wake, self._hears_records = notifications, wake, False
        self.catalog: Catalog | None = None
        self.ledger = Ledger(self._store, self._on_change)
        self.ledger.refresh()
        self.catalog = Catalog(self.ledger, model, store.url) if model.data else None
        self.changes = Changes(self.catalog, notifications, wake) if self.catalog else None
        self.offers = Offers(self._store, bus, self.catalog)
        self._live_since = self.ledger.standing.live_since
        self._live_s = self.ledger.history.record(self._live_since).at_s if self._live_since else None
        self._triggers: Triggers | None = None
        self._refresh_s = REMOTE_S if remote.local_path(store.url) is None else 0.0
        self._refreshed_s, self._quality_at = 0.0, "0"
        self._ready_s: float | None = None
        self._holds: tuple[int, list[Hold]] = (-1, [])
        self._unannounced: str | None = None

    def _on_change(self, paths: Iterable[str]) -> None:
        if self.catalog:
            self.catalog.touch(paths)

    def take(self, model: ModelConfig) -> bool:
        """Go on under a changed config, unless that means starting over."""
        if any(getattr(model, key) != getattr(self.model, key) for key in _SOURCE_KEYS):
            return False
        if model.trigger != self.model.trigger and self._triggers:
            self._triggers = Triggers(model.trigger, since_s=time.time(), fired_s=self._triggers.fired_s)
        self.model = model
        if self.catalog:
            self.catalog.model = model
            self.catalog.touch_waiting()
        return True

    def close(self) -> None:
        self._notifications.forget(self)
        if self.changes:
            self.changes.close()

    def step(self, now_s: float, models: int = 1) -> float:
        """`models` is how many this process watches."""
        polling_s, quiet_s = (
            max(models / POLLING_LOOKS, IDLE_S),
            min(max(models / QUIET_LOOKS, IDLE_S), LONGEST_QUIET_S),
        )
        if self.ledger.number and not self._refresh_s and not self._hears_records:
            records = self._store.files.url("records")
            self._hears_records = self._notifications.listen(records, self, lambda *_: self._wake())
        catalog, offers = self.catalog, self.offers
        if now_s >= self._refreshed_s + self._refresh_s:
            self.ledger.refresh()
            live_since = self.ledger.standing.live_since
            self._unannounced = announcer.failure(self._store, live_since) if self.model.on_publish else None
            self._refreshed_s = now_s
        if offers.open or offers.failed or not offers.is_synced:
            offers.sync(now_s)
        if catalog and self.changes:
            self.changes.step(now_s, polling_s, quiet_s)
            if catalog.due_s <= now_s:
                catalog.examine(now_s)
        if catalog is None or catalog.scanned_s is not None:
            self._consider(now_s)
        soon_s = self._due_s(now_s, polling_s, quiet_s)
        return min(soon_s, catalog.due_s, self.changes.due_s) if catalog and self.changes else soon_s

    def _due_s(self, now_s: float, polling_s: float, quiet_s: float) -> float:
        """New data, a new record in a local store and the end of a request wake it before that."""
        if self._ready_s:
            return now_s + GATHER_S / 4
        if self._triggers is None or self.model.trigger.quality or self.offers.failed:
            return now_s + polling_s
        trigger_s = self._triggers.due_s(now_s, self._unrequested()[1])
        return min(now_s + (polling_s * 5 if self.offers.open else quiet_s), max(trigger_s, now_s + GATHER_S / 4))

    def _consider(self, now_s: float) -> None:
        due_s = self.catalog.due_s if self.catalog else NEVER
        if due_s <= now_s:
            self._ready_s = self._ready_s or now_s
            if self._triggers is None or now_s < self._ready_s + BACKLOG_S:
                return
        amount, oldest_s = self._unrequested()
        if self._triggers is None:
            # A time of the schedule that passed while no watcher ran is made up for, once.
            since_s = self._live_s or oldest_s or now_s
            fired_s = max((offer.offered_s for offer in self.offers.open.values()), default=self._live_s or -NEVER)
            self._triggers = Triggers(self.model.trigger, since_s=max(since_s, fired_s), fired_s=fired_s)
        self._follow_quality(self._triggers)
        needs_data = self.catalog is not None and (self.model.train_on == "new" or not self.ledger.learnt_rows)
        cause = self._triggers.cause(now_s, amount, oldest_s, needs_data=needs_data, busy=bool(self.offers.open))
        self._ready_s = (self._ready_s or now_s) if cause and len(self.offers.open) < MOST_OPEN else None
        if self._ready_s and (due_s > now_s + GATHER_S / 4 or now_s >= self._ready_s + GATHER_S):
            # Every watcher gives a time of the schedule the same id, so that it is answered once.
            name = f"cron-{self.name}-{self._triggers.tick_s:.0f}" if cause == "cron" and not amount else None
            amount = self.offers.make(cause, self._old_samples(now_s), now_s, name=name)
            self._triggers.fired(now_s)
            self._triggers.has_retried = self.catalog is not None and not amount
            self._ready_s = None
            log.info("trigger fired", model=self.name, cause=cause, data=str(amount))
            self.offers.sync(now_s)

    def _unrequested(self) -> tuple[Amount, float | None]:
        return (self.catalog.unlearnt.amount(), self.catalog.unlearnt.oldest_s()) if self.catalog else (Amount(), None)

    def _old_samples(self, now_s: float) -> int:
        """What an epoch will pass over besides the new data, once the requests before this one are learnt."""
        if self.model.train_on in (None, "new"):
            return 0
        window_s = self.model.window_s
        learnt = self.ledger.learnt_rows if window_s is None else self.ledger.learnt_rows_since(now_s - window_s)
        return learnt + self.offers.amount(failed=False).rows

    def _follow_quality(self, triggers: Triggers) -> None:
        standing = self.ledger.standing
        triggers.has_version = standing.live is not None
        if standing.live_since != self._live_since:
            self._live_since, self._live_s = standing.live_since, None
            triggers.forget_quality()
        while self.model.trigger.quality and (reports := self._bus.quality_after(self.name, self._quality_at)):
            for self._quality_at, report in reports:
                # One that names no version is taken to be of the version that was live when it came.
                is_recent = int(self._quality_at.partition("-")[0]) / 1000 >= (self._live_s or 0)
                if report.version == standing.live or (report.version is None and is_recent):
                    triggers.report(report.metrics)

    def view(self, now_s: float) -> DataView:
        catalog, offers, rejections = self.catalog, self.offers, self.ledger.standing.rejections_in_a_row
        if self._holds[0] != self.ledger.number:
            self._holds = self.ledger.number, self.ledger.holds()
        holds = [hold for hold in self._holds[1] if catalog is None or not catalog.has_lost(hold.id)]
        held = sum((hold.amount for hold in holds if hold.reason != "rejected"), Amount())
        amount, oldest_s = self._unrequested()
        unfinished = catalog.troubles(unreadable=False) if catalog else (0, {})
        unreadable = catalog.troubles(unreadable=True) if catalog else (0, {})
        alerts = []
        if rejections >= REJECTIONS_TO_ALERT:
            alerts.append(f'the gate has rejected {rejections} updates in a row; see "tacl versions {self.name}"')
        if self._unannounced:
            alerts.append(f"on_publish fails, and is tried again: {self._unannounced}")
        if held:
            alerts.append(f'held from training: {held}; see "tacl held {self.name}"')
        if unreadable[0]:
            path, why = next(iter(unreadable[1].items()))
            alerts.append(f"cannot read {path}{f' and {unreadable[0] - 1:,} more' * (unreadable[0] > 1)}: {why}")
        if self.changes and self.changes.error:
            alerts.append(self.changes.error)
        elif catalog and not catalog.source.exists():
            alerts.append(f"there is nothing at {catalog.source.place} yet")
        waits_for = self._triggers.waits_for(now_s, amount, oldest_s) if self._triggers else "its first scan"
        waits_for = "its open requests to end" if len(offers.open) >= MOST_OPEN else waits_for
        scanned_s = catalog.scanned_s if catalog else None
        return DataView(
            self.name,
            shown_s=now_s,
            scanned_s=now_s if scanned_s and self.changes and self.changes.is_notified else scanned_s,
            unrequested=amount,
            oldest_s=oldest_s,
            requested=offers.amount(failed=False),
            failed=offers.amount(failed=True),
            retry_s=offers.retry_s,
            held=held,
            holds=tuple(holds[-10:]),
            unfinished_files=unfinished[0],
            unreadable_files=unreadable[0],
            unfinished=unfinished[1],
            unreadable=unreadable[1],
            waits_for=f'"tacl submit {self.name}"' if catalog is None and waits_for == "new data" else waits_for,
            rejections_in_a_row=rejections,
            alerts=tuple(alerts),
        )
