"""What a trainer is given, and what becomes of the ways in which it can end."""

import errno
import json
import os
import sys

import pytest
from typer.testing import CliRunner

from support import eventually
from tacl.core.domain import Checkpoint
from tacl.core.events import Checkpointed, EpochDone
from tacl.errors import TaclError
from tacl.store import ModelStore
from tacl_ops import cli
from tacl_workers.leg import trainer
from worker_rig import HOOKED, is_dead, python

WRITE = 'echo model > "$TACL_OUT/model"'


def test_a_trainer_gets_its_inputs_and_nothing_of_the_workers(rig, monkeypatch):
    script = """
import importlib.util, json, os, tacl
seen = dict(os.environ, data=open(os.environ["TACL_DATA"]).read(), params=json.load(open(os.environ["TACL_PARAMS"])))
seen["packages"] = [name for name in ("redis", "msgspec", "tacl_workers") if importlib.util.find_spec(name)]
json.dump(seen | {"cwd": os.getcwd()}, open(os.environ["TACL_OUT"] + "/seen", "w"))
"""
    monkeypatch.setenv("TACL_REDIS", rig.url)
    monkeypatch.setenv("TACL_NOTIFY_OPS", "slack://secret")
    (rig.folder / "sub").mkdir()
    rig.give(["/data/a b.csv", "/data/$(c).csv"])
    rig.start(command=python(script), workdir="sub", env={"MINE": "$HOME"}, params={"rate": 0.1, "depth": 3})
    seen = json.loads((rig.train(params={"rate": 0.2})[1] / "seen").read_text())
    assert seen["data"] == "/data/a b.csv\n/data/$(c).csv\n"
    assert seen["params"] == {"rate": 0.2, "depth": 3}
    assert (seen["TACL_BASE"], seen["TACL_UPDATE_ID"], seen["MINE"]) == ("", "u", "$HOME")
    assert seen["cwd"] == str(rig.folder / "sub")
    assert seen["PATH"] == f"{os.environ['PATH']}:{os.path.dirname(sys.executable)}"
    assert seen["CUDA_VISIBLE_DEVICES"] == ""
    assert seen["packages"] == []
    assert "TACL_REDIS" not in seen and "TACL_NOTIFY_OPS" not in seen


def test_a_leg_whose_checkpoint_is_gone_says_so_in_its_result(rig):
    rig.start(command=WRITE)
    assert rig.end(rig.leg(4, resume=Checkpoint("earlier", 2))).result == "checkpoint_missing"


def test_a_list_is_not_given_to_a_shell(rig):
    rig.start(command=["sh", "-c", 'printf %s "$0" > "$TACL_OUT/argument"', "$HOME; `id` *"])
    assert (rig.train()[1] / "argument").read_text() == "$HOME; `id` *"


def test_a_whole_run_reports_metrics_time_energy_and_memory(rig):
    script = """
import os, time
ballast = bytearray(b"x") * 150_000_000
while time.process_time() < 0.3: pass
open(os.environ["TACL_OUT"] + "/metrics.json", "w").write('{"accuracy": 0.9, "rows": 3, "note": "a"}')
open(os.environ["TACL_OUT"] + "/model", "w").write("weights")
"""
    rig.start(command=python(script), worker={"watts_per_core": 10})
    ended, _ = rig.train()
    assert ended.metrics == {"accuracy": 0.9, "rows": 3.0}
    assert 0.15 < ended.peak_memory_gb < 0.3
    assert ended.energy.total_j > 0
    assert ended.busy_s > 0
    eventually(lambda: not list(rig.folder.glob(".tacl/workers/*/legs/*")))


