"""What happens to files after they were learnt: they grow, move, vanish and are rewritten."""

import os
import shutil
import threading
import time

import pytest

from learning import table
from support import eventually
from tacl.sources.files.reader import FileReader
from tacl_daemon.releases import on_publish


def reasons(project):
    return [(hold.reason, hold.paths) for hold in project.ledger().holds()]


def test_a_growing_file_gives_only_its_new_rows_under_the_header(project):
    own = project()
    own.write("a.csv", table("a", "b"))
    assert own.learn() == ["a", "b"]
    own.write("a.csv", "c,1\nd", "a")
    assert own.learn() == ["c"]
    assert own.given == {"a.csv": table("c").encode()}
    assert own.view().unfinished == {"a.csv": "its last line has no end"}
    own.restart()
    own.write("a.csv", "d,1\n", "a")
    assert own.learn() == ["dd"]
    assert own.learn() == []
    assert own.offers() == {}


def test_rows_added_after_a_last_line_without_an_end_are_not_glued_to_it(project):
    own = project(train_on="all")
    own.write("a.csv", table("a", "b").rstrip())
    assert own.learn(11) == ["a", "b"]
    own.write("a.csv", "\nc,1", "a")
    assert own.learn(11) == ["a", "b", "c"]
    assert own.store.live().data.amount.rows == 1


@pytest.mark.parametrize("restart", [False, True])
def test_touching_copying_over_and_renaming_bring_nothing_new(project, restart):
    own = project()
    own.write("a.csv", table("a", "b"))
    own.write("x/picture.png", b"pixels")
    assert own.learn() == ["a", "b"]
    os.utime(own.data / "a.csv", (5, 5))
    own.write("x/picture.png", b"pixels")
    assert own.look() == []
    os.rename(own.data / "x", own.data / "y")
    os.rename(own.data / "a.csv", own.data / "b.csv")
    own.append("b.csv", "c")
    if restart:
        own.restart()
    assert own.learn() == ["c"]
    assert list(own.given) == ["b.csv"]
    own.write("b.csv", table("a", "b", "c", "d"))
    assert own.learn() == ["d"]
    assert reasons(own) == []


def test_a_rotated_log_loses_and_repeats_nothing(project):
    own = project()
    own.write("log.csv", table("a"))
    own.learn()
    for old, new in (("b", "c"), ("d", "e")):
        own.append("log.csv", old)
        if (own.data / "log.csv.1").exists():
            os.rename(own.data / "log.csv.1", own.data / "log.csv.2")
        os.rename(own.data / "log.csv", own.data / "log.csv.1")
        own.write("log.csv", table(new))
        assert sorted(own.learn(40)) == [old, new]
    assert reasons(own) == []


def test_a_file_renamed_while_its_update_runs_is_learnt_once(project):
    own = project()
    own.write("a.csv", table("a"))
    own.learn()
    own.append("a.csv", "b")
    (request,) = own.look()
    update = own.pin(request).update
    own.train(update)
    os.rename(own.data / "a.csv", own.data / "b.csv")
    own.look()
    assert own.publish(update).status == "published"
    own.settle([request], "published")
    own.learn()
    own.learn()
    assert own.live_rows() == ["a", "b"]


@pytest.mark.parametrize(
    ("policy", "learnt", "held"),
    [("hold", [], [("rewritten", ("a.csv",))]), ("relearn", ["a", "x"], []), ("ignore", [], [])],
)
def test_a_rewritten_file_follows_the_policy_and_may_then_grow(project, policy, learnt, held):
    own = project(f'rewritten = "{policy}"')
    own.write("a.csv", table("a", "b"))
    own.learn()
    own.write("a.csv", table("a", "x"))
    assert own.learn() == learnt
    assert reasons(own) == held
    assert bool(own.view().alerts) == bool(held)
    own.restart()
    own.append("a.csv", "y")
    assert own.learn() == ["y"]
    own.ledger().decide("release", None)
    assert own.learn() == (["a", "x"] if held else [])


