import threading
import time

import pytest

from support import eventually
from tacl.core.domain import Energy, Leg, Reading
from tacl.core.events import EpochDone, LegEnded, WorkerJoined, WorkerLeft
from tacl.errors import Unreachable
from tacl_workers import link, simulated
from tacl_workers.simulated import Pace, SimulatedWorkers, alike


def test_a_pool_runs_on_any_clock_and_follows_its_power_limit():
    (worker,), reports = alike(1), []

    def pace_of(worker, leg):
        return Pace(20, 50, startup_s=5) if leg.power_limit_w else Pace(10, 200, startup_s=5)

    pool = SimulatedWorkers([worker], pace_of, lambda worker, more, gone: reports.extend(more))
    pool.order(worker.id, Leg("a", "u", "m", (), 9, 9, 1, "m"), 0)
    pool.advance(7)
    pool.order(worker.id, Leg("a", "u", "m", (), 9, 3, 1, "m", power_limit_w=100), 7)
    pool.advance(1000)
    assert reports[-1] == LegEnded("a", "paused", 3, 55, Energy(estimated_j=15 * 200 + 40 * 50))


def test_many_simulated_workers_speak_the_protocol(real_rig):
    rig, finished = real_rig, []

    def pace_of(worker, leg):
        return Pace(**leg.params)

    rig.thread = threading.Thread(target=simulated.run, args=(rig.bus, alike(1000), rig.stop, pace_of, finished.append))
    rig.thread.start()
    rig.workers = [joined.worker for joined in eventually(lambda: rig.events(WorkerJoined))]
    legs = [rig.leg(4, on=999), rig.leg(4, 2, on=500), rig.leg(on=1), rig.leg(on=2, params={"error": "no"})]
    assert [rig.end(leg).result for leg in legs] == ["finished", "paused", "finished", "failed"]
    assert sorted(leg.attempt for leg in finished) == sorted([legs[0].attempt, legs[2].attempt])
    endless = rig.leg(params={"epoch_s": 1e6})
    eventually(lambda: rig.heartbeat().workers[0].attempts == (endless.attempt,))
    rig.close()
    assert rig.end(endless).result == "interrupted"
    assert len(rig.events(WorkerLeft)) == 1000
    assert rig.heartbeat() is None


class FlakyBus:
    """While it is `away`, every write lands, but its answer is lost."""

    def __init__(self):
        self.away, self.log, self.beats = False, [], []

    def append(self, *messages):
        away = self.away
        self.log += messages
        if away:
            raise Unreachable("timed out")

    def beat(self, heartbeat):
        self.beats.append(heartbeat.workers[0].attempts)

    def next_order(self, workers):
        time.sleep(0.05)


@pytest.mark.parametrize("epochs", [3, 5000])
def test_the_outbox_is_bounded_keeps_ids_and_never_drops_an_end(monkeypatch, epochs):
    for name, value in {"OUTBOX_MESSAGES": 100, "BATCH_MESSAGES": 10, "RETRY_S": 0.01, "HEARTBEAT_S": 0.01}.items():
        monkeypatch.setattr(link, name, value)
    bus, (worker,) = FlakyBus(), alike(1)
    line = link.Link(bus, [worker], status=lambda worker: ((), Reading()), deliver=print)
    line.open()
    bus.away = True
    for attempt in "ab":
        line.hold(worker.id, attempt)
        for epoch in range(1, epochs + 1):
            line.send(worker.id, [EpochDone(attempt, epoch, 1, Energy())])
        line.send(worker.id, [LegEnded(attempt, "finished", epochs, 1, Energy())])
    eventually(lambda: bus.beats[-1:] == [("a", "b")] and len(bus.log) > len({each.id for each in bus.log}))
    bus.away = False
    eventually(lambda: bus.beats[-1] == ())
    line.close(60)
    once = list({each.id: each.event for each in bus.log}.values())
    assert len(once) == len(set(map(repr, once))) <= 101
    assert [event.attempt for event in once if isinstance(event, LegEnded)] == ["a", "b"]
    assert once[-2].epoch == epochs
