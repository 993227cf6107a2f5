"""A model that trains on all data, or on a window, gets what its source holds now."""

import os
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from learning import rows_in, table
from tacl.core.domain import ModelPolicy
from tacl.core.events import Concluded, Configured, Entry, Measured, Requested
from tacl.core.instructions import Measure
from tacl.errors import TaclError
from tacl.machine import State, apply
from tacl.machine.legs import outstanding
from tacl.sources.protocol import Outdated


def ago(days, spelling="%Y-%m-%d"):
    return (datetime.now(UTC) - timedelta(days=days)).strftime(spelling)


def test_an_overwritten_export_is_current_data(project):
    own = project(train_on="all")
    for rows in ("abc", "xbcd", "xbcde", "qrs"):
        own.write("export.csv", table(*rows))
        assert own.learn(40) == list(rows)
        assert (own.look(), own.view().alerts) == ([], ())


def test_an_export_that_is_overwritten_during_its_update_is_trained_on_once_more(project):
    own = project(train_on="all")
    own.write("export.csv", table(*"abc"))
    (first,) = own.look()
    own.train(update := own.pin(first).update)
    own.write("export.csv", table(*"axcd"))
    second = own.look()[1]
    own.settle([first], own.publish(update).status)
    assert own.run(second)[1] == list("axcd")
    assert own.look() == []


def test_a_late_notice_of_a_deletion_does_not_restart_the_wait_for_more(project):
    own = project(train_on="all")
    own.write("a.csv", table(*"abc"))
    own.write("b.csv", table("d"))
    own.learn()
    (own.data / "b.csv").unlink()
    rows = own.learn()
    own.watch.sources.touch(["b.csv"])
    assert rows + own.learn() == list("abc")


@pytest.mark.parametrize("restart", [False, True])
def test_deleted_and_returned_data_is_a_reason_to_retrain(project, restart):
    own = project(train_on="all")
    own.write("a.csv", table(*"abc"))
    own.write("b.csv", table("d"))
    own.learn()
    for source, target, rows in (("data/b.csv", "b.csv", "abc"), ("b.csv", "data/b.csv", "abcd")):
        (own.folder / source).rename(own.folder / target)
        if restart:
            own.restart()
        assert own.learn() + own.learn() == list(rows)
    os.rename(own.data / "b.csv", own.data / "c.csv")
    assert own.look() + own.look() == []


@pytest.mark.parametrize("returns", [False, True])
def test_a_set_that_has_lost_most_of_its_rows_waits_for_them_or_for_a_person(project, returns):
    own = project(train_on="all")
    own.write("history/a.csv", table(*"abcdefg"))
    own.learn()
    (own.data / "history").rename(own.folder / "away")
    own.write("today.csv", table("x"))
    assert own.look() + own.look() == []
    own.restart()
    assert own.look() == [] and "has 1 rows to train on, and had 7" in own.view().alerts[0]
    assert "not whole" in own.pin().reason
    if returns:
        (own.folder / "away").rename(own.data / "history")
    else:
        own.ledger().decide("release", None)
    assert own.learn() == list("abcdefgx" if returns else "x")
    assert (own.look(), own.view().alerts) == ([], ())


def test_an_edit_in_the_middle_of_a_large_file_is_seen(project):
    own, rows = project(train_on="all"), [f"{number:0100}" for number in range(60_000)]
    own.write("a.csv", table(*rows))
    own.learn()
    os.utime(own.data / "a.csv")
    assert own.look() == []
    rows[6500] = "x" * 100
    own.write("a.csv", table(*rows))
    assert own.learn() == rows


def test_a_file_that_changes_under_the_trainer_fails_the_attempt(project, tmp_path):
    own = project(train_on="all")
    own.write("x.npy", "OLD1OLD2")
    fetched = own.fetch(own.pin(*own.look()).update, tmp_path / "in")["data"]
    os.chmod(own.data / "x.npy", 0o600)
    fetched.check()
    own.write("x.npy", "NEW1NEW2")
    with pytest.raises(Outdated, match="was changed while the trainer ran"):
        fetched.check()


def test_a_request_has_the_true_size_whoever_makes_it(project):
    own = project(train_on="all")
    own.write("a.csv", table(*range(100)))
    own.learn()
    own.write("b.csv", table("x", "y"))
    (request,) = own.look()
    submitted = own.releases.measure(Measure("update", "m"))
    assert (request.samples, request.old_samples) == (submitted.samples, submitted.old_samples) == (2, 100)
    shutil.rmtree(own.data)  # Pinning reads the store alone.
    assert own.pin(submitted).samples == 102


