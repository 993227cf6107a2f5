"""A pool that was killed under format 1 goes on.

`sharing-in-format-1` is a recording of that release's fault simulation, with neighbours, gangs, trials and merges.
"""

from pathlib import Path

import msgspec
import pytest

from driver import Planned
from machine.test_any_history import check
from tacl.bus import Bus
from tacl.bus.leader import Lease
from tacl.bus.log import Log
from tacl.core.domain import Leg
from tacl.core.events import Paused
from tacl.core.instructions import Send, Settle
from tacl.store.recording import Segment, unpack
from tacl.views.history.records import Digest
from tacl_daemon.metrics import Metrics
from tacl_daemon.scheduler.logged_state import LoggedState
from tacl_ops.operate import replay

HERE = Path(__file__).parent
REAL = replay.from_file(HERE / "samples/1/recording")
SIMULATED = replay.from_file(HERE / "sharing-in-format-1")


@pytest.mark.parametrize("segment", [*REAL, *SIMULATED])
def test_each_request_ends_and_each_leg_runs_as_it_was_recorded(segment):
    state, recorded = segment.state_before(), segment.recorded()
    for line, _, todo in segment.steps(state):
        was = recorded.get(line.position, [])
        assert [each for each in todo if isinstance(each, Settle)] == [each for each in was if isinstance(each, Settle)]
        for leg in (each.order for each in was if isinstance(each, Send) and isinstance(each.order, Leg)):
            assert state.update_of(leg.attempt).attempt.leg.workers == leg.workers
        check(state)


def test_a_snapshot_keeps_its_profiles_requests_and_pause():
    _, old = msgspec.msgpack.decode(REAL[1].snapshot)
    state = REAL[1].state_before()
    [was], [profile] = old["profiles"]["m"]["cpu"], state.profiles["m"]["cpu"]
    assert (profile.epoch_s.fixed, profile.watts, profile.legs) == (was["epoch_s"]["fixed"], was["watts"], was["legs"])
    assert state.accuracy["m"].unpaced.mean_square == old["scatter"]["m"]["mean_square"]
    assert state.requests == old["requests"] != {} and state.models["m"].paused


def test_its_history_is_what_that_release_told():
    [file, _] = sorted((HERE / "samples/1/store/_tacl/history/tacl").iterdir())
    [was], now = unpack(file.read_bytes(), file.name, Digest), REAL[0].replay()[1].cut()
    assert now.requests == was.requests
    assert [(leg.attempt, leg.result, leg.energy) for leg in now.legs] == [
        (leg.attempt, leg.result, leg.energy) for leg in was.legs
    ]


@pytest.mark.parametrize("share", [0.3, 0.5, 0.8])
def test_a_scheduler_takes_over_a_log_that_ends_anywhere(fake_redis_url, share):
    lines, connection = REAL[0].lines[: int(share * len(REAL[0].lines))], Bus(fake_redis_url).connection
    lease, recorded, position = Lease(connection, 60), {each.position: each for each in REAL[0].decisions}, "0-0"
    assert lease.acquire()
    for line in lines:
        with connection.talking() as redis:
            redis.xadd(connection.key("log"), {"t": line.at_s, "m": line.message}, id=line.position)
        lease.commit(position, line.position, decisions=[recorded[line.position]] if line.position in recorded else [])
        position = line.position
    state = LoggedState(Log(connection), lease, Metrics()).state
    assert state == Segment(None, lines, REAL[0].decisions).state_after() and state.requests


def test_the_planner_goes_on_with_the_open_request():
    driver = Planned()
    driver.state = REAL[1].state_before()
    driver.now_s = driver.state.now_s
    [update] = driver.state.updates
    for line in REAL[1].lines:
        if not isinstance(event := line.entry().event, Paused) and not driver.state.workers:
            driver.feed(event)
    assert driver.leg(update) is None
    driver.feed(Paused("m", paused=False))
    assert driver.leg(update).model == "m"


def test_replay_says_that_it_does_not_compare_an_older_log(capsys):
    assert replay.check(REAL, None, show=False)
    assert "in format 1, from an earlier release" in capsys.readouterr().out
