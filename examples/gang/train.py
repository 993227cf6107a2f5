"""A data-parallel trainer for a gang. tacl starts it through torchrun, once on each worker."""

import json
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import tacl

device = "cuda" if torch.cuda.is_available() else "cpu"  # Each rank sees only its own GPU.
dist.init_process_group("nccl" if device == "cuda" else "gloo")
torch.manual_seed(dist.get_rank())

files = Path(os.environ["TACL_DATA"]).read_text().splitlines()
rows = np.vstack([np.loadtxt(file, delimiter=",", skiprows=1, ndmin=2, dtype="float32") for file in files])
x, y = torch.from_numpy(rows[:, :-1]).to(device), torch.from_numpy(rows[:, -1]).long().to(device)
shard = DistributedSampler(data := TensorDataset(x, y))
batches = DataLoader(data, batch_size=16, sampler=shard)

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)).to(device)
if base := os.environ["TACL_BASE"]:
    model.load_state_dict(torch.load(Path(base, "model.pt"), map_location=device))
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


# Every rank saves and loads. What the first one saves is kept, and given to all.
def save(folder):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "state.pt")


def load(folder):
    state = torch.load(folder / "state.pt", map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


for epoch in tacl.epochs(save=save, load=load):
    shard.set_epoch(epoch)
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(inputs), labels).backward()
        optimizer.step()

if dist.get_rank() == 0:
    out = Path(os.environ["TACL_OUT"])
    torch.save(model.state_dict(), out / "model.pt")
    accuracy = (model.eval()(x).argmax(1) == y).float().mean().item()
    (out / "metrics.json").write_text(json.dumps({"training_accuracy": accuracy}))
dist.destroy_process_group()
