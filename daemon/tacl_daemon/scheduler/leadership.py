"""The leader's main loop: read the log, decide and commit, and in between check heartbeats, config and snapshots.

Any error from Redis, in any thread, makes the leader step down. The next leader, which may be the same process,
rebuilds the state from the log as after a crash.
"""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import structlog

from tacl.bus import Bus
from tacl.bus.leader import Deposed, Lease
from tacl.bus.log import Log
from tacl.bus.messages import encode, message
from tacl.core.events import Event, PinDelayed, Ticked, WorkerLeft
from tacl.core.instructions import (
    Discard,
    Instruction,
    Measure,
    Pin,
    Publish,
    Replan,
    Send,
    Settle,
    StartWorker,
    StopWorker,
)
from tacl.errors import TaclError
from tacl.machine.legs import outstanding
from tacl.store import Store
from tacl.store.archive import Archive
from tacl_daemon.engines import Pools
from tacl_daemon.metrics import Metrics
from tacl_daemon.notify import NotificationService
from tacl_daemon.registry import Registrar
from tacl_daemon.scheduler.decision_log import log_decisions
from tacl_daemon.scheduler.heartbeats import HeartbeatMonitor
from tacl_daemon.scheduler.live_config import LiveConfig
from tacl_daemon.scheduler.live_versions import LiveVersions
from tacl_daemon.scheduler.logged_state import LoggedState
from tacl_daemon.scheduler.planning import Planning
from tacl_daemon.scheduler.status_publisher import StatusPublisher
from tacl_daemon.scheduler.store_tasks import StoreTasks
from tacl_daemon.web import Site
from tacl_daemon.web.leader_state import LeaderState

PERIODIC_S, MAINTENANCE_S = 1.0, 10.0
# An update gives its worker up when its data has not been pinned after this long.
PIN_PATIENCE_S = 5.0
# The least time between two Ticked events.
TICK_S = 0.1
# A restart replays at most about this many entries.
SNAPSHOT_ENTRIES = 100_000
SNAPSHOT_RETRY_S = 60.0
# A quiet pool archives this often, so that the profiles outlive a loss of Redis.
SNAPSHOT_S = 3600.0

log = structlog.get_logger()


