"""What is acknowledged survives a failover."""

import threading
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import redis

from daemons import Pool
from support import eventually
from tacl.bus import Bus, connection
from tacl.bus.address import parse
from tacl.bus.leader import Deposed, Lease
from tacl.bus.log import BEGINNING, Log
from tacl.bus.messages import message
from tacl.bus.sentinels import Sentinels
from tacl.client import Client
from tacl.core.domain import Outcome
from tacl.core.events import Requested, Ticked
from tacl.core.instructions import Settle
from tacl.errors import Unreachable
from tacl.store.recording import Decision


def appended(bus):
    with suppress(Unreachable):
        return bus.append(message(Ticked()))


def test_a_write_waits_for_the_replica_until_that_is_given_up_unless_the_url_insists(start, monkeypatch):
    monkeypatch.setattr(connection, "REPLICATION_S", 0.3)
    primary = start()
    replica = start(f"replicaof 127.0.0.1 {primary.port}")
    bus, strict = Bus(primary.url), Bus(f"{primary.url}?replicas=1")
    eventually(lambda: appended(strict))
    assert appended(bus) and replica.admin.xlen("{tacl}:log") == primary.admin.xlen("{tacl}:log")
    (lease := Lease(strict.connection, 60)).acquire()
    position, outcome = Log(bus.connection).read(BEGINNING, 0)[-1].position, Outcome("r", "m", "failed", 0.0)
    replica.freeze()
    assert not appended(bus)
    with pytest.raises(Unreachable, match="reached 0 of the 1 replicas"):
        lease.commit(BEGINNING, position, decisions=[Decision(position, [Settle(outcome)])], outcomes=[outcome])
    eventually(lambda: appended(bus))
    assert not appended(strict)


def test_one_replica_cannot_answer_for_another_that_may_have_been_promoted(start, monkeypatch):
    monkeypatch.setattr(connection, "REPLICATION_S", 0.3)
    primary = start()
    promoted, _ = (start(f"replicaof 127.0.0.1 {primary.port}") for _ in range(2))
    eventually(lambda: appended(Bus(f"{primary.url}?replicas=2")))
    monkeypatch.setattr(connection, "COUNT_S", 600.0)
    bus = Bus(primary.url)
    eventually(lambda: appended(bus))
    promoted.admin.replicaof("NO", "ONE")
    assert not appended(bus)


@pytest.mark.parametrize(
    ("views", "port"),
    [
        pytest.param([(1, 1, ""), (2, 2, ""), (2, 2, "")], 2, id="one slept through a failover"),
        pytest.param([(1, 1, "s_down"), (1, 1, "")], 1, id="one is cut off"),
        pytest.param([(1, 1, "s_down"), (1, 1, "s_down")], None, id="the primary is down"),
        pytest.param([(1, 1, ""), (1, 1, "failover_in_progress")], None, id="a failover begins"),
        pytest.param([(2, 1, "failover_in_progress"), (1, 1, ""), (2, 2, "")], 2, id="a failover is nearly over"),
    ],
)
def test_which_sentinel_is_believed(monkeypatch, views, port):
    said = [
        {"config-epoch": e, "ip": "", "port": p, "flags": flags, "is_sdown": "s_down" in flags} for e, p, flags in views
    ]
    monkeypatch.setattr(Sentinels, "_views", lambda self: said)
    with nullcontext() if port else pytest.raises(redis.ConnectionError):
        assert Sentinels(parse("redis+sentinel://127.0.0.1/pool", Path())).discover_master() == ("", port)


def test_a_leader_cannot_commit_what_it_read_from_a_primary_that_is_gone(start):
    bus = Bus((server := start()).url)
    (lease := Lease(bus.connection, 60)).acquire()
    bus.append(message(Ticked()), message(Ticked()))
    last = Log(bus.connection).read(BEGINNING, 0)[-1].position
    server.admin.xdel("{tacl}:log", last)
    with pytest.raises(Deposed):
        lease.commit(BEGINNING, last)


def test_work_goes_on_through_an_ordered_failover_and_the_primarys_death_over_tls(start, tls, tmp_path):
    group = start(replicated=True, tls=tls)
    files = f"ssl_ca_certs={tls}/cert.pem&ssl_certfile={tls}/cert.pem&ssl_keyfile={tls}/key.pem"
    pool = Pool(tmp_path, f"{group.url.replace('redis+', 'rediss+')}&{files}")
    with pytest.raises(Unreachable, match="sentinel_password") as error:
        Client(redis=pool.url.replace("watch-secret", "wrong-secret")).submit("a")
    assert "secret" not in str(error.value)
    requests, enough = [], threading.Event()

    def keep_submitting():
        while not enough.wait(0.02):
            requests.append(pool.client.submit("a"))

    def more_are_acknowledged():
        before = len(requests)
        eventually(lambda: len(requests) > before + 5)

    def refusal():
        """Another Sentinel may not yet have heard that the failover is over."""
        with pytest.raises(Unreachable) as refused:
            Bus(pool.url).append(message(Requested("refused", "a")))
        return str(refused.value)

    _, replica = group.settled()
    with pool.scheduler(), pool.workers():
        (submitter := threading.Thread(target=keep_submitting, daemon=True)).start()
        more_are_acknowledged()
        # The old primary stays up, and takes writes for a while.
        group.fail_over()
        eventually(lambda: group.settled()[0] is replica)
        more_are_acknowledged()
        replica.kill()
        group.sentinels[0].kill()
        eventually(lambda: appended(Bus(pool.url)))
        # Alone, the new primary takes reports and no request: the old one might come back and be promoted.
        eventually(lambda: "has no replica" in refusal())
        replica.start()
        more_are_acknowledged()
        enough.set()
        submitter.join()
        assert {pool.client.wait(request, 90).status for request in requests} == {"published"}
    recorded = [request for record in pool.store.model("a").records() for request in record.change.requests]
    assert recorded == requests