def test_a_copy_that_stalled_for_long_is_no_rewrite_once_it_is_through(project):
    own = project()
    own.write("a.csv", table("a", "b", "c"))
    own.learn()
    own.write("a.csv", table("a"))
    assert own.learn(100) == []
    own.write("a.csv", table("a", "b", "c", "d"))
    assert own.learn() == ["d"]
    assert reasons(own) == []


def test_a_file_replaced_before_it_was_learnt_is_simply_new(project):
    own = project()
    own.write("a.csv", table("a"))
    (request,) = own.look()
    own.write("a.csv", table("x", "y"))
    assert own.look() == [request]
    assert own.run(request)[1] == ["x", "y"]
    assert own.learn() == []


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("folder", "merged"), [("", "abcd"), ("day=1/", "abd")])
def test_a_compaction_is_not_learnt_and_is_held_unless_it_has_just_the_learnt_rows(project, folder, merged, restart):
    own = project()
    own.write(f"{folder}part-0.csv", table("a", "b"))
    own.write(f"{folder}part-1.csv", table("c", "d"))
    own.learn()
    own.write(f"{folder}all.csv", table(*reversed(merged)))
    for part in own.data.glob(f"{folder}part-*"):
        part.unlink()
    if restart:
        own.restart()
    assert own.learn() == []
    assert reasons(own) == [("compacted", (f"{folder}all.csv",))] * (merged != "abcd")
    own.write(f"{folder}late.csv", table("e", "f"))
    assert own.learn() == ["e", "f"]


def test_compaction_by_concatenation_is_no_news_either(project):
    own = project()
    own.write("part-0.csv", table("a", "b"))
    own.write("part-1.csv", table("c", "d"))
    own.learn()
    own.write("all.csv", table(*"abcd"))
    for part in own.data.glob("part-*"):
        part.unlink()
    assert own.learn() == []
    assert reasons(own) == []


def test_a_sliding_window_of_files_is_no_compaction(project):
    own = project()
    for day in range(6):
        own.write(f"{day}.csv", table(f"a{day}", f"b{day}"))
        (own.data / f"{day - 2}.csv").unlink(missing_ok=True)
        assert own.learn() == [f"a{day}", f"b{day}"]


def test_deleted_and_unreadable_files_stop_nothing_else(project):
    own = project()
    own.write("a.csv", table("a"))
    own.write("gone.csv", table("gone"))
    own.write("bad.parquet", b"PAR1 not really PAR1")
    own.write("two\nlines.csv", table("x"))
    own.write("two\u2028lines.csv", table("x"))
    own.write(os.fsdecode(b"caf\xe9.csv"), table("x"))
    (own.data / "dangling.csv").symlink_to("nowhere")
    (own.data / "circle").symlink_to(own.data)
    os.mkfifo(own.data / "pipe.csv")
    (request,) = own.look()
    (own.data / "gone.csv").unlink()
    assert own.run(request)[1] == ["a"]
    assert own.look() == []
    assert set(own.view().unreadable) == {"bad.parquet", "two\nlines.csv", "two\u2028lines.csv", "caf?.csv"}


def test_a_partition_waits_for_its_marker(project):
    own = project('marker = "_SUCCESS"')
    own.write("day=1/hour=1/a.csv", table("a"))
    own.write("day=2/a.csv", table("b"))
    assert own.look() == []
    own.write("day=1/_SUCCESS", "")
    assert own.learn() == ["a"]
    assert own.view().unfinished == {"day=2/a.csv": "its folder has no _SUCCESS yet"}


def test_a_source_may_appear_later_and_be_one_file(project):
    own = project(data="data/later/a.csv")
    assert own.look() == []
    assert "nothing at" in own.view().alerts[0]
    own.write("later/a.csv", table("a"))
    own.write("later/b.csv", table("b"))
    assert own.learn() == ["a"]


