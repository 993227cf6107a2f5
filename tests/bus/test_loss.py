"""A wipe, an old backup, a deleted log: tacl says so, and goes on from the store."""

import shutil
from contextlib import ExitStack

import pytest
import redis
from structlog.testing import capture_logs

from daemons import Pool, running
from support import eventually
from tacl import bus as buses
from tacl import config
from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.bus.messages import message
from tacl.bus.watching import WatcherBus
from tacl.core.events import Requested, Ticked
from tacl.errors import Lost, TaclError
from tacl.store.recording import differences
from tacl_daemon import watcher

LOSSES = {
    "wipe": lambda client: client.flushall(),
    "deleted log": lambda client: client.delete("{tacl}:log"),
    "trimmed log": lambda client: client.xtrim("{tacl}:log", 0, approximate=False),
}


@pytest.fixture
def pool(tmp_path, real_redis):
    pool = Pool(tmp_path, real_redis.url)
    (tmp_path / "data").mkdir()
    with pool.path.open("a") as file:
        file.write('[models.d]\ndata = "data"\ntrain_on = "new"\nsettle = 0\n')
    pool.config = config.load(pool.path)
    return pool


def watching(pool):
    return running(lambda stop: watcher.run(pool.config, stop))


def losses(said):
    return [line["what"] for line in said if line["event"] == "Redis has lost data"]


def state(pool):
    return Log(Bus(pool.url).connection).latest_segment().state_after()


def learnt_rows(pool):
    return [record.change.data.amount.rows for record in pool.store.model("d").records()]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_is_told_its_waiters_are_released_and_unlearnt_data_is_requested_again(pool, tmp_path, loss):
    with capture_logs() as said, watching(pool):
        with pool.scheduler(), pool.workers():
            assert pool.train("a").version == 1
        profiles = state(pool).profiles
        with pool.scheduler():
            request = pool.client.submit("a")
            (tmp_path / "data/1.csv").write_text("x\n1\n2\n")
            eventually(lambda: len(state(pool).requests) == 2)
            assert profiles and not losses(said)
            LOSSES[loss](redis.from_url(pool.url))
            with pytest.raises(Lost, match=request):
                pool.client.wait(request)
            eventually(lambda: losses(said) and state(pool).profiles == profiles)
            with pool.workers():
                assert eventually(lambda: learnt_rows(pool)) == [2] and pool.train("a").version == 2
            assert not list(differences(Log(Bus(pool.url).connection).latest_segment()))
    assert losses(said) == ["its log is gone"]


def test_a_log_that_begins_again_below_the_old_position_is_read(pool):
    client = redis.from_url(pool.url)
    client.xadd("{tacl}:log", {"m": b""}, id="99999999999999-0")  # As if Redis's clock had been far ahead.
    with pool.scheduler(), pool.workers():
        assert pool.train("a").version == 1
        client.delete("{tacl}:log")
        assert pool.train("a").version == 2


def test_after_an_old_backup_nothing_is_learnt_twice(pool, real_redis, tmp_path):
    def copy(source, target):
        real_redis.kill()
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
        real_redis.start()
        eventually(lambda: redis.from_url(pool.url).ping())

    live = real_redis.folder / "appendonlydir"
    (tmp_path / "data/1.csv").write_text("x\n1\n2\n")
    with watching(pool), pool.scheduler():
        with pool.workers(epoch_s=600):
            [request] = eventually(lambda: [each.id for each in state(pool).updates.values() if each.pinned])
            copy(live, tmp_path / "backup")
        with pool.workers():
            assert pool.client.wait(request, 90).version == 1
            eventually(lambda: not pool.store.model("d").pinning(request))
    copy(tmp_path / "backup", live)
    with capture_logs() as said, watching(pool), pool.scheduler(), pool.workers():
        (tmp_path / "data/2.csv").write_text("x\n3\n")
        eventually(lambda: len(learnt_rows(pool)) == 2 and not state(pool).requests)
    assert learnt_rows(pool) == [2, 1] and losses(said) == ["its log is older than it was"]
    # The old request ends as cancelled if the watcher had already cleared its list of files away.
    assert set(state(pool).models["d"].tally.outcomes) <= {"published", "cancelled"}


