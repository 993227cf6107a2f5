import pytest

from tacl.sources import source as sources
from tacl.sources.source import Source, fingerprint

DATA = ["a.csv", "_DSC1.JPG", "x/b.csv", "x/y/c.csv", "x/y/d.png", "2024-01/e.csv", "set [1]/f.csv"]
DATA += ["x/room.temp.jsonl", "x/events.csv.20240101"]
OTHERS = [".a.csv.Xr3k9Q", "a.csv.tmp", "a.csv~", "~$a.xlsx", "b.part", "x/_SUCCESS", "x/_temporary/0/p.csv"]
OTHERS += [".git/HEAD", "Thumbs.db", "a.csv.crdownload", "a.csv.6EF2a3Bc", "tmpk3j_x9ab", "a.tmp.csv", "store/m/x"]


@pytest.mark.parametrize(
    ("place", "found"),
    [
        ("", DATA),
        ("x/b.csv", ["x/b.csv"]),
        ("*.csv", ["a.csv"]),
        ("x/**/*.csv", ["x/b.csv", "x/y/c.csv"]),
        ("*/y/*.png", ["x/y/d.png"]),
        ("2024-*", ["2024-01/e.csv"]),
        ("set [1]", ["set [1]/f.csv"]),
        ("set [1]/f.csv", ["set [1]/f.csv"]),
        ("set [1]/*.csv", ["set [1]/f.csv"]),
        ("b.part", ["b.part"]),
        ("missing", []),
    ],
)
def test_a_place_names_its_data_files_and_no_others(tmp_path, place, found):
    for name in DATA + OTHERS:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    source = Source(str(tmp_path / place), store=str(tmp_path / "store"))
    urls = [source.url(path) for path, _ in source.scan(on_error=print)]
    assert sorted(urls) == sorted(str(tmp_path / name) for name in found)


def test_the_fingerprint_of_a_large_file_covers_both_its_ends_and_nothing_after(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "FINGERPRINT_BYTES", 80)

    def of(content):
        (tmp_path / "a").write_bytes(content)
        with open(tmp_path / "a", "rb") as file:
            return fingerprint(file, 1000)

    assert of(b"a" * 1000) == of(b"a" * 1000 + b"b")
    assert len({of(b"a" * 1000), of(b"b" + b"a" * 999), of(b"a" * 999 + b"b")}) == 3
