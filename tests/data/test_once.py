"""A model that trains on new data gets each row once, whatever its file is called and however it is packed."""

import gzip
import os
import random
import shutil

import pytest

from learning import table


def pack(file, *, keep=False):
    file.with_name(file.name + ".gz").write_bytes(gzip.compress(file.read_bytes()))
    if not keep:
        file.unlink()


def lines(*rows):
    return table(*rows).partition("\n")[2]


@pytest.mark.parametrize("rotated", ["events.log-20270102", "events.log.2027-01-02", "old/january"])
@pytest.mark.parametrize("copies", [False, True])
def test_a_log_that_is_rotated_to_any_name(project, rotated, copies):
    own = project()
    own.write("events.log", lines("a", "b"))
    own.learn()
    own.append("events.log", "c")
    (own.data / "old").mkdir()
    (shutil.copy if copies else os.rename)(own.data / "events.log", own.data / rotated)
    own.write("events.log", lines("d"))
    own.learn(40)
    assert sorted(own.given.values()) == [b"c,1\n", b"d,1\n"]
    assert (own.look(), own.view().alerts) == ([], ())


@pytest.mark.parametrize("keep", [False, True])
def test_a_file_that_is_compressed_later(project, keep):
    own = project()
    own.write("jan.csv", table("a", "b"))
    own.write("x.npy", "numbers")
    own.learn()
    own.append("jan.csv", "c")
    for name in ("jan.csv", "x.npy"):
        pack(own.data / name, keep=keep)
    assert own.learn() == ["c"] and len(own.given) == 1
    own.restart()
    assert (own.look(), own.view().alerts) == ([], ())


@pytest.mark.parametrize("at_once", [False, True])
def test_cumulative_exports_and_copies(project, at_once):
    own = project()
    for day, rows in enumerate(["ab", "abcd", "abcde"]):
        own.write(f"export-{day}.csv", table(*rows))
        shutil.copy(own.data / f"export-{day}.csv", own.data / "latest.csv")
        if not at_once:
            own.learn()
    own.learn()
    for day in range(2):
        (own.data / f"export-{day}.csv").unlink()
        own.learn()
    assert (sorted(own.live_rows()), own.view().alerts) == (list("abcde"), ())


def test_rows_whose_first_file_goes_unlearnt_are_learnt_from_the_other(project):
    own = project("trigger = { rows = 4 }")
    own.write("1.csv", table("a", "b"))
    own.write("2.csv", table("a", "b", "c"))
    assert own.look() == [] and own.view().unrequested.rows == 3
    (own.data / "1.csv").unlink()
    own.append("2.csv", "d")
    assert own.learn() == list("abcd")


def test_equal_lines_in_other_partitions_and_equal_small_files_are_all_learnt(project):
    own = project()
    for number in range(2):
        own.write(f"shop={number}/p.csv", table("a", "b"))
        own.write(f"{number}.txt", "cat")
        assert own.learn() == ["a", "b"] and f"{number}.txt" in own.given


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("more", [[], ["another"]])
def test_a_compaction_whose_originals_are_deleted_late(project, kind, more):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    own, rows = project(), [f"r{number}" for number in range(200)]

    def write(name, some):
        if kind == "csv":
            return own.write(f"{name}.csv", table(*some))
        return parquet.write_table(pa.table({"name": some}), own.data / f"{name}.parquet")

    write("part-0", rows[:100])
    write("part-1", rows[100:])
    own.learn()
    write("all", random.Random(1).sample(rows, 200) + more)
    assert own.learn() == []
    assert [hold.detail[:20] for hold in own.view().holds] == ["it has rows of part-"] * len(more)


@pytest.mark.parametrize("name", ["events.log", "events.csv"])
def test_a_fresh_log_under_an_old_name_is_new_data(project, name):
    own, write = project(), table if name.endswith("csv") else lines
    for rows in ("abc", "de", "fghi"):
        own.write(name, write(*rows))
        assert own.learn(40) == list(rows)


