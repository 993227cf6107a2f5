"""`tacl init`: a small project that works as it stands."""

import os
import random
import shlex
import shutil
from importlib.resources import files
from pathlib import Path

from tacl.errors import TaclError

WEEKS, HOURS = 3, 168


def write(folder: Path) -> str:
    """Write the project into the folder, without overwriting any file. Returns the instructions to show the user."""
    here = files(__name__)
    python = "python" if shutil.which("python") else "python3"
    contents = {
        "tacl.toml": (here / "tacl.toml").read_text().replace("python train.py", f"{python} train.py"),
        "train.py": (here / "train.py").read_text(),
        **{f"samples/week-{week}.csv": _sample(week) for week in range(1, WEEKS + 1)},
    }
    if taken := [name for name in contents if os.path.lexists(folder / name)]:
        raise TaclError(f'{folder / taken[0]} exists, so nothing was written; name a new folder: "tacl init FOLDER"')
    for name in ("samples", "data/demand"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, text in contents.items():
        (folder / name).write_text(text)
    enter = "" if folder == Path() else f"  cd {shlex.quote(str(folder))}\n"
    return (
        f"Wrote tacl.toml, train.py and samples/ in {folder.absolute()}. Next:\n\n{enter}"
        "  tacl up\n\nand in another terminal:\n\n"
        f"{enter}  cp samples/week-1.csv data/demand/\n  tacl status\n\n"
        "The new model appears in models/demand/current."
    )


def _sample(week: int) -> str:
    """Made-up demand, which depends on the weather more with each week."""
    draw, lines = random.Random(week), ["temperature,rain,demand"]
    for _ in range(HOURS):
        temperature, rain = draw.gauss(15, 6), int(draw.random() < 0.3)
        lines.append(f"{temperature:.1f},{rain},{80 + (2 + week) * temperature - 25 * rain + draw.gauss(0, 5):.0f}")
    return "\n".join(lines) + "\n"
