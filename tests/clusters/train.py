"""Its model is the rows that it has learnt, and weights that tell if an epoch was lost or repeated."""

import hashlib
import json
import os
import time
from pathlib import Path

import tacl

base, files = os.environ["TACL_BASE"], Path(os.environ["TACL_DATA"]).read_text().splitlines()
model = {"rows": json.loads(Path(base, "model.json").read_text())["rows"] if base else [], "weights": ""}
model["rows"] += [row for file in files for row in Path(file).read_text().splitlines()[1:]]


def save(folder):
    (folder / "model.json").write_text(json.dumps(model))


def load(folder):
    model.update(json.loads((folder / "model.json").read_text()))


for epoch in tacl.epochs(save=save, load=load):
    model["weights"] = hashlib.sha256(f"{model['weights']}{epoch}".encode()).hexdigest()
    with open("epochs-run", "a") as ran:
        print(epoch, file=ran)
    time.sleep(0.3 * os.path.exists("slow"))
save(Path(os.environ["TACL_OUT"]))