def test_a_store_that_was_copied_records_first_while_in_use_can_be_restored(pool, tmp_path):
    def learn(name):
        before = len(learnt_rows(pool))
        (tmp_path / f"data/{name}.csv").write_text(f"x\n{name}\n")
        eventually(lambda: len(learnt_rows(pool)) > before and not pool.store.model("d").files.list("updates"))

    store, backup = tmp_path / "models", tmp_path / "backup"
    with watching(pool), pool.scheduler(), pool.workers():
        learn(1)
        shutil.copytree(store / "d/records", backup / "d/records")
        learn(2)
    shutil.copytree(store, backup, symlinks=True, ignore=shutil.ignore_patterns("records"), dirs_exist_ok=True)
    shutil.rmtree(store)
    backup.rename(store)
    redis.from_url(pool.url).flushall()
    with watching(pool), pool.scheduler(), pool.workers():
        eventually(lambda: learnt_rows(pool) == [1, 1])
        learn(3)
    assert learnt_rows(pool) == [1, 1, 1]
    assert (store / "d/current").resolve() == store / "d" / pool.store.model("d").live().folder


def test_a_failover_that_undoes_no_decision_raises_no_alarm(pool):
    bus, client = Bus(pool.url), redis.from_url(pool.url)
    with capture_logs() as said, pool.scheduler(), pool.scheduler(), pool.workers():
        assert pool.train("a").version == 1
        before = Log(bus.connection).position()
        bus.append(message(Ticked()))
        eventually(lambda: Log(bus.connection).position() != before)
        client.hset("{tacl}:marks", "position", before)
        eventually(lambda: sum(line["event"] == "leading" for line in said) > 1)
        assert pool.train("a").version == 2
    assert not losses(said)


def test_waiting_for_a_request_that_was_never_made_ends(pool):
    with pytest.raises(Lost):
        pool.client.wait("never")
    with pytest.raises(TimeoutError):
        pool.client.wait(pool.client.submit("a"), 0)


def test_a_full_backlog_refuses_requests_and_takes_reports(pool, monkeypatch):
    monkeypatch.setattr(buses, "MAX_BACKLOG", 2)
    requests = [pool.client.submit("a") for _ in range(2)]
    with pytest.raises(TaclError, match="limit of 2 entries"):
        pool.client.submit("a")
    bus = Bus(pool.url)
    assert bus.append(message(Ticked())) and all(map(bus.knows, requests))


def test_a_watcher_that_was_replaced_cannot_request(redis_url):
    old, new = WatcherBus(redis_url), WatcherBus(redis_url)
    assert old.hold(["a"], 60) == {"a"} and new.hold(["a", "b"], 60) == {"b"}
    old.hold(["a"], 0.001)
    eventually(lambda: new.hold(["a", "b"], 60) == {"a", "b"})
    with pytest.raises(TaclError, match="another watcher"):
        old.offer("a", "r", "note", message(Requested("r", "a")))
    old.release(["a"])
    assert not old.knows("r") and not old.hold(["a"], 60)


def test_of_two_watchers_one_requests_and_the_other_takes_over(pool, tmp_path):
    with capture_logs() as said, pool.scheduler(), pool.workers(), ExitStack() as first:
        first.enter_context(watching(pool))
        eventually(lambda: any(line["event"] == "watching" for line in said))
        with watching(pool):
            eventually(lambda: any("standing_by_for" in line for line in said))
            for number in (1, 2):
                (tmp_path / f"data/{number}.csv").write_text(f"x\n{number}\n")
                eventually(lambda number=number: len(learnt_rows(pool)) == number)
                first.close()
    assert learnt_rows(pool) == [1, 1] and state(pool).models["d"].tally.requests == 2
