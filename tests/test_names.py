"""A class's name is unique in the source, and the architecture page names only files that exist."""

import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = "tacl", "daemon/tacl_daemon", "workers/tacl_workers", "ops/tacl_ops"


def test_no_class_name_is_defined_twice():
    files = defaultdict(list)
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for name in re.findall(r"^ *class (\w+)[(:]", path.read_text(encoding="utf-8"), re.MULTILINE):
            files[name].append(str(path.relative_to(ROOT)))
    assert files["State"] == ["tacl/machine/state.py"]
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_the_paths_on_the_architecture_page_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`((?:tacl|daemon|workers|ops|tests)/[\w./]*)`", page)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    modules = re.findall(r"^\| (`.*?`) \|", page.partition("| Module in `tacl/planner/`")[2], re.MULTILINE)
    planner = {path.stem for path in (ROOT / "tacl/planner").iterdir()}
    assert modules and set(re.findall(r"\w+", " ".join(modules))) <= planner
