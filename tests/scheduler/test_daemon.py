"""The real scheduler with simulated workers, on fakeredis and again on a real redis-server."""

import time
from contextlib import ExitStack

import pytest
import redis
from structlog.testing import capture_logs

from daemons import MODELS, Pool
from support import eventually
from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.client import Client
from tacl.errors import TaclError
from tacl.store.archive import Archive
from tacl.store.recording import differences
from tacl_daemon.scheduler import leadership


@pytest.fixture
def pool(tmp_path, redis_url):
    return Pool(tmp_path, redis_url)


def test_waiting_requests_merge_and_each_is_published_once(pool):
    requests = {model: [pool.client.submit(model) for _ in range(5)] for model in MODELS}
    with pool.scheduler(), pool.workers():
        outcomes = {model: [pool.client.wait(request, 90) for request in own] for model, own in requests.items()}
        assert pool.train("a").version == outcomes["a"][-1].version + 1
    for model, own in outcomes.items():
        assert {outcome.status for outcome in own} == {"published"} and not any(outcome.late for outcome in own)
        assert len({outcome.version for outcome in own}) < 5
        recorded = [request for record in pool.store.model(model).records() for request in record.change.requests]
        assert recorded[:5] == requests[model]


def test_the_same_key_is_answered_with_the_first_result(pool):
    with pool.scheduler(), pool.workers():
        first = pool.train("a", key="run 1")
        assert pool.train("a", key="run 1") == first and pool.train("a", key="run 2").version == 2
        assert pool.train("b", key="run 1").model == "b"


def test_a_bound_is_missed_when_it_passes_and_the_request_still_runs(pool):
    with pool.scheduler():
        request = pool.client.submit("a", within=0.2)
        eventually(lambda: (tally := pool.tally("a")) and tally.missed == 1)
        assert "no worker" in pool.client.status().updates[0].why
        with pool.workers():
            outcome = pool.client.wait(request, 90)
    assert (outcome.status, outcome.late) == ("published", True)


def test_a_failure_ends_the_request_with_the_trainers_words(pool):
    with pool.scheduler(), pool.workers():
        outcome = pool.train("a", params={"error": "no such column"})
    assert (outcome.status, outcome.reason, pool.store.model("a").live()) == ("failed", "no such column", None)


def test_an_undecodable_entry_is_set_aside_and_the_rest_goes_on(pool):
    client = redis.from_url(pool.url)
    client.xadd("{tacl}:log", {"m": b"\xc1 nonsense"})
    with pool.scheduler(), pool.workers():
        assert pool.train("a").status == "published"
    assert client.lrange("{tacl}:undecodable", 0, -1) == [b"\xc1 nonsense"]


def test_a_standby_goes_on_from_the_snapshot_and_the_archive_replays(pool, monkeypatch):
    monkeypatch.setattr(leadership, "SNAPSHOT_ENTRIES", 5)
    log = Log(Bus(pool.url).connection)
    with pool.workers(), ExitStack() as first:
        first.enter_context(pool.scheduler())
        assert pool.train("a").version == 1
        eventually(lambda: log.marks().snapshot)
        with pool.scheduler():
            first.close()
            assert pool.train("a").version == 2
            eventually(lambda: pool.tally("a").outcomes == {"published": 2})
    segments = list(Archive(pool.config).segments())
    assert len(segments) > 1 and not any(list(differences(segment)) for segment in segments)
    assert len(log.read("0-0", 0)) < 5


def test_the_config_reloads_and_a_bad_edit_changes_nothing(pool):
    with pool.scheduler(), pool.workers():
        with pytest.raises(TaclError, match='no model "new"'):
            pool.client.submit("new")
        pool.client = Client(redis=pool.url)
        assert pool.train("new").status == "rejected"
        pool.write([*MODELS, "new"])
        eventually(lambda: "new" in pool.client.status().models)
        pool.path.write_text("[models")
        assert pool.train("new").status == "published"


def test_a_standby_follows_the_config_too(pool):
    with capture_logs() as said, ExitStack() as first:
        first.enter_context(pool.scheduler())
        eventually(pool.client.has_scheduler)
        with pool.scheduler():
            pool.write([*MODELS, "new"])
            eventually(lambda: [line["event"] for line in said].count("config reloaded") == 2)
            request = Client(pool.path).submit("new")
            eventually(lambda: "new" in Client(redis=pool.url).status().models)
            first.close()
            with pool.workers():
                assert pool.client.wait(request, 90).status == "published"


def test_a_scheduler_leads_although_restoring_outlasts_its_lease(pool, monkeypatch):
    restore = leadership.LoggedState
    monkeypatch.setattr(
        leadership, "LoggedState", lambda *args: time.sleep(pool.config.scheduler.lease + 0.5) or restore(*args)
    )
    with pool.scheduler(), pool.workers():
        assert pool.train("a").status == "published"
