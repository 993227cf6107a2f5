"""The real scheduler with simulated workers, on fakeredis and again on a real redis-server."""

import threading
from contextlib import ExitStack, contextmanager

import pytest
import redis

from support import eventually
from tacl import config
from tacl.archive import Archive
from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.client import Client
from tacl.errors import TaclError
from tacl.recording import differences
from tacl.store import Store
from tacl_daemon import scheduler
from tacl_daemon.scheduler import term
from tacl_workers import simulated

MODELS = "abc"


class Pool:
    def __init__(self, folder, url):
        self.path, self.url = folder / "tacl.toml", url
        self.write(MODELS)
        self.config, self.client = config.load(self.path), Client(self.path)
        self.store = Store(self.config.store)
        (folder / "out").mkdir()
        (folder / "out/model").write_text("weights")

    def write(self, models):
        tables = "".join(f'[models.{name}]\nwithin = "5m"\nepochs = 4\nretries = 0\n' for name in models)
        self.path.write_text(f'redis = "{self.url}"\n[scheduler]\nlisten = ""\nlease = "2s"\n{tables}')

    def scheduler(self):
        return _running(lambda stop: scheduler.run(self.config, stop))

    def workers(self, number=2):
        def pace(worker, leg):
            return simulated.Pace(epoch_s=0.005, watts=50.0, error=leg.params.get("error", ""))

        def finish(leg):
            self.store.model(leg.model).save_output(leg.update, leg.attempt, self.path.parent / "out")

        return _running(lambda stop: simulated.run(Bus(self.url), simulated.alike(number), stop, pace, finish))

    def train(self, model, **options):
        return self.client.wait(self.client.submit(model, **options), 90)

    def tally(self, model):
        view = self.client.status().models[model].requests
        return view.tally if view else None


@contextmanager
def _running(work):
    stop = threading.Event()
    thread = threading.Thread(target=work, args=(stop,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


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
    monkeypatch.setattr(term, "SNAPSHOT_ENTRIES", 5)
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
