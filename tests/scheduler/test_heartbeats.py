from driver import CPU, Driver
from tacl.bus.messages import Heartbeat, WorkerBeat
from tacl.core.domain import WorkerInfo
from tacl.core.events import WorkerJoined, WorkerLeft
from tacl.core.instructions import Send, StopLeg
from tacl_daemon.scheduler.heartbeats import HeartbeatMonitor

W1 = WorkerInfo("w1", "s", CPU)


def calls(driver, beats, counts):
    """A roll call a second, with a time-out of three."""
    heartbeat_monitor = HeartbeatMonitor()
    heartbeats = ([] if count is None else [Heartbeat("s", count, beats)] for count in counts)
    return [heartbeat_monitor.check(driver.state, each, clock_s, 3.0) for clock_s, each in enumerate(heartbeats)]


def test_a_worker_is_lost_when_its_count_stands_still_or_it_has_no_heartbeat():
    for counts in ([7] * 5, [None] * 5):
        found = calls(Driver(), (WorkerBeat(W1),), counts)
        assert [each.events for each in found] == [[]] * 4 + [[WorkerLeft("w1", "s", lost=True)]]
    assert not any(each.events for each in calls(Driver(), (WorkerBeat(W1),), [1, 1, 2, 2, 3, 3, 4]))


def test_only_a_living_stranger_is_taken_in():
    stranger = WorkerInfo("w9", "s", CPU)
    found = calls(Driver(), (WorkerBeat(stranger),), [1, 1, 2])
    assert [each.events for each in found] == [[], [], [WorkerJoined(stranger)]]


def test_a_lost_order_is_sent_again_and_an_unknown_attempt_is_stopped():
    d = Driver()
    d.request("a")
    leg = d.start("a")
    assert [each.sends for each in calls(d, (WorkerBeat(W1),), [1, 2, 3])] == [[], [], [Send("w1", "s", leg)]]
    assert not any(each.sends for each in calls(d, (WorkerBeat(W1, (leg.attempt,)),), [1, 2, 3]))
    assert calls(d, (WorkerBeat(W1, ("old",)),), [1, 2])[-1].sends == [Send("w1", "s", StopLeg("old"))]
