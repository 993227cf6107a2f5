"""Two real trainers on one core of a real worker: python benchmarks/sharing_core.py [--rounds N] [--seconds S]

The guaranteed one computes for half of each batch and waits for the rest. Its neighbour computes all the time. Each
round runs it alone, beside a neighbour that nothing holds back, and beside a coordinated one, in rotating order.
The figures are medians over the rounds, each against the same round's run alone. They cover all of the guaranteed
leg's batches, so the neighbour's pause for the baseline counts against it. It needs Linux and redis-server.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
import structlog
from live import OrderedWorker, wait_for

from tacl.bus.messages import new_id
from tacl_workers.devices import priority

BUSY_S, DISTURBED = 0.025, 0.1
TRAINER = """
import json, os, sys, time, tacl
own = json.loads(sys.argv[1]) if sys.argv[1:] else json.load(open(os.environ["TACL_PARAMS"]))
def note(name, figures):
    json.dump(figures, open(name + ".new", "w")); os.rename(name + ".new", name)
note(own["name"] + ".began", os.getpid())
batches, began_s, cpu_s = 0, time.monotonic(), time.process_time()
while time.monotonic() - began_s < own["seconds"] and not os.path.exists(own["name"] + ".stop"):
    sum(range(own["steps"]))
    time.sleep(own["idle_s"]); batches += 1
    tacl.pace()
note(own["name"] + ".ended", [batches, time.monotonic() - began_s, time.process_time() - cpu_s])
open(os.environ.get("TACL_OUT", ".") + "/model", "w").write("weights")
"""


class Run(NamedTuple):
    batch_s: float
    # Parts of the core's time.
    idle: float
    neighbour: float
    others: float


class Bench:
    def __init__(self, folder: Path, core: int, stack: ExitStack) -> None:
        self._folder, self._core = folder, core
        began_s = time.process_time()
        sum(range(10**7))
        self._work = {"steps": round(10**7 * BUSY_S / (time.process_time() - began_s))}
        (folder / "train.py").write_text(TRAINER)
        self._worker = OrderedWorker(folder, f"gpus = [], cpu_workers = 1, cores = [{core}]", stack)

    def run(self, kind: str, seconds: float) -> Run:
        with ExitStack() as stack:
            neighbour, params = None, self._work | {"name": new_id(), "seconds": 3600, "idle_s": 0}
            if kind == "coordinated":
                self._worker.send(params, guaranteed=False, memory_gb=0.1)
            elif kind == "unthrottled":
                command = ["taskset", "-c", str(self._core), sys.executable, "train.py", json.dumps(params)]
                stack.enter_context(subprocess.Popen(command, cwd=self._folder, start_new_session=True))
            if kind != "alone":
                stack.callback(self._await, f"{params['name']}.ended")
                stack.callback((self._folder / f"{params['name']}.stop").touch)
                neighbour = psutil.Process(self._await(f"{params['name']}.began"))
            own = self._work | {"name": new_id(), "seconds": seconds, "idle_s": BUSY_S}
            self._worker.send(own, guaranteed=True, memory_gb=0.1)
            self._await(f"{own['name']}.began")
            before_s = sum(neighbour.cpu_times()[:2]) if neighbour else 0.0
            unused_s = self._unused_s()
            batches, took_s, cpu_s = self._await(f"{own['name']}.ended")
            neighbour_s = sum(neighbour.cpu_times()[:2]) - before_s if neighbour else 0.0
            others_s = max(0.0, took_s - cpu_s - neighbour_s - (self._unused_s() - unused_s))
        time.sleep(0.5)
        return Run(took_s / batches, 1 - cpu_s / took_s, neighbour_s / took_s, others_s / took_s)

    def _unused_s(self) -> float:
        times = psutil.cpu_times(percpu=True)[self._core]
        return times.idle + times.iowait

    def _await(self, name: str):
        wait_for((file := self._folder / name).exists)
        return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--seconds", type=float, default=30, help="of the guaranteed leg beside a coordinated neighbour"
    )
    parser.add_argument("--core", type=int, default=max(os.sched_getaffinity(0)))
    parser.add_argument("--tries", type=int, default=3, help="of a run while other programs take a tenth of the core")
    parser.add_argument("--no-priority", action="store_true", help="as where the kernel's priorities cannot be used")
    options = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    if options.no_priority:
        priority.method = lambda: None
    print(f"core {options.core}, priority by {priority.method()}, load {os.getloadavg()[0]:.1f}")
    kinds, rounds = ["alone", "unthrottled", "coordinated"], []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        bench = Bench(Path(folder), options.core, stack)
        for number in range(options.rounds):
            # The other two are steady from their first batch, so they need less time.
            order = kinds[number % 3 :] + kinds[: number % 3]
            rounds.append({})
            for kind in order:
                for _ in range(options.tries):
                    run = rounds[-1][kind] = bench.run(kind, options.seconds / (1 if kind == "coordinated" else 4))
                    parts = f"the neighbour had {run.neighbour:.0%} of the core, and other programs {run.others:.0%}"
                    print(f"{number + 1} {kind}: {run.batch_s * 1000:.1f} ms; {parts}", flush=True)
                    if run.others <= DISTURBED:
                        break
    print(
        "\n| Guaranteed leg | Batch | Over alone | Range | Idle time used | Other programs |\n|---|--:|--:|--:|--:|--:|"
    )
    for kind in kinds:
        over = [each[kind].batch_s / each["alone"].batch_s - 1 for each in rounds]
        used = median(each[kind].neighbour / each["alone"].idle for each in rounds)
        batch_ms, spread = 1000 * median(each[kind].batch_s for each in rounds), f"{min(over):+.1%} to {max(over):+.1%}"
        others = median(each[kind].others for each in rounds)
        print(f"| {kind} | {batch_ms:.1f} ms | {median(over):+.1%} | {spread} | {used:.0%} | {others:.0%} |")


if __name__ == "__main__":
    main()
