"""Only complete data is passed on, and it reaches the trainer unchanged."""

import bz2
import csv
import gzip
import io
import math
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tacl.config.data import SourceConfig
from tacl.errors import TaclError
from tacl.sources.files import reader, rows
from tacl.sources.files.content import zstd
from tacl.sources.files.reader import FileReader, FileState
from tacl.sources.files.tree import Tree
from tacl.sources.kinds import open_source
from tacl.sources.pieces import Piece, RowRange, joined
from tacl.sources.protocol import Fetch


def fetch(folder, pieces, into):
    return open_source(SourceConfig(data=str(folder))).fetch(pieces, Fetch(into, None)).paths


def packed(data):
    """Without the time, which would give a test another name in each process."""
    return gzip.compress(data, mtime=0)


def read(folder, name, content=None, *, still_s=2.0, before=None, event=None, **settings):
    if content is not None:
        (folder / name).write_bytes(content)
    source = Tree(str(folder))
    stat = source.stat(name)
    stat = replace(stat, changed_s=stat.written_s) if content is not None else stat
    return FileReader(source, SourceConfig(data=str(folder), **settings)).read(
        FileState(name, stat, still_s, still_s, event), before
    )


def count(*arguments, **options):
    complete = read(*arguments, **options).complete
    return complete.rows if complete else 0