class Leadership:
    """It lasts as long as one lease. Its `_over` event tells the threads that it started to end."""

    def __init__(
        self,
        bus: Bus,
        lease: Lease,
        live_config: LiveConfig,
        store_tasks: StoreTasks,
        metrics: Metrics,
        site: Site | None = None,
    ) -> None:
        self._site = site or Site()
        self._bus, self._lease, self._live_config = bus, lease, live_config
        self._store_tasks, self._metrics = store_tasks, metrics
        self._log = Log(bus.connection)
        self._logged_state = LoggedState(self._log, lease, metrics, live_config.config)
        self._state = self._logged_state.state
        self._offset_s = bus.now_s() - time.monotonic()
        self._over = threading.Event()
        self._trouble: Exception | None = None
        self._heartbeat_monitor = HeartbeatMonitor()
        self._answers: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._planning = Planning(self._now_s, self._logged_state.changes, self._append, metrics)
        self._leader = LeaderState(
            self._state, self._logged_state.recorder, self._logged_state.lock, self._now_s, live_config.config
        )
        self._leader.copy = self._logged_state.copy
        self._pools = Pools(self._answers.put, lease.confirm, self._in_background)
        live_versions = LiveVersions(Store(live_config.config.store))
        self._notifier = NotificationService(
            bus, lambda: live_config.config, live_versions.views, self._now_s, lambda: self._leader.reports
        )
        self._registrar = Registrar(lambda: live_config.config, live_versions.views)
        self._status = StatusPublisher(
            bus,
            live_config,
            store_tasks,
            self._planning,
            self._pools,
            self._logged_state,
            metrics,
            self._leader,
            self._site.url,
            live_versions,
            lambda: self._notifier.problems + self._registrar.problems,
        )
        self._archiving: threading.Thread | None = None
        self._archived_all = True
        # On the monotonic clock.
        self._periodic_s = self._tick_s = self._maintenance_s = self._snapshot_s = 0.0
        self._archived_s = time.monotonic()

    def lead(self, stop: threading.Event) -> None:
        state = self._state
        log.info("leading", open_requests=len(state.requests), page=self._site.url)
        self._site.role, self._site.leader = "leading", self._leader
        try:
            self._append(self._live_config.events_for(state, self._now_s()))
            self._in_background(partial(self._planning.run, self._over))
            self._in_background(self._send_answers)
            self._in_background(partial(self._status.follow_store, self._over))
            owed = [each for update in state.updates.values() for each in outstanding(state, update)]
            self._logged_state.send([each for each in owed if isinstance(each, Send)])
            self._follow_pools()
            self._carry_out([*owed, Replan(None)])
            while not stop.is_set():
                self._step()
            self._leave_snapshot()
        finally:
            self._over.set()
            self._planning.wake()
            self._pools.close()
            self._registrar.close()
            self._answers.put(None)
            self._site.leader = None
            self._metrics.step_down()

    def _leave_snapshot(self) -> None:
        """Leave a snapshot, so that the next start, perhaps of a later release, has nothing to replay."""
        self._over.set()
        if lines := self._log.read(self._logged_state.position, 0):
            log_decisions(self._logged_state.advance(lines, self._live_config.config))
        patience_s = self._live_config.config.scheduler.lease / 3
        if self._archiving:
            self._archiving.join(patience_s)
        if self._logged_state.entries_since_snapshot and not self._is_archiving():
            self._snapshot().join(patience_s)

    def _is_archiving(self) -> bool:
        return self._archiving is not None and self._archiving.is_alive()

    def _step(self) -> None:
        timer_s = max(self._state.wake_s - self._offset_s, self._tick_s)
        wait_s = min(self._periodic_s, self._status.due_s, timer_s) - time.monotonic()
        if lines := self._log.read(self._logged_state.position, wait_s):
            todo = self._logged_state.advance(lines, self._live_config.config)
            self._carry_out(todo)
            log_decisions(todo)
            self._status.changed = True
        if self._trouble:
            raise self._trouble
        if self._state.wake_s <= self._now_s() and time.monotonic() >= self._tick_s:
            self._tick_s = time.monotonic() + TICK_S
            self._append([Ticked()])
        if time.monotonic() >= self._periodic_s:
            self._do_periodic_work()
        if time.monotonic() >= self._status.due_s:
            self._status.renew()

    def _carry_out(self, todo: list[Instruction]) -> None:
        if any(isinstance(each, Replan) for each in todo):
            self._planning.wake()
        if any(isinstance(each, StartWorker | StopWorker) for each in todo):
            self._follow_pools()
        for each in todo:
            if isinstance(each, Measure | Pin | Publish | Discard):
                self._store_tasks.carry_out(each, self._answers.put, self._over)
            elif isinstance(each, Settle) and each.outcome.status in ("published", "candidate"):
                self._metrics.observe_latency(each.outcome.model, each.outcome.latency_s)

    def _follow_pools(self) -> None:
        self._pools.follow(self._state, self._live_config.config, self._now_s())

    def _do_periodic_work(self) -> None:
        live_config, clock_s = self._live_config, time.monotonic()
        self._periodic_s = clock_s + min(PERIODIC_S, live_config.config.scheduler.lease / 4)
        self._offset_s = self._bus.now_s() - time.monotonic()
        config = live_config.config
        found = self._heartbeat_monitor.check(
            self._state, self._lease.heartbeats(), clock_s, config.scheduler.worker_timeout
        )
        self._follow_pools()
        self._notifier.start_if_configured(self._over)
        self._registrar.start_if_configured(self._over)
        self._logged_state.send([*found.sends, *self._pools.notices(self._state)])
        self._append([*live_config.events_for(self._state, self._now_s()), *found.events, *self._delayed_pins()])
        for session in found.silent_sessions:
            self._bus.stop_beating(session)
        for event in found.events:
            if isinstance(event, WorkerLeft):
                log.warning("worker lost", worker=event.worker)
                self._metrics.workers_lost.inc()
        self._leader.readings, self._leader.config = found.readings, live_config.config
        if clock_s >= self._maintenance_s:
            self._maintenance_s = clock_s + MAINTENANCE_S
            open_updates = defaultdict(set)
            for update in self._state.updates.values():
                open_updates[update.model].add(update.id)
            for model in config.models:
                self._store_tasks.maintain(model, open_updates[model], self._over)
        # A pause goes to the archive at once, so that it outlives a loss of Redis.
        enough = 1 if self._logged_state.has_new_pause or clock_s >= self._archived_s + SNAPSHOT_S else SNAPSHOT_ENTRIES
        if (
            self._logged_state.entries_since_snapshot >= enough
            and clock_s >= self._snapshot_s
            and not self._is_archiving()
        ):
            self._snapshot()

    def _delayed_pins(self) -> list[Event]:
        """Events for the updates that hold a worker while the store is slow to pin their data."""
        updates, before_s = map(self._state.update_of, self._state.attempts), self._now_s() - PIN_PATIENCE_S
        pinning = (update for update in updates if update.phase == "pinning")
        return [PinDelayed(update.id) for update in pinning if update.attempt and update.attempt.started_s < before_s]

    def _snapshot(self) -> threading.Thread:
        """Move the log so far to the store's archive, and leave the state in its place."""
        marks = self._log.marks()._replace(position=self._logged_state.position)
        snapshot, entries = encode(self._state), self._logged_state.entries_since_snapshot
        self._logged_state.has_new_pause = False
        digest = self._logged_state.cut()
        # After a failed try, the segment reaches further back than the digest.
        whole, self._archived_all = self._archived_all, False

        def archive() -> None:
            if (segment := self._log.segment(marks)) is None:
                raise Deposed("another leader has archived the log")
            try:
                # What is written where the store was mounted would be hidden when it comes back.
                if self._store_tasks.has_lost_all(self._live_config.config):
                    raise TaclError("the store has lost its models' histories")
                Archive(self._live_config.config).add(segment, digest if whole else None)
            except (OSError, TaclError) as error:
                self._snapshot_s = time.monotonic() + SNAPSHOT_RETRY_S
                log.error("cannot archive the log, so it stays in Redis", error=str(error))
                return
            self._lease.compact(marks.position, snapshot)
            self._logged_state.entries_since_snapshot -= entries
            self._archived_all = True
            self._archived_s = time.monotonic()

        self._archiving = self._in_background(archive)
        return self._archiving

    def _now_s(self) -> float:
        return max(time.monotonic() + self._offset_s, self._state.now_s)

    def _append(self, events: Sequence[Event]) -> None:
        self._lease.append([message(event) for event in events])

    def _send_answers(self) -> None:
        """Append the store's and the engines' answers to the log. Those that come during a write share the next one."""
        while not self._over.is_set():
            answers = [self._answers.get()]
            answers += [self._answers.get_nowait() for _ in range(self._answers.qsize())]
            self._append([answer for answer in answers if answer is not None])

    def _in_background(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=self._guard, args=(work,), daemon=True)
        thread.start()
        return thread

    def _guard(self, work: Callable[[], None]) -> None:
        """Run a background thread's work, and hand any error to the main loop, which then steps down."""
        try:
            work()
        except TaclError as trouble:
            self._trouble = trouble
        except Exception as bug:
            log.exception("internal error")
            self._trouble = Deposed(f"starting afresh after {bug!r}")
