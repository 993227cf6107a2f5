"""NVIDIA's Multi-Process Service, under which the kernels of a GPU's legs run side by side and not in turns."""

import os
import select
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import structlog

from tacl.errors import TaclError
from tacl_workers.leg.process import GuardedProcess, GuardSettings

CONTROL = "nvidia-cuda-mps-control"
START_S, QUIT_S = 5.0, 2.0

log = structlog.get_logger()


class Mps:
    """One worker's own MPS daemon. It keeps the GPU awake, so it runs only while a leg does.

    It runs under a guard like any trainer, so it ends with the agent. `env` names the GPU, and `held` has the
    descriptors of the agent's locks.
    """

    def __init__(self, env: Mapping[str, str], held: tuple[int, ...]) -> None:
        if (control := shutil.which(CONTROL)) is None:
            raise TaclError(f'worker.mps: {CONTROL} is not on the PATH; install it, or take out "mps"')
        self._control, self._env, self._held = control, env, held
        self._lock, self._stack, self._legs = threading.Lock(), ExitStack(), 0
        self._client_env: dict[str, str] = {}

    @contextmanager
    def serving(self) -> Iterator[dict[str, str]]:
        """Yield the environment that connects a trainer to the daemon. It is empty if the daemon did not start."""
        with self._lock:
            if not self._legs:
                self._client_env = self._start()
            self._legs += 1
        try:
            yield self._client_env
        finally:
            with self._lock:
                self._legs -= 1
                if not self._legs:
                    self._stack.close()

    def _start(self) -> dict[str, str]:
        # The path of a socket must be short, and a worker's scratch folder may not be.
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tacl-mps-", ignore_cleanup_errors=True))
        client_env, said = {"CUDA_MPS_PIPE_DIRECTORY": folder}, Path(folder, "output")
        env = {**os.environ, **self._env, **client_env, "CUDA_MPS_LOG_DIRECTORY": folder}
        with said.open("wb") as output:
            command, guard_settings = (self._control, "-f"), GuardSettings(held=self._held)
            daemon = GuardedProcess(
                command, workdir=folder, env=env, guard_settings=guard_settings, stdout=output, stderr=output
            )
        self._stack.callback(self._stop, daemon, env)
        give_up_s = time.monotonic() + START_S
        while not Path(folder, "control").exists():
            if daemon.exit_status or time.monotonic() > give_up_s:
                log.warning("MPS did not start, so legs run without it", why=said.read_text(errors="replace")[-300:])
                return {}
            if select.select([daemon], [], [], 0.01)[0]:
                daemon.listen()
        return client_env

    def _stop(self, daemon: GuardedProcess, env: Mapping[str, str]) -> None:
        if not daemon.exit_status:
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run([self._control], input=b"quit\n", env=env, capture_output=True, timeout=QUIT_S)
        daemon.kill()
        while not daemon.exit_status:
            daemon.listen()
