import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from learning import Project, table
from support import eventually
from tacl.core.instructions import Discard
from tacl.errors import TaclError
from tacl.store.history import History
from tacl_daemon.releases import cleanup, on_publish, pinning


@pytest.fixture
def project(tmp_path):
    made = []
    yield (
        lambda settings="", **options: (
            made.append(Project(tmp_path, None, f"settle = 0\n{settings}", **options)) or made[-1]
        )
    )
    made[-1].close()


def learn(own, *names, **result):
    for name in names:
        own.write(f"{name}.csv", table(name))
        answer = own.run(**result)[0]
    return answer


def current(own):
    return (own.folder / "models/m/current/rows").read_text()


def tacl(own, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "tacl_ops", *arguments], cwd=own.folder, capture_output=True, text=True
    )
    return done.stdout + done.stderr


@pytest.mark.parametrize(("train_on", "status"), [("new", "cancelled"), ("all", "published"), ("7d", "published")])
def test_a_request_for_everything_with_nothing_new(project, train_on, status):
    own = project(train_on=train_on)
    assert own.run()[0].status == "cancelled"
    learn(own, "a")
    answer = own.run()[0]
    assert (answer.status, "no new data" in answer.reason) == (status, status == "cancelled")


def test_a_request_right_after_a_copy_waits_for_it_to_settle(tmp_path):
    own = Project(tmp_path)
    own.write("a.csv", table("a"))
    assert own.run()[1] == ["a"]


def test_a_pinning_holds_and_a_repeat_finds_its_own_result(project):
    own = project()
    own.write("a.csv", table("a"))
    first = own.pin(update="Nightly/1")
    own.append("a.csv", "b")
    own.restart()
    assert (own.pin(update="Nightly/1"), own.train("Nightly/1")) == (first, ["a"])
    published = own.publish("Nightly/1")
    learn(own, "c")
    own.releases.discard(Discard("Nightly/1", "m"))
    own.restart()
    assert own.publish("Nightly/1") == own.pin(update="Nightly/1") == published
    assert (current(own), own.store.live().energy.estimated_j) == ("a b c", 5)


def test_a_crash_between_the_record_and_current_is_mended(project, monkeypatch):
    own = project()
    learn(own, "a")
    with monkeypatch.context() as patch:
        patch.setattr(History, "update_links", lambda self: None)
        learn(own, "b")
    assert current(own) == "a"
    own.restart()
    own.releases.maintain("m", set())
    assert current(own) == "a b"


@pytest.mark.parametrize("meanwhile", [lambda own: own.run(), lambda own: own.store.roll_back()])
def test_an_update_whose_parent_is_no_longer_live_is_stale(project, meanwhile):
    own = project()
    learn(own, "a", "b")
    own.write("c.csv", table("c"))
    own.train(own.pin(update="late").update)
    meanwhile(own)
    before = own.store.last()
    assert (own.publish("late").status, own.store.last()) == ("stale", before)


@pytest.mark.parametrize(
    ("gate", "result", "reason"),
    [
        ('metric = "x", at_least = 1', {"metrics": {"x": 1}}, ""),
        ('metric = "x", at_least = 1', {"metrics": {"x": 0.5}}, "x is 0.5, and must be at least 1"),
        ('metric = "x", at_most = 1', {"metrics": {"x": 2}}, "must be at most 1"),
        ('metric = "x", at_most = 1', {"metrics": {"x": math.nan}}, "x is nan"),
        ('metric = "x", at_most = 1', {"metrics": {"y": 0}}, "which has: y"),
        ('command = "score", tolerance = 0.01', {"scores": (0.89, 0.9)}, ""),
        ('command = "score", tolerance = 0.01', {"scores": (0.88, 0.9)}, "candidate at 0.88"),
        ('command = "score", better = "lower"', {"scores": (0.88, 0.9)}, ""),
        ('command = "score"', {"scores": (math.nan, 0.9)}, "candidate at nan"),
        ('command = "score"', {"scores": (0.1, math.nan)}, ""),
        ('command = "score"', {"scores": (0.1, math.inf)}, ""),
        ('command = "score"', {}, "did not run the gate"),
    ],
)
def test_the_gate_decides_and_a_rejection_changes_nothing(project, gate, result, reason):
    own = project()
    learn(own, "a")
    own.configure(f"settle = 0\ngate = {{ {gate} }}")
    answer = learn(own, "b", **result)
    assert reason in answer.reason
    assert (answer.status, current(own)) == (("rejected", "a") if reason else ("published", "a b"))
    assert len(list(own.folder.glob("models/m/outputs/*"))) == 2  # A rejected model is kept, to be promoted by hand.


