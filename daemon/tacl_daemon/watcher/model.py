"""Watches one model: scans its sources, checks its trigger, makes requests, and describes it for `tacl status`."""

import time
from collections.abc import Callable

import structlog

from tacl.actions import exclusions
from tacl.bus import Bus
from tacl.bus.messages import message
from tacl.config.model import ModelConfig
from tacl.core.domain import NEVER
from tacl.sources.protocol import PollPauses, SourceReport
from tacl.sources.source_set import SourceSet
from tacl.store import Store, candidates
from tacl.store.ledger import Ledger
from tacl.system import remote
from tacl.views.data import REJECTIONS_TO_ALERT, Amount, DataView, Hold, Waiting
from tacl_daemon.releases import on_publish
from tacl_daemon.watcher.canary import CanaryWatch
from tacl_daemon.watcher.folder_events import FolderEvents
from tacl_daemon.watcher.offers import Offers
from tacl_daemon.watcher.triggers import Triggers
from tacl_daemon.watcher.upstream import AllModels, UpstreamWatch
from tacl_daemon.watcher.worth.auto_trigger import AutoTrigger
from tacl_daemon.watcher.worth.budgets import Budgets

log = structlog.get_logger()

# The shortest pause between an idle model's steps, and between readings of a store on S3.
IDLE_S, REMOTE_S = 1.0, 5.0
# Steps a second for all models together: for those that must poll, and for those that file events wake.
# LONGEST_QUIET_S is the longest pause for the second kind.
POLLING_LOOKS, QUIET_LOOKS, LONGEST_QUIET_S = 100, 3, 150.0
# A trigger waits this long for files that are about to be complete, and this long for a backlog of them.
GATHER_S, BACKLOG_S = 1.0, 600.0
# With this many requests open, new data gathers until one of them ends.
MOST_OPEN = 500
# Under `train_on = "all"` or a window, each request lists all files. Open requests may list this many together.
MOST_LISTED_FILES = 1_000_000