@pytest.mark.parametrize(
    ("header", "body"),
    [
        (b"a,b\n", b"1,2\n3,4\n"),
        (b'\xef\xbb\xbf"a\nb",c\r\n', b"1,2\r\n3,4\r\n"),
        (b"a,b\r", b"1,2\r3,4\r"),
        (b"Sales, 2024;;\r\n;;\r\na;b;c\r\n", b'1,5;"x\r\ny";2\r\n;;\r\n3,5;caf\xe9;4\r\n\r\n'),
        (b"\n A , B \n", b' 1 , "x,\n""y"""\n\n 3 , 4 \n'),
        (b"a,b\n", b'1,5" disk\n2,3" disk\n'),
        (b"a\tb\n", b'1\t"x\ny"\n3\t4\n'),
        (b"0,1,2\n", b"1,2,3\n4,5,6\n"),
        (b"", b"1,2.5\n3,4\n"),
        (b"", b"alice,1\nbob,2\n"),
        (b"name,2020,2021\n", b"a,1,2\nb,3,4\n"),
        (b"shop,mass,price\n,kg,$\n", b"a,1,2\nb,3,4\n"),
        (b"Details,,,Values\nid,day,shop,price\n", b"1,2027-01-01,a,2\n2,2027-01-02,b,4\n"),
        (b"a;b\n", b"1,5;2,5\n3,5;4,5\n"),
        (b"a,b\n", b"1,x\0y\n3,4\n"),
        (b"", b"2024-03-01 10:00,2.5\n2024-03-01T11:00Z,4\n"),
        (b"# Logger 7\nSite,Oslo\nRate,10\nUnit,C\ntime,low,high\n", b"10:00,1,2\n11:00,3,4\n"),
        (b"name,text\n", b"a,hello\nb,hello, world\n"),
        (b"text\n", b"hello\nworld\n"),
        (b",".join(b"column%d" % at for at in range(9000)) + b"\n", (b"1," * 8999 + b"1\n") * 2),
        (b"a,b\n", b'1,"' + b"long\n" * 60_000 + b'"\n3,4\n'),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_table_counts_alike_however_it_was_saved(tmp_path, header, body):
    piece = read(tmp_path, "Mes données.CSV", header + body).complete
    assert (piece.rows, piece.header) == (2, len(header))
    (copy,) = fetch(tmp_path, [piece], tmp_path / ".copies")
    assert Path(copy).read_bytes() == header + body


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_a_spreadsheets_table_grows_from_its_bare_header(tmp_path, encoding):
    header = 'Ventes\r\nAnnée 2024\r\n\r\nVille;"Prix\r\n(€)";Note\r\n'.encode(encoding)
    content, before = header, read(tmp_path, "été 24.csv", header).complete
    for row in ('Orléans;1,5;"pluie\r\net… soleil"\r\n', "Nîmes;2;\r\n", 'Sète;3,25;"a;b"\r\n'):
        content += (added := row.encode(encoding.removesuffix("-sig")))
        now = read(tmp_path, "été 24.csv", content, before=before).complete
        (piece,) = now.without([before.range] if before else [])
        (copy,) = fetch(tmp_path, [piece], tmp_path / ".in")
        assert (piece.rows, Path(copy).read_bytes()) == (1, header + added)
        before = now


def test_the_config_can_say_whether_there_is_a_header(tmp_path):
    assert count(tmp_path, "a.csv", b"cat,1\ndog,2\n", header=False) == 2
    assert count(tmp_path, "a.csv", b"2020,2021\n1,2\n", header=True) == 1


@pytest.mark.parametrize(
    ("name", "content", "after"),
    [
        ("a.csv", b"a,b\n1,2\n3,4\n", {0.5: 0, 2: 2}),
        ("a.csv", b"a,b\n1,2\n3,4", {2: 0, 11: 2}),
        ("a.csv", b"a,b\n1,2\n3", {2: 0, 11: 1, 601: 2}),
        ("a.csv", b'a,b\n1,2\n3,"x\n', {2: 0, 11: 1, 1e6: 1}),
        ("a.csv", b"a,b\n1,0.25\n2,0.75\n3,1.25\n4,0.", {11: 3, 601: 4}),
        ("a.csv", b"a,b\n", {1e6: 0}),
        ("a.csv", b"Sales\r\nby week\r\na;b\r\n", {1e6: 0}),
        ("a.csv", b"a,b", {1e6: 0}),
        ("a.jsonl", b'{"a": 1}\n\n{"a": 2}', {2: 2}),
        ("a.jsonl", b'{"a": 1}\n{"a": 2', {11: 1, 1e6: 1}),
        ("a.csv.gz", packed(b"a,b\n1,2\n3,4"), {0.5: 0, 2: 2}),
        ("a.csv.gz", packed(b"a,b\n1,2\n3,4")[:-6], {1e6: 0}),
        ("a.csv", "a,b\n1,2\n3,4\n".encode("utf-16"), {0.5: 0, 2: 2}),
        ("a.tsv", '\ufeffa\tb\r\n1\t"\u0a0d\n\u2222"\r\n3\t4'.encode("utf-16-be"), {11: 2}),
        ("a.csv.gz", packed("a,b\r\n1,2\r\n3,4\r\n".encode("utf-16")), {2: 2}),
        ("a.csv", b"PK\x03\x04\0\0\n\n\n", {2: 1}),
        ("a.csv.zst", zstd.compress(b"a,b\n1,2\n3,4\n"), {2: 2}),
        ("a.csv.zst", zstd.compress(b"a,b\n1,2\n3,4\n")[:-3], {2: 0}),
        ("a.log-20270102.bz2", bz2.compress(b"one\ntwo\n"), {2: 2}),
        ("part-0.json", b'{"a": 1}\n{"a": 2}\n', {2: 2}),
        ("a.json", b'{\n"a": 1\n}\n', {2: 1}),
        ("a.png", b"pixels", {0.5: 0, 2: 1}),
        ("a.png", b"", {1e6: 0}),
    ],
)
def test_rows_count_once_the_file_has_stood_still_long_enough(tmp_path, name, content, after):
    assert {still_s: count(tmp_path, name, content, still_s=still_s) for still_s in after} == after


def test_a_rename_or_a_restored_time_shows_that_the_last_line_is_whole(tmp_path):
    assert count(tmp_path, "a.csv", b"a,b\n1,2", event="renamed") == 1
    os.utime(tmp_path / "a.csv", (5, 5))
    assert count(tmp_path, "a.csv") == 1


def test_a_growing_file_that_stops_in_its_last_cell_is_waited_for(tmp_path):
    before = read(tmp_path, "a.csv", b"a,b\n1,2\n").complete
    for _ in range(2):
        before = read(tmp_path, "a.csv", b"a,b\n1,2\n3,4\n5,6", still_s=100, before=before).complete
        assert before.rows == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who has a file open")
@pytest.mark.parametrize(("name", "later"), [("a.bin", 0), ("a.csv", 1)])
def test_an_open_file_gives_at_most_its_complete_rows(tmp_path, name, later):
    with open(tmp_path / name, "wb", buffering=0) as file:
        file.write(b"a,b\n1,2\n3,4")
        assert (count(tmp_path, name, still_s=5), count(tmp_path, name, still_s=1e6)) == (0, later)


@pytest.mark.parametrize(("event", "needs_s"), [(None, 30), ("closed", 1), ("renamed", 1), ("written", 600)])
def test_notifications_stand_in_where_writers_cannot_be_seen(tmp_path, monkeypatch, event, needs_s):
    monkeypatch.setattr(reader, "has_writer", lambda descriptor: None)
    assert [count(tmp_path, "a.bin", b"x", still_s=needs_s + more, event=event) for more in (-0.1, 0.1)] == [0, 1]


def test_parquet_counts_its_rows_once_it_has_its_footer(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"a": range(7)}), tmp_path / "a.snappy.parquet")
    assert count(tmp_path, "a.snappy.parquet") == 7
    cut = read(tmp_path, "b.parquet", (tmp_path / "a.snappy.parquet").read_bytes()[:-9], still_s=1e6)
    assert (cut.complete, cut.is_stuck, cut.again_s) == (None, True, math.inf) and "its end is missing" in cut.why


