"""A movable trainer. However often it moves, it ends with the weights of an unbroken run."""

import json
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tacl

params = json.loads(Path(os.environ["TACL_PARAMS"]).read_text())
files = Path(os.environ["TACL_DATA"]).read_text().splitlines()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

rows = np.vstack([np.loadtxt(file, delimiter=",", skiprows=1, ndmin=2, dtype="float32") for file in files])
rows = torch.from_numpy(rows)[torch.randperm(len(rows))].to(device)
x, y, held_out = rows[:, :-1], rows[:, -1].long(), len(rows) // 5
batches = DataLoader(TensorDataset(x[held_out:], y[held_out:]), batch_size=32, shuffle=True)

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)).to(device)
if base := os.environ["TACL_BASE"]:  # Go on from the live version.
    model.load_state_dict(torch.load(Path(base, "model.pt"), map_location=device))
optimizer = torch.optim.SGD(model.parameters(), lr=params["rate"], momentum=0.9)
best = {"loss": float("inf"), "epoch": 0}
tacl.share(model, optimizer)  # For workers that take neighbours. Elsewhere it does nothing.


# A checkpoint holds all that changes from epoch to epoch, early stopping's memory too. tacl adds the random state.
def save(folder):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "best": best}, folder / "state.pt")


def load(folder):
    state = torch.load(folder / "state.pt", map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    best.update(state["best"])


for epoch in tacl.epochs(save=save, load=load):
    model.train()
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        logits = model(x[:held_out])
    loss = nn.functional.cross_entropy(logits, y[:held_out]).item()
    print(f"epoch {epoch}: loss {loss:.4f}")
    if loss < best["loss"]:
        weights = {name: value.cpu().clone() for name, value in model.state_dict().items()}
        accuracy = (logits.argmax(1) == y[:held_out]).float().mean().item()
        best.update(loss=loss, epoch=epoch, accuracy=accuracy, weights=weights)
    elif epoch - best["epoch"] >= params["patience"]:
        break

out = Path(os.environ["TACL_OUT"])
torch.save(best.pop("weights"), out / "model.pt")
(out / "metrics.json").write_text(json.dumps(best))
