"""Format 1 of the store knew packed, large and miscounted files in other ways. None of them is learnt again."""

import gzip
import io
import os

import pytest

from learning import table
from tacl.sources.files.content import digest, sample
from tacl.sources.pieces import Piece
from tacl.store.records import Held, Version

LARGE = table(*(f"{number:0100}" for number in range(50_000))).encode()
# Each file, with its header's length and its rows as they were counted.
FILES = {
    "a.csv.gz": (gzip.compress(table("a", "b").encode()), None, 2),
    "wide.csv": (table("c", "d").encode("utf-16"), None, 2),
    "part-0.json": (b'{"a": 1}\n{"a": 2}\n', None, 1),
    "events.log-20270102": (b"one\ntwo\n", None, 1),
    "no-header.csv": (b"alice,1\nbob,2\n", 8, 1),
    "large.csv": (LARGE, 11, 50_000),
    "large.bin": (LARGE[::-1], None, 1),
}


def piece(name, data, header, rows):
    mark = sample(io.BytesIO(data), len(data))
    lead = mark if header is None else digest(data[:header], data[header:].partition(b"\n")[0])
    return Piece(name, header or 0, len(data), 0, rows, header, len(data), mark, lead, "another stamp", 5.0)


def with_a_version(own, files):
    for name, (data, _, _) in files.items():
        own.write(name, data)
    data = own.store.write_pieces("data/1.jsonl", (piece(name, *files[name]) for name in sorted(files)))
    own.store.files.put("outputs/u/a/rows", [b"old"])
    own.store.commit(None, Version(version=1, folder="outputs/u/a", update="u", parent=None, data=data))
    own.restart()


@pytest.mark.parametrize("train_on", ["new", "all"])
@pytest.mark.parametrize("renamed", [False, True])
def test_nothing_is_learnt_again(project, train_on, renamed):
    with_a_version(own := project(train_on=train_on), FILES)
    for name in FILES if renamed else ():
        os.rename(own.data / name, own.data / f"part-{name}")
    assert (own.look() + own.look(), own.view().alerts) == ([], ())
    own.append("part-" * renamed + "large.csv", "more")
    assert [request.samples for request in own.look()] == [1]


def test_an_export_that_was_held_from_a_model_that_trains_on_all_is_current_data(project):
    with_a_version(own := project(train_on="all"), {"a.csv": (table("a").encode(), 11, 1)})
    own.write("export.csv", export := table("x", "y").encode())
    data = own.store.write_pieces("data/2.jsonl", [piece("export.csv", export, 11, 2)])
    own.ledger().commit(Held(reason="rewritten", data=data))
    assert own.learn() == ["a", "x", "y"]
