"""A GPU that trainers can run on, behind the fake NVML. Its speeds and watts follow those measured on an H100.

Every process appends what it does to one log, and replays that log. No lock is held, so any of them may be stopped or
killed at any moment. As on a real GPU, work that has been launched goes on without its process.
"""

import os
import queue
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# The board's draw with no process on it, and with any.
IDLE_W, AWAKE_W = 73.0, 117.0
# NVML's utilisation is a mean over this long.
SAMPLE_S = 0.2


class Kind(NamedTuple):
    """A trainer alone: the seconds of a step, the share of the GPU that it keeps busy, and the board's watts."""

    step_s: float
    load: float
    watts: float


# Steps and watts were measured with driver 580 and PyTorch 2.11. The loads are fitted to the speeds of their mixes.
KINDS = {
    "mlp": Kind(1 / 259.5, 0.28, 139),
    "lstm": Kind(1 / 51.6, 0.2, 144),
    "resnet18": Kind(1 / 60.2, 0.22, 140),
    "distilbert": Kind(1 / 31.5, 0.3, 211),
    "resnet50": Kind(1 / 19.3, 1.0, 395),
}


class Board:
    """While their loads add up to over 1, all processes' work is slowed by that sum."""

    def __init__(self):
        self.now_s, self.joules, self.busy_s = None, 0.0, 0.0
        # By process: the MiB that it holds, and its kind with the seconds of work that it has left.
        self.mib, self.work = {}, {}
        self._marks = deque()

    @property
    def load(self):
        return sum(kind.load for kind, _ in self.work.values())

    @property
    def speed(self):
        return 1 / max(1.0, self.load)

    @property
    def watts(self):
        above_w = self.speed * sum(kind.watts - AWAKE_W for kind, _ in self.work.values())
        return (AWAKE_W if self.mib else IDLE_W) + above_w

    @property
    def utilisation(self):
        then_s, busy_s, rate = self._marks[0]
        busy_s += rate * max(0.0, self.now_s - SAMPLE_S - then_s)
        return min(1.0, max(0.0, self.busy_s - busy_s) / SAMPLE_S)

    def launch(self, pid, kind, seconds):
        self.work[pid] = kind, seconds + self.work.get(pid, (kind, 0.0))[1]

    def advance(self, to_s):
        self.now_s = to_s if self.now_s is None else self.now_s
        while True:
            speed, rate = self.speed, min(1.0, self.load)
            self._marks.append((self.now_s, self.busy_s, rate))
            wanted_s = max(0.0, to_s - self.now_s)
            took_s = min([wanted_s, *(left_s / speed for _, left_s in self.work.values())])
            self.now_s, self.joules = self.now_s + took_s, self.joules + took_s * self.watts
            self.busy_s += took_s * rate
            left = {pid: (kind, left_s - took_s * speed) for pid, (kind, left_s) in self.work.items()}
            self.work = {pid: work for pid, work in left.items() if work[1] > 1e-9}
            if took_s == wanted_s:
                break
        while len(self._marks) > 1 and self._marks[1][0] <= self.now_s - SAMPLE_S:
            self._marks.popleft()


class Log:
    def __init__(self, file):
        self._file, self._read, self._lock = Path(file), 0, threading.Lock()
        self._descriptor = os.open(file, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self.board = Board()

    def append(self, pid, *words):
        os.write(self._descriptor, " ".join(map(str, [time.monotonic(), pid, *words])).encode() + b"\n")

    def ask(self, question):
        """Answer a question about the board as it is now."""
        with self._lock:
            text = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._read, self._read)
            whole = text[: text.rfind(b"\n") + 1]
            self._read += len(whole)
            for at_s, pid, what, amount in map(str.split, whole.decode().splitlines()):
                self.board.advance(float(at_s))
                if what in KINDS:
                    self.board.launch(int(pid), KINDS[what], float(amount))
                elif int(amount):
                    self.board.mib[int(pid)] = int(amount)
                else:
                    self.board.mib.pop(int(pid), None)
            self.board.advance(time.monotonic())
            return question(self.board)

    def facts(self):
        """What NVML shows."""
        for pid in self.ask(lambda board: list(board.mib)):
            with suppress(OSError):
                if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z":
                    continue
            self.append(pid, "holds", 0)
        return self.ask(
            lambda board: {
                "watts": board.watts,
                "joules": 1e6 + board.joules,
                "use": round(100 * board.utilisation),
                "used_mib": sum(board.mib.values()),
                "processes": [{"pid": pid, "usedGpuMemory": mib << 20} for pid, mib in board.mib.items()],
            }
        )


class Context:
    """A trainer's hold on the GPU. It is also the `device` of tacl's pacer, in the place of PyTorch's."""

    def __init__(self, kind, mib, total_mib=81559):
        self._kind, self._pid, self._log = kind, os.getpid(), Log(os.environ["FAKE_NVML"] + ".log")
        if self._log.facts()["used_mib"] + mib > total_mib:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        self._log.append(self._pid, "holds", mib)
        self._awaited = queue.SimpleQueue()
        threading.Thread(target=self._await_work, daemon=True).start()

    def launch(self, steps=1):
        self._log.append(self._pid, self._kind, steps * KINDS[self._kind].step_s)

    def finish(self):
        # Others may end meanwhile, so it never sleeps for longer than its work would take alone.
        while left_s := self._log.ask(lambda board: board.work.get(self._pid, (None, 0.0))[1]):
            time.sleep(left_s)

    def when_finished(self, then):
        self._awaited.put(then)

    def fit(self, cap_gb, guaranteed):
        pass

    def figures(self):
        return {}

    def _await_work(self):
        while then := self._awaited.get():
            self.finish()
            then()
