"""Whether the scheduler's and the watcher's memory stays flat under a real `tacl up`: python benchmarks/memory.py

One model starts with many files, and one more comes before each update. The watcher asks for the updates. Now and then
a client submits too, which has the scheduler scan every file.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tacl.client import Client
from tacl.store import Store

CONFIG = """
scheduler.listen = ""
worker = {{ gpus = [], name = "memory-benchmark" }}

[models.m]
data = "data"
train_on = "{train_on}"
settle = 0
command = 'wc -l < "$TACL_DATA" > "$TACL_OUT/model"'
"""
PARTS = {"scheduler": "scheduler", "watcher": "watch"}


def add_file(folder: Path, number: int) -> None:
    (day := folder / "data" / f"day-{number // 500}").mkdir(parents=True, exist_ok=True)
    (day / ".new").write_text(f"id,value\n{number},1\n")
    (day / ".new").rename(day / f"{number}.csv")


def measure(folder: Path, up: psutil.Popen, options: argparse.Namespace) -> None:
    store, began_s = Store(str(folder / "models")).model("m"), time.monotonic()

    def version() -> int:
        return last.state.last_version if (last := store.last()) else 0

    def until(holds: Callable[[], object]) -> None:
        while not holds():
            if up.poll() is not None:
                sys.exit((folder / "output").read_text())
            time.sleep(0.02)

    until(version)
    parts = {name: next(each for each in up.children() if word in each.cmdline()) for name, word in PARTS.items()}
    print("updates", *(f"{name} MB" for name in parts), sep="\t")
    with Client(folder / "tacl.toml") as client:
        for update in range(1, options.updates + 1):
            before = version()
            add_file(folder, options.files + update)
            if update % options.submit_every == 0:
                client.wait(client.submit("m"))
            until(lambda: version() > before)  # noqa: B023
            if update % max(options.updates // 10, 1) == 0:
                sizes = (f"{part.memory_info().rss / 1e6:.1f}" for part in parts.values())
                print(update, *sizes, sep="\t", flush=True)
    used = ", ".join(f"{name} {sum(part.cpu_times()[:2]):.0f} s" for name, part in parts.items())
    print(f"{time.monotonic() - began_s:.0f} s in all; processor time: {used}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--updates", type=int, default=2_000)
    parser.add_argument("--submit-every", type=int, default=10, metavar="UPDATES")
    parser.add_argument("--train-on", default="new")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "output"), "w") as output:
        (folder := Path(scratch)).joinpath("tacl.toml").write_text(CONFIG.format(train_on=options.train_on))
        for number in range(options.files):
            add_file(folder, number)
        up = psutil.Popen([sys.executable, "-m", "tacl_ops", "up"], cwd=folder, stdout=output, stderr=subprocess.STDOUT)
        try:
            measure(folder, up, options)
        finally:
            up.terminate()
            up.wait()


if __name__ == "__main__":
    main()
