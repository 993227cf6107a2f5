"""`after`: the real watcher and releases of several models, driven by hand."""

import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest

from learning import NOTIFICATIONS, rows_in, table
from tacl.actions import candidates, exclusions
from tacl.bus import Bus
from tacl.bus.messages import Quality, encode, new_id
from tacl.config import load
from tacl.core.domain import Energy, Outcome
from tacl.core.events import Pinned
from tacl.core.instructions import Discard, Pin, Publish
from tacl.errors import TaclError
from tacl.machine.state import Tally
from tacl.store import Store
from tacl.views.conditions import ModelFacts, judge
from tacl.views.live import store_view
from tacl.views.scheduler import ModelView
from tacl_daemon.releases import Releases, cleanup
from tacl_daemon.releases.chains import NoUpstreamYet
from tacl_daemon.watcher.model import ModelWatch
from tacl_workers.leg.data import Cache, fetch_data

PAIR = '[models.up]\nkeep = 1\n[models.down]\nafter = ["up"]\n'
DIAMOND = """
[models.up]
[models.left]
after = ["up"]
[models.middle]
after = ["up"]
[models.right]
after = ["middle"]
[models.down]
after = ["left", "right", "up"]
"""


class Chain:
    def __init__(self, folder, redis_url, text):
        (folder / "tacl.toml").write_text(text)
        (folder / "data").mkdir()
        self.folder, self.config, self.bus = folder, load(folder / "tacl.toml"), Bus(redis_url, new_id())
        self.store, self.ahead_s, self.watches, self.trained = Store(self.config.store), 0.0, {}, Counter()
        self.restart()

    def restart(self):
        self.close()
        self.releases, models = Releases(self.config), self.config.models
        self.watches = {
            name: ModelWatch(name, model, self.store, self.bus, NOTIFICATIONS, lambda: None, None, lambda: models)
            for name, model in models.items()
        }

    def close(self):
        for watch in self.watches.values():
            watch.close()

    def requests(self, name, seconds=6):
        watch = self.watches[name]
        if watch.sources:
            watch.sources.look_now()
        for pause_s in (seconds, 0.6, 0.6, 0.6):
            self.ahead_s += pause_s
            watch.step(time.time() + self.ahead_s)
        self.bus.show({f"watcher:{name}": self.view(name)})
        return [offer.request for offer in watch.offers.open.values()]

    def view(self, name):
        return self.watches[name].view(time.time() + self.ahead_s)

    def states(self, name):
        view, stored = self.view(name), store_view(self.store, name)
        return judge(ModelFacts(name, 0.0, ModelView(0, 0, "", Tally()), view, stored, upstream=view.upstream))

    def pin(self, name, requests=()):
        batches = tuple(request.batch for request in requests if request.batch)
        return self.releases.pin(Pin(new_id(), name, batches, not batches))

    def finish(self, name, answer, requests=(), score=1.0):
        if isinstance(answer, Pinned):
            self.trained[name] += 1
            store, model = self.store.model(name), self.config.models[name]
            with tempfile.TemporaryDirectory() as scratch:
                data = fetch_data(store, answer.update, model, Path(scratch), Cache(self.folder / "cache"))
                self.rows = rows_in(data["data"].paths) if data else []
                (out := Path(scratch, "out")).mkdir()
                (out / "model").write_text(answer.update)
                store.save_output(answer.update, "attempt", out)
            publish = Publish(answer.update, name, "attempt", (), Energy(), {"score": score}, None)
            answer = self.releases.publish(publish)
        self.releases.discard(Discard(answer.update, name))
        self.settle(requests, "cancelled" if answer.status == "stale" else answer.status)
        return answer

    def settle(self, requests, status):
        with self.bus.connection.talking() as redis:
            for request in requests:
                outcome = Outcome(request.id, request.model, status, 1.0, update="update")
                redis.set(self.bus.connection.key("outcome", request.id), encode(outcome))

    def submit(self, name):
        return self.finish(name, self.pin(name))

    def answer(self, name, **result):
        """Run what the model's watcher asks for, if anything."""
        requests = self.requests(name)
        return self.finish(name, self.pin(name, requests), requests, **result) if requests else None

    def built_on(self, name="down"):
        return self.store.model(name).live().upstream


@pytest.fixture
def chain(tmp_path, fake_redis_url):
    made = []
    yield lambda text: made.append(Chain(tmp_path, fake_redis_url, text)) or made[0]
    made[0].close()


@pytest.mark.parametrize("train_on", [None, "new", "all"])
def test_it_waits_for_the_first_version_and_follows_each_change(chain, train_on):
    chain = chain(PAIR + (f'data = "data"\ntrain_on = "{train_on}"' if train_on else ""))
    (chain.folder / "data" / "a.csv").write_text(table("a"))
    assert not chain.requests("down") and chain.view("down").waits_for == 'the first version of "up"'
    with pytest.raises(NoUpstreamYet):
        chain.pin("down")
    chain.submit("up")
    assert chain.answer("down").version == 1 and chain.built_on() == {"up": 1}
    assert not chain.answer("down") and chain.states("down")[0] == ["fresh"]
    chain.submit("up")
    assert [request.cause for request in chain.requests("down")] == ["upstream: up v2"]
    assert chain.states("down")[1][0].detail == 'v1 was trained with v1 of "up", whose live version is now v2'
    assert chain.answer("down").version == 2 and chain.built_on() == {"up": 2}
    assert chain.rows == (["a"] if train_on == "all" else [])
    chain.store.model("up").roll_back()
    assert chain.answer("down").version == 3 and chain.built_on() == {"up": 1}
    assert not chain.requests("down", 86_400)


def test_a_change_during_training_is_followed_and_a_rollback_stops_the_version(chain):
    chain = chain(PAIR)
    chain.submit("up")
    pinned = chain.pin("down", requests := chain.requests("down"))
    chain.submit("up")
    assert chain.requests("down") == requests
    assert chain.finish("down", pinned, requests).status == "published" and chain.built_on() == {"up": 1}
    pinned = chain.pin("down", requests := chain.requests("down"))
    chain.store.model("up").roll_back()
    assert chain.finish("down", pinned, requests).status == "stale"
    assert not chain.requests("down", 86_400) and chain.built_on() == {"up": 1}


@pytest.mark.parametrize("keys", ["", 'data = "data"\ntrain_on = "all"'])
def test_the_loss_of_redis_neither_loses_a_change_nor_trains_twice(chain, keys):
    chain = chain(PAIR + keys)
    (chain.folder / "data" / "a.csv").write_text(table("a"))
    chain.submit("up")
    chain.answer("down")
    chain.submit("up")
    lost = chain.requests("down")
    with chain.bus.connection.talking() as redis:
        redis.flushall()
    chain.restart()
    assert chain.answer("down").version == 2
    assert chain.finish("down", chain.pin("down", lost)).version == 2 and chain.trained["down"] == 2


def test_neither_a_rejection_nor_a_rollback_downstream_is_answered_again(chain):
    chain = chain(PAIR + 'gate = { metric = "score", at_least = 1 }')
    for score in (1.0, 1.0, 0.0):
        chain.submit("up")
        chain.answer("down", score=score)
    chain.restart()
    assert not chain.requests("down", 86_400) and chain.states("down")[0] == ["outdated", "rejected"]
    chain.store.model("down").roll_back()
    assert not chain.requests("down", 86_400) and chain.built_on() == {"up": 1}


def test_a_diamond_trains_each_model_once_for_each_change(chain):
    chain = chain(DIAMOND)
    for version in (1, 2, 3):
        chain.submit("up")
        for name in ["down", "left", "down", "right", "middle", "down", "right", "down", "down"]:
            chain.answer(name)
        assert set(chain.trained.values()) == {version} and set(chain.built_on().values()) == {version}


def test_a_failure_is_tried_again_and_holds_up_no_model_further_down(chain):
    chain = chain(DIAMOND)
    for name in ("up", "left", "middle", "right", "down", "up", "left"):
        chain.submit(name)
    assert not chain.requests("down") and chain.view("down").waits_for == '"right" to be retrained first'
    chain.settle(chain.requests("middle"), "failed")
    assert not chain.requests("middle")
    assert chain.answer("down") and chain.built_on() == {"left": 2, "right": 1, "up": 2}
    assert chain.requests("middle", 20)


