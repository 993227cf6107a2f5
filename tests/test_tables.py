import csv
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Meta, Struct

from tacl import tables
from tacl.errors import TaclError


class Part(Struct, kw_only=True):
    name: str
    count: Annotated[int, Meta(ge=0)]
    weight_kg: float = 1.0


def read(folder, content):
    path = folder / "pièces détachées.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [part for _, part in tables.read_table(path).records(Part)]


CLEAN = "name,count,weight_kg\nécrou,1200,0.25\nvis,3,1.125\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        "Parts; as of May, 2024\n\n" + CLEAN,
        "sep=;\nname;count;weight_kg\nécrou;1.200;0,25\nvis;3;1,125",
        'Weight (kg),NAME,Note,Count\n2.5E-1,écrou,"two\nlines; or, more","1,200"\n1.125,vis,,3.0',
        'name,count,weight_kg\nécrou,1 200,"0,25"\nname,count,weight_kg\nvis,3,"1,125"',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [
        Part(name="écrou", count=1200, weight_kg=0.25),
        Part(name="vis", count=3, weight_kg=1.125),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (b"PK\x03\x04\x00\x00\x81\x00\x00", "not a text table"),
        ("name,size\na,1", 'line 1: no column "count"'),
        ("name,count,wieght_kg\na,1,2", 'unknown column "wieght_kg"; did you mean "weight_kg"'),
        ("name,count,Count\na,1,2", 'two columns "count"'),
        ('name,count\n"a\nb",1\n\nc,many', "line 5: count: 'many' is not a number"),
        ("name,count\na,1.5", "line 2: count: expected a whole number, not 1.5"),
        ("name,count\na,-1", "count: expected a whole number >= 0, not -1"),
        ("name,count\na,", "count: the cell is empty"),
        ("name,count,weight_kg\na,1,nan", "'nan' is not a number"),
        ("name,count,weight_kg\na,1,1e999", "'1e999' is not a number"),
        ("name,count,weight_kg\na,1,0,25", "4 values under 3 columns"),
        ('name,count\na,"1,200"', "may mean 1.2 or 1200"),
        ("name;count\na;1.200", "may mean 1.2 or 1200"),
        ("name;count;weight_kg\na;1;0,5\nb;1;0.5\nc;1;1,200", "line 4: weight_kg: '1,200' may mean"),
        ('name,count,note\na,1,"open\nb,2,\nc,3,\n', "line 2: .*quote"),
    ],
)
def test_a_bad_table_gets_a_message_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(TaclError, match=message):
        read(tmp_path, content)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(tables.MAX_FILE_BYTES + 1)
    with pytest.raises(TaclError, match="over the limit"):
        tables.read_table(tmp_path / "huge.csv")


NAMES = st.text('ab é中,;"\n|', min_size=1).map(str.strip).filter(bool)
PARTS = st.builds(Part, name=NAMES, count=st.integers(0, 10**9), weight_kg=st.floats(-1e9, 1e9))


@settings(derandomize=True, deadline=None)
@given(parts=st.lists(PARTS, min_size=1, max_size=6), delimiter=st.sampled_from(",;\t"))
def test_what_a_spreadsheet_writes_comes_back(tmp_path_factory, parts, delimiter):
    path = tmp_path_factory.getbasetemp() / "parts.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(["name", "count", "weight_kg"])
        mark = "," if delimiter == ";" else "."
        writer.writerows([part.name, part.count, str(part.weight_kg).replace(".", mark)] for part in parts)
    assert [part for _, part in tables.read_table(path).records(Part)] == parts