def test_parquet_is_counted_when_packed_and_by_its_row_groups(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"a": range(6)}), whole := io.BytesIO())
    assert count(tmp_path, "a.parquet.gz", packed(whole.getvalue())) == 6
    assert count(tmp_path, "codec.parquet.gz", whole.getvalue()) == 6
    # In the footer, the file's count of rows stands right before its list of one row group.
    at = whole.getvalue().index(b"\x16\x0c\x19\x1c\x19")
    lying = whole.getvalue()[: at + 1] + b"\0" + whole.getvalue()[at + 2 :]
    assert parquet.read_metadata(io.BytesIO(lying)).num_rows == 0
    assert count(tmp_path, "b.parquet", lying) == 6


def test_an_endless_row_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 1000)
    with pytest.raises(TaclError, match="is a quote left open"):
        read(tmp_path, "a.csv", b'a,b\n1,"' + b"x\n" * 1000)


def test_labels_stay_beside_their_images(tmp_path):
    (data := tmp_path / "data").mkdir()
    pieces = [read(data, "a.png", b"pixels").complete, read(data, "labels.csv", b"file,is\na.png,cat\n").complete]
    image, labels = map(Path, fetch(data, pieces, tmp_path / "in"))
    assert (labels.parent / "a.png").read_bytes() == image.read_bytes() == b"pixels"
    assert fetch(data, pieces[:1], tmp_path / "in") == [str(data / "a.png")]
    (data / "a.png").write_bytes(b"others")
    with pytest.raises(TaclError, match="was changed or deleted"):
        fetch(data, pieces, tmp_path / "in")
    with pytest.raises(TaclError, match="leads out"):
        fetch(data, [replace(pieces[1], path="../x.csv")], tmp_path / "in")