class ModelWatch:
    """Call `step` from one thread at a time. It does what is due, and returns when to call it again."""

    def __init__(
        self,
        name: str,
        model: ModelConfig,
        store: Store,
        bus: Bus,
        folder_events: FolderEvents,
        wake: Callable[[], None],
        budgets: Budgets | None = None,
        all_models: AllModels = dict,
    ) -> None:
        self.name, self.model, self._store, self._bus = name, model, store.model(name), bus
        self._folder_events, self._wake, self._is_told_of_records = folder_events, wake, False
        self.ledger = Ledger(self._store)
        self.ledger.refresh()
        self.sources = (
            SourceSet(model, self._store, self.ledger, store.url, folder_events, wake) if model.data else None
        )
        is_scored = model.trigger.auto or model.scoring
        self.auto_trigger = (
            AutoTrigger(self._store, self.ledger, self.sources, bus, budgets) if budgets and is_scored else None
        )
        self.offers = Offers(self._store, bus, self.sources, self.auto_trigger.admit if self.auto_trigger else None)
        self._upstream = UpstreamWatch(name, store, bus, all_models) if model.after else None
        self._upstream_folders = [store.model(each).files.url("records") for each in model.upstreams.values()]
        self._obstacle = ""
        self._live_since = self.ledger.state.live_since
        self._live_s = self.ledger.history.record(self._live_since).at_s if self._live_since else None
        self._triggers: Triggers | None = None
        self._refresh_s = REMOTE_S if remote.local_path(store.url) is None else 0.0
        self._refreshed_s, self._quality_at = 0.0, "0"
        self._ready_s: float | None = None
        self._holds: tuple[int, list[Hold]] = (-1, [])
        self._on_publish_error: str | None = None
        self._exclusion_alert: str | None = None
        self._canary = CanaryWatch(store, self.ledger, bus)
        self._waiting: tuple[int, Waiting | None] = (-1, None)

    @property
    def awaited(self) -> tuple[str, ...]:
        """The open requests. The end of any of them should wake this watch."""
        scoring = self.auto_trigger.journal.scoring if self.auto_trigger else None
        return (*self.offers.open, *([scoring.request] if scoring else []))

    def reconfigure(self, model: ModelConfig) -> bool:
        """Take up changed settings. Return False if the change needs a new `ModelWatch`."""
        if model.sources != self.model.sources or bool(model.trigger.auto or model.scoring) != bool(self.auto_trigger):
            return False
        if model.after != self.model.after:
            return False
        if model.trigger != self.model.trigger and self._triggers:
            self._triggers = Triggers(model.trigger, since_s=time.time(), fired_s=self._triggers.fired_s)
        self.model = model
        return True

    def close(self) -> None:
        self._folder_events.forget(self)
        if self.sources:
            self.sources.close()

    def step(self, now_s: float, models: int = 1) -> float:
        """`models` is the number of models that this process watches. With more of them, each polls less often."""
        polling_s, notified_s = (
            max(models / POLLING_LOOKS, IDLE_S),
            min(max(models / QUIET_LOOKS, IDLE_S), LONGEST_QUIET_S),
        )
        if self.ledger.number and not self._refresh_s and not self._is_told_of_records:
            records = self._store.files.url("records")
            self._is_told_of_records = self._folder_events.listen(records, self, lambda *_: self._wake())
        if not self._refresh_s:
            folders, listen = self._upstream_folders, self._folder_events.listen
            self._upstream_folders = [each for each in folders if not listen(each, self, lambda *_: self._wake())]
        sources, offers, open_before = self.sources, self.offers, len(self.offers.open)
        if is_refreshed := now_s >= self._refreshed_s + self._refresh_s:
            self.ledger.refresh()
            live_since = self.ledger.state.live_since
            self._on_publish_error = on_publish.failure(self._store, live_since) if self.model.on_publish else None
            self._refreshed_s = now_s
        self._canary.step(now_s, self.model)
        if offers.open or offers.failed or not offers.is_synced:
            offers.sync(now_s)
        if self._upstream and (is_refreshed or len(offers.open) != open_before):
            self._upstream.look(self.model, now_s, has_open_request=bool(offers.open))
        if (owed := exclusions.owed_request(self.ledger)) and not self._bus.knows(owed.id):
            self._bus.append(message(owed))
        self._exclusion_alert = exclusions.alert_of(self.ledger, self._bus)
        if sources:
            sources.step(now_s, PollPauses(polling_s, notified_s))
        if sources is None or sources.scanned_s is not None:
            self._consider(now_s)
        return min(self._due_s(now_s, polling_s, notified_s), sources.due_s if sources else NEVER)

    def _due_s(self, now_s: float, polling_s: float, notified_s: float) -> float:
        """When the next step is due. New data, a new record in a local store or a request's end may bring it on."""
        if self._ready_s and not self._obstacle:
            return now_s + GATHER_S / 4
        if self.ledger.state.canary or self._upstream:
            return now_s + polling_s
        if self._triggers is None or self.model.trigger.quality or self.offers.failed or self.auto_trigger:
            return now_s + polling_s
        trigger_s = self._triggers.due_s(now_s, self._unrequested(now_s)[1])
        return min(now_s + (polling_s * 5 if self.offers.open else notified_s), max(trigger_s, now_s + GATHER_S / 4))

    def _consider(self, now_s: float) -> None:
        due_s = self.sources.backlog_s if self.sources else NEVER
        if due_s <= now_s:
            self._ready_s = self._ready_s or now_s
            if self._triggers is None or now_s < self._ready_s + BACKLOG_S:
                return
        amount, oldest_s = self._unrequested(now_s)
        self._obstacle = self.sources.obstacle(now_s) if self.sources else ""
        self._obstacle = (self._upstream.obstacle if self._upstream else "") or self._obstacle
        if self._triggers is None:
            # A time of the schedule that passed while no watcher ran is made up for, once.
            state = self.ledger.state
            trained_s = self._store.record(state.head_since).at_s if state.waiting else self._live_s
            since_s = trained_s or oldest_s or now_s
            fired_s = max((offer.offered_s for offer in self.offers.open.values()), default=trained_s or -NEVER)
            self._triggers = Triggers(self.model.trigger, since_s=max(since_s, fired_s), fired_s=fired_s)
        self._follow_quality(self._triggers)
        if self.auto_trigger:
            self._triggers.pays = self.auto_trigger.step(now_s, self.model, amount, busy=bool(self.offers.open))
        # Only a model that trains on all its data, or on a window, can be retrained without new data.
        needs_data = self.sources is not None and not (self.model.train_on != "new" and self.sources.size(now_s))
        cause = self._triggers.cause(now_s, amount, oldest_s, needs_data=needs_data, busy=bool(self.offers.open))
        upstream_cause = "" if cause else self._upstream_cause(now_s, self._triggers)
        cause = cause or upstream_cause
        self._ready_s = (self._ready_s or now_s) if cause and not self._obstacle and self._has_room() else None
        if self._ready_s and (due_s > now_s + GATHER_S / 4 or now_s >= self._ready_s + GATHER_S):
            # Every watcher gives a time of the schedule the same id, so that it is answered once.
            name = f"cron-{self.name}-{self._triggers.tick_s:.0f}" if cause == "cron" and not amount else None
            self.offers.make(cause, amount, now_s, name=name, for_upstream=bool(upstream_cause))
            if self._upstream and self._upstream.is_behind:
                self._upstream.requested(now_s)
            self._triggers.fired(now_s)
            self._triggers.has_retried = self.sources is not None and not amount and not upstream_cause
            self._ready_s = None
            log.info("trigger fired", model=self.name, cause=cause, data=str(amount))
            self.offers.sync(now_s)

    def _upstream_cause(self, now_s: float, triggers: Triggers) -> str:
        """A model with data leaves its first version to its own trigger, and is never trained on an empty source."""
        if self._upstream is None or now_s < triggers.fired_s + self.model.trigger.cooldown:
            return ""
        if self.sources and (not self.ledger.state.head or (self.sources.gives_all and not self.sources.size(now_s))):
            return ""
        return self._upstream.cause(now_s)

    def _unrequested(self, now_s: float, *, firing: bool = True) -> tuple[Amount, float | None]:
        return self.sources.news(now_s, self.offers.asked, firing=firing) if self.sources else (Amount(), None)

    def _has_room(self) -> bool:
        listed = sum(extent.files for offer in self.offers.open.values() for extent in offer.extents.values())
        return len(self.offers.open) < 2 or (len(self.offers.open) < MOST_OPEN and listed < MOST_LISTED_FILES)

    def _current_holds(self) -> list[Hold]:
        """The holds that still have a file. The ledger keeps the others too, in case their files come back."""
        if self._holds[0] != self.ledger.number:
            self._holds = self.ledger.number, self.ledger.holds()
        if (sources := self.sources) is None:
            return self._holds[1]
        paths = {hold.id: (piece.path for piece in self.ledger.held(hold.id)) for hold in self._holds[1]}
        return [hold for hold in self._holds[1] if hold.reason == "shrunk" or any(map(sources.has, paths[hold.id]))]

    def _waiting_candidates(self) -> Waiting | None:
        if self._waiting[0] != self.ledger.number:
            self._waiting = self.ledger.number, candidates.waiting(self._store, self.ledger.last)
        return self._waiting[1]

    def _follow_quality(self, triggers: Triggers) -> None:
        state = self.ledger.state
        triggers.has_version = state.live is not None
        if state.live_since != self._live_since:
            self._live_since, self._live_s = state.live_since, None
            triggers.forget_quality()
        while self.model.trigger.quality and (reports := self._bus.quality_after(self.name, self._quality_at)):
            for self._quality_at, report in reports:
                # A report that names no version counts for the version that was live when it came.
                is_recent = int(self._quality_at.partition("-")[0]) / 1000 >= (self._live_s or 0)
                if report.version == state.live or (report.version is None and is_recent):
                    triggers.report(report.metrics)

    def view(self, now_s: float) -> DataView:
        sources, offers, rejections = self.sources, self.offers, self.ledger.state.rejections_in_a_row
        holds, report = self._current_holds(), sources.report() if sources else SourceReport()
        held = sum((hold.amount for hold in holds if hold.reason not in ("rejected", "shrunk")), Amount())
        amount, oldest_s = self._unrequested(now_s, firing=False)
        alerts = self.auto_trigger.alerts if self.auto_trigger else []
        if rejections >= REJECTIONS_TO_ALERT:
            alerts.append(
                f'{rejections} updates were rejected, and none went live since; see "tacl versions {self.name}"'
            )
        if self._exclusion_alert:
            alerts.append(self._exclusion_alert)
        if self._on_publish_error:
            alerts.append(f"on_publish fails, and is tried again: {self._on_publish_error}")
        if held:
            alerts.append(f'held from training: {held}; see "tacl held {self.name}"')
        for hold in holds:
            if hold.reason == "shrunk":
                alerts.append(f'{hold.detail}; if that is meant, run "tacl held {self.name} --release {hold.id}"')
        if unreadable := report.unreadable.files:
            path, why = next(iter(report.unreadable.first.items()))
            alerts.append(f"cannot read {path}{f' and {unreadable - 1:,} more' * (unreadable > 1)}: {why}")
        waits_for = self._triggers.waits_for(now_s, *self._unrequested(now_s)) if self._triggers else "its first scan"
        if upstream := self._upstream:
            if sources is None and waits_for == "new data":
                waits_for = f"a new version of {upstream.names}"
            waits_for = upstream.obstacle or upstream.waits_for or waits_for
        waits_for = (self._obstacle or waits_for) if self._has_room() else "its open requests to end"
        return DataView(
            self.name,
            shown_s=now_s,
            scanned_s=sources.scanned_s if sources else None,
            unrequested=amount,
            oldest_s=oldest_s,
            requested=offers.amount(failed=False),
            failed=offers.amount(failed=True),
            retry_s=offers.retry_s,
            held=held,
            holds=tuple(holds[-10:]),
            unfinished_files=report.unfinished.files,
            unreadable_files=report.unreadable.files,
            ignored_files=report.ignored.files,
            unfinished=report.unfinished.first,
            unreadable=report.unreadable.first,
            ignored=report.ignored.first,
            waits_for=f'"tacl submit {self.name}"' if sources is None and waits_for == "new data" else waits_for,
            rejections_in_a_row=rejections,
            has_live_version=self.ledger.state.live is not None,
            waiting=self._waiting_candidates(),
            canary_progress=self._canary.progress,
            alerts=(*alerts, *report.alerts),
            upstream=upstream.versions if upstream else {},
            upstream_failed=upstream is not None and upstream.has_failed,
        )
