"""A worker whose time runs out, as in a Slurm job."""

import os
import subprocess
import sys
import time
from datetime import datetime

import pytest

from manual import OPS
from support import eventually
from tacl.core.domain import Checkpoint, Energy, Leg
from tacl.core.events import WorkerJoined, WorkerLeft
from tacl.errors import TaclError
from tacl_ops.cli.worker import seconds_until
from tacl_workers import agent
from tacl_workers.leg import machine
from worker_rig import HOOKED, python, rigged

NOW_S = datetime(2030, 1, 31, 14).timestamp()


@pytest.mark.parametrize("text", ["4h", "14400", "2030-01-31T18:00:00", "2030-01-31 18:00", f"{NOW_S + 14400:.0f}"])
def test_the_end_is_a_duration_or_a_time(text):
    assert seconds_until(text, NOW_S) == 4 * 3600


@pytest.mark.parametrize("text", ["", "NONE", "4:00:00", "-1h", "nan"])
def test_anything_else_is_refused(text):
    with pytest.raises(TaclError, match="is not a duration"):
        seconds_until(text, NOW_S)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--until", "10s"], "leaves no time"),
        (["--until", "2001-01-01"], "leaves no time"),
        (["--name", "../a"], "cannot be a name"),
    ],
)
def test_a_worker_that_cannot_serve_says_why(words, said, project, fake_redis_url):
    (project.folder / "tacl.toml").write_text(f'redis = "{fake_redis_url}"')
    done = project.tacl("worker", *words)
    assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr


def test_a_trainer_is_paused_after_the_last_epoch_that_fits():
    state = machine.LegState(until_s=2000.0)
    machine.apply(
        state, machine.Ordered(Leg("a", "u", "m", ("w",), 9, 9, 1.0, "m"), machine.LegSettings(9999)), 0, Energy()
    )

    def answer(word, epoch, now_s):
        return machine.apply(state, machine.TrainerSaid("a", word, epoch), now_s, Energy())[-1].word

    turns = [("start", 0, 0), ("epoch", 1, 600), ("epoch", 2, 1200), ("epoch", 3, 1800), ("saved", 0, 1805)]
    assert [answer(*turn) for turn in turns] == ["go", "go", "go", "save", "exit"]


def test_a_slurm_job_announces_its_end_and_hands_over_before_it(tmp_path, fake_redis_url, monkeypatch):
    stopping_s = 600 + agent.KILL_S + agent.GOODBYE_S
    ends = datetime.fromtimestamp(round(time.time() + stopping_s + 20))
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho {ends.isoformat()}")
    (tmp_path / "squeue").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.defpath])
    with rigged(tmp_path, fake_redis_url, monkeypatch) as rig:
        endless = HOOKED.replace("seen.append(epoch)", "time.sleep(0.5)")
        rig.configure({"grace": 600}, command=python(endless))
        env = os.environ | {"PATH": path, "SLURM_JOB_ID": "42"}
        rig.processes.append(job := subprocess.Popen(["sh", OPS / "slurm/worker.sbatch"], cwd=tmp_path, env=env))
        (worker,) = rig.workers = [each.worker for each in eventually(lambda: rig.events(WorkerJoined))]
        assert worker.id == "slurm-42-cpu0"
        assert worker.until_s == pytest.approx(ends.timestamp() - stopping_s, abs=2)

        ended = rig.end(leg := rig.leg(100_000))
        assert ended.result == "paused" and ended.epoch > 0
        assert job.wait(120) == 0
        assert [each.lost for each in rig.events(WorkerLeft)] == [False]

        rig.start(command=python(HOOKED))
        resumed = rig.leg(ended.epoch + 1, resume=Checkpoint(leg.attempt, ended.epoch))
        assert rig.end(resumed).result == "finished"
        assert (rig.output(resumed) / "seen").read_text() == str(ended.epoch)
