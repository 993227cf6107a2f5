"""What is acknowledged survives a failover."""

import threading
from contextlib import suppress

import pytest

from daemons import Pool
from support import eventually
from tacl.bus import Bus, connection
from tacl.bus.leader import Deposed, Lease
from tacl.bus.log import BEGINNING, Log
from tacl.client import Client
from tacl.domain import Outcome
from tacl.errors import Unreachable
from tacl.events import Ticked
from tacl.instructions import Settle
from tacl.messages import message
from tacl.recording import Decision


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
        more_are_acknowledged()
        enough.set()
        submitter.join()
        assert {pool.client.wait(request, 90).status for request in requests} == {"published"}
    recorded = [request for record in pool.store.model("a").records() for request in record.change.requests]
    assert recorded == requests