def test_rejected_data_that_is_dropped_stays_out_even_of_a_running_update(project):
    own = project('gate = { metric = "x", at_least = 1 }')
    learn(own, "poison")
    own.write("b.csv", table("b"))
    assert own.train(own.pin(update="running").update) == ["b", "poison"]
    own.ledger().decide("drop", None)
    assert own.publish("running", metrics={"x": 1}).status == "stale"
    assert own.run(metrics={"x": 1})[1] == ["b"]


def test_one_command_goes_back_and_history_shows_it(project):
    own = project(train_on="all")
    learn(own, "a", "b", "c")
    assert "version 1" in tacl(own, "rollback", "m", "1")
    assert current(own) == "a"
    assert "b.csv, c.csv" in tacl(own, "held", "m")
    own.write("d.csv", table("d"))
    assert own.run()[1] == ["a", "d"]
    assert "has no hold 9; it has: 4" in tacl(own, "held", "m", "--drop", "9")
    tacl(own, "held", "m", "--release", "4")
    assert own.run()[1] == ["a", "b", "c", "d"]
    lines = tacl(own, "versions", "m").splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["1", "2", "3", "rollback", "4", "release", "5"]
    assert "(live)" in lines[-1] and "5.0 J estimated" in lines[-1]
    assert json.loads(tacl(own, "versions", "m", "--json", "--last", "1"))[0]["change"]["parent"] == 4


def test_a_rollback_can_be_taken_back(project):
    own = project()
    learn(own, "a", "b")
    own.store.roll_back()
    own.store.roll_back(2)
    assert (current(own), own.ledger().holds(), own.run()[0].status) == ("a b", [], "cancelled")
    for version, words in ((2, "live already"), (3, "its latest is 2"), (0, "no version 0")):
        with pytest.raises(TaclError, match=words):
            own.store.roll_back(version)


def test_the_store_stays_bounded_and_keeps_the_live_version_and_its_parent(project, monkeypatch):
    monkeypatch.setattr(cleanup, "LEFTOVER_S", 0)
    monkeypatch.setattr(cleanup, "KEPT_LOGS", 2)
    own = project("keep = 3")

    def kept(folder):
        for _ in range(2):
            own.releases.maintain("m", {"open"})
        return sorted(own.store.files.list(folder))

    learn(own, *"abcde")
    own.store.roll_back(3)
    assert kept("versions") == ["3", "4", "5"]
    learn(own, "f")
    own.write("g.csv", table("g"))
    for update in ("open", "abandoned", "another"):
        own.train(own.pin(update=update).update)
        own.store.save_log(update, "attempt", own.folder / "tacl.toml")
    assert kept("versions") == ["3", "4", "5", "6"]
    assert (kept("updates"), len(kept("outputs")), len(kept("logs"))) == (["open"], 5, 2)
    with pytest.raises(TaclError, match="are gone"):
        own.store.roll_back(2)


def test_a_reason_shows_no_password_of_the_datas_url(project):
    answer = project(data="memory://user:hunter2@host/data").pin()
    assert "no new data in memory://host/data" in answer.reason


def test_logs_that_tacl_did_not_write_stay(project, monkeypatch):
    monkeypatch.setattr(cleanup, "KEPT_LOGS", 1)
    own = project()
    for name in ("run-1/events", "train.log"):
        own.store.files.put(f"logs/{name}", [b"mine"])
    own.store.save_log("update", "attempt", own.folder / "tacl.toml")
    own.releases.maintain("m", set())
    assert sorted(own.store.files.list("logs")) == ["run-1", "train.log", "update.attempt.log"]


