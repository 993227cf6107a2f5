import pytest

from tacl.sources.files.tree import Tree, Visitor

DATA = ["a.csv", "_DSC1.JPG", "x/b.csv", "x/y/c.csv", "x/y/d.png", "2024-01/e.csv", "set [1]/f.csv"]
DATA += ["x/room.temp.jsonl", "x/events.csv.20240101", "tmp_sensor1/a.csv", "report.sales.2024a001"]
OTHERS = [".a.csv.Xr3k9Q", "a.csv.tmp", "a.csv~", "~$a.xlsx", "b.part", "x/_SUCCESS", "x/_temporary/0/p.csv"]
OTHERS += [".git/HEAD", "Thumbs.db", "a.csv.crdownload", "a.csv.6EF2a3Bc", "tmpk3j_x9ab", "a.tmp.csv", "store/m/x"]
OTHERS += ["a.csv.dvc", "a.csv-luigi-tmp-0123456789", "sensor.temp", "README.md", "tacl.toml"]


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
    source = Tree(str(tmp_path / place), store=str(tmp_path / "store"))
    urls = [source.url(path) for path, _ in source.scan("", Visitor())]
    assert sorted(urls) == sorted(str(tmp_path / name) for name in found)
