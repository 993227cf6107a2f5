"""A Hugging Face script, with a small vision transformer that needs no download. `movable` is its one change."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tacl.hook.huggingface import movable

transformers.set_seed(0)
files = Path(os.environ["TACL_DATA"]).read_text().splitlines()
rows = torch.tensor(np.vstack([np.loadtxt(file, delimiter=",", skiprows=1, ndmin=2) for file in files])).float()
images = [{"pixel_values": row[:-1].view(1, 8, 8), "labels": int(row[-1])} for row in rows[torch.randperm(len(rows))]]
held_out = len(images) // 5

shape = {"image_size": 8, "patch_size": 4, "num_channels": 1, "num_labels": 10, "hidden_dropout_prob": 0.1}
size = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.ViTForImageClassification(transformers.ViTConfig(**shape, **size, initializer_range=0.1))

with tempfile.TemporaryDirectory() as scratch:
    arguments = transformers.TrainingArguments(
        scratch,
        num_train_epochs=30,
        learning_rate=0.01,
        per_device_train_batch_size=32,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        metric_for_best_model="accuracy",
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=images[held_out:],
        eval_dataset=images[:held_out],
        compute_metrics=lambda seen: {"accuracy": (seen.predictions.argmax(1) == seen.label_ids).mean()},
        callbacks=[transformers.EarlyStoppingCallback(4)],
    )
    movable(trainer).train()
    best = type(model).from_pretrained(trainer.state.best_model_checkpoint)

out = Path(os.environ["TACL_OUT"])
best.save_pretrained(out)
(out / "metrics.json").write_text(json.dumps({"accuracy": trainer.state.best_metric}))
