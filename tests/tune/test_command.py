"""`tacl tune` as a user runs it: real processes and a real redis-server."""

import json
import signal

import pytest

from support import eventually

pytestmark = pytest.mark.usefixtures("redis_program")

CONFIG = """
[scheduler]
lease = "2s"
listen = ""

[models.m]
data = "data"
command = "python -S train.py"
train_on = "all"
within = "5m"
settle = 0
params = { size = 1, kept = "yes" }

[models.m.tune]
maximize = "accuracy"
space = { size = { low = 1, high = 4 }, kind = ["a", "b"] }
"""
# A trial waits while a file "hold" is there.
TRAINER = """
import json, os, pathlib, time
params = json.load(open(os.environ["TACL_PARAMS"]))
rows = sum(len(open(name.strip()).readlines()) - 1 for name in open(os.environ["TACL_DATA"]))
if os.environ["TACL_UPDATE_ID"].startswith("trial~"):
    pathlib.Path("started").touch()
    while os.path.exists("hold"):
        time.sleep(0.02)
    print(json.dumps([params["size"], params.get("kind", ""), params["kept"], rows]), file=open("trials", "a"))
assert params["size"] != 4, "too large"
accuracy = params["size"] + (params.get("kind") == "b") / 2
pathlib.Path(os.environ["TACL_OUT"], "model").write_text("weights")
pathlib.Path(os.environ["TACL_OUT"], "metrics.json").write_text(json.dumps({"accuracy": accuracy}))
"""


def tune(project, *words):
    done = project.tacl("tune", "m", "--json", *words)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def hold(project):
    (project.folder / "hold").touch()
    (project.folder / "started").unlink(missing_ok=True)


def test_a_search_survives_kills_and_leaves_the_model_alone(project):
    folder, store = project.folder, project.model("m")
    (folder / "data").mkdir()
    (folder / "tacl.toml").write_text(CONFIG)
    (folder / "train.py").write_text(TRAINER)
    assert "tacl is not running" in project.tacl("tune", "m").stderr
    up = project.up()
    assert "could not start: there is no data" in project.tacl("tune", "m").stderr
    project.add("a")
    eventually(store.live)
    assert len([each for each in tune(project, "--trials", "3")["trials"] if each["status"] != "cancelled"]) == 3

    project.add("b")
    eventually(lambda: store.live().version == 2)
    hold(project)
    search = project.start("tune", "m")
    eventually((folder / "started").exists)
    assert "running already" in project.tacl("tune", "m").stderr
    next(child for child in up.children() if child.name().endswith("-server")).kill()
    (folder / "hold").unlink()
    eventually(lambda: "[5/50]" in project.output, 200)
    hold(project)
    search.send_signal(signal.SIGKILL)
    next(child for child in up.children() if "scheduler" in child.cmdline()).kill()
    (folder / "hold").unlink()
    found = tune(project)
    assert found["best"] == {"size": 3, "kind": "b"} and found["baseline"]["metric"] == 1
    assert ["too large" in each["reason"] for each in found["trials"] if each["status"] == "failed"] == [True, True]
    recipes = [[1, "", "yes", 1]] + [[size, kind, "yes", 1] for size in (1, 2, 3, 4) for kind in "ab"]
    assert sorted(map(json.loads, (folder / "trials").read_text().splitlines())) == recipes
    assert 'params = { size = 3, kept = "yes", kind = "b" }' in project.tacl("tune", "m").stdout

    own = project.status()["models"]["m"]["requests"]
    assert (own["tally"]["outcomes"], own["error"], store.live().version) == ({"published": 2}, "", 2)
    assert not store.logs()[0].update.startswith("trial~")

    (folder / "tacl.toml").write_text(CONFIG.replace('"yes"', '"no"'))
    assert "params or epochs" in project.tacl("tune", "m").stderr
    hold(project)
    assert [each["status"] for each in tune(project, "--fresh", "--time", "1s")["trials"]] == ["cancelled"]
    (folder / "hold").unlink()
    tune(project, "--trials", "1")
    assert [each["status"] for each in tune(project, "--kwh", "1e-12")["trials"]] == ["cancelled", "finished"]
