"""The user's own start and stop commands. They cannot list what they made, so the store keeps a note of each start."""

from collections.abc import Iterator

from tacl.config import Config
from tacl.config.model import Command
from tacl.core.pools import Identity
from tacl.errors import TaclError
from tacl.store import Store
from tacl.system.shell import argv_of
from tacl_daemon.engines.engine import Engine, Job


class Commands(Engine):
    survey_s = 5.0

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self._store, self._folder = Store(config.store), f"pools/{name}"

    def jobs(self) -> list[Job]:
        notes = ((key, key.rpartition("/")[2].partition(".")) for key in self._store.list(self._folder))
        return [Job(key, rental, worker) for key, (rental, _, worker) in notes]

    def start(self, identity: Identity) -> Job:
        key = f"{self._folder}/{identity.rental}.{identity.worker}"
        self._store.put(key, b"")
        self._call("start", self.settings.start, identity)
        return Job(key, identity.rental, identity.worker)

    def stop(self, job: Job) -> None:
        own = self.settings
        self._call("stop", own.stop, Identity(job.worker, job.rental, own.device, own.leave_after))
        self._store.delete(job.id)

    def check(self) -> Iterator[str]:
        yield f"the store notes {len(self.jobs()):,} of its workers as started; its commands were not run"

    def _call(self, key: str, command: Command | None, identity: Identity) -> None:
        assert command is not None
        env = identity.environment() | {"TACL_POOL": self.name, "TACL_NUMBER": identity.worker.rpartition("-")[2]}
        try:
            self._run(argv_of(command), env, timeout_s=self.settings.start_timeout)
        except TaclError as error:
            raise TaclError(f'its "{key}" command failed: {error}') from None