def test_keep_spares_a_version_for_as_long_as_a_downstream_model_uses_it(chain, monkeypatch):
    monkeypatch.setattr(cleanup, "SPARED_S", 0.0)
    chain = chain(PAIR)
    up = chain.store.model("up")

    def kept():
        chain.restart()
        chain.releases.maintain("up", set())
        return [number for number in range(1, 6) if up.files.exists(up.version(number).folder)]

    chain.submit("up")
    chain.submit("down")
    chain.submit("up")
    pinned = chain.pin("down")
    for _ in range(3):
        chain.submit("up")
    assert kept() == [1, 2, 4, 5]
    chain.finish("down", pinned)
    chain.submit("down")
    assert kept() == [2, 4, 5]
    chain.submit("down")
    assert kept() == [4, 5]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (PAIR.replace('"up"', '"upp"'), 'models.down.after: there is no model "upp"; did you mean "up"?'),
        (PAIR.replace("keep = 1", 'after = ["down"]'), "up after down after up is a cycle"),
        ('[defaults]\nafter = ["up"]\n[models.up]', 'defaults.after (for model "up"): up after up is a cycle'),
        ('[models.a-b]\n[models.a_b]\n[models.c]\nafter = ["a-b", "a_b"]', "give one TACL_INPUT_ variable"),
        ('[models.a]\nafter = ["../b"]', "'../b' cannot be a name"),
    ],
)
def test_a_wrong_chain_is_refused(tmp_path, text, said):
    (tmp_path / "tacl.toml").write_text(text)
    with pytest.raises(TaclError) as error:
        load(tmp_path / "tacl.toml")
    assert said in str(error.value)


def test_a_cycle_through_an_included_file_affects_only_that_file(tmp_path):
    (tmp_path / "tacl.toml").write_text('include = ["team.toml"]\n[models.a]\nafter = ["b"]')
    (tmp_path / "team.toml").write_text('[models.b]\nafter = ["a"]')
    config = load(tmp_path / "tacl.toml")
    assert list(config.models) == ["a"] and "is a cycle" in config.errors[tmp_path / "team.toml"]


CANARY = 'gate = { canary = { metric = "right", reports = 1, at_least = 1 } }'


def judge_canary(chain, version, right):
    chain.bus.report_quality("down", Quality({"right": right}, version))
    chain.requests("down")
    return chain.store.model("down").last().state


@pytest.mark.parametrize("why", ["has been rolled back", "has learnt excluded data"])
def test_a_candidate_built_on_a_discredited_upstream_version_cannot_go_live(chain, why):
    chain = chain(f'[models.up]\ndata = "data"\ntrain_on = "all"\nsettle = 0\n[models.down]\nafter = ["up"]\n{CANARY}')
    for name in ("a", "bad"):
        (chain.folder / "data" / f"{name}.csv").write_text(table(name))
        chain.submit("up")
    assert chain.answer("down").status == "candidate"
    if "rolled back" in why:
        chain.store.model("up").roll_back()
    else:
        exclusions.exclude(chain.config, "up", ("bad.csv",), by="tester")
        chain.submit("up")
    with pytest.raises(TaclError, match=f'version 2 of "up", which {why}'):
        candidates.promote(chain.config, "down", 1, by="tester")
    assert judge_canary(chain, 1, 1).live is None
    assert judge_canary(chain, chain.answer("down").version, 1).live == 2
    assert chain.built_on() == {"up": chain.store.model("up").live().version}


def test_a_candidate_that_is_withdrawn_with_a_rejected_canary_is_trained_again_once(chain):
    chain = chain(PAIR + CANARY)
    for _ in range(2):
        chain.submit("up")
        chain.answer("down")
    assert judge_canary(chain, 1, 0).waiting == ()
    assert chain.answer("down").version == 3
    assert judge_canary(chain, 3, 0).waiting == () and not chain.requests("down", 86_400)