def test_a_table_without_a_header_repeats_no_row(project):
    own = project()
    own.write("a.csv", lines("alice", "bob"))
    own.learn()
    own.append("a.csv", "dave")
    assert own.learn() == ["dave"]


def test_a_growing_file_in_utf_16_gives_its_new_rows_in_that_encoding(project):
    own = project()
    for rows in ("aé", "aé中"):
        own.write("a.csv", table(*rows).encode("utf-16"))
        own.learn()
    assert own.given["a.csv"] == table("中").encode("utf-16")


@pytest.mark.parametrize("train_on", ["new", "all"])
@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.tsv", 'id\ttext\n1\tx\n2\t"said so\n3\ty\n', "cannot read a.tsv: line 3: a quote is left open"),
        ("a.log", "\0" * 5000 + "goes on\n", "cannot read a.log: line 1 starts with NUL bytes"),
    ],
)
def test_stranded_rows_raise_an_alert_with_the_file_and_line(project, train_on, name, content, words):
    own = project(train_on=train_on)
    own.write(name, content)
    own.look(20)
    assert own.view().alerts[0].startswith(words)


def test_what_is_ignored_is_listed_with_the_reason(project):
    own = project()
    for name in ("a.csv", "a.csv.dvc", "sensor.temp", ".git/HEAD"):
        own.write(name, table("a"))
    own.look()
    reasons = {"a.csv.dvc": "it describes other files", "sensor.temp": "a temporary name", ".git/": "a hidden name"}
    assert (own.view().ignored_files, own.view().ignored) == (3, reasons)


@pytest.mark.parametrize("data", ["data", "data/t", "data/t/data", "data/t/**/*.csv"])
@pytest.mark.parametrize(("own_file", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")])
def test_other_table_formats_are_refused_by_name(project, data, own_file, name):
    own = project(data=data)
    own.write(f"t/{own_file}", "{}")
    own.write("t/data/a.csv", table("a"))
    assert own.look() == [] and f"{name} table" in own.view().alerts[0]


def test_rows_that_agree_by_chance_are_no_overlap(project):
    own, draw = project(), random.Random(1)
    for number, size in enumerate((40, 100, 2000, 20_000, 100)):
        own.write(f"{number}.csv", table(*(draw.randrange(3000) for _ in range(size))))
        assert len(own.learn()) == size


@pytest.mark.parametrize(("size", "shared"), [(100, 10), (2000, 150), (20_000, 1500)])
def test_a_small_overlap_in_another_order_is_held_also_after_a_restart(project, size, shared):
    own, draw = project(), random.Random(size)
    own.write("monday.csv", table(*range(size)))
    own.learn()
    own.restart()
    own.write("tuesday.csv", table(*draw.sample(range(size - shared, 2 * size - shared), size)))
    own.write("wednesday.csv", table(*range(2 * size, 3 * size)))
    assert len(own.learn()) == size and list(own.given) == ["wednesday.csv"]
    assert [(hold.reason, hold.paths) for hold in own.view().holds] == [("compacted", ("tuesday.csv",))]


def test_a_cumulative_export_with_a_row_of_totals(project):
    own = project()
    own.write("export.csv", table("a", "b") + "Total,2\n")
    assert own.learn() == ["a", "b"]
    own.write("export.csv", table("a", "b", "c") + "Total,3\n")
    assert own.learn() == ["c"]
    own.restart()
    assert (own.look(), own.view().alerts) == ([], ())


def test_files_without_rows_are_learnt_once_and_only_when_they_are_closed(project):
    own = project()
    own.write("a.png", "first")
    with open(own.data / "b.png", "w") as unfinished:
        print("second", file=unfinished, flush=True)
        own.learn()
        assert list(own.given) == ["a.png"]
    os.rename(own.data / "a.png", own.data / "renamed.png")
    own.write("c.png", "third")
    own.learn(40)
    assert sorted(own.given) == ["b.png", "c.png"]
    own.restart()
    assert (own.look(), own.view().alerts) == ([], ())