def test_a_project_that_is_moved_has_nothing_new(project):
    own = project()
    own.write("a.csv", table("a"))
    own.learn()
    other = project()
    for name in ("data", "models"):
        shutil.copytree(own.folder / name, other.folder / name, symlinks=True, dirs_exist_ok=True)
    assert other.look() == []
    assert (other.folder / "models/m/current/rows").read_text() == "a"


def test_a_mount_that_was_away_for_a_while_changes_nothing(project):
    own = project()
    own.write("day=1/a.csv", table("a", "b"))
    own.learn()
    own.data.rename(own.folder / "away")
    assert own.look() == []
    (own.folder / "away").rename(own.data)
    own.write("day=1/b.csv", table("c", "d"))
    assert own.learn() == ["c", "d"]


def test_a_network_mount_is_polled_and_its_files_must_stand_still_for_longer(project, monkeypatch):
    monkeypatch.setattr("tacl.sources.files.tree.is_mounted_remotely", lambda folder: True)
    own = project()
    own.write("a.bin", b"half")
    assert (own.look(20), own.watch.sources.catalogs["data"].is_notified) == ([], False)
    assert len(own.look(10)) == 1


def test_a_model_that_trains_on_all_waits_out_a_copy_over_a_learnt_file(project):
    own = project(train_on="all")
    own.write("a.csv", table("a", "b"))
    own.learn()
    own.write("c.csv", table("c"))
    (request,) = own.look()
    own.write("a.csv", table("a"))
    threading.Timer(0.2, own.append, ("a.csv", "b", "later")).start()
    assert own.run(request)[1] == ["a", "b", "later", "c"]


def test_a_held_file_raises_no_alert_while_it_is_deleted(project):
    own = project()
    own.write("a.csv", table("a", "b"))
    own.learn()
    for _ in range(2):
        own.write("a.csv", table("x", "b"))
        assert own.learn() == [] and "held from training" in own.view().alerts[0]
        (own.data / "a.csv").unlink()
        assert own.learn() == [] and not own.view().alerts and not own.view().held


def test_a_leap_of_the_clock_does_not_pass_an_unfinished_line(project, monkeypatch):
    own = project()
    own.write("a.csv", table("a"))
    own.learn()
    own.write("a.csv", "b,1\nc,1", "a")
    assert own.learn() == ["b"]
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3600)
    assert own.learn() == []
    assert own.learn(601) == ["c"]


def test_a_failing_on_publish_raises_an_alert_and_has_no_password(project, monkeypatch):
    monkeypatch.setattr(on_publish, "FIRST_PAUSE_S", 0.05)
    own = project('on_publish = "echo no registry $TACL_REDIS_PASSWORD; test -e up"')
    monkeypatch.setenv("TACL_REDIS_PASSWORD", "secret")
    own.write("a.csv", table("a"))
    own.learn()

    def alerts():
        own.look()
        return own.view().alerts

    assert eventually(alerts) == ("on_publish fails, and is tried again: it exited with 1: no registry",)
    (own.folder / "up").touch()
    eventually(lambda: not alerts())


def test_a_restart_reads_only_the_files_that_have_changed(project, monkeypatch):
    own = project()
    for name in ("same", "grows", "released", "replaced"):
        own.write(f"{name}.csv", table(name))
        own.learn()
        if name == "released":
            own.store.roll_back()
    own.close()
    own.ledger().decide("release", None)
    own.append("grows.csv", "more")
    own.write("replaced.csv", table("replaced").replace(",1", ",2"))
    read, paths = FileReader.read, set()
    monkeypatch.setattr(FileReader, "read", lambda self, seen, before: paths.add(seen.path) or read(self, seen, before))
    own.restart()
    assert own.learn() == ["more", "released"]
    assert paths == {"grows.csv", "released.csv", "replaced.csv"} and own.view().held.files == 1
