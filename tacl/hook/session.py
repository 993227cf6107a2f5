"""The trainer's side of the line protocol."""

from __future__ import annotations

import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from tacl.errors import TaclError
from tacl.hook import gang, pacing, randomness


class Session:
    """One leg's connection to its worker, through the two named pipes in the environment."""

    def __init__(self) -> None:
        self.epochs = int(os.environ["TACL_EPOCHS"])
        self.first_epoch = int(os.environ["TACL_FIRST_EPOCH"])
        self.resume = Path(os.environ["TACL_RESUME"]) if os.environ["TACL_RESUME"] else None
        self._checkpoint = Path(os.environ["TACL_CHECKPOINT"])
        self._reports = os.open(os.environ["TACL_REPORTS"], os.O_WRONLY)
        self._answers = os.open(os.environ["TACL_ANSWERS"], os.O_RDONLY)
        self._pid = os.getpid()
        self._rank = gang.rank()

    @classmethod
    def of_this_leg(cls) -> Session | None:
        """None outside tacl, and for a model without `epochs`."""
        return cls() if os.environ.get("TACL_EPOCHS") and os.environ.get("TACL_REPORTS") else None

    def start(self) -> None:
        """Call this once the checkpoint is loaded, right before the first epoch."""
        if self.resume:
            randomness.load(self.resume, self._rank)
        self._say("start")

    def end_epoch(self, done: int, save: Callable[[Path], object]) -> None:
        """Report that `done` epochs are done. This may save, and may then end the process."""
        if self._say(f"epoch {done}") != "save":
            return
        # Whether the trainer saves here depends on the clock, so saving must not change its random numbers.
        state = randomness.capture()
        save(self._checkpoint)
        states = gang.exchange(state)
        if self._rank:  # Every rank saves, since that may be a collective step. Only the first one's folder is kept.
            shutil.rmtree(self._checkpoint)
            self._checkpoint.mkdir()
        elif any(self._checkpoint.iterdir()):
            for rank, each in enumerate(states):
                randomness.save(each, self._checkpoint, rank)
        else:
            raise TaclError("save(folder) wrote nothing into the folder, so training could not go on from there")
        randomness.restore(state)
        if self._say("saved") == "exit":
            if threading.current_thread() is threading.main_thread():
                raise SystemExit(0)
            sys.stdout.flush()
            os._exit(0)  # SystemExit would end only this thread.

    def done(self) -> None:
        """Report that the loop has ended early, as with early stopping."""
        if os.getpid() == self._pid and not self._rank:  # A forked helper may drop its copy of the loop.
            self._ask("done")

    def _say(self, line: str) -> str:
        """Send a line, and return the worker's answer. In a gang only the first rank sends, and all get its answer."""
        answer = gang.exchange("" if self._rank else self._ask(line))[0]
        if pacer := pacing.current(start=False):
            pacer.skip()
        return answer

    def _ask(self, line: str) -> str:
        os.write(self._reports, line.encode() + b"\n")
        answer = os.read(self._answers, 64).decode().strip()
        if not answer:
            raise SystemExit("tacl: the worker is gone")
        return answer
