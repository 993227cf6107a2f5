"""Redis stalls, restarts, drops its clients or turns read-only, and workers die. The scheduler is the real one."""

import signal
import socket
import threading
from contextlib import ExitStack
from itertools import count

import pytest
import redis
from structlog.testing import capture_logs

from daemons import Pool, running
from driver import CPU
from support import eventually
from tacl import config
from tacl.bus import Bus, connection
from tacl.bus.log import BEGINNING, Log
from tacl.bus.messages import Heartbeat, WorkerBeat, message
from tacl.core.domain import WorkerInfo
from tacl.core.events import Requested, WorkerJoined
from tacl.errors import Unreachable
from tacl_daemon import watcher

WORKER = WorkerInfo("w", "s", CPU)


@pytest.fixture
def pool(tmp_path, real_redis):
    return Pool(tmp_path, real_redis.url)


def test_a_submit_that_timed_out_and_still_landed_is_one_request(tmp_path, real_redis, monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT_S", 0.2)
    pool = Pool(tmp_path, f"{real_redis.url}?replicas=0")
    append = Bus.append

    def append_while_frozen(*arguments):
        monkeypatch.setattr(Bus, "append", append)
        real_redis.process.send_signal(signal.SIGSTOP)
        try:
            return append(*arguments)
        finally:
            real_redis.process.send_signal(signal.SIGCONT)

    monkeypatch.setattr(Bus, "append", append_while_frozen)
    request = pool.client.submit("a")
    events = [line.entry().event for line in Log(Bus(pool.url).connection).read(BEGINNING, 0)]
    assert len(events) > 1 and all(isinstance(event, Requested) for event in events)
    monkeypatch.undo()
    with pool.scheduler(), pool.workers():
        assert pool.client.wait(request, 90).version == 1
    assert [record.change.requests for record in pool.store.model("a").records()] == [(request,)]


def test_a_blocking_read_ends_before_its_socket_times_out(real_redis):
    assert Bus(real_redis.url).next_order([WORKER], wait_s=60) is None


def test_an_order_that_is_taken_and_dropped_or_lost_in_a_restart_comes_again(pool, real_redis):
    bus, beats = Bus(pool.url), count()

    def order():
        try:
            bus.beat(Heartbeat("s", next(beats), (WorkerBeat(WORKER),)))
            return bus.next_order([WORKER], 0.2)
        except Unreachable:
            return None

    with pool.scheduler():
        pool.client.submit("a")
        first = eventually(order)
        assert eventually(order) == first
        real_redis.kill()
        real_redis.start()
        redis.from_url(pool.url).delete("{tacl}:queue:w:s")
        assert eventually(order) == first


def test_the_update_of_a_worker_that_fell_silent_moves(pool):
    pool.write("a", 'worker_timeout = "5s"')
    pool.path.write_text(pool.path.read_text().replace("retries = 0", "retries = 1"))
    pool.config, bus = config.load(pool.path), Bus(pool.url)
    bus.append(message(WorkerJoined(WORKER)))
    request = pool.client.submit("a")
    with capture_logs() as said, pool.scheduler():
        eventually(lambda: bus.next_order([WORKER]))
        with pool.workers():
            assert pool.client.wait(request, 90).version == 1
    assert [line["worker"] for line in said if line["event"] == "worker lost"] == ["w"]


def test_work_goes_on_after_connections_flap_and_redis_turns_read_only(pool):
    admin = redis.from_url(pool.url)
    with pool.scheduler(), pool.workers(), socket.create_server(("127.0.0.1", 0)) as mute:
        assert pool.train("a").version == 1
        for version in (2, 3):
            request = pool.client.submit("a")
            admin.client_kill_filter(_type="normal", skipme=True)
            assert pool.client.wait(request, 90).version == version
        admin.replicaof(*mute.getsockname())
        eventually(lambda: admin.info("errorstats").get("errorstat_READONLY", {}).get("count", 0) > 10)
        admin.replicaof("NO", "ONE")
        assert pool.train("a").version == 4


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_the_scheduler_and_the_watcher_exit_although_redis_is_away(pool, real_redis, monkeypatch, fault):
    monkeypatch.setattr(connection, "TIMEOUT_S", 1.5)
    with capture_logs() as said, ExitStack() as daemons:
        daemons.enter_context(pool.scheduler())
        daemons.enter_context(running(lambda stop: watcher.run(pool.config, stop)))
        eventually(lambda: {"leading", "watching"} <= {line["event"] for line in said})
        real_redis.process.send_signal(fault)
        (stopping := threading.Thread(target=daemons.pop_all().close, daemon=True)).start()
        eventually(lambda: not stopping.is_alive())


def test_the_workers_of_one_process_share_connections(pool):
    admin = redis.from_url(pool.url)
    with pool.workers(1000):
        eventually(lambda: admin.info()["blocked_clients"] == 10)
        assert admin.info()["connected_clients"] < 20
