"""Watch a large folder with a real `tacl watch` and redis-server, and report its memory, processor time and delay.

python benchmarks/watcher.py SCRATCH_FOLDER [--files 1000000] [--folders 1000]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tacl.bus import Bus
from tacl.config import load
from tacl.core.domain import Energy
from tacl.core.instructions import Pin, Publish
from tacl.errors import Unreachable
from tacl.store import Store
from tacl.views.data import DataView
from tacl_daemon.releases import Releases
from tacl_daemon.watcher.offers import Offer


def until(probe, pause_s=0.05):
    while True:
        if any(child.status() == psutil.STATUS_ZOMBIE for child in psutil.Process().children()):
            sys.exit("the watcher or Redis has ended")
        with suppress(Unreachable):
            if answer := probe():
                return answer
        time.sleep(pause_s)


def cpu_s(process):
    return sum(process.cpu_times()[:2])


def peak_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return round(int(status.partition("VmHWM:")[2].split()[0]) / 1000)


def report(step, **figures):
    print(json.dumps({"step": step} | {name: round(value, 2) for name, value in figures.items()}), flush=True)


def start(stack, *command):
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    stack.callback(lambda: process.is_running() and (process.kill(), process.wait()))
    return process


def learn(home, bus):
    """Pin and publish what the watcher has asked for, as the scheduler would."""
    config, names = load(home / "tacl.toml"), tuple(bus.offers("m", Offer))
    releases, began_s = Releases(config), time.process_time()
    samples = releases.pin(Pin("u", "m", names, everything=False)).samples
    pinned_s = time.process_time()
    Store(config.store).model("m").save_output("u", "a", home / "out")
    releases.publish(Publish("u", "m", "a", names, Energy(), {}, None))
    figures = {"pin_cpu_s": pinned_s - began_s, "publish_cpu_s": time.process_time() - pinned_s}
    report("one update with all of them", samples=samples, **figures, peak_mb=peak_mb(psutil.Process()))


def measure(home, files, folders, idle_s, stack):
    for folder in range(folders):
        (inner := home / "data" / f"class-{folder:04}").mkdir(parents=True)
        for number in range(folder, files, folders):
            (inner / f"image-{number:08}.png").write_bytes(b"%d" % number)
    (home / "out").mkdir()
    (home / "out/model").write_text("model")
    url = f"unix://{home}/socket"
    (home / "tacl.toml").write_text(f'redis = "{url}"\n[models.m]\ndata = "data"\ntrain_on = "new"\n')
    start(
        stack,
        "redis-server",
        "--port",
        "0",
        "--unixsocket",
        f"{home}/socket",
        "--dir",
        str(home),
        "--appendonly",
        "yes",
    )
    bus = Bus(url)
    until(bus.now_s)

    def view():
        return bus.views(["watcher:m"], DataView).get("watcher:m", DataView("m", 0))

    def notice(name):
        before, began_s = len(bus.offers("m", Offer)), time.monotonic()
        (home / "data/class-0000" / name).write_text(name)
        until(lambda: len(bus.offers("m", Offer)) > before)
        return time.monotonic() - began_s

    command = (sys.executable, "-m", "tacl_ops", "watch", "--config", str(home / "tacl.toml"))
    watcher, began_s = start(stack, *command), time.monotonic()
    until(lambda: view().requested.files == files, 0.5)
    report("first start", wall_s=time.monotonic() - began_s, cpu_s=cpu_s(watcher), peak_mb=peak_mb(watcher))
    before_s = cpu_s(watcher)
    learn(home, bus)
    until(lambda: not view().requested, 0.5)
    report("taking in that version", cpu_s=cpu_s(watcher) - before_s, peak_mb=peak_mb(watcher))
    before_s = cpu_s(watcher)
    time.sleep(idle_s)
    report("unchanged", percent_of_a_core=(cpu_s(watcher) - before_s) / idle_s * 100)
    delays_s = [notice(f"new-{number}.png") for number in range(10)]
    report("new file", median_s=statistics.median(delays_s), worst_s=max(delays_s), peak_mb=peak_mb(watcher))
    watcher.kill()
    watcher.wait()
    watcher = start(stack, *command)
    report("restart, until a new file", wall_s=notice("last.png"), cpu_s=cpu_s(watcher), peak_mb=peak_mb(watcher))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--folders", type=int, default=1000)
    parser.add_argument("--idle", type=float, default=60, help="seconds to watch it unchanged")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as home, ExitStack() as stack:
        measure(Path(home).absolute(), arguments.files, arguments.folders, arguments.idle, stack)


if __name__ == "__main__":
    main()
