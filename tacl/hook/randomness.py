"""The global random state of the libraries that the trainer has imported, kept as JSON beside its checkpoint."""

from __future__ import annotations

import importlib
import json
import random
import sys
from pathlib import Path
from typing import Any

from tacl.errors import TaclError

FILE = "tacl-random.json"
FORMAT = 1


def capture() -> dict[str, Any]:
    state: dict[str, Any] = {"format": FORMAT, "python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        name, keys, *rest = numpy_random.get_state()
        state["numpy"] = [name, keys.tolist(), *rest]
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state().tolist()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state().tolist()
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    if "numpy" in state:
        importlib.import_module("numpy.random").set_state(tuple(state["numpy"]))
    if "torch" in state:
        torch = importlib.import_module("torch")
        torch.set_rng_state(torch.tensor(state["torch"], dtype=torch.uint8, device="cpu"))
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.tensor(state["cuda"], dtype=torch.uint8, device="cpu"))


def save(state: dict[str, Any], folder: Path, rank: int = 0) -> None:
    _file(folder, rank).write_text(json.dumps(state))


def load(folder: Path, rank: int = 0) -> None:
    state = json.loads(_file(folder, rank).read_text())
    if state["format"] > FORMAT:
        raise TaclError(f"the checkpoint is in format {state['format']}, and this tacl reads {FORMAT}; upgrade tacl")
    restore(state)


def _file(folder: Path, rank: int) -> Path:
    return folder / (f"rank{rank}-{FILE}" if rank else FILE)