@given(
    cells=st.lists(st.tuples(*[st.text('ab ,;"\r\né', max_size=5).map("x".__add__)] * 2), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    data=st.data(),
)
def test_a_table_cut_anywhere_gives_each_row_whole_and_once(tmp_path_factory, cells, delimiter, ending, data):
    folder, text = tmp_path_factory.mktemp("cut"), io.StringIO(newline="")
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=csv.QUOTE_ALL)
    writer.writerows([("one", "two"), *cells])
    content, before, got = text.getvalue().encode(), None, []
    for cut in (*sorted(data.draw(st.sets(st.integers(1, len(content)), max_size=4))), len(content)):
        now = read(folder, "a.csv", content[:cut], before=before).complete
        for piece in now.without([before.range] if before else []) if now else ():
            (copy,) = fetch(folder, [piece], folder / ".in")
            with open(copy, newline="", encoding="utf-8") as file:
                names, *found = map(tuple, csv.reader(file, delimiter=delimiter))
            assert (names, len(found)) == (("one", "two"), piece.rows)
            got += found
        before = now or before
    assert got == cells


spans = st.tuples(st.integers(0, 12), st.integers(1, 6)).map(lambda s: RowRange(s[0] * 5, sum(s) * 5, s[0], sum(s)))


@given(spans, st.lists(spans, max_size=5))
def test_ranges_subtract_and_join_as_sets_of_rows_do(whole, taken):
    def numbers(ranges):
        return [row for each in ranges for row in range(each.rows_before, each.rows_through)]

    left = list(Piece("a", *whole, 0, 0, "", "", "", 0.0).without(taken))
    assert numbers(left) == sorted(set(numbers([whole])) - set(numbers(taken)))
    assert all((each.start, each.end) == (each.rows_before * 5, each.rows_through * 5) for each in left)
    assert numbers(joined(taken)) == sorted(set(numbers(taken)))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"day,sales\n2027-01-01,5\n2027-01-02,6\nTotal,99\n", 2),
        (b'shop;units;sales\r\na;1;1.000,5\r\nb;2;2,5\r\n"Grand Total:";;1.003,0\r\n;;\r\n', 2),
        (b"id,shop,sales\n1,a,5\n2,b,6\n,SUM,11", 2),
        (b"shop,sales\n" + b"a,1\n" * 20_000 + b"Total,20000\n", 20_000),
        (b"company,price\nShell,30\nBP,5\nTotal,55\n", 3),
        (b"id,word\n1,a\nTotal,b\n", 2),
    ],
    ids=["dates", "decimal-commas", "unended", "long", "a-company", "words"],
)
def test_a_last_row_of_totals_is_no_data(tmp_path, content, expected):
    assert count(tmp_path, "a.csv", content) == expected


@pytest.mark.parametrize(
    "content",
    [
        b"shop,price\na,unknown\nb,4\nc,5\n",
        b"mass,price\nNA,NA\n3,4\n5,6\n",
        b",shop,price\nx,a,unknown\ny,b,4\nz,c,5\n",
        b"text\nhello\n42\n43\n",
        b"a,b\nx,y\n1,z\nw,2\n",
    ],
)
def test_a_first_row_without_numbers_is_no_row_of_units(tmp_path, content):
    assert count(tmp_path, "a.csv", content) == 3


def test_json_lines_may_have_nan_as_python_writes_it():
    layout = rows.Layout("json")
    assert layout.judge_last(line := b'{"at": 1800000000, "x": NaN}') == "whole"
    assert layout.times_s([line], "at") == [1_800_000_000]
    with pytest.raises(TaclError, match="starts '# a note'"):
        layout.times_s([b"# a note"], "at")


@given(st.binary(min_size=1, max_size=100))
def test_a_blob_gives_the_same_piece_by_either_way_of_reading(tmp_path_factory, content):
    slow = read(folder := tmp_path_factory.mktemp("blob"), "a.png", content, still_s=60).complete
    tree = Tree(str(folder))
    blob_reader, stat = FileReader(tree, SourceConfig(data=str(folder))), tree.stat("a.png")
    assert (blob_reader.read_blob("a.png", stat, 60), blob_reader.read_blob("a.png", stat, 0)) == (slow, None)
