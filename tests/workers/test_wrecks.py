"""What must never become a version, and what must never be shown."""

import io
import math
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import eventually
from tacl.store.records import Pinning, Version
from tacl.system.masking import Mask
from tacl_workers.devices import cgroup
from tacl_workers.leg import trainer
from worker_rig import python

WRITE = 'echo model > "$TACL_OUT/model"'
SOCKET = "import os, socket; os.chdir(os.environ['TACL_OUT']); socket.socket(socket.AF_UNIX).bind('ipc')"


def metrics(text):
    return f"""{WRITE}; echo '{text}' > "$TACL_OUT/metrics.json" """


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"sh -c '{WRITE}; exit 3' | tee out.txt", "status 3"),
        (f"{WRITE}; false; echo done", "status 1"),
        (f"{WRITE}\nrows=$(false; echo 5)\necho $rows", "status 1"),
        (f"{WRITE}; yes | head -n 1", "stopped reading"),
        ('touch "$TACL_OUT/model.pt"', "left 'model.pt' in TACL_OUT empty"),
        ('cd "$TACL_OUT"; echo {} > config.json; mkdir a; touch a/part.safetensors', "'a/part.safetensors'"),
        ('cd "$TACL_OUT"; echo {} > metrics.json; echo began > train.log; touch rows', "wrote no model"),
        (metrics('{"accuracy": 0.9, "loss": NaN}'), "loss is NaN"),
        (metrics('{"loss": -nan}'), "loss is -nan"),
        (metrics('{"loss": 1e999}'), "loss is inf"),
        (metrics('{"validation": {"loss": "Inf"}}'), "loss is Inf"),
        (metrics('{"losses": [0.5, Infinity]}'), "a value is Infinity"),
        (python(SOCKET), "'ipc' in TACL_OUT is a socket"),
        (f'{WRITE}; mkfifo "$TACL_OUT/pipe"', "'pipe' in TACL_OUT is a socket, a pipe"),
        (f'{WRITE}; ln -s .. "$TACL_OUT/up"', "leads back to a folder above it"),
    ],
)
def test_a_wreck_fails_with_its_cause_and_stores_nothing(rig, command, cause):
    rig.start(command=command)
    ended = rig.end(leg := rig.leg())
    assert (ended.result, rig.output(leg).exists()) == ("failed", False)
    assert cause in ended.error.split("\n")[0]


def test_empty_markers_absent_metrics_and_tolerated_failures_are_no_wreck(rig):
    command = metrics('{"auc": null, "info": "nanometres", "n": 2}') + '; false || true; touch "$TACL_OUT/__init__.py"'
    rig.start(command=command)
    assert rig.train()[0].metrics == {"n": 2}


def test_a_trial_needs_only_its_metrics(rig):
    rig.start(command="""echo '{"n": 2}' > "$TACL_OUT/metrics.json" """)
    assert rig.train(update="trial~1")[0].metrics == {"n": 2}


def test_modes_are_kept(rig):
    rig.start(command='cd "$TACL_OUT"; umask 077; mkdir a; echo > a/b; echo > c; echo > d; chmod 750 d')
    stored = rig.train()[1]
    assert [(stored / name).stat().st_mode & 0o777 for name in ("a", "a/b", "c", "d")] == [0o700, 0o600, 0o600, 0o750]


def test_secrets_reach_neither_the_log_nor_the_error(rig, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hunter1")
    env = {
        "db_password": 'hunter2"',
        "DB": "postgres://me:hunter%33@db/x",
        "MAX_TOKENS": "2048",
        "PEM_KEY": "a\nhunter4",
    }
    script = "import json, os; print(json.dumps(dict(os.environ))); exit(os.environ['PEM_KEY'] + ' hunter3')"
    rig.start(command=python(script), env=env)
    error = rig.end(rig.leg()).error
    (log,) = eventually(rig.store.logs)
    assert "hunter" not in error + log.text
    assert '"MAX_TOKENS": "2048"' in log.text and os.environ["HOME"] in log.text


@given(st.integers(-5, 40), st.integers(0, 40))
def test_a_secret_is_masked_wherever_the_log_is_cut(start, length):
    stop = max(start, 0) + length
    read = Mask({"API_KEY": "sesame"}).read(io.BytesIO(b"one sesame, two sesame"), start, stop)
    assert read == b"one ******, two ******"[max(start, 0) : stop]


@pytest.mark.parametrize(
    ("live", "score"), [("echo 0.5", 0.5), ("echo nan", None), ("echo good", None), ("exit 1", None)]
)
def test_every_candidate_is_scored_and_a_live_version_may_have_no_score(rig, live, score):
    trains = 'echo "echo 0.75" > "$TACL_OUT/score"; [ -z "$TACL_BASE" ] || cp "$TACL_OUT/score" "$TACL_BASE"'
    rig.start(command=trains, gate={"command": 'echo scoring; sh "$TACL_MODEL/score"; echo a warning >&2'})
    own, none = rig.train()[0].scores
    assert own == 0.75 and math.isnan(none)
    (file := rig.folder / "score").write_text(live)
    rig.store.files.upload(file, "first")
    rig.store.commit(None, Version(version=1, folder="first", update="first", parent=None))
    rig.store.pin(Pinning("second", 1, 1))
    own, theirs = rig.train(update="second")[0].scores
    assert (own, None if math.isnan(theirs) else theirs) == (0.75, score)


@pytest.mark.parametrize(
    ("gate", "cause"),
    [
        ("echo good", "must print its score as its last line, and printed 'good'"),
        ("(echo 1; exit 2) | tail -n 1", "on the candidate, exited with status 2"),
        ('[ "$TACL_MODEL" = "$TACL_OUT" ] || kill -KILL $$; echo 1', "on the live version, was killed"),
    ],
)
def test_a_gate_that_breaks_lets_nothing_through(rig, gate, cause):
    rig.start(command=WRITE, gate={"command": gate})
    rig.store.files.put("first/model", [b"weights"])
    rig.store.commit(None, Version(version=1, folder="first", update="first", parent=None))
    assert cause in rig.end(rig.leg()).error


def test_a_launcher_whose_child_the_kernel_killed_ran_out_of_memory(rig, monkeypatch):
    rig.start(command=python("import subprocess; subprocess.run('kill -KILL $$', shell=True, check=True)"))
    monkeypatch.setattr(trainer, "oom_kills", iter([4, 4, 4, 5]).__next__)
    assert [rig.end(rig.leg()).result for _ in range(2)] == ["failed", "out_of_memory"]


def test_a_trainer_is_ended_before_its_whole_container_would_be(rig, monkeypatch):
    monkeypatch.setattr(cgroup, "ROOT", rig.folder)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", rig.folder / "membership")
    files = {"membership": "0::/", "memory.max": "1000000000", "memory.oom.group": "1"}
    for name, text in (files | {"memory.stat": "anon 1000\nfile 999000000"}).items():
        (rig.folder / name).write_text(text)
    rig.start(command=f"sleep 0.2; if [ -e fill ]; then echo anon 990000000 > memory.stat; sleep 600; fi; {WRITE}")
    rig.train()
    (rig.folder / "fill").touch()
    ended = rig.end(rig.leg())
    assert (ended.result, "filled its container" in ended.error) == ("out_of_memory", True)
