"""A real scheduler and worker make versions, which are then shown, reproduced and replaced."""

import json
import subprocess
import sys

import pytest

from daemons import running
from learning import table
from operate.test_page import get
from support import eventually
from tacl import config
from tacl.actions import provenance
from tacl.client import Client
from tacl_daemon import scheduler
from tacl_workers import agent

SECRET = "made-up-4711"
TRAINER = """
import json, os, pathlib
from steps import step

env = os.environ
rate = json.load(open(env["TACL_PARAMS"]))["rate"]
text = pathlib.Path(env["TACL_BASE"], "model").read_text() if env["TACL_BASE"] else ""
for line in ("start", "epoch 1", "epoch 2"):
    with open(env["TACL_REPORTS"], "w") as reports:
        print(line, file=reports)
    with open(env["TACL_ANSWERS"]) as answers:
        answers.readline()
for path in open(env["TACL_DATA"]).read().splitlines():
    text += step(open(path).read(), rate)
pathlib.Path(env["TACL_OUT"], "model").write_text(text)
pathlib.Path("written-by-the-trainer.py").write_text(f"# {env['TACL_UPDATE_ID']}")
"""
STEPS = "def step(rows, rate):\n    return ''.join(f'{row[:2]}*{rate} ' for row in rows.split()[1:])\n"
CONFIG = """
redis = "{redis}"
scheduler.listen = "127.0.0.1:0"
[models.m]
command = ["{python}", "-S", "train.py", "--api-key", "{secret}"]
params = {{ rate = {rate}, token = "{secret}", note = "<img src=x>" }}
data = "data"
train_on = "new"
settle = "0s"
epochs = 2
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "steps.py").write_text(STEPS)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Train"]):
        subprocess.run([*git, *words], cwd=tmp_path, check=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_version_is_shown_and_reproduced_after_its_params_and_data_have_changed(folder, real_redis, tacl):
    def configure(rate):
        text = CONFIG.format(redis=real_redis.url, python=sys.executable, secret=SECRET, rate=rate)
        (folder / "tacl.toml").write_text(text)

    def train(*words):
        code, said, errors = tacl("submit", "m", "--wait", "--timeout", "90s", *words)
        assert code == 0, said + errors
        return (folder / "models/m/current/model").read_text()

    def outdated():
        return [each.detail for each in client.status().models["m"].troubles if each.condition == "outdated"]

    def stored():
        return {file: file.read_bytes() for file in (folder / "models").rglob("*") if file.is_file()}

    configure(1)
    settings, client = config.load(), Client()
    with running(lambda stop: scheduler.run(settings, stop)), running(lambda stop: agent.run(settings, stop)):
        (folder / "data/a.csv").write_text(table("a1"))
        train()
        (folder / "data/b.csv").write_text(table("b1", "b2"))
        assert train("--params", '{"rate": 2}') == "a1*1 b1*2 b2*2 "
        assert not outdated()

        # Python keeps a module's bytecode if an edit leaves its size and the second of its last change as they were.
        (folder / "steps.py").write_text(STEPS.replace("*", "x") + "\n")
        assert "its code changed since v2" in eventually(outdated)[0]
        configure(3)
        eventually(lambda: "params" in outdated()[0])
        with (folder / "data/b.csv").open("a") as file:
            file.write("b3,1\n")
        (folder / "data/c.csv").write_text(table("c1"))
        assert train("--from-scratch") == "a1x3 b1x3 b2x3 b3x3 c1x3 "
        eventually(lambda: not outdated())

        code, said, _ = tacl("exclude", "m", "data/c.csv", "--reason", "a broken sensor", "--wait")
        assert code == 0 and "version 3 learnt it" in said and "version 4 published" in said
        assert "c1" not in (folder / "models/m/current/model").read_text()
        assert "a broken sensor" in tacl("exclude", "m")[1]

        url = client.status().page_url
        eventually(lambda: "version?name=m&amp;number=4" in get(url, "/model?name=m")[1])
        shown = get(url, "/version?name=m&number=4")[1]
        assert all(each in shown for each in ("rate = 3", "steps.py", "b.csv", "c.csv", "&lt;img", "an exclusion"))
        assert "--api-key" not in shown and SECRET not in shown
        assert {get(url, f"/version?name=m&number={number}")[0] for number in ("0", "5", "x")} == {404}
        assert provenance.show(settings, "m").recipe.command is None

    second = json.loads(tacl("show", "m", 2, "--json")[1])
    head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    recipe = second["recipe"]
    assert (recipe["commit"], recipe["uncommitted"], list(recipe["code"])) == (head, False, ["steps.py", "train.py"])
    assert (recipe["params"]["rate"], recipe["command"].split()[-3:]) == (2, ["train.py", "--api-key", "***"])
    assert [(each["path"], each["last_row"], each["version"]) for each in second["files"]] == [
        ("b.csv", 2, 2),
        ("a.csv", 1, 1),
    ]
    said = tacl("show", "m", 3)[1]
    assert all(each in said for each in ("--from-scratch", "with uncommitted changes", "ran on", "now excluded"))

    before = stored()
    assert not any(SECRET.encode() in content for content in before.values())
    assert not any(SECRET.encode() in file.read_bytes() for file in real_redis.folder.rglob("*.aof"))
    assert tacl("reproduce", "m", 3)[0] == 0
    assert "steps.py has changed" in (errors := tacl("reproduce", "m", 2)[2]) and head[:12] in errors
    code, said, _ = tacl("reproduce", "m", 2, "--anyway", "--out", "again")
    assert (code, (folder / "again/model").read_text()) == (1, "a1*1 b1x2 b2x2 ") and "differs  model" in said
    (folder / "steps.py").write_text(STEPS)
    code, said, _ = tacl("reproduce", "m", 2)
    assert code == 0 and "byte for byte" in said
    (folder / "data/b.csv").write_text(table("b7"))
    assert "b.csv was changed or deleted" in tacl("reproduce", "m", 2)[2]
    assert stored() == before

    # Whoever can write the store cannot have a command run.
    record = folder / "models/m/records/0000000001.json"
    record.write_text(record.read_text().replace(f"{sys.executable} -S train.py", "touch ran"))
    assert "its command was 'touch ran" in tacl("reproduce", "m", 1)[2]
    assert tacl("reproduce", "m", 1, "--anyway")[0] == 0 and not (folder / "ran").exists()