@pytest.mark.parametrize(
    ("model", "result", "cause"),
    [
        ({"command": "echo one; echo two >&2; exit 3"}, "failed", "the trainer exited with status 3: two"),
        ({"command": f"{WRITE}; exit 1"}, "failed", "status 1"),
        ({"command": 'mkdir "$TACL_OUT/empty"'}, "failed", "wrote nothing to the folder in TACL_OUT"),
        ({"command": f'{WRITE}; ln -s gone "$TACL_OUT/best"'}, "failed", "'best' in TACL_OUT is a link to 'gone'"),
        ({"command": ["no-such-program"]}, "failed", "cannot run 'no-such-program'"),
        ({"command": "true", "workdir": "nowhere"}, "failed", "nowhere"),
        ({"command": "kill -SEGV $$"}, "failed", "killed by SIGSEGV"),
        ({"command": "kill 0"}, "failed", "killed by SIGTERM"),
        ({"command": python("bytearray(10**15)")}, "out_of_memory", "MemoryError"),
        (
            {"command": "echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1"},
            "out_of_memory",
            "out of memory on",
        ),
        ({"command": "sleep 600", "timeout": 0.2}, "failed", 'ran past its "timeout"'),
        ({"command": "sleep 600", "stall": 0.3}, "failed", "hung: it printed and computed nothing"),
        ({"command": 'echo hello > "$TACL_REPORTS"; sleep 600'}, "failed", "wrote 'hello' to TACL_REPORTS"),
        ({"command": 'cat /dev/zero > "$TACL_REPORTS"'}, "failed", "to TACL_REPORTS"),
        ({"command": python(HOOKED)}, "failed", 'Set "epochs" for this model'),
        ({}, "failed", 'has no command for "m"'),
    ],
)
def test_a_failure_names_its_cause_first_and_stores_no_model(rig, model, result, cause):
    rig.start(**model)
    ended = rig.end(leg := rig.leg())
    assert ended.result == result
    assert cause in ended.error.split("\n")[0]
    assert not rig.output(leg).exists()


def test_a_kill_is_out_of_memory_only_if_the_kernel_says_so(rig, monkeypatch):
    rig.start(command="kill -KILL $$")
    monkeypatch.setattr(trainer, "oom_kills", iter([4, 4, 4, 5]).__next__)
    assert [rig.end(rig.leg()).result for _ in range(2)] == ["failed", "out_of_memory"]


def test_an_error_ends_with_the_last_lines_as_a_terminal_shows_them(rig):
    rig.start(command=r"seq 1000; printf '10%%\r\033[31m90%%\033[0m\r\n\377bad\n'; exit 1")
    lines = rig.end(rig.leg()).error.split("\n")
    assert lines[-3:] == ["1000", "90%", "\ufffdbad"]
    assert len(lines) == 1 + trainer.LAST_LINES


def test_a_hooked_trainer_that_hangs_is_ended_and_the_next_attempt_runs(rig):
    rig.start(command=python(HOOKED), stall=1.5)
    rig.hold(1)
    assert "hung: no epoch ended" in rig.end(rig.leg(3)).error
    rig.release(1)
    assert (rig.train(3)[1] / "seen").read_text() == "0 1 2"


def test_a_trainer_that_exits_well_on_being_stopped_is_not_counted_as_done(rig):
    rig.start(command=f"trap '{WRITE}; exit 0' TERM; echo $$ > pids; sleep 600 & wait")
    leg = rig.leg()
    rig.pids(1)
    rig.stop.set()
    assert rig.end(leg).result == "interrupted"
    assert not rig.output(leg).exists()


def test_what_a_trainer_leaves_running_ends_with_it(rig):
    rig.start(command=f"sleep 600 & echo $! > pids; setsid sleep 600 & echo $! >> pids; {WRITE}")
    rig.train()
    assert all(map(is_dead, rig.pids(2)))


def test_a_paused_trainer_never_reaches_the_code_after_its_loop(rig):
    rig.start(command=python(HOOKED))
    ended = rig.end(leg := rig.leg(5, 2))
    assert (ended.result, ended.epoch) == ("paused", 2)
    assert [type(event) for event in rig.events(leg=leg)][:3] == [EpochDone, EpochDone, Checkpointed]
    assert not (rig.folder / "after").exists()


def test_a_trainer_that_swallows_its_exit_publishes_nothing(rig):
    script = f"try: exec({HOOKED!r})\nexcept BaseException: save(pathlib.Path(os.environ['TACL_OUT']))"
    rig.start(command=python(script))
    assert rig.end(leg := rig.leg(5, 2)).result == "paused"
    assert not rig.output(leg).exists()