def test_what_a_crash_left_half_written_is_removed_once_it_is_old(project):
    own = project()
    learn(own, "a")
    old = [own.store.files.root / folder / ".unfinished-old" for folder in (".", "data", "records", "versions")]
    for file in (*old, new := own.store.files.root / "data/.unfinished-new"):
        file.touch()
    for file in (*old, own.store.files.root / "records/0000000001.json"):
        os.utime(file, (0, 0))
    own.releases.maintain("m", set())
    assert list(own.store.files.root.rglob(".unfinished-*")) == [new] and own.store.live().version == 1


def test_on_publish_runs_for_each_change_until_it_succeeds(project, monkeypatch):
    monkeypatch.setattr(on_publish, "FIRST_PAUSE_S", 0.01)
    command = "echo >> tries; test -e up && echo $TACL_EVENT $TACL_VERSION $(cat $TACL_MODEL/rows) >> told"
    own = project(f'on_publish = "{command}"')

    def lines(name):
        own.releases.maintain("m", set())
        return (own.folder / name).read_text().splitlines() if (own.folder / name).exists() else []

    learn(own, "a")
    eventually(lambda: len(lines("tries")) >= 3)
    own.restart()
    (own.folder / "up").touch()
    eventually(lambda: lines("told"))
    learn(own, "b")
    own.store.roll_back()
    eventually(lambda: len(lines("told")) >= 3)
    assert lines("told") == ["publish 1 a", "publish 2 a b", "rollback 1 a"]


def test_on_publish_ends_when_its_model_is_removed(project):
    own = project('on_publish = "echo $$ > .pid; mv .pid pid; exec sleep 600"')
    learn(own, "a")
    eventually((own.folder / "pid").exists)
    own.releases.reconfigure(replace(own.config, models={}))
    eventually(lambda: not psutil.pid_exists(int((own.folder / "pid").read_text())))


def test_an_existing_model_becomes_version_1(project, tmp_path):
    own = project('start_from = "old/rows"')
    assert "there is no model there" in learn(own, "a").reason
    (tmp_path / "old").mkdir()
    (tmp_path / "old/rows").write_text("start")
    own.releases.maintain("m", set())
    assert current(own) == "start"
    assert (own.run()[0].version, current(own)) == (2, "start a")


def test_an_id_that_comes_again_after_weeks_is_another_update(project, monkeypatch):
    own = project()
    update = learn(own, "a").update
    monkeypatch.setattr(pinning, "REMEMBER_S", -1)
    assert own.pin(update=update).status == "stale"
    own.releases.discard(Discard(update, "m"))
    assert current(own) == "a"


def test_rejected_data_that_a_rollback_brings_back_is_not_learnt_twice(project):
    own = project()
    learn(own, "a", "b")
    own.store.roll_back()
    own.ledger().decide("release", None)
    own.configure('settle = 0\ngate = { metric = "x", at_least = 1 }')
    assert own.run()[0].status == "rejected"
    own.store.roll_back(2)
    learn(own, "c", metrics={"x": 1})
    assert current(own) == "a b c"


def test_on_publish_fails_behind_a_pipe_shows_no_secret_and_passes_a_damaged_version_by(project, monkeypatch):
    monkeypatch.setattr(on_publish, "FIRST_PAUSE_S", 0.01)
    own = project('env.TOKEN = "hunter2"\non_publish = "(echo $TOKEN; test -e up) | cat; echo $TACL_EVENT >> told"')

    def failure(record):
        return on_publish.failure(own.store, record) or ""

    learn(own, "a")
    assert eventually(lambda: failure(1)) == "it exited with 1: *******"
    learn(own, "b")
    (own.folder / "models/m/current/rows").write_text("a x")
    eventually(lambda: "damaged" in failure(2))
    (own.folder / "up").touch()
    own.store.roll_back()
    eventually(lambda: (own.folder / "told").exists() and (own.folder / "told").read_text() == "rollback\n")
