"""MLflow's client runs in a child process, which takes one line of JSON for each job and answers with another.

MLflow takes seconds to import, is configured through the environment, and can hang in an upload. In a process of its
own it slows no update, and it is killed when its scheduler stops leading.
"""

import os
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import msgspec

from tacl.config.mlflow import MlflowConfig
from tacl.errors import TaclError
from tacl.store import Store
from tacl.system import extras
from tacl.system.masking import Mask

# A job may upload several large versions.
TIMEOUT_S = 3600.0
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    # MLflow would retry for minutes, and repeat calls that create things. tacl retries the whole job instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class _SyncJob(msgspec.Struct):
    settings: MlflowConfig
    store: str
    # None: only check that the registry answers.
    model: str | None
    team: str | None


class _Answer(msgspec.Struct):
    is_complete: bool = False
    error: str = ""


class RegistryProcess:
    """It starts with its first job, and again after it has died. Only `close` may be called from another thread."""

    def __init__(self, folder: Path) -> None:
        """Relative paths in the tracking URI start at `folder`."""
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    def run(
        self,
        settings: MlflowConfig,
        store: str,
        model: str | None,
        team: str | None = None,
        timeout_s: float = TIMEOUT_S,
    ) -> bool:
        """Sync a model, and return whether MLflow is now up to date. With no model, only check that MLflow answers."""
        uri, process = settings.tracking_uri(), self._started()
        assert process.stdin and process.stdout
        watchdog = threading.Timer(timeout_s, process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            process.stdin.write(msgspec.json.encode(_SyncJob(settings, store, model, team)) + b"\n")
            process.stdin.flush()
            answer = msgspec.json.decode(process.stdout.readline(), type=_Answer)
        except (OSError, ValueError):
            self.close()
            raise TaclError("MLflow's client has died or timed out") from None
        finally:
            watchdog.cancel()
        if answer.error:
            raise TaclError(Mask(os.environ | {"URI": uri}).hide(answer.error)[:400])
        return answer.is_complete

    def close(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()

    def _started(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            if not find_spec("mlflow"):
                raise TaclError(extras.missing("[mlflow]", "mlflow"))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as process; process.serve()"],
                cwd=self._folder,
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # Its log lines may hold the URI's password.
                stderr=subprocess.DEVNULL,
            )
        return self._process


def serve() -> None:
    """The child's main function. It ends with its standard input, and so with the scheduler."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # MLflow prints links to runs.
    for line in sys.stdin.buffer:
        job = msgspec.json.decode(line, type=_SyncJob)
        try:
            from tacl_daemon.registry.syncing import Registry

            registry = Registry(job.settings)
            if job.model is None:
                registry.check()
            answer = _Answer(job.model is None or registry.sync(Store(job.store).model(job.model), job.team))
        except Exception as error:
            answer = _Answer(error=" ".join(str(error).split()) or type(error).__name__)
        answers.write(msgspec.json.encode(answer) + b"\n")
        answers.flush()
