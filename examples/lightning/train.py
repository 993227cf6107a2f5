"""A Lightning script. `movable` is its one change."""

import json
import os
import tempfile
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from tacl.hook.lightning import movable


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.log("loss", nn.functional.cross_entropy(logits, batch[1]))
        self.log("accuracy", (logits.argmax(1) == batch[1]).float().mean())

    def on_validation_end(self):
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            print(f"epoch {self.current_epoch}: loss {self.trainer.callback_metrics['loss']:.6f}")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "loss"}}


lightning.seed_everything(0)
files = Path(os.environ["TACL_DATA"]).read_text().splitlines()
rows = torch.tensor(np.vstack([np.loadtxt(file, delimiter=",", skiprows=1, ndmin=2) for file in files])).float()
train, held_out = random_split(TensorDataset(rows[:, :-1], rows[:, -1].long()), [0.8, 0.2])

with tempfile.TemporaryDirectory() as scratch:
    model, validation = Digits(), DataLoader(held_out, 256)
    callbacks = [EarlyStopping("loss", patience=3), ModelCheckpoint(scratch, monitor="loss")]
    trainer = lightning.Trainer(max_epochs=40, callbacks=callbacks, logger=False, enable_progress_bar=False)
    movable(trainer).fit(model, DataLoader(train, 32, shuffle=True), validation)
    (metrics,) = trainer.validate(model, validation, ckpt_path="best")

out = Path(os.environ["TACL_OUT"])
torch.save(model.net.state_dict(), out / "model.pt")
(out / "metrics.json").write_text(json.dumps(metrics))
