"""A ledger that starts from its summary is the ledger that all the records give."""

import random
import shutil
from unittest.mock import Mock

import pytest

from learning import Project, table
from tacl.store import ledger, summary


@pytest.fixture(autouse=True)
def _often(monkeypatch):
    monkeypatch.setattr(ledger, "SUMMARY_RECORDS", 3)


def project(folder, store="models"):
    return Project(folder, None, 'settle = 0\ngate = { metric = "good", at_least = 1 }', store=store)


def learn(own, *names, good=1):
    for name in names:
        own.write(f"{name}.csv", table(name))
        own.run(metrics={"good": good})


def contents(own):
    found = own.ledger()
    rows = [line for line in found._db.iterdump() if "INDEX" not in line]  # Some indexes are made on demand.
    return found.last, found.live_extents, list(found.files()), found.holds(), rows


def without_summary(own):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(summary, "load", lambda *_: None)
        return contents(own)


@pytest.mark.parametrize("seed", range(4))
def test_whatever_happens_it_equals_a_replay(tmp_path, seed):
    own, draw = project(tmp_path), random.Random(seed)
    learn(own, "a", "b")
    own.write("log.csv", table("first"))
    steps = [
        lambda: learn(own, f"good{step}"),
        lambda: learn(own, f"bad{step}", good=0),
        lambda: own.append("log.csv", f"row{step}"),
        lambda: own.write("a.csv", table(f"other{step}")),
        lambda: next(own.data.glob("b*")).rename(own.data / f"b{step}.csv"),
        lambda: own.store.live().parent and own.store.roll_back(),
        lambda: own.ledger().decide(draw.choice(["release", "drop", "ignore"]), None),
        own.restart,
    ]
    for step in range(25):  # noqa: B007
        draw.choice(steps)()
        assert contents(own) == without_summary(own)
    assert own.store.files.exists(summary.KEY)


def test_a_start_reads_no_record_before_the_summarys(store_url, tmp_path, monkeypatch):
    own = project(tmp_path, store_url)
    learn(own, *"abcd")
    monkeypatch.setattr(own.store, "record", read := Mock(wraps=own.store.record))
    assert len(list(own.ledger().files())) == 4
    assert {call.args[0] for call in read.call_args_list} == {3, 4}


@pytest.mark.parametrize(
    "harm", [lambda data: data[:-20], lambda data: data[:-30] + bytes(5) + data[-25:], lambda data: b"?"]
)
def test_a_damaged_one_is_passed_over(tmp_path, harm):
    learn(own := project(tmp_path), *"abcd")
    whole, file = contents(own), tmp_path / "models/m" / summary.KEY
    file.write_bytes(harm(file.read_bytes()))
    assert contents(own) == whole


@pytest.mark.parametrize("since", ["", "xyz"])
def test_one_of_records_that_a_restored_backup_lacks_is_passed_over(tmp_path, since):
    learn(own := project(tmp_path), *"abc")
    shutil.copytree(tmp_path / "models", tmp_path / "backup", symlinks=True)
    learn(own, *"def")
    later = (tmp_path / "models/m" / summary.KEY).read_bytes()
    shutil.rmtree(tmp_path / "models")
    (tmp_path / "backup").rename(tmp_path / "models")
    learn(own, *since)
    (tmp_path / "models/m" / summary.KEY).write_bytes(later)
    assert contents(own) == without_summary(own)
