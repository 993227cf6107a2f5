"""Measure real workers under a real `tacl up`: python benchmarks/workers.py overhead | classes [SEED]

overhead: what a leg and an epoch cost beyond the trainer, and what an idle agent uses.
classes: two CPU classes, of one core and of up to four. How well times are predicted, and where bounds send work.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil

from tacl import config, machine
from tacl.bus import Bus
from tacl.bus.log import BEGINNING, Log
from tacl.bus.messages import Message, decode
from tacl.client import Client
from tacl.core.events import Concluded, Configured, Entry, LegEnded, WorkerJoined
from tacl.core.instructions import Settle
from tacl.estimates import predictions

TRAINER = """
import os, pathlib, numpy as np, tacl
files = pathlib.Path(os.environ["TACL_DATA"]).read_text().splitlines()
rows = sum(len(pathlib.Path(file).read_text().splitlines()) - 1 for file in files)
rng = np.random.default_rng(0)
x, w = rng.standard_normal((rows, 2048), "float32"), rng.standard_normal((2048, 2048), "float32") / 100
def save(folder): np.save(folder / "w", w[:8])
def load(folder): w[:8] = np.load(folder / "w.npy")
for epoch in tacl.epochs(save=save, load=load):
    for step in range(2):
        w -= 1e-6 * x.T @ np.tanh(x @ w)
save(pathlib.Path(os.environ["TACL_OUT"]))
"""


class Pool:
    """`tacl up` in a folder, with a copy of the scheduler's state that follows the log."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self._stack = folder, stack
        self.state, self.legs, self.outcomes = machine.State(), [], []
        self._unread, self._position = [], BEGINNING
        self.up = self.start("up")
        self.config = config.load(folder / "tacl.toml")
        while "tacl is up" not in (folder / "output").read_text():
            if self.up.poll() is not None:
                sys.exit((folder / "output").read_text())
            time.sleep(0.1)
        self._log = Log(Bus.of(self.config).connection)
        self.until(WorkerJoined)

    def start(self, *words: str) -> psutil.Popen:
        output = self._stack.enter_context((self.folder / "output").open("a"))
        command = [sys.executable, "-m", "tacl_ops", *words]
        process = psutil.Popen(command, cwd=self.folder, stdout=output, stderr=subprocess.STDOUT)
        self._stack.callback(process.wait)
        self._stack.callback(process.terminate)
        return process

    def until(self, kind: type):
        while True:
            while not self._unread:
                self._unread = self._log.read(self._position, 1)[::-1]
            line = self._unread.pop()
            self._position, said = line.position, decode(line.message, Message)
            if isinstance(said.event, LegEnded):
                self._note(said.event)
            todo = machine.apply(self.state, Entry(said.id, line.at_s, said.event))
            self.outcomes += [each.outcome for each in todo if isinstance(each, Settle)]
            if isinstance(said.event, kind):
                return said.event

    def _note(self, ended: LegEnded) -> None:
        """The profile has not learnt from this leg yet."""
        assert not ended.error, ended.error
        update = self.state.updates[self.state.attempts[ended.attempt]]
        leg, name, predicted_s = update.attempt.leg, update.attempt.worker_class, None
        epochs = ended.epoch - leg.first_epoch
        if profile := predictions.profile_of(self.state, update.profile, name, None):
            around_s = profile.handover_s if leg.resume and profile.handover_s else profile.startup_s
            predicted_s = profile.epoch_s.at(update.samples) * epochs + around_s
        self.legs.append((name, epochs, predicted_s, ended))


def overhead(folder: Path, stack: ExitStack) -> None:
    loop = "import tacl\nfor _ in tacl.epochs(save=print, load=print): pass"
    (folder / "loop.py").write_text(loop)
    (folder / "tacl.toml").write_text("""
        worker.gpus = []
        models.empty = { command = 'echo > "$TACL_OUT/model"' }
        models.loop = { command = 'python -S loop.py && echo > "$TACL_OUT/model"', epochs = 5000 }
    """)
    pool = Pool(folder, stack)
    client = stack.enter_context(Client(folder / "tacl.toml"))
    for model in ["empty"] * 40 + ["loop"]:
        client.submit(model)
        pool.until(Concluded)
    *empty, loop_s = (ended.busy_s for *_, ended in pool.legs)
    print(f"a leg of a trainer that only writes one file: median {1000 * median(empty):.0f} ms")
    print(f"an empty epoch: {1000 * loop_s / 5000:.2f} ms")
    (agent,) = (child for child in pool.up.children() if "worker" in child.cmdline())
    before_s = sum(agent.cpu_times()[:2])
    time.sleep(20)
    print(
        f"idle agent: {(sum(agent.cpu_times()[:2]) - before_s) / 20:.2%} of a core, {agent.memory_info().rss >> 20} MB"
    )


def classes(folder: Path, stack: ExitStack) -> None:
    first, *others = sorted(os.sched_getaffinity(0))

    def write(file: str, name: str, cores: list[int], within_s: float) -> None:
        (folder / file).write_text(f"""
            worker = {{ name = "{name}", cpu_class = "{name}", cores = {cores}, gpus = [] }}
            [models.m]
            command = "python train.py"
            data = "data"
            train_on = "new"
            settle = 0
            epochs = 10
            within = {within_s}
        """)

    (folder / "data").mkdir()
    (folder / "train.py").write_text(TRAINER)
    write("tacl.toml", "small", [first], 600)
    write("large.toml", "large", others[:4] if others[1:] else [first, *others], 600)
    pool = Pool(folder, stack)
    pool.start("worker", "--config", "large.toml")
    pool.until(WorkerJoined)
    sizes, errors = random.Random(int(sys.argv[2]) if sys.argv[2:] else 0), []
    print("update  rows  bound  late  legs: class, epochs, predicted s, actual s, J")
    within_s = 600.0
    for number, tight in enumerate([False] * 7 + [True] * 4 + [False] * 2, 1):
        rows, small = sizes.randint(1000, 2000), predictions.profile_of(pool.state, "m", "small", None)
        # A tight bound is what the small class needs for the epochs alone.
        if (wanted_s := round(10 * small.epoch_s.at(rows), 1) if tight else 600.0) != within_s:
            write("tacl.toml", "small", [first], within_s := wanted_s)
            pool.until(Configured)
        pool.legs = []
        (folder / "draft").write_text("x\n" + "".join(f"{number}.{row}\n" for row in range(rows)))
        (folder / "draft").rename(folder / "data" / f"{number}.csv")
        pool.until(Concluded)
        shown = ""
        for name, epochs, predicted_s, ended in pool.legs:
            shown += (
                f"  {name} {epochs} {predicted_s or float('nan'):.2f} {ended.busy_s:.2f} {ended.energy.total_j:.0f}"
            )
            if number > 5 and predicted_s:
                errors.append(abs(predicted_s / ended.busy_s - 1))
        print(f"{number:6} {rows:5} {within_s:6} {pool.outcomes[-1].late!s:5}{shown}", flush=True)
    print(f"after five updates, legs are predicted within {median(errors):.1%} (median), {max(errors):.1%} (worst)")
    for name in ("small", "large"):
        profile = predictions.profile_of(pool.state, "m", name, None)
        took_s = 10 * profile.epoch_s.at(1500) + profile.startup_s
        print(f"{name}: 1,500 rows take {took_s:.1f} s and {took_s * profile.watts:.0f} J")


if __name__ == "__main__":
    if sys.argv[1:2] not in (["overhead"], ["classes"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as cleanup:
        {"overhead": overhead, "classes": classes}[sys.argv[1]](Path(temporary), cleanup)
