"""One model's watch: its source, its trigger and its offers, a step at a time."""

import threading
import time
from collections.abc import Iterable

import structlog
from msgspec.structs import replace

from tacl.bus import Bus
from tacl.config.model import ModelConfig
from tacl.core.domain import NEVER
from tacl.errors import TaclError
from tacl.store import Store
from tacl.store.ledger import Ledger
from tacl.system import remote
from tacl.views.data import REJECTIONS_TO_ALERT, Amount, DataView, Hold
from tacl_daemon.releases import announcer
from tacl_daemon.watcher.catalogue.catalog import Catalog
from tacl_daemon.watcher.changes import Changes
from tacl_daemon.watcher.offers import Offers
from tacl_daemon.watcher.triggers import Triggers

log = structlog.get_logger()

# How often it looks: while something is under way, when idle, and when idle at a store on S3.
BUSY_S, IDLE_S, REMOTE_S = 0.2, 1.0, 5.0
SHOW_S, RETRY_S = 10.0, 2.0
# Models in which nothing happens share this many looks a second, but each has one at least every SHOW_S.
QUIET_LOOKS = 3
# A trigger waits this long for files that are about to be complete, and this long for a backlog of them.
GATHER_S, BACKLOG_S = 1.0, 600.0
# With this many requests open, new data gathers until one of them ends.
MOST_OPEN = 500
_SOURCE_KEYS = ("data", "marker", "header", "lines")


class ModelWatch:
    """For one thread. `step` does what is due, and says when to call it again."""

    def __init__(self, name: str, model: ModelConfig, store: Store, bus: Bus, wake: threading.Event) -> None:
        self.name, self.model, self._store, self._bus = name, model, store.model(name), bus
        self.catalog: Catalog | None = None
        self.ledger = Ledger(self._store, self._on_change)
        self.ledger.refresh()
        self.catalog = Catalog(self.ledger, model, store.url) if model.data else None
        self.changes = Changes(self.catalog, wake.set) if self.catalog else None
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
        if self.changes:
            self.changes.close()

    def step(self, now_s: float, quiet_s: float = IDLE_S) -> float:
        catalog, offers = self.catalog, self.offers
        if now_s >= self._refreshed_s + self._refresh_s:
            self.ledger.refresh()
            live_since = self.ledger.standing.live_since
            self._unannounced = announcer.failure(self._store, live_since) if self.model.on_publish else None
            self._refreshed_s = now_s
        if offers.open or offers.failed or not offers.is_synced:
            offers.sync(now_s)
        if catalog and self.changes:
            self.changes.step(now_s, quiet_s)
            if catalog.due_s <= now_s:
                catalog.examine(now_s)
        if catalog is None or catalog.scanned_s is not None:
            self._consider(now_s)
        soon_s = now_s + (BUSY_S if offers.open or self._ready_s else self._idle_s(now_s, quiet_s))
        return min(soon_s, catalog.due_s, self.changes.due_s) if catalog and self.changes else soon_s

    def _idle_s(self, now_s: float, quiet_s: float) -> float:
        """New data wakes it, so with nothing waiting only a rollback or a released hold is seen later for the pause."""
        if self._triggers is None or self.model.trigger.quality or self.offers.failed or self._unrequested()[0]:
            return IDLE_S
        return min(quiet_s, max(self._triggers.tick_s - now_s, IDLE_S))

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
            waits_for="tacl submit" if catalog is None and waits_for == "new data" else waits_for,
            rejections_in_a_row=rejections,
            alerts=tuple(alerts),
        )


class ModelWatcher(threading.Thread):
    """Keeps a ModelWatch going through any error, and shows its view."""

    def __init__(self, name: str, model: ModelConfig, store: Store, bus: Bus) -> None:
        super().__init__(name=name, daemon=True)
        self._model, self._store, self._bus = model, store, bus
        self._watch: ModelWatch | None = None
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._shown, self._next_view_s = DataView(name, 0.0), 0.0
        # How many models this process watches.
        self.among = 1

    def reconfigure(self, model: ModelConfig) -> None:
        self._model = model
        self._wake.set()

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()

    def run(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                again_s, trouble = self._step(), ""
            except (TaclError, OSError) as error:
                again_s, trouble = time.time() + RETRY_S, str(error)
            except Exception as error:
                log.exception("watch started over", model=self.name)
                self._close()
                again_s, trouble = time.time() + SHOW_S, repr(error)
            self._show(trouble)
            if self._wake.wait(max(again_s - time.time(), 0)) and again_s > time.time():
                self._stopping.wait(RETRY_S if trouble else BUSY_S / 4)  # Let a burst of notifications gather.
        self._close()

    def _step(self) -> float:
        model = self._model
        if self._watch and self._watch.model != model and not self._watch.take(model):
            self._close()
        self._watch = self._watch or ModelWatch(self.name, model, self._store, self._bus, self._wake)
        return self._watch.step(time.time(), min(max(self.among / QUIET_LOOKS, IDLE_S), SHOW_S))

    def _close(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None

    def _show(self, trouble: str) -> None:
        now_s, shown = time.time(), self._shown
        if now_s < self._next_view_s:
            return
        try:
            view = self._watch.view(now_s) if self._watch else DataView(self.name, now_s)
            # Adding up a large backlog takes a while, so it is done seldom.
            self._next_view_s = now_s + 20 * (time.time() - now_s)
            view = replace(view, alerts=(*view.alerts, *filter(None, [trouble])))
            for alert in view.alerts:
                if alert not in shown.alerts:
                    log.warning("needs attention", model=self.name, what=alert)
            same = replace(view, shown_s=shown.shown_s, scanned_s=view.scanned_s and shown.scanned_s)
            if same != shown or (view.scanned_s and not shown.scanned_s) or now_s >= shown.shown_s + SHOW_S:
                self._shown = replace(view, shown_s=0.0)  # Until Redis has it.
                self._bus.show({f"watcher:{self.name}": view})
                self._shown = view
        except (TaclError, OSError):
            return  # The next step meets the same error, and reports it.
