"""The commands that keep printing, against `tacl up` and a real trainer."""

import json
import signal
import subprocess

from project import TACL

TRAINER = """echo one; until [ -e go ]; do sleep 0.05; done; printf 'twö'; echo done > "$TACL_OUT/model"\n"""


def test_logs_and_status_follow_a_running_update(project, redis_program):
    (project.folder / "train.sh").write_text(TRAINER)
    (project.folder / "tacl.toml").write_text('[scheduler]\nlisten = ""\n[models.m]\ncommand = "sh train.sh"')
    project.up()
    request = project.tacl("submit", "m").stdout.strip()
    options = {"cwd": project.folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with (
        subprocess.Popen([*TACL, "logs", "m", request[:6], "-f"], **options) as logs,
        subprocess.Popen([*TACL, "status", "--watch", "--json"], **options) as status,
    ):
        try:
            assert logs.stdout.readline() == "one\n"
            (project.folder / "go").touch()
            assert (logs.stdout.read(), logs.wait()) == ("twö", 0)
            next(line for line in status.stdout if json.loads(line)["models"]["m"]["condition"] == "fresh")
            status.send_signal(signal.SIGINT)
            assert (status.wait(), status.stderr.read().strip()) == (130, "")
        finally:
            logs.kill()
            status.kill()
    assert json.loads(project.tacl("logs", "m", "--json").stdout)["text"] == "one\ntwö"
