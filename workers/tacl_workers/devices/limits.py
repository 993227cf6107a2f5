"""A power limit outlives the process that set it, so the old one is noted on disk before each change.

Run as a module with a note's path, it puts that limit back. A trainer's guard does so when the agent has died.
"""

import json
import os
import sys
from pathlib import Path

from tacl.errors import TaclError
from tacl_workers.devices.nvml import Gpu, find_gpus

FORMAT = 1


def change(gpu: Gpu, watts: float, note: Path) -> None:
    if not note.exists():
        with (draft := note.with_suffix(".new")).open("w") as file:
            json.dump({"format": FORMAT, "uuid": gpu.uuid, "watts": gpu.limit_w()}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(note)
    gpu.set_limit_w(watts)


def restore(gpus: list[Gpu], note: Path) -> None:
    try:
        noted = json.loads(note.read_text())
    except FileNotFoundError:  # The guards of packed legs all come here at once.
        return
    if noted["format"] > FORMAT:
        raise TaclError(f"{note} is in format {noted['format']}, and this tacl reads up to {FORMAT}; upgrade tacl")
    for gpu in gpus:
        if gpu.uuid == noted["uuid"]:
            if gpu.limit_w() != noted["watts"]:
                gpu.set_limit_w(noted["watts"])
            note.unlink(missing_ok=True)


if __name__ == "__main__":
    restore(find_gpus()[0], Path(sys.argv[1]))
