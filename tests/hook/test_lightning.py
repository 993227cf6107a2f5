"""Lightning trainers whose checkpoints do not resume by themselves."""

import sys
from importlib.util import find_spec

import pytest

from worker_rig import rigged

TUNED = """
import argparse, os, pathlib, lightning, torch
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from tacl.hook.lightning import movable

class Line(lightning.LightningModule):
    def __init__(self, place):
        super().__init__()
        self.place, self.lr, self.batch_size, self.line = place, 1e-6, 2, torch.nn.Linear(3, 1)
    def on_train_start(self):
        if len(self.trainer.callbacks) > 2:  # The finders could not load such a checkpoint of their own.
            self.hparams.update(place=self.place, options=argparse.Namespace(depth=2))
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
