"""One entry, one slow store or one lost challenge affects only its own update."""

import threading

import pytest
import redis

from daemons import Pool
from driver import Driver, only
from support import eventually
from tacl import config, machine
from tacl.core import events
from tacl.core.instructions import Pin, Settle
from tacl.machine.legs import outstanding
from tacl.store.archive import Archive
from tacl.store.recording import differences
from tacl.views.conditions import NEEDS_ATTENTION
from tacl.views.history.reader import Reader
from tacl_daemon.releases import Releases
from tacl_daemon.scheduler import leadership


@pytest.fixture
def pool(tmp_path, real_redis):
    return Pool(tmp_path, real_redis.url)


@pytest.mark.parametrize("kind", [events.Requested, events.Pinned, events.LegEnded, events.Concluded, "bound"])
def test_an_entry_that_the_machine_fails_on_ends_only_its_own_update(pool, monkeypatch, kind):
    handlers = machine._TIMERS if kind == "bound" else machine._HANDLERS
    sound = handlers[kind]

    def fails_halfway(state, event):
        is_poison = "poison" in f"{event} {state.attempts.get(getattr(event, 'attempt', ''))}"
        if is_poison and (kind != "bound" or event in state.requests):
            state.models.clear()
            raise KeyError("made to fail")
        return sound(state, event)

    monkeypatch.setitem(handlers, kind, fails_halfway)
    with pool.scheduler():
        poison, other = pool.client.submit("a", key="poison", within=0.1), pool.client.submit("b")
        if kind == "bound":
            pool.client.wait(poison, 90)
        with pool.workers():
            assert pool.client.wait(poison, 90).status == "failed"
            assert pool.client.wait(other, 90).status == pool.train("a").status == "published"
            eventually(lambda: "made to fail" in str(pool.client.status().problems))
            assert not Reader(pool.config).state.requests
    assert not any(list(differences(segment)) for segment in Archive(pool.config).segments())


def test_an_update_that_waits_for_the_store_holds_no_worker(pool, monkeypatch):
    monkeypatch.setattr(leadership, "PIN_PATIENCE_S", 0.5)
    pin, mended = Releases.pin, threading.Event()
    monkeypatch.setattr(Releases, "pin", lambda self, task: (task.model != "a" or mended.wait(90)) and pin(self, task))
    with pool.scheduler(), pool.workers(1):
        waiting = pool.client.submit("a")
        eventually(lambda: any("slow to answer" in update.why for update in pool.client.status().updates))
        assert pool.train("b").status == "published"
        mended.set()
        assert pool.client.wait(waiting, 90).status == "published"


def test_a_new_leader_asks_again_for_a_delayed_pin_and_its_failure_ends_the_update():
    driver = Driver()
    driver.request("a")
    [pin] = only(Pin, driver.feed(events.StartProposed("a", ("w1",), None, 10)))
    driver.feed(events.PinDelayed("a"))
    assert not driver.state.attempts and outstanding(driver.state, driver.state.updates["a"]) == [pin]
    [settled] = only(Settle, driver.feed(events.Concluded("a", "failed", reason="no data")))
    assert settled.outcome.status == "failed"


def test_a_lost_challenge_is_no_outage(pool):
    pool.path.write_text(pool.path.read_text() + 'gate = { metric = "accuracy", at_least = 1 }\n')
    pool.config = config.load(pool.path)
    with pool.scheduler(), pool.workers():
        assert pool.train("c").status == "rejected"
        eventually(lambda: (tally := pool.tally("c")) and tally.outcomes == {"rejected": 1})
        assert NEEDS_ATTENTION.isdisjoint(pool.client.status().models["c"].conditions)


def test_a_pause_outlives_a_loss_of_redis(pool):
    with pool.scheduler():
        eventually(lambda: pool.tally("a"))
        pool.client.pause("a")
        eventually(lambda: (last := Archive(pool.config).last_state()) and last.models["a"].paused)
        redis.from_url(pool.url).flushall()
        with pool.workers():
            assert pool.train("b").status == "published"
            assert Reader(pool.config).state.models["a"].paused