def test_an_update_keeps_the_parameters_that_it_began_with(rig):
    script = HOOKED + "os.replace(os.environ['TACL_PARAMS'], os.environ['TACL_OUT'] + '/params')"
    rig.start(command=python(script))
    rig.end(first := rig.leg(3, 1, params={"width": 8}))
    rig.end(second := rig.leg(3, resume=Checkpoint(first.attempt, 1), params={"width": 16}))
    assert (rig.output(second) / "params").read_text() == '{"width": 8}'


def test_break_finishes_early(rig):
    rig.start(command=python(HOOKED.replace("    seen.append", "    if epoch == 3: break\n    seen.append")))
    assert (rig.train(10, pauses=[2, 6])[1] / "seen").read_text() == "0 1 2"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (HOOKED + "for _ in tacl.epochs(save=save, load=load): pass", "one hooked loop"),
        (HOOKED.replace("save=save", "save=lambda folder: None"), "wrote nothing into the folder"),
    ],
)
def test_a_hook_that_could_not_resume_rightly_is_refused(rig, script, cause):
    rig.start(command=python(script), checkpoint_every=0)
    assert cause in rig.end(rig.leg(2)).error.split("\n")[0]


def test_a_run_from_a_finished_version_trains_every_epoch(rig):
    rig.start(command=python(HOOKED))
    rig.give(base=rig.train(3, pauses=[1])[1])
    assert (rig.train(3, update="next")[1] / "seen").read_text() == "0 1 2"


def test_a_store_that_is_away_is_tried_again_and_a_full_one_fails_the_leg(rig, monkeypatch):
    faults, save = [OSError("away")], ModelStore.save_output

    def flaky(*arguments):
        if faults:
            raise faults.pop()
        save(*arguments)

    monkeypatch.setattr(ModelStore, "save_output", flaky)
    monkeypatch.setattr(ModelStore, "save_checkpoint", flaky)
    rig.start(command=python(HOOKED))
    assert (rig.train(2)[1] / "seen").exists()
    for until in (1, 2):
        faults.append(OSError(errno.ENOSPC, "No space left on device"))
        ended = rig.end(leg := rig.leg(2, until))
        assert (ended.result, "No space left" in ended.error) == ("failed", True)
        assert not rig.events(Checkpointed, leg)


def test_logs_can_be_read_while_a_trainer_runs_and_after(rig, monkeypatch):
    monkeypatch.setattr("tacl_workers.leg.run.LOG_EVERY_S", 0.0)
    rig.start(command=f"echo early; while [ -e hold-0 ]; do sleep 0.02; done; echo late >&2; {WRITE}")

    def logs(*more):
        return CliRunner().invoke(cli.build(), ["logs", "m", *more, "-c", str(rig.folder / "tacl.toml")])

    assert isinstance(logs().exception, TaclError)
    rig.hold(0)
    leg = rig.leg()
    eventually(lambda: logs().stdout == "early\n")
    rig.release(0)
    rig.end(leg)
    eventually(lambda: logs("u").stdout == "early\nlate\n")
    assert "no log of an update 'other'" in str(logs("other").exception)


def test_a_long_log_keeps_its_start_and_its_end(rig, monkeypatch):
    monkeypatch.setattr(trainer, "LARGEST_LOG_BYTES", 100)
    rig.start(command=f"seq 100000; {WRITE}")
    rig.train()
    (log,) = eventually(rig.store.logs)
    assert log.text.startswith("1\n2\n") and log.text.endswith("\n100000\n") and "left out" in log.text
    assert len(log.text) < 200


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_long_log_does_not_fill_the_disk_while_its_trainer_runs(rig, monkeypatch):
    monkeypatch.setattr(trainer, "LARGEST_LOG_BYTES", 100_000)
    rig.hold(0)
    rig.start(command=f"seq 1000000; touch printed; while [ -e hold-0 ]; do sleep 0.02; done; {WRITE}")
    leg = rig.leg()
    rig.written("printed")
    (file,) = rig.folder.glob(".tacl/workers/*/legs/*/log")
    eventually(lambda: file.stat().st_blocks * 512 < 250_000)
    rig.release(0)
    rig.end(leg)
    (log,) = eventually(rig.store.logs)
    assert log.text.startswith("1\n2\n") and log.text.endswith("\n1000000\n") and "\0" not in log.text
