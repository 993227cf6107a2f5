import os
import subprocess
import sys
from pathlib import Path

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
        ("*.temp", ["sensor.temp"]),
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


def test_the_watcher_works_on_sqlite_3_34(tmp_path):
    """RHEL 9 has it. .ci/install puts it in /opt."""
    library = Path(os.environ.get("TACL_TEST_OLD_SQLITE", "/opt/old-sqlite"), "lib/libsqlite3.so.0")
    if not library.exists():
        pytest.skip("SQLite 3.34 is not installed")
    # A Python that was built for a newer one names functions that tacl never calls.
    script = "import os, sys; sys.setdlopenflags(os.RTLD_LAZY); import sqlite3, pytest;"
    script += "assert sqlite3.sqlite_version < '3.35'; sys.exit(pytest.main(sys.argv[1:]))"
    tests = ["-k", "goes_unlearnt or overwritten_export", "--basetemp", tmp_path / "inner"]
    tests += [Path(__file__).with_name(name) for name in ("test_once.py", "test_whole.py")]
    done = subprocess.run(
        [sys.executable, "-c", script, *tests], env=os.environ | {"LD_PRELOAD": str(library)}, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
