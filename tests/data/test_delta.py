import io
import json
import shutil
import struct
import sys
import zlib
from datetime import UTC, date, datetime, timedelta
from uuid import UUID

import pytest

from learning import table

deltalake, pa = pytest.importorskip("deltalake"), pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def write(own, names, value=1, mode="append", **options):
    rows = pa.table({"name": list(names), "value": [value] * len(names), "day": ["a b/c"] * len(names)})
    deltalake.write_deltalake(own.data, rows, mode=mode, partition_by=["day"], **options)
    return deltalake.DeltaTable(own.data)


def upsert(own, names, value):
    rows = pa.table({"name": list(names), "value": [value] * len(names), "day": ["a b/c"] * len(names)})
    merge = deltalake.DeltaTable(own.data).merge(rows, "s.name = t.name", source_alias="s", target_alias="t")
    merge.when_matched_update_all().when_not_matched_insert_all().execute()


def tidy(own):
    deltalake.DeltaTable(own.data).optimize.compact()
    deltalake.DeltaTable(own.data).vacuum(0, dry_run=False, enforce_retention_duration=False)


def given(own):
    return sorted(
        (row for data in own.given.values() for row in parquet.read_table(io.BytesIO(data)).to_pylist()), key=str
    )


@pytest.mark.parametrize("restart", [False, True])
def test_all_is_the_table_as_it_is_and_tidying_fires_nothing(project, restart):
    own = project(train_on="all")
    assert own.look() == []
    write(own, "ab")
    write(own, "cd")
    assert sorted(own.learn()) == list("abcd")
    upsert(own, "be", 2)
    deltalake.DeltaTable(own.data).delete("name = 'c'")
    own.learn()
    assert given(own) == [
        {"name": name, "value": value, "day": "a b/c"} for name, value in zip("abde", (1, 2, 1, 2), strict=True)
    ]
    assert own.store.live().extents["data"].version == 3
    tidy(own)
    if restart:
        own.restart()
    assert (own.look(), own.view().alerts) == ([], ())
    write(own, "z", mode="overwrite")
    assert own.look() == [] and "has 1 rows to train on, and had 4" in own.view().alerts[0]


@pytest.mark.parametrize("restart", [False, True])
def test_new_is_each_row_once_and_changes_are_held(project, restart):
    own = project()
    write(own, "ab")
    assert sorted(own.learn()) == ["a", "b"]
    write(own, "aa")
    assert own.learn() == ["a", "a"] and given(own)[0]["day"] == "a b/c"
    assert own.store.live().extents["data"].version == 1
    write(own, "cd")
    tidy(own)
    if restart:
        own.restart()
    assert sorted(own.learn()) == ["c", "d"]
    deltalake.DeltaTable(own.data).delete("name = 'c'")
    assert (own.look(), own.view().alerts) == ([], ())
    upsert(own, "be", 2)
    assert own.learn() == ["e"] and own.view().held.rows == 1
    own.ledger().decide("release", None)
    assert own.learn() == ["b"]


def test_an_append_reads_only_what_was_appended(project, monkeypatch):
    own = project()
    write(own, "ab")
    own.learn()
    old = list(own.data.glob("day=*/*.parquet"))
    write(own, "c")
    for file in old:
        file.write_bytes(b"unreadable")
    assert own.learn() == own.run()[1] + ["c"]


@pytest.mark.parametrize("train_on", ["new", "all"])
def test_rows_under_a_deletion_vector_are_left_out(project, train_on):
    own = project(train_on=train_on)
    write(own, "abcd", configuration={"delta.enableDeletionVectors": "true"})
    # As the Delta protocol lays it out: a magic number, and a 64-bit roaring bitmap that holds row 1.
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + struct.pack("<IIHHIH", 12346, 1, 0, 0, 16, 1)
    stored = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (own.data / f"deletion_vector_{UUID(int=0)}.bin").write_bytes(stored)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": len(bitmap), "cardinality": 1}
    actions = map(json.loads, (own.data / f"_delta_log/{0:020}.json").read_text().splitlines())
    add = next(action["add"] for action in actions if "add" in action)
    commit = [{"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}}]
    (own.data / f"_delta_log/{1:020}.json").write_text("\n".join(map(json.dumps, commit)))
    (request,) = own.look()
    assert (request.samples, own.run(request)[1]) == (3, list("acd"))


@pytest.mark.parametrize("settings", ['time = "at"', ""])
def test_a_window(project, settings):
    own, days = project(settings, train_on="30d"), [100, 40, 20, 1]
    columns = {"name": days, "at": [datetime.now(UTC) - timedelta(each) for each in days]}
    columns["date"] = [date.today() - timedelta(each) for each in days]
    deltalake.write_deltalake(own.data, pa.table(columns), partition_by=[] if settings else ["date"])
    assert sorted(own.learn()) == sorted(own.run()[1]) == ["1", "20"]


def test_a_folder_that_was_learnt_as_files_is_not_learnt_again_as_a_table(project):
    own = project()
    own.write("a.csv", table("a"))
    own.learn()
    write(own, "a")
    assert own.learn() == [] and "before its source was this table" in own.view().holds[0].detail


def test_a_table_among_loose_files_and_a_missing_extra_are_named(project, monkeypatch):
    own, outer = project(), project()
    write(own, "a")
    shutil.copytree(own.data, outer.data / "orders")
    assert outer.look() == [] and "orders is a Delta table" in outer.view().alerts[0]
    monkeypatch.setitem(sys.modules, "deltalake", None)
    monkeypatch.delitem(sys.modules, "tacl.sources.tables.delta", raising=False)
    assert own.look() == [] and 'needs the extra "delta"' in own.view().alerts[0]
