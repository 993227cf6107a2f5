"""The same model as plain.sh makes. Each epoch takes its own share of the rows, so one lost or repeated shows."""

import hashlib
import os
import time
from pathlib import Path

import tacl

base, out, epochs = os.environ["TACL_BASE"], Path(os.environ["TACL_OUT"]), int(os.environ["TACL_EPOCHS"])
files = Path(os.environ["TACL_DATA"]).read_text().splitlines()
new = [row for file in files for row in Path(file).read_text().splitlines(keepends=True)[1:]]
rows = [Path(base, "rows").read_text() if base else ""]


def save(folder):
    (folder / "rows").write_text("".join(rows))


def load(folder):
    rows[:] = [(folder / "rows").read_text()]


for epoch in tacl.epochs(save=save, load=load):
    rows += new[epoch::epochs]
    time.sleep(float(os.environ["PAUSE_S"]))
save(out)
(out / "sum").write_text(hashlib.md5((out / "rows").read_bytes()).hexdigest())
