"""Runs a model's `on_publish` command for each version that goes live, until it succeeds."""

import os
import signal
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import structlog

from tacl.config import inherited_environment
from tacl.config.model import ModelConfig
from tacl.core.backoff import backoff_s
from tacl.errors import TaclError
from tacl.store import ModelStore
from tacl.store.model import Damaged
from tacl.store.records import Record, Rollback, Version
from tacl.system.masking import Mask
from tacl.system.shell import argv_of

log = structlog.get_logger()

FIRST_PAUSE_S, LONGEST_PAUSE_S, TIMEOUT_S = 1.0, 300.0, 1800.0
_DONE, _FAILED = "announced.json", "unannounced.json"


def failure(store: ModelStore, live_since: int) -> str | None:
    """Why the command last failed for the live version, unless it has succeeded since."""
    record, why = store.read(_FAILED, tuple[int, str]) or (None, None)
    return why if record == live_since and (store.read(_DONE, int) or 0) < live_since else None


class OnPublishRunner:
    """Runs the command for each change of the live version: in order, at least once, and on a thread of its own.

    A run that fails is retried until it succeeds or another version is live. The number of the last record for which
    the command ran is kept in the store, because another scheduler may have been the leader meanwhile.
    """

    def __init__(self, store: ModelStore) -> None:
        self._store = store
        self._thread: threading.Thread | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = threading.Event()

    def start_if_due(self, model: ModelConfig) -> None:
        """Start the thread, if the command has not yet run for the live version."""
        self._model = model
        if self._thread and self._thread.is_alive():
            return
        if (since := self._live_since()) <= self._last_done():
            return
        if model.on_publish is None:
            self._store.write(_DONE, since)
        else:
            self._thread = threading.Thread(target=self._catch_up, daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._kill()

    def _live_since(self) -> int:
        return last.state.live_since if (last := self._store.last()) else 0

    def _last_done(self) -> int:
        return self._store.read(_DONE, int) or 0

    def _catch_up(self) -> None:
        try:
            while self._live_since() > (done := self._last_done()):
                record = next(each for each in self._store.records(after=done) if each.state.live_since == each.number)
                self._run_until_done(record, self._store.version(record.state.live or 0))
                if self._stopping.is_set():
                    return
                # If another scheduler has run the command for a later version meanwhile, run it for the live one again.
                self._store.write(_DONE, max(record.number, min(self._last_done(), self._live_since() - 1)))
        except (OSError, TaclError) as error:
            log.warning("on_publish put off", model=self._store.name, error=str(error))

    def _run_until_done(self, record: Record, version: Version) -> None:
        failures, about = 0, {"model": self._store.name, "version": version.version}
        while self._last_done() < record.number and self._store.files.exists(version.folder):
            if not (error := self._run(record, version)) or self._stopping.is_set():
                return
            failures += 1
            pause_s = backoff_s(failures, FIRST_PAUSE_S, LONGEST_PAUSE_S)
            log.error("on_publish failed", **about, retry_in_s=pause_s, error=error)
            first, *more = error.splitlines()
            with suppress(OSError):
                self._store.write(_FAILED, (record.number, ": ".join([first, *more[-1:]])[:300]))
            for _ in range(round(pause_s / FIRST_PAUSE_S)):
                if self._stopping.wait(FIRST_PAUSE_S) or self._live_since() > record.number:
                    return

    def _run(self, record: Record, version: Version) -> str | None:
        """Run the command once. Return what went wrong, or None if it succeeded."""
        model = self._model
        if model.on_publish is None:
            return None
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
            try:
                folder = self._store.fetch_version(version, Path(scratch))
            except Damaged as damage:
                return str(damage)
            own = {
                "TACL_MODEL_NAME": self._store.name,
                "TACL_MODEL": str(folder),
                "TACL_VERSION": str(version.version),
                "TACL_VERSION_URL": self._store.files.url(version.folder),
                "TACL_EVENT": "rollback" if isinstance(record.change, Rollback) else "publish",
            }
            try:
                self._process = subprocess.Popen(
                    argv_of(model.on_publish),
                    cwd=model.workdir,
                    env=inherited_environment() | model.env | own,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                if self._stopping.is_set():  # `stop` came as it started.
                    self._kill()
                code = self._process.wait(TIMEOUT_S)
            except (OSError, subprocess.TimeoutExpired) as error:
                self._kill()
                return str(error)
            size = output.seek(0, os.SEEK_END)
            last = Mask(os.environ | model.env).read(output, size - 2000, size).decode(errors="replace")
            return f"it exited with {code}\n{last}".strip() if code else None

    def _kill(self) -> None:
        if (process := self._process) and process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
