"""Connects a process's workers to the scheduler: heartbeats and reports out, orders in, through any outage."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count, islice

import structlog

from tacl.bus import Bus
from tacl.bus.messages import Heartbeat, Message, NewerFormat, Undecodable, WorkerBeat, message
from tacl.core.domain import Reading, WorkerInfo
from tacl.core.events import Checkpointed, EpochDone, LegEnded, Loaded, Report, WorkerJoined, WorkerLeft
from tacl.core.instructions import Leave, LegOrder, Order
from tacl.errors import TaclError

HEARTBEAT_S = 2.0
RETRY_S = 0.5
OUTBOX_MESSAGES = 50_000
BATCH_MESSAGES = 1000
# A blocking read costs Redis time for each queue that it names.
QUEUES_PER_READ = 100

log = structlog.get_logger()


class Link:
    """Three callbacks are called from its threads.

    `status` returns a worker's attempts and reading, and must not block. `deliver` gets each order. `logged` gets each
    Checkpointed report once that is in the log.
    """

    def __init__(
        self,
        bus: Bus,
        workers: Sequence[WorkerInfo],
        *,
        status: Callable[[str], tuple[tuple[str, ...], Reading]],
        deliver: Callable[[str, LegOrder], None],
        logged: Callable[[str, Checkpointed], None] = lambda worker, report: None,
    ) -> None:
        self._bus, self._status, self._deliver, self._logged = bus, status, deliver, logged
        self._session = workers[0].session
        self._present = {worker.id: worker for worker in workers}
        # The attempts that each worker has taken, until the log has their ends.
        self._unlogged: dict[str, tuple[str, ...]] = dict.fromkeys(self._present, ())
        # Each item is a worker's id, and messages that reach the log together.
        self._outbox: deque[tuple[str, tuple[Message, ...]]] = deque()
        self._sending = 0
        self._changed = threading.Condition()
        self._beating, self._beats = threading.Lock(), count()
        self._closed = threading.Event()
        self._outage: type[TaclError] | None = None
        # The scheduler has told this process, which serves a pool's worker, to leave.
        self.dismissed = threading.Event()

    def open(self) -> None:
        """Announce the workers, and start the threads. Only this method raises if Redis is unreachable."""
        workers = list(self._present.values())
        self._bus.append(*(message(WorkerJoined(worker)) for worker in workers))
        self._beat()
        for loop in (self._keep_beating, self._keep_sending):
            threading.Thread(target=loop, daemon=True).start()
        for first in range(0, len(workers), QUEUES_PER_READ):
            share = workers[first : first + QUEUES_PER_READ]
            threading.Thread(target=self._keep_listening, args=(share,), daemon=True).start()

    def announce(self, worker: WorkerInfo) -> None:
        """Tell the scheduler of a change in a worker, such as in the models that it offers."""
        with self._changed:
            if self._present.get(worker.id, worker) != worker:
                self._present[worker.id] = worker
                self._enqueue(worker.id, (message(WorkerJoined(worker)),))

    def hold(self, worker: str, attempt: str) -> None:
        """Show this attempt in heartbeats until its LegEnded is in the log."""
        with self._changed:
            self._unlogged[worker] += (attempt,)

    def send(self, worker: str, reports: Sequence[Report], *, goodbye: bool = False) -> None:
        """Queue reports. With `goodbye`, a WorkerLeft is logged in the same step, so no leg is sent in between."""
        with self._changed:
            if worker not in self._present:
                return
            messages = [message(report) for report in reports]
            if goodbye:
                del self._present[worker]
                messages.append(message(WorkerLeft(worker, self._session)))
            if messages:
                self._enqueue(worker, tuple(messages))

    def close(self, timeout_s: float) -> None:
        """Wait at most `timeout_s` for the queued reports to be sent, and stop the threads."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._outbox, timeout_s):
                log.warning("left without a goodbye", why="Redis is away; the scheduler will notice by itself")
            self._closed.set()
            self._changed.notify_all()

    def _enqueue(self, worker: str, messages: tuple[Message, ...]) -> None:
        if len(self._outbox) >= OUTBOX_MESSAGES:
            # A later report covers the epochs and energy of an earlier one, so the older half of those can go.
            old = [self._outbox.popleft() for _ in range(max(self._sending, len(self._outbox) // 2))]
            needed = (item for item in old[self._sending :] if not isinstance(item[1][-1].event, EpochDone | Loaded))
            self._outbox.extendleft(reversed([*old[: self._sending], *needed]))
        self._outbox.append((worker, messages))
        self._changed.notify_all()

    def _beat(self) -> None:
        with self._beating:  # Otherwise a heartbeat made before a WorkerLeft could arrive after it.
            beats = []
            for worker in list(self._present.values()):
                attempts, reading = self._status(worker.id)
                beats.append(WorkerBeat(worker, tuple(dict.fromkeys(attempts + self._unlogged[worker.id])), reading))
            if beats:
                self._bus.beat(Heartbeat(self._session, next(self._beats), tuple(beats)))
            else:
                self._bus.stop_beating(self._session)

    def _keep_beating(self) -> None:
        while not self._closed.wait(HEARTBEAT_S):
            had_outage = self._outage  # A heartbeat that began before an outage does not show that it is over.
            try:
                self._beat()
            except TaclError as error:
                self._note_outage(error)
            else:
                if had_outage:
                    self._outage = None
                    log.info("Redis is back")

    def _keep_sending(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._outbox or self._closed.is_set())
                if self._closed.is_set():
                    return
                batch = [each for _, messages in islice(self._outbox, BATCH_MESSAGES) for each in messages]
                self._sending = min(len(self._outbox), BATCH_MESSAGES)
            try:
                if any(isinstance(each.event, WorkerLeft) for each in batch):
                    self._beat()
                self._bus.append(*batch)
            except TaclError as error:
                self._note_outage(error)
                self._closed.wait(RETRY_S)
                continue
            with self._changed:
                items = [self._outbox.popleft() for _ in range(self._sending)]
                sent = [(worker, each.event) for worker, messages in items for each in messages]
                for worker, event in sent:
                    if isinstance(event, LegEnded):
                        self._unlogged[worker] = tuple(each for each in self._unlogged[worker] if each != event.attempt)
                self._sending = 0
                self._changed.notify_all()
            for worker, event in sent:
                if isinstance(event, Checkpointed):
                    self._logged(worker, event)

    def _keep_listening(self, workers: list[WorkerInfo]) -> None:
        while not self._closed.is_set():
            try:
                if found := self._bus.next_order(workers):
                    self._dispatch(*found)
                    for worker, order in self._bus.waiting_orders(workers) if len(workers) > 1 else ():
                        self._dispatch(worker, order)
            except (Undecodable, NewerFormat) as error:
                log.warning("order set aside", why=str(error))
            except TaclError as error:
                self._note_outage(error)
                self._closed.wait(RETRY_S)
            except Exception:
                # A worker that beats but no longer listens would hold its legs for ever.
                # If it is closed, the error only came from closing the bus during this read.
                if not self._closed.wait(RETRY_S):
                    log.exception("order not carried out")

    def _dispatch(self, worker: str, order: Order) -> None:
        if isinstance(order, Leave):
            self.dismissed.set()
        else:
            self._deliver(worker, order)

    def _note_outage(self, error: TaclError) -> None:
        with self._changed:
            news, self._outage = self._outage is not type(error), type(error)
        if news and not self._closed.is_set():
            log.warning("Redis is away; training goes on, and reports are kept", why=str(error))
