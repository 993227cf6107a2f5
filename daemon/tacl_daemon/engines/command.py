"""The user's own start and stop commands. They cannot list what they made, so the store keeps a note of each start."""

import time
from collections.abc import Iterator
from math import inf

from tacl.config import Config
from tacl.config.model import Command
from tacl.core.pools import Identity
from tacl.errors import TaclError
from tacl.store import Store
from tacl.system.shell import argv_of
from tacl_daemon.engines.engine import Engine, EngineJob

# A note in the store is named STARTING before the start command runs, and STARTED once that has returned.
STARTING, STARTED = "starting", "started"


class Commands(Engine):
    """An earlier leader's start command may outlast our stop command, so the stop is repeated after `start_timeout`."""

    listing_pause_s = 5.0

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self._store, self._folder = Store(config.store), f"pools/{name}"
        # By note, when a start that may still be under way was first stopped.
        self._first_stop_s: dict[str, float] = {}

    def jobs(self) -> list[EngineJob]:
        notes = [(key, *key.rpartition("/")[2].split(".", 2)) for key in self._store.list(self._folder)]
        started = [EngineJob(key, rental, worker) for key, stage, rental, worker in notes if stage == STARTED]
        # A stop command may go by the worker's name alone, and must not hit a later rental's machine.
        taken = {job.worker for job in started}
        starting = (EngineJob(key, rental, worker) for key, stage, rental, worker in notes if stage == STARTING)
        due = (job for job in starting if job.id not in self._first_stop_s or self._must_be_over(job.id))
        return started + [job for job in due if job.worker not in taken]

    def start(self, identity: Identity) -> EngineJob:
        first, second = (f"{self._folder}/{each}.{identity.rental}.{identity.worker}" for each in (STARTING, STARTED))
        self._store.put(first, b"")
        try:
            self._call("start", self.settings.start, identity)
        finally:
            self._store.put(second, b"")
            self._store.delete(first)
        return EngineJob(second, identity.rental, identity.worker)

    def stop(self, job: EngineJob) -> None:
        own, is_final = self.settings, job.id.startswith(f"{self._folder}/{STARTED}.") or self._must_be_over(job.id)
        self._call("stop", own.stop, Identity(job.worker, job.rental, own.device, own.leave_after))
        if is_final:
            self._store.delete(job.id)
            self._first_stop_s.pop(job.id, None)
        else:
            self._first_stop_s.setdefault(job.id, time.monotonic())

    def _must_be_over(self, note: str) -> bool:
        return time.monotonic() - self._first_stop_s.get(note, inf) > self.settings.start_timeout

    def check(self) -> Iterator[str]:
        yield f"the store notes {len(self.jobs()):,} of its workers as started; its commands were not run"

    def _call(self, key: str, command: Command | None, identity: Identity) -> None:
        assert command is not None
        env = identity.environment() | {"TACL_POOL": self.name, "TACL_NUMBER": identity.worker.rpartition("-")[2]}
        try:
            self._run(argv_of(command), env, timeout_s=self.settings.start_timeout)
        except TaclError as error:
            raise TaclError(f'its "{key}" command failed: {error}') from None
