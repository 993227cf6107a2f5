"""Every example runs on real workers as its tacl.toml says, and the movable ones end the same when moved."""

import re
import runpy
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tacl import config
from tacl.core.events import EpochDone
from tacl.store.records import Version
from worker_rig import rigged

EXAMPLES = Path(__file__).parents[2] / "examples"


def needs(*packages):
    missing = [name for name in packages if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@pytest.fixture
def rig(tmp_path, fake_redis_url, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for batch in "01":
        monkeypatch.setattr(sys, "argv", ["digits.py", str(tmp_path), batch])
        runpy.run_path(str(EXAMPLES / "digits.py"))
    with rigged(tmp_path, fake_redis_url, monkeypatch) as rig:
        rig.give([tmp_path / "batch-0.csv"])
        yield rig


def start(rig, name, **changes):
    """Start two workers for the example, and return its number of epochs."""
    file = EXAMPLES / name / "tacl.toml"
    rig.start(workers=2, workdir=str(file.parent), **tomllib.loads(file.read_text())["models"]["digits"] | changes)
    return config.load(file).model("digits").epochs


def test_scikit_learn_learns_and_its_gate_scores_both_versions(rig):
    start(rig, "scikit-learn")
    _, first = rig.train()
    rig.store.save_model(first, "outputs/first/x")
    rig.store.commit(None, Version(version=1, folder="outputs/first/x", update="first", parent=None))
    rig.give(sorted(rig.folder.glob("batch-*")), base=first)
    ended, _ = rig.train(update="next")
    assert ended.metrics["accuracy"] == ended.scores[0] > ended.scores[1] > 0.7


def test_the_shell_script_ends_the_same_when_moved(rig):
    epochs = start(rig, "shell")
    unbroken, moved = (float((rig.train(epochs, pauses)[1] / "guess").read_text()) for pauses in ([], [1, 9]))
    labels = np.loadtxt(rig.folder / "batch-0.csv", delimiter=",", skiprows=1)[:, -1]
    assert moved == unbroken == pytest.approx(labels.mean(), rel=0.002)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        pytest.param("pytorch", "model.pt", marks=needs("torch")),
        pytest.param("lightning", "model.pt", marks=needs("lightning")),
        pytest.param("huggingface", "model.safetensors", marks=needs("transformers", "accelerate")),
    ],
)
def test_a_moved_update_ends_with_the_weights_of_an_unbroken_one(rig, name, weights):
    epochs = start(rig, name, checkpoint_every=0.2)
    unbroken, first = rig.train(epochs, update="unbroken")
    # It stops early, so the best model is one from before this pause, and has to be brought along.
    moved, second = rig.train(epochs, [unbroken.epoch - 1], update="moved")
    assert (first / weights).read_bytes() == (second / weights).read_bytes()
    assert moved.metrics == unbroken.metrics
    assert moved.metrics["accuracy"] > 0.8
    assert [event.epoch for event in rig.events(EpochDone)] == [*range(1, unbroken.epoch + 1)] * 2
    assert len(rig.store.logs("moved")) == 2
    logs = ["".join(log.text for log in rig.store.logs(update)) for update in ("moved", "unbroken")]
    losses = [re.findall(r"(?:eval_loss': '|: loss )([\d.]+)", log) for log in logs]
    assert losses[0] == losses[1] != []
    assert unbroken.epoch < epochs
