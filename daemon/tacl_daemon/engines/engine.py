"""The interface of an engine, and the code that the Kubernetes, Slurm and command engines share."""

import hashlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from tacl.config import Config
from tacl.config.notify import URL_VARIABLE_PREFIX
from tacl.config.pool import PoolConfig
from tacl.core.pools import Identity
from tacl.errors import TaclError
from tacl.system.masking import Mask

CALL_TIMEOUT_S = 30.0
LONGEST_REASON = 500


class EngineJob(NamedTuple):
    """What an engine holds for one rental: a pod, a Slurm job, or whatever a start command made.

    pending: it waits for the engine. stuck: it will never run as it is. preempting: it will soon be preempted.
    ending: it has been told to end. ended: nothing runs, and something is left to remove. gone: nothing is left.
    """

    # The engine's own name for it.
    id: str
    rental: str
    worker: str
    state: Literal["pending", "stuck", "running", "preempting", "ending", "ended", "gone"] = "pending"
    # In the engine's words, why it waits or has ended.
    reason: str = ""
    preempted: bool = False


class Engine(ABC):
    """Lists, starts and stops one pool's jobs. Its methods block, may run on several threads, and raise TaclError."""

    # The least time between two listings.
    listing_pause_s = 3.0

    def __init__(self, name: str, config: Config) -> None:
        self.name = name
        self.reconfigure(config)
        # `owner` labels this pool's jobs. It leaves Redis out, so that the jobs are still found if Redis moves.
        store = config.store.rstrip("/") if "://" in config.store else os.path.realpath(config.store)
        self.owner = hashlib.sha256(os.fsencode(f"{config.namespace}\n{store}\n{name}")).hexdigest()[:12]
        self._lock, self._next_call_s = threading.Lock(), 0.0

    def reconfigure(self, config: Config) -> None:
        self.settings: PoolConfig = config.pools[self.name]
        self._config = config

    @abstractmethod
    def jobs(self) -> list[EngineJob]:
        """Every job of this pool, and no other. It includes each job whose `start` had returned before the call."""

    @abstractmethod
    def start(self, identity: Identity) -> EngineJob:
        """Start a job that runs this worker. If it raises, the job may exist all the same."""

    @abstractmethod
    def stop(self, job: EngineJob) -> None:
        """Stop the job and remove it. A job that is already gone is not an error."""

    @abstractmethod
    def check(self) -> Iterator[str]:
        """For `tacl doctor`: try what can be tried without starting a worker, and say what was found to be right."""

    def last_output(self, job: EngineJob) -> str:
        """What the worker of an ended job printed last, if that is not in the job's reason."""
        return ""

    def _await_turn(self) -> None:
        """Call this before each call to the engine. It keeps them to the pool's `calls_per_second`."""
        with self._lock:
            now_s = time.monotonic()
            turn_s = max(self._next_call_s, now_s)
            self._next_call_s = turn_s + 1 / self.settings.calls_per_second
        time.sleep(turn_s - now_s)

    def _template(self) -> str:
        file = Path(self.settings.template or "")
        try:
            return file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise TaclError(f"cannot read the template {file}: {getattr(error, 'strerror', error)}") from None

    def _run(
        self,
        argv: Sequence[str],
        changes: Mapping[str, str | None],
        *,
        text: str = "",
        timeout_s: float = CALL_TIMEOUT_S,
    ) -> str:
        """Run a program with `text` as its input, and return its output. Its background processes are left running.

        It has the scheduler's environment with these `changes`, where None takes a variable out.
        """
        self._await_turn()
        values = {**os.environ, "TACL_CONFIG": str(self._config.path), **changes}
        env = {name: value for name, value in values.items() if value is not None}
        env = {name: value for name, value in env.items() if not name.startswith(URL_VARIABLE_PREFIX)}
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            try:
                process = subprocess.Popen(
                    argv,
                    cwd=self._config.path.parent,
                    env=env,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=errors,
                    start_new_session=True,
                )
            except OSError as error:
                raise TaclError(f"cannot run {argv[0]}: {error.strerror}") from None
            try:
                process.communicate(text.encode(), timeout_s)
            except subprocess.TimeoutExpired:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise TaclError(f"{Path(argv[0]).name} did not end within {timeout_s:g} s") from None
            if process.returncode:
                said = errors if errors.seek(0, os.SEEK_END) else output
                size = said.seek(0, os.SEEK_END)
                words = Mask(env).read(said, size - LONGEST_REASON, size).decode(errors="replace").strip()
                raise TaclError(words or f"it exited with {process.returncode}")
            output.seek(0)
            return output.read().decode(errors="replace")


def one_line(reason: str) -> str:
    """Shorten a reason in the middle, since it starts with its cause and ends with the worker's last output."""
    line, half = " ".join(reason.encode(errors="replace").decode().split()), LONGEST_REASON // 2
    return line if len(line) <= LONGEST_REASON else f"{line[:half]} … {line[-half:]}"
