"""A model's state: that it is true, and the same in `tacl status`, on the page and in the metrics."""

import re
from html import unescape
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from daemons import MODELS, Pool
from driver import CPU
from manual import page as manual
from operate.told import Told
from support import eventually
from tacl import config
from tacl.bus import Bus
from tacl.config.model import ModelConfig
from tacl.core.domain import Energy
from tacl.core.events import Drained, EpochDone, Paused, ProfileGiven, Ticked
from tacl.views import conditions, status
from tacl.views.data import Amount, DataView
from tacl.views.forecasts import Forecast
from tacl.views.live import LiveVersion, StoreView
from tacl.views.status import Health, WatcherHeartbeat
from tacl_ops.operate.status_text import status_text

SOME = Amount(1, 5, 50)
HELD = 'held from training: 5 rows in 1 file; see "tacl held m"'


def watched(silence_s=0.0, **data):
    """A model with a live version, of which a watcher has said this."""
    told = Told()
    told.configure(["m"])
    told.data = {"m": DataView("m", told.now_s, **({"scanned_s": told.now_s} | data))}
    told.health = Health(watches={"m": WatcherHeartbeat(True, told.now_s, told.now_s - silence_s)})
    return told


def states(told):
    return told.status().models["m"].conditions


def get(url):
    with urlopen(url) as answer:
        return answer.read().decode()


@pytest.mark.parametrize(
    ("data", "state"),
    [
        ({}, "fresh"),
        ({"unrequested": SOME}, "new data"),
        ({"failed": SOME}, "new data"),
        ({"unfinished_files": 1}, "new data"),
        ({"requested": SOME}, "updating"),
        ({"held": SOME, "alerts": (HELD,)}, "check data"),
        ({"scanned_s": None}, "unknown"),
        ({"silence_s": 30}, "unknown"),
        ({"silence_s": 61}, "unwatched"),
    ],
)
def test_a_model_is_fresh_only_if_a_living_watcher_finds_nothing_unlearnt(data, state):
    assert states(watched(**data)) == [state]


@pytest.mark.parametrize(
    ("stored", "state"),
    [
        (None, "unknown"),
        (StoreView(), "no version"),
        (StoreView(LiveVersion(1, 1005, {}, restored=True)), "unknown"),
        (StoreView(LiveVersion(1, 995, {}, restored=True)), "fresh"),
        (StoreView(error="damaged"), "check store"),
        (StoreView(LiveVersion(1, 0, {}), rejections_in_a_row=1), "rejected"),
    ],
)
def test_the_store_and_not_the_log_says_whether_a_version_is_live(stored, state):
    (told := watched()).train("m")
    told.stored = {"m": stored} if stored else {}
    assert states(told) == [state]


@given(st.sets(st.sampled_from(["late", "failing", "check store", "unwatched", "check data", "paused"]), min_size=1))
def test_no_trouble_hides_another(troubles):
    told = watched(61 * ("unwatched" in troubles), alerts=(HELD,) * ("check data" in troubles))
    if "failing" in troubles:
        told.fail(told.start(told.ask("m", "failed")))
    if "late" in troubles:
        told.ask("m", within_s=1.0)
        told.feed(Ticked(), 2)
    told.feed(Paused("m", "paused" in troubles))
    told.health.store_errors = {"m": "damaged"} if "check store" in troubles else {}
    model = (whole := told.status()).models["m"]
    assert {each.condition for each in model.troubles} == troubles == set(model.conditions) - {"fresh"}
    assert model.needs_attention == (troubles != {"paused"}) == ("fresh" not in model.conditions)
    assert ", ".join(model.conditions) in status_text(whole)


def test_a_recipes_digest_is_fixed_and_ignores_order_and_scheduling():
    model = ModelConfig(command="python train.py", params={"rate": 0.1, "depth": 3})
    alike = replace(model, params={"depth": 3, "rate": 0.1}, weight=2.0, retries=0)
    assert model.recipe_digest() == alike.recipe_digest() == "1476170335dacb0c"
    changes = {"command": "python other.py", "params": {"rate": 0.2}, "epochs": 3, "train_on": "all"}
    assert all(replace(model, **{key: new}).recipe_digest() != "1476170335dacb0c" for key, new in changes.items())


def test_a_changed_recipe_outdates_a_model_until_an_update_begins_under_it(tmp_path, real_redis):
    def state():
        return pool.client.status().models["c"].conditions

    original = (pool := Pool(tmp_path, real_redis.url)).path.read_text()
    with pool.scheduler(), pool.workers(epoch_s=0.6):
        pool.train("c")
        eventually(lambda: state() == ["fresh"])
        pool.path.write_text(f"{original}params.rate = 0.1\n")
        eventually(lambda: state() == ["outdated"])
        request = pool.client.submit("c")
        eventually(lambda: pool.store.model("c").pinning(request) or pool.store.model("c").live().version == 2)
        pool.path.write_text(original)
        assert pool.client.wait(request, 90).version == 2
        eventually(lambda: state() == ["outdated"])
        pool.train("c")
        eventually(lambda: state() == ["fresh"])


def test_the_manual_has_every_state_and_stars_those_that_need_attention():
    section = manual("operating").partition("## A model's state")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| ([a-z ]+?)( \*)? \|", section, re.MULTILINE)
    assert listed == [(name, " *" * (name in conditions.NEEDS_ATTENTION)) for name in conditions.LEVELS]


