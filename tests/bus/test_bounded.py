"""Months of running leave no more in Redis than a day does."""

import time

import redis

from daemons import Pool, running
from driver import CPU
from support import eventually
from tacl import config
from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.bus.messages import Heartbeat, WorkerBeat, message
from tacl.core.domain import WorkerInfo
from tacl.core.events import WorkerJoined
from tacl.store import archive
from tacl.store.recording import Line, Segment
from tacl_daemon import watcher
from tacl_daemon.scheduler import leadership


def test_thousands_of_dead_workers_and_a_removed_model_leave_nothing_that_stays(tmp_path, real_redis, monkeypatch):
    monkeypatch.setattr(leadership, "SNAPSHOT_S", 0.0)
    pool, bus, client = Pool(tmp_path, real_redis.url), Bus(real_redis.url), redis.from_url(real_redis.url)
    with running(lambda stop: watcher.run(pool.config, stop)), pool.scheduler():
        pool.client.report("c", {"quality": 1})
        eventually(lambda: client.hexists("{tacl}:views", "watcher:c"))
        pool.write("ab", 'worker_timeout = "3s"')
        dead = [WorkerInfo(f"pod-{n}", f"session-{n}", CPU) for n in range(3000)]
        bus.append(*(message(WorkerJoined(worker)) for worker in dead))
        for worker in dead:
            bus.beat(Heartbeat(worker.session, 0, (WorkerBeat(worker),)))
        eventually(lambda: not client.exists("{tacl}:heartbeats"))
        with pool.workers():
            assert {pool.client.wait(pool.client.submit("a"), 90).status for _ in range(3)} == {"published"}
        eventually(lambda: client.xlen("{tacl}:log") == 1)
    lasting = {key.decode().removeprefix("{tacl}:") for key in client.keys("*") if client.ttl(key) == -1}
    assert lasting <= {"log", "decisions", "marks", "views", "reached"} and client.dbsize() < 12
    assert sum(client.memory_usage(key, samples=0) for key in client.keys("*")) < 100_000
    assert not client.hexists("{tacl}:views", "watcher:c") and not client.exists("{tacl}:quality:c")
    state = Log(bus.connection).latest_segment().state_after()
    assert not (state.workers or state.classes or state.attempts)


def test_an_idle_pool_writes_nothing_to_the_disk_of_redis(tmp_path, real_redis):
    pool, client = Pool(tmp_path, real_redis.url), redis.from_url(real_redis.url)

    def two_heartbeats_cost_nothing():
        before = client.info()["aof_current_size"]
        for _ in range(2):
            beats = client.hvals("{tacl}:heartbeats")
            eventually(lambda beats=beats: time.sleep(0.1) or client.hvals("{tacl}:heartbeats") != beats)
        return client.info()["aof_current_size"] == before

    with running(lambda stop: watcher.run(pool.config, stop)), pool.scheduler(), pool.workers():
        assert pool.train("a").status == "published"
        eventually(two_heartbeats_cost_nothing, 30)


def test_the_archive_drops_what_is_too_old_or_too_much(tmp_path, monkeypatch):
    (tmp_path / "tacl.toml").touch()
    kept = archive.Archive(config.load(tmp_path / "tacl.toml"))

    def days_after_adding(*days):
        for day in days:
            kept.add(Segment(None, [Line(f"{day}-0", day * 86_400.0, b"")], []))
        return [round(segment.lines[0].at_s / 86_400) for segment in kept.segments()]

    assert days_after_adding(1, 50, 100, 120) == [50, 100, 120]
    monkeypatch.setattr(archive, "KEPT_BYTES", 1)
    assert days_after_adding(121) == [121]


def test_a_segment_that_was_trimmed_while_it_was_read_is_not_given_out(real_redis):
    log = Log(Bus(real_redis.url).connection)
    marks = log.marks()
    assert log.segment(marks) is not None
    redis.from_url(real_redis.url).hset("{tacl}:marks", "snapshot_position", "1-1")
    assert log.segment(marks) is None
