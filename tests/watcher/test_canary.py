"""Servers' reports decide on a canary."""

import shutil

import pytest

from learning import Project, table
from tacl.actions import candidates, exclusions, versions
from tacl.actions.context import Context
from tacl.bus.messages import Quality
from tacl.errors import TaclError
from tacl.serving import Follower
from tacl.store import Store
from tacl.views.conditions import about_candidates

LIMIT = 'metric = "right", reports = 2, at_least = 0.5'
COMPARED = 'metric = "error", reports = 2, better = "lower", tolerance = 0.1'


@pytest.fixture
def project(tmp_path, real_redis):
    made = []

    def make(canary, more=""):
        made.append(Project(tmp_path, real_redis.url, f"settle = 0\ngate = {{ {more} canary = {{ {canary} }} }}"))
        return made[-1]

    yield make
    made[-1].close()


def learn(own, *names):
    for name in names:
        own.write(f"{name}.csv", table(name))
        own.learn()


def report(own, version, *values):
    """Returns the live version and the canary, once the watcher has read the reports."""
    for value in values:
        own.bus.report_quality("m", Quality({"right": value, "error": value}, version))
    own.look()
    return own.store.last().state.live, own.store.last().state.canary


def served(own, follower):
    follower.refresh()
    assert (own.folder / "models/m/canary/rows").read_text() == follower.get().model
    return follower.get()


def test_a_canary_keeps_its_place_until_its_reports_decide(project):
    own = project(LIMIT)
    learn(own, "a", "b", "c")
    with Follower(own.config.store, "m", lambda folder: (folder / "rows").read_text(), stage="canary") as follower:
        assert served(own, follower) == (1, "a")
        assert report(own, None, 1, 1) == report(own, 3, 0) == report(own, 1, 1) == (None, 1)
        assert own.view().canary_progress == "it needs 2 reports of right, and has 1 on v1"
        own.restart()
        assert report(own, 1, 0.2) == (1, 3)
        promotion = own.store.last().change
        assert (promotion.by, promotion.reason) == ("canary", "right is 0.6 over 2 reports")
        assert served(own, follower) == (3, "a b c")
        assert report(own, 3, 0.9) == (1, 2)
        assert report(own, 2, 0, 0) == (1, None)
        assert (served(own, follower), own.look(3600)) == ((1, "a"), [])


@pytest.mark.parametrize(("error", "live"), [(1.1, 2), (1.2, 1)])
def test_a_canary_is_compared_with_the_live_versions_latest_reports(project, error, live):
    own = project(COMPARED)
    learn(own, "a")
    assert report(own, 1, 9, 9) == (1, None)
    learn(own, "b")
    own.wipe_redis()
    assert report(own, 2, error, error) == report(own, 1, 1) == (1, 2)
    assert report(own, 1, 1) == (live, None)


def test_with_approve_the_reports_can_only_reject(project):
    own = project(LIMIT + ', timeout = "1h"', "approve = true,")
    learn(own, "a", "b")
    assert report(own, 1, 1, 1) == (None, 1)
    own.look(7200)
    assert own.view().canary_progress == "it has passed: right is 1 over 2 reports"
    candidates.promote(own.config, "m", 1, by="ada", bus=own.bus)
    assert report(own, 2, 0, 0) == (1, None)


def test_a_first_canary_that_gets_no_reports_in_time_is_rejected_and_no_longer_served(project):
    own = project(LIMIT + ', timeout = "1h"')
    learn(own, "a")
    with Follower(own.config.store, "m", str, stage="canary") as follower:
        own.look(3600)
        assert own.store.last().change.reason == "after 1h, it needs 2 reports of right, and has 0 on v1"
        follower.refresh()
        with pytest.raises(TaclError, match="no version"):
            follower.get()
    assert not (own.folder / "models/m/canary").is_symlink()


def test_a_damaged_canary_stops_updates_and_is_rejected_despite_good_reports(project):
    own = project(LIMIT)
    learn(own, "a")
    (own.folder / "models/m/canary/rows").write_text("torn")
    assert "damaged" in own.pin().reason
    assert report(own, 1, 1, 1) == (None, None)
    assert "damaged" in own.store.last().change.reason


def test_reports_on_a_history_that_was_deleted_do_not_count(project):
    own = project(LIMIT)
    learn(own, "a")
    assert report(own, 1, 1, 1) == (1, None)
    Store(own.config.store, own.bus).model("m").last()  # As a daemon does, it notes how far the history goes.
    shutil.rmtree(own.folder / "models/m")
    versions.resync(Context(own.config, own.bus))
    own.restart()
    own.learn()
    assert report(own, 1) == (None, 1)


def test_a_comparison_must_say_which_way_is_better(tmp_path):
    with pytest.raises(TaclError, match='better = "higher" or "lower"'):
        Project(tmp_path, None, 'gate = { canary = { metric = "error" } }')


def test_a_canary_that_learnt_excluded_data_gives_way_to_its_replacement(project):
    own = project(LIMIT)
    learn(own, "a", "bad")
    candidates.promote(own.config, "m", 2, by="tester")
    learn(own, "c", "d")
    exclusions.exclude(own.config, "m", ("bad.csv",), by="tester")
    assert (own.folder / "models/m/canary/rows").read_text() == "a bad"
    assert report(own, 3, 1, 1) == (2, None) and "promote" not in about_candidates("m", own.view().waiting, None)
    assert own.run()[0].version == 5 and own.store.last().state.waiting == (5,)
    assert report(own, 5, 1, 1) == (5, None) and own.live_rows() == ["a", "c", "d"]