def test_parts_that_are_still_starting_raise_no_alarm_and_nothing_is_fresh_meanwhile():
    told = Told()
    told.configure(["m"])
    told.state.classes.clear()
    told.state.workers.clear()
    told.health = Health(told.now_s, watches={"m": WatcherHeartbeat(True)})
    early = told.status()
    assert (early.problems, len(early.starting), states(told)) == ([], 2, ["unknown"])
    told.now_s += status.STARTING_S
    late = told.status()
    assert (len(late.problems), late.starting, states(told)) == (2, [], ["unwatched"])


def test_a_scheduler_that_hangs_vouches_for_nothing():
    whole = status.assess((told := watched()).reports(), told.now_s + 61)
    assert "has done nothing for 1m1s" in whole.problems[0] and whole.models["m"].conditions == ["unknown"]


@pytest.mark.parametrize("skew_s", [-3600, 0, 3600])
def test_a_watcher_is_timed_on_the_schedulers_clock(skew_s):
    watch = WatcherHeartbeat(True).after(None, 1000)
    for now_s, shown_s in ((1010, 1009), (1020, 1019), (1090, 1019)):
        watch = watch.after(DataView("m", shown_s + skew_s), now_s)
    assert watch.heard_s == 1020


@pytest.mark.parametrize(("epochs", "overdue"), [(None, "1m40s"), (10, "1m30s")])
def test_a_run_that_outlasts_its_estimate_says_by_how_much(epochs, overdue):
    told = Told(within_s=1000.0, epochs=epochs)
    told.feed(ProfileGiven("m", "cpu", None, 0.0, 20.0, 10.0))
    leg = told.start(told.ask("m", "r"), until=epochs or 1)
    assert "overdue" not in told.explain("r", Forecast(1000.0, 1020.0, "cpu")).summary
    if epochs:
        told.feed(EpochDone(leg.attempt, 1, 20.0, Energy()), 10)
    told.now_s = 1120.0
    forecast = Forecast(told.now_s, told.now_s, "cpu")
    summary = told.explain("r", forecast).summary
    assert f"{overdue} overdue by its estimate" in summary and "should end" not in summary
    assert f"  {overdue} overdue  " in status_text(told.status({"r": forecast}))


def test_packed_legs_show_in_status_and_the_workers_table(tacl, monkeypatch):
    told = Told(CPU, CPU)
    told.configure("ab")
    told.pack("w1", *map(told.ask, "ab"))
    told.feed(Drained("w2"))
    said = status_text(told.status())
    assert "1 of 1, 2 legs packed" in said and "packed with a" in said and "packed with b" in said
    monkeypatch.setattr("tacl.actions.session.load", lambda path: SimpleNamespace())
    reader = SimpleNamespace(state=told.state, now_s=lambda: told.now_s, has_scheduler=lambda: True)
    monkeypatch.setattr("tacl.views.history.reader.Reader", lambda *_: reader)
    assert re.search(r"w1 +cpu\S* +busy +a, update r-a, .*; packed with b, update r-b", tacl("workers")[1])


def test_status_the_page_and_the_metrics_agree_on_a_real_scheduler(tmp_path, real_redis, tacl, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(status, "STARTING_S", 4.0)
    pool = Pool(tmp_path, real_redis.url)
    good = pool.path.read_text().replace('listen = ""', 'listen = "127.0.0.1:0"') + 'data = "d"\ntrain_on = "new"\n'
    pool.path.write_text(good)
    pool.config = config.load(pool.path)

    def agreed(**expected):
        whole = pool.client.status()
        on_page = {
            name: re.findall(r'class="badge \w+">([a-z ]+)<', row)
            for name, row in re.findall(r'<tr data-key="(\w)">(.*?)</tr>', get(whole.page_url), re.DOTALL)
        }
        scraped = {name: [] for name in MODELS}
        for family in text_string_to_metric_families(get(whole.metrics_url)):
            for sample in family.samples * (family.name == "tacl_model_state"):
                scraped[sample.labels["model"]].append(sample.labels["state"])
        return expected == on_page == scraped == {name: model.conditions for name, model in whole.models.items()}

    with pool.scheduler(), pool.workers():
        pool.train("a")
        pool.train("b", params={"error": "broken"})
        pool.client.pause("b")
        url = eventually(lambda: pool.client.status().page_url)
        eventually(lambda: agreed(a=["fresh"], b=["failing", "paused"], c=["unwatched"]))
        assert "no watcher looks after it" in get(f"{url}model?name=c")

        bus = Bus(real_redis.url)
        view = DataView("c", bus.now_s(), bus.now_s(), alerts=(HELD,))
        bus.show({"watcher:c": view})
        pool.client.pause("c")
        eventually(lambda: agreed(a=["fresh"], b=["failing", "paused"], c=["check data", "paused"]))
        assert "2 of 3 models need attention" in get(url) and tacl("status", "c", "--check")[0] == 4

        bus.show({"watcher:c": replace(view, shown_s=bus.now_s(), alerts=())})
        (tmp_path / "models/a/records/0000000001.json").write_text("{")
        eventually(lambda: agreed(a=["check store"], b=["failing", "paused"], c=["paused", "no version"]))

        pool.path.write_text(good.replace("epochs", "epocs", 1))
        for address in (url, f"{url}model?name=b"):
            eventually(
                lambda address=address: "keeps its old config" in (said := unescape(get(address))) and "epocs" in said
            )
        assert "tacl_scheduler_problems 1.0" in get(f"{url}metrics") and "epocs" in pool.client.status().problems[0]
        pool.path.write_text(good)
        eventually(lambda: "epocs" not in get(url) and "tacl_scheduler_problems 0.0" in get(f"{url}metrics"))
