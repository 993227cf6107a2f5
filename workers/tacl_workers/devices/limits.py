"""A power limit outlives the process that set it, so the original limit is saved in a file before the first change.

Run as a module with that file's path, this restores the limit. A trainer's guard does so when the agent has died.
"""

import json
import os
import sys
from pathlib import Path

from tacl.errors import TaclError
from tacl_workers.devices.nvml import Gpu, find_gpus

FORMAT = 1


def change(gpu: Gpu, watts: float, file: Path) -> None:
    if not file.exists():
        with (draft := file.with_suffix(".new")).open("w") as opened:
            json.dump({"format": FORMAT, "uuid": gpu.uuid, "watts": gpu.limit_w()}, opened)
            opened.flush()
            os.fsync(opened.fileno())
        draft.replace(file)
    gpu.set_limit_w(watts)


def restore(gpus: list[Gpu], file: Path) -> None:
    try:
        saved = json.loads(file.read_text())
    except FileNotFoundError:  # The guards of packed legs all come here at once.
        return
    if saved["format"] > FORMAT:
        raise TaclError(f"{file} is in format {saved['format']}, and this tacl reads up to {FORMAT}; upgrade tacl")
    for gpu in gpus:
        if gpu.uuid == saved["uuid"]:
            if gpu.limit_w() != saved["watts"]:
                gpu.set_limit_w(saved["watts"])
            file.unlink(missing_ok=True)


if __name__ == "__main__":
    restore(find_gpus()[0], Path(sys.argv[1]))
