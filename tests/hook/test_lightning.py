"""Lightning trainers whose checkpoints do not resume by themselves."""

import os
import pickle
import sys
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tacl.hook.lightning import _resume_from
from worker_rig import rigged

TUNED = """
import argparse, os, pathlib, lightning, numpy, torch
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from tacl.hook.lightning import movable

class Own:
    pass

class Line(lightning.LightningModule):
    def __init__(self, place):
        super().__init__()
        self.place, self.lr, self.batch_size, self.line = place, 1e-6, 2, torch.nn.Linear(3, 1)
    def on_train_start(self):
        if len(self.trainer.callbacks) > 2:  # The finders could not load such a checkpoint of their own.
            self.hparams.update(place=self.place, options=argparse.Namespace(depth=2), own=Own())
    def on_save_checkpoint(self, checkpoint):
        checkpoint["best"] = [numpy.float64(0.5), numpy.arange(3), self.place] * (self.current_epoch > 0)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(rows, self.batch_size, shuffle=True)
    def training_step(self, batch):
        return (self.line(batch) - batch.sum(1, keepdim=True)).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

lightning.seed_everything(0)
rows, model = torch.randn(64, 3), Line(pathlib.Path("data"))
finders = [BatchSizeFinder(max_trials=2), LearningRateFinder(1e-4, 0.1, num_training_steps=20)]
quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
movable(lightning.Trainer(callbacks=finders, **quiet)).fit(model)
assert model.lr > 1e-6 and model.batch_size > 2 and model.hparams.place
pathlib.Path(os.environ["TACL_OUT"], "model").write_text(repr([model.line.weight.tolist(), model.lr, model.batch_size]))
"""


@pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")
def test_one_with_finders_and_any_hyperparameters_ends_the_same_when_moved(tmp_path, fake_redis_url, monkeypatch):
    with rigged(tmp_path, fake_redis_url, monkeypatch) as rig:
        rig.start(command=[sys.executable, "-c", TUNED])
        unbroken, moved = rig.train(4, update="unbroken")[1], rig.train(4, [2], update="moved")[1]
    assert (unbroken / "model").read_text() == (moved / "model").read_text()


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_cannot_run_code_whatever_lightning_asks_for(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"callbacks": RunsCode(tmp_path / "ran")}, path := str(tmp_path / "lightning.ckpt"))
    trainer = SimpleNamespace(strategy=SimpleNamespace(load_checkpoint=partial(torch.load, weights_only=False)))
    _resume_from(trainer, path)
    with pytest.raises(pickle.UnpicklingError):
        trainer.strategy.load_checkpoint(path)
    assert not (tmp_path / "ran").exists() and "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ
