import random
import time
from types import SimpleNamespace

import pytest

from learning import table
from tacl.bus.messages import Quality
from tacl.config.model import QualityTrigger
from tacl.errors import TaclError
from tacl_daemon.watcher.triggers import QualityWatch


@pytest.mark.parametrize(("key", "limit"), [("rows", 4), ("files", 2), ("bytes", 16)])
def test_an_amount_fires_when_it_is_reached(project, key, limit):
    own = project(f"trigger = {{ {key} = {limit} }}")
    own.write("a.csv", table("a", "b"))
    assert own.look(10_000) == []
    assert own.view().waits_for.startswith(f"{limit // 2} more {key[:-1]}")
    own.write("b.csv", table("c", "d"))
    (request,) = own.look()
    assert (request.cause, request.samples) == (key, 4)


def test_a_trigger_on_one_source_says_where_it_waits_for_rows(project):
    own = project('inputs = { labels = "labels" }\ntrigger = { rows = 2, on = ["labels"] }')
    own.write("a.csv", table("a", "b", "c"))
    assert own.look(10_000) == []
    assert own.view().waits_for == "2 more rows in labels"


def test_max_wait_runs_from_the_oldest_rows_of_a_growing_file(project):
    own = project('trigger = { rows = 100, max_wait = "1h" }')
    own.write("a.csv", table("a"))
    assert own.look(3000) == []
    own.append("a.csv", "b")
    assert own.look(500) == []
    assert [(request.cause, request.samples) for request in own.look(100)] == [("max_wait", 2)]


def test_a_cooldown_postpones_and_gathers(project):
    own = project('trigger = { cooldown = "1h" }')
    own.write("a.csv", table("a"))
    own.learn()
    for name in "bc":
        own.write(f"{name}.csv", table(name))
        assert own.look(1000) == []
    own.restart()
    assert own.look() == []
    assert "cooldown" in own.view().waits_for
    assert own.learn(1700) == ["b", "c"]


def test_triggers_that_fire_while_an_update_waits_merge(project):
    own = project()
    for name in "abc":
        own.write(f"{name}.csv", table(name))
        requests = own.look()
    assert len(requests) == 3
    assert own.run(*requests)[1] == list("abc")
    assert own.store.live().version == 1


def far_hour():
    return (time.gmtime().tm_hour + 12) % 24


@pytest.mark.parametrize(("train_on", "again"), [("new", []), ("all", ["a"])])
def test_a_schedule_fires_once_for_each_time_and_makes_up_for_a_missed_one(project, train_on, again):
    own = project(f'trigger = {{ cron = "0 {far_hour()} * * *" }}', train_on=train_on)
    own.write("a.csv", table("a"))
    assert own.look() == []
    own.restart()
    assert own.learn(13 * 3600) == ["a"]
    assert own.look() == []
    assert own.learn(86_400) == again
    own.write("b.csv", table("b"))
    assert own.look() == []


def test_a_model_without_data_runs_on_its_schedule(project):
    own = project(f'trigger = {{ cron = "0 {far_hour()} * * *" }}', data=None)
    assert own.look() == []
    assert own.run(*own.look(13 * 3600))[0].version == 1
    assert (own.look(), own.offers()) == ([], {})


def test_poor_quality_of_the_live_version_fires_once_there_is_data(project):
    own = project('settle = 0\ntrigger.quality = { metric = "accuracy", below = 0.8, reports = 2 }')
    own.write("a.csv", table("a"))
    assert own.learn() == ["a"]  # No server can report until there is a first version.

    def report(*values, version=1):
        for value in values:
            own.bus.report_quality("m", Quality({"accuracy": value}, version))

    own.write("b.csv", table("b"))
    report(0.1, 0.1, version=7)
    report(0.9, 0.75, float("nan"))
    assert own.look() == []
    report(0.75)
    (request,) = own.look()
    assert request.cause == "quality: accuracy 0.75 is below 0.8"
    report(0.1, 0.1)
    own.write("c.csv", table("c"))
    assert own.look() == [request]
    own.run(request)
    assert own.look() == []
    report(0.1, 0.1, version=None)
    assert own.learn() == ["c"]
    report(0.1, 0.1, version=3)
    assert own.look() == []
    own.write("d.csv", table("d"))
    assert own.learn() == ["d"]


@pytest.mark.parametrize("drift", ["adwin", "page_hinkley"])
@pytest.mark.parametrize(
    ("better", "after", "fires"), [("higher", 0.3, True), ("higher", 0.95, False), ("lower", 0.95, True)]
)
def test_a_drift_detector_fires_only_on_a_change_for_the_worse(drift, better, after, fires):
    pytest.importorskip("river")
    rng, watch = random.Random(1), QualityWatch(QualityTrigger(metric="right", drift=drift, better=better))
    for chance in (0.65, after):
        assert not watch.alarm
        for _ in range(600):
            watch.add({"right": float(rng.random() < chance)})
    assert bool(watch.alarm) == fires


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('trigger.cron = "daily"', "cron = 'daily' is not a schedule"),
        ('trigger = { cron = "0 2 * * *", timezone = "Berlin" }', "timezone = 'Berlin' is not a zone"),
        ('trigger.quality.metric = "accuracy"', "say when it fires"),
        ('gate.metric = "accuracy"', "go together"),
        ("gate.tolerance = 1", "checks nothing"),
    ],
)
def test_a_wrong_setting_is_named(project, settings, words):
    with pytest.raises(TaclError, match=words):
        project(settings)


def test_poor_quality_retrains_on_unchanged_data_only_once(project):
    own = project('trigger.quality = { metric = "error", above = 1 }', train_on="all")
    own.write("a.csv", table("a"))
    own.learn()
    for expected in (["a"], []):
        own.look()
        own.bus.report_quality("m", Quality({"error": 2}))
        assert own.learn() == expected


def test_a_scheduler_whose_clock_is_ahead_holds_up_no_trigger(project):
    own = project()
    own.write("a.csv", table("a"))
    with pytest.MonkeyPatch.context() as ahead:
        ahead.setattr("tacl.store.history.time", SimpleNamespace(time=lambda: time.time() + 7200))
        own.learn()
    own.restart()
    own.write("b.csv", table("b"))
    assert own.learn() == ["b"]


def test_a_quiet_model_sleeps_until_its_trigger_is_due(project):
    own = project('trigger = { rows = 9, max_wait = "60s" }')
    assert own.look() == []

    def pause_s(models):
        own.watch.sources.look_now()
        while (again_s := own.watch.step(now_s := time.time() + own.ahead_s, models)) <= now_s:
            pass
        return again_s - now_s

    if own.watch.sources.catalogs["data"].is_notified:
        assert 9 < pause_s(30) <= 10 < 100 < pause_s(2000)
        own.write("a.csv", table("a"))
        assert own.look() == [] and 10 < pause_s(2000) < 60
