"""What users do to a running `tacl up`, and how pipelines ask it for updates."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from support import eventually
from tacl.client import Client
from tacl_ops import cli

HEAD = f'scheduler.listen = ""\nworker = {{ gpus = [], name = "w{os.getpid()}" }}\n'


def test_keys_and_a_deleted_home(project, redis_program):
    (project.folder / "data").mkdir()
    model = 'data = "data"\ntrain_on = "new"\ntrigger.rows = 100\nretries = 0\ncommand = \'cp good "$TACL_OUT"\''
    (project.folder / "tacl.toml").write_text(f"{HEAD}[models.m]\n{model}")
    project.add("a")
    up = project.up()

    def submit(*words):
        done = project.tacl("submit", "m", "--wait", *words)
        return done.returncode, done.stdout.partition("\n")[2] + done.stderr

    assert submit("--key", "run-42")[0] == 1
    (project.folder / "good").write_text("weights")
    published = submit("--key", "run-42")
    assert published[0] == 0 and "version 1" in published[1] and submit("--key", "run-42") == published
    code, said = submit("--key", "run-42", "--params", '{"rate": 1}')
    assert code == 1 and "with other params" in said
    code, said = submit("--key", "run-43")
    assert code == 0 and "nothing to do" in said

    shutil.rmtree(project.folder / ".tacl")
    eventually(lambda: project.tacl("status").returncode == 0)
    project.add("b")
    assert "version 2" in submit()[1]
    assert "already running" in project.tacl("up").stderr
    up.terminate()
    assert up.wait(120) == 0


FILLS_THE_DISK = """
mount -t tmpfs -o size=8m none disk && cd disk && cp ../tacl.toml . && touch ../fill
trap 'kill $up; wait $up; cat log >&2' EXIT
tacl up > log 2>&1 & up=$!
until grep -q "tacl is up" log; do sleep 0.2; done
tacl submit m > /dev/null
until [ -e ../full ]; do sleep 0.2; done
# Redis ends at the first write that needs another page of its append-only file.
while timeout 5 tacl submit other --params "{\\"a\\": \\"$(printf %09000d 0)\\"}" > /dev/null; do :; done
sleep 3; rm ../fill
until tacl submit other --wait --json; do kill -0 $up || exit 1; sleep 0.5; done
"""


def test_a_trainer_that_fills_the_disk_does_not_end_tacl(project, redis_program):
    isolated = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    fills = 'cat /dev/zero > "$TACL_OUT/a" || touch ../full; while [ -e ../fill ]; do sleep 0.1; done; exit 1'
    models = f"models.m = {{ retries = 0, command = '{fills}' }}\nmodels.other.command = 'echo > \"$TACL_OUT/a\"'"
    (project.folder / "tacl.toml").write_text(HEAD + models)
    (project.folder / "disk").mkdir()
    command = ["timeout", "250", *isolated, "bash", "-c", FILLS_THE_DISK]
    done = subprocess.run(command, cwd=project.folder, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout)["status"] == "published", done.stderr


def test_help_shows_no_value_for_a_flag():
    for words in ([], *([name] for own in cli.COMMANDS.values() for names in own.values() for name in names)):
        shown = CliRunner().invoke(cli.build(), [*words, "--help"])
        assert shown.exit_code == 0 and "--help" in shown.stdout and "<bool>" not in shown.stdout


def test_a_daemon_looks_for_cycles_as_often_as_python_usually_does():
    script = "import gc; from tacl_ops.cli.signals import until_signalled as u; gc.set_threshold(200_000); u()"
    said = subprocess.check_output([sys.executable, "-c", f"{script}; print(gc.get_threshold()[0])"])
    assert int(said) <= 2000


def test_each_trouble_shows_in_status_and_stops_only_its_own_model(project, redis_program):
    folder, model = project.folder, "models.{}.command = 'date > \"$TACL_OUT/model\"'\n"
    (folder / "tacl.toml").write_text(f'include = ["team.toml"]\n{HEAD}{model.format("a")}{model.format("b")}')
    (folder / "team.toml").write_text(model.format("theirs"))
    up = project.up()
    with Client(folder / "tacl.toml") as client:

        def learn(name):
            return client.wait(client.submit(name), 200).version

        def troubles(name):
            return " ".join(client.status().problems + [each.detail for each in client.status().models[name].troubles])

        assert [learn(name) for name in ("a", "a", "b", "theirs")] == [1, 2, 1, 1]
        client.pause("theirs")
        waiting = client.submit("theirs")
        up.terminate()
        up.wait(120)
        (folder / "team.toml").write_text("[models")
        (folder / "models/b").rename(folder / "away")
        (folder / "models/a/current/model").write_text("?" * len((folder / "models/a/current/model").read_text()))
        project.up()
        stopped = client.submit("b")
        eventually(
            lambda: "team.toml" in troubles("a") and "has changed" in troubles("a") and "resync" in troubles("b")
        )
        assert project.tacl("status", "--check").returncode != 0
        checks = json.loads(project.tacl("doctor", "--json").stdout)
        assert [check["subject"] for check in checks if check["result"] == "failed"] == ["config", "a", "b"]
        assert project.tacl("rollback", "a").returncode == 0 and not (folder / "models/b").exists()
        (folder / "away").rename(folder / "models/b")
        (folder / "team.toml").write_text(model.format("theirs"))
        client.resume("theirs")
        assert [learn("a"), client.wait(stopped, 200).version, client.wait(waiting, 200).version] == [3, 2, 2]
        eventually(lambda: not troubles("a") and not troubles("b"))
