"""The deployment page's recipes for trainers, with the config taken from the page."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from manual import OPS, blocks, program
from support import eventually
from tacl.core.instructions import StopLeg
from worker_rig import is_dead, rigged

TEAM_TRAINER = """
import os, pathlib, importlib.util, framework, tacl
for _ in tacl.epochs(save=print, load=print):
    pass
assert importlib.util.find_spec("redis") is None, "the worker's packages show through"
pathlib.Path(os.environ["TACL_OUT"], "model").write_text(framework.VERSION)
"""

CONTAINED_TRAINER = """
import json, os, pathlib, time, tacl
seen = []
def save(folder): (folder / "seen").write_text(json.dumps(seen))
def load(folder): seen.extend(json.loads((folder / "seen").read_text()))
for epoch in tacl.epochs(save=save, load=load):
    print("training", flush=True)
    while os.path.exists("hold"):
        time.sleep(0.01)
    seen.append(epoch)
paths = pathlib.Path(os.environ["TACL_DATA"]).read_text().splitlines()
found = {
    "epochs": seen,
    "data": sorted(pathlib.Path(path).read_text("latin-1") for path in paths),
    "may_write": os.access(".", os.W_OK),
    "sees_config": os.path.exists("../tacl.toml"),
    "env": {name: os.environ.get(name) for name in ("SEED", "AWS_SECRET_ACCESS_KEY")},
}
pathlib.Path(os.environ["TACL_OUT"], "model").write_text(json.dumps(found))
"""


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def published(project, name):
    version = eventually(project.model(name).live)
    return (project.folder / "models" / name / version.folder / "model").read_text()


def test_two_teams_train_on_one_worker_with_packages_that_conflict(project, real_redis):
    main, models = blocks("trainers", "Teams with different environments", "toml")

    def add_team(name, version):
        folder = project.folder / "teams" / name
        venv.create(folder / ".venv", symlinks=True)
        write(next(folder.glob(".venv/lib/*/site-packages")) / "framework.py", f"VERSION = {version!r}")
        write(folder / "train.py", TEAM_TRAINER)
        write(folder / "data/rows.csv", "a,b\n1,2\n")
        write(folder / "models.toml", models.replace("vision", name))

    add_team("vision", "1.0")
    write(project.folder / "tacl.toml", f'redis = "{real_redis.url}"\nscheduler.listen = ""\n{main}')
    project.up("--workers", "1")
    assert published(project, "vision") == "1.0"
    add_team("speech", "2.0")
    assert published(project, "speech") == "2.0"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A root file system with a Python, its libraries, and nothing else."""
    root = tmp_path_factory.mktemp("image")
    trial = [program("bwrap"), "--overlay-src", root, "--tmp-overlay", "/", "--unshare-all", "--", "/absent"]
    if "execvp" not in (said := subprocess.run(trial, capture_output=True, text=True).stderr):
        pytest.skip(f"needs a bwrap that can make overlays here: {said}")
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    left_out = shutil.ignore_patterns("test", "site-packages", "__pycache__", "config-*", "idlelib", "ensurepip")
    shutil.copytree(library, root / library.relative_to("/"), ignore=left_out)
    linked = subprocess.run([program("ldd"), python, *library.glob("lib-dynload/*.so")], capture_output=True, text=True)
    for file in {python, *map(Path, re.findall(r"(/\S+) \(0x", linked.stdout))}:
        (copy := root / os.path.normpath(file)[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    (root / "bin").mkdir(exist_ok=True)
    (root / "bin/python3").symlink_to(python)
    return root


@pytest.fixture
def contained(project, image):
    (project.folder / "image").symlink_to(image)
    write(project.folder / "trainer/train.py", CONTAINED_TRAINER)
    (settings,) = blocks("trainers", "Trainers in containers", "toml")
    return settings.replace('"contain"', json.dumps(str(OPS / "containers/contain")))


def test_a_contained_trainer_gets_its_data_and_no_secret(project, contained, real_redis):
    write(project.folder / "data/labels.csv", "a,b\n1,2\n")
    write(project.folder / "data/pictures/one.png", "picture")
    for file in project.folder.glob("data/**/*.*"):
        os.utime(file, (0, 0))
    write(project.folder / "tacl.toml", f'redis = "{real_redis.url}"\nscheduler.listen = ""\n{contained}')
    with (project.folder / "tacl.toml").open("a") as file:
        file.write("trigger = { files = 2 }\n")
    project.up()
    assert json.loads(published(project, "contained")) == {
        "epochs": [0, 1, 2],
        "data": ["a,b\n1,2\n", "picture"],
        "may_write": False,
        "sees_config": False,
        "env": {"SEED": "7", "AWS_SECRET_ACCESS_KEY": None},
    }


def test_a_contained_trainer_can_be_moved_and_ended(project, contained, fake_redis_url, monkeypatch):
    command = json.loads(re.search("^command = (.*)", contained, re.MULTILINE)[1])
    with rigged(project.folder, fake_redis_url, monkeypatch) as rig:
        rig.start(workers=2, command=command, workdir="trainer")
        _, output = rig.train(3, pauses=(1,))
        assert json.loads((output / "model").read_text())["epochs"] == [0, 1, 2]

        (project.folder / "trainer/hold").touch()
        leg = rig.leg(3, update="held")
        eventually(lambda: any(log.read_text() for log in project.folder.glob(".tacl/workers/*/legs/*/log")))
        family = [each for each in psutil.Process().children(recursive=True) if "train.py" in each.cmdline()]
        assert "python3" in [each.cmdline()[0] for each in family]
        rig.send(StopLeg(leg.attempt))
        assert rig.end(leg).result == "interrupted"
        assert all(is_dead(each.pid) for each in family)