def test_a_request_is_placed_only_once_it_is_measured_and_again_if_its_data_changes():
    state = State()

    def tell(event):
        return [each for each in apply(state, Entry("entry", 1.0, event)) if isinstance(each, Measure)]

    tell(Configured({"m": ModelPolicy(has_data=True)}))
    assert tell(Requested("watched", "m", 5, "batch", alone=True)) == []
    (measure,) = tell(Requested("submitted", "m"))
    for samples in (5000, 6000):
        update = state.updates[measure.update]
        assert not update.is_startable and outstanding(state, update) == [measure]
        tell(Measured(update.id, "batch", samples, 1_040_000))
        assert (update.is_startable, update.samples) == (True, 1_040_000 + samples)
        update.phase = "pinning"
        (measure,) = tell(Concluded(update.id, "outdated"))


@pytest.mark.parametrize("folder", ["date=%Y-%m-%d", "shop=1/dt=%Y%m%d", "year=%Y/month=%m/day=%d", "%Y/%m/%d"])
def test_a_window_goes_by_date_partitions_whoever_asks(project, folder):
    own = project(train_on="90d")
    for days in (0, 50, 88, 92, 190):
        own.write(f"{ago(days, folder)}/p.csv", table(days))
    assert own.learn() == own.run()[1] == ["88", "50", "0"]
    own.write(f"{ago(300, folder)}/p.csv", table("backfilled"))
    shutil.rmtree(own.data / ago(190, folder))
    assert own.look() + own.look() == []


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S+02:00", "%d.%m.%Y %H:%M", "%s", "%s000"])
def test_a_window_cuts_through_a_file_by_its_time_column(project, spelling):
    own = project('time = "Sold at"', train_on="30d")
    lines = {days: f'{days},"x,y",{ago(days, spelling)}\r\n' for days in (40, 1, 90, 20)}
    own.write("a.csv", "name,note,sold_at\r\n" + "".join(lines.values()))
    assert own.learn() == own.run()[1] == ["1", "20"]
    assert own.given["a.csv"].decode() == "name,note,sold_at\r\n" + lines[1] + lines[20]
    own.write("b.csv", table("undated"))
    own.look()
    assert 'no column "Sold at"' in own.view().alerts[0]


def test_a_window_cuts_through_parquet(project):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    own, days = project('time = "at"', train_on="30d"), [40, 1, 20]
    at = [datetime.now(UTC) - timedelta(days=each) for each in days]
    parquet.write_table(pa.table({"name": days, "at": at}), own.data / "a.parquet")
    assert own.learn() == ["1", "20"]


def test_files_with_no_time_of_their_own_go_by_when_they_were_written(project):
    own = project(train_on="30d")
    for name in ("old", "recent"):
        own.write(f"{name}.csv", table(name))
    os.utime(own.data / "old.csv", (5, 5))
    assert own.learn() == own.run()[1] == ["recent"]


def test_a_copy_of_a_project_trains_on_its_own_data(project, tmp_path):
    own, other = project(train_on="all"), project(train_on="all")
    own.write("x.npy", "bytes")
    update = own.pin(*own.look()).update
    for name in ("data", "models"):
        shutil.copytree(own.folder / name, other.folder / name, symlinks=True, dirs_exist_ok=True)
    assert other.fetch(update, tmp_path / "in")["data"].paths == [str(other.data / "x.npy")]


def test_an_empty_place_is_refused(project):
    with pytest.raises(TaclError, match='"data" is empty'):
        project('data = ""\ntrain_on = "all"', data=None)


def test_the_cache_is_bounded_and_no_trainer_can_spoil_it(project, tmp_path, monkeypatch):
    own = project(train_on="all")
    for name in "ab":
        own.write(f"{name}.csv", table(name))
    update = own.pin(*own.look()).update
    first = own.fetch(update, tmp_path / "first")["data"].paths
    with open(first[0], "w") as file:
        file.write("spoilt")
    monkeypatch.setattr("tacl_workers.leg.data.MOST_CACHED_BYTES", 20)
    second = own.fetch(update, tmp_path / "second")["data"].paths
    assert rows_in(second) == ["a", "b"] and os.path.samefile(first[1], second[1])
    assert len(list((own.folder / ".cache").iterdir())) == 1


def test_only_the_inputs_that_the_trigger_names_fire_it(project):
    inputs = 'inputs = { labels = "labels", shops = { data = "shops.csv", train_on = "all" } }'
    own = project(f'{inputs}\ntrigger = {{ on = ["labels"] }}')
    (own.folder / "labels").mkdir()
    (own.folder / "shops.csv").write_text(table("shop"))
    for day in "ab":
        own.write(f"{day}.csv", table(day))
        assert own.look() == [] and own.view().unrequested
        (own.folder / f"labels/{day}.csv").write_text(table(day))
        assert (own.learn(), own.inputs) == ([day], {"labels": [day], "shops": ["shop"]})
        own.restart()
