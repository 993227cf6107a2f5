"""One model's part of the store: its history, and the files of its updates."""

import re
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tacl.core.domain import TRIAL_PREFIX, Checkpoint
from tacl.errors import TaclError
from tacl.store.checksums import (
    Checksums,
    by_path,
    checksums_of,
    difference_in_content,
    difference_in_sizes,
    with_stamps,
)
from tacl.store.files import UNFINISHED, Folder, files_in
from tacl.store.history import History
from tacl.store.records import Candidate, Pinning, Record, Version, safe

# An attempt keeps this many of its latest checkpoints. The scheduler may not have heard of the last ones yet.
KEPT_CHECKPOINTS = 3


class CheckpointMissing(TaclError):
    """The store no longer has the checkpoint that a leg was to resume from."""


class Damaged(TaclError):
    """A version's files are not as they were published."""


class TrainerLog(NamedTuple):
    update: str
    attempt: str
    text: str


class ModelStore(History):
    """A model's records and files. Each attempt writes to its own folders, so an abandoned attempt cannot do harm."""

    def update_key(self, update: str) -> str:
        return f"updates/{safe(update)}"

    def output_key(self, update: str, attempt: str) -> str:
        return f"outputs/{safe(update)}/{safe(attempt)}"

    def checksums_key(self, folder: str) -> str:
        """The key of an output's checksums, which lie beside its folder."""
        return f"{folder}.json"

    def batch_key(self, batch: str, suffix: str = "jsonl") -> str:
        """The key of a batch's file.

        The watcher's batches are in batches/, and the scheduler's in their update's folder.
        """
        is_own = re.fullmatch(r"updates/[\w~+-]+/\w+", batch)
        return f"{batch}.{suffix}" if is_own else f"batches/{safe(batch)}.{suffix}"

    def remove_batch(self, batch: str) -> None:
        for suffix in ("jsonl", "all.jsonl", "skipped.jsonl", "json"):
            self.files.remove(self.batch_key(batch, suffix))

    def search_key(self, search: str) -> str:
        return f"searches/{safe(search)}"

    def pinning(self, update: str) -> Pinning | None:
        return self.read(f"{self.update_key(update)}/pin.json", Pinning)

    def pin(self, pinning: Pinning) -> Pinning:
        """Store an update's pinning, unless it has one already. Returns the one that is stored."""
        try:
            self.write(f"{self.update_key(pinning.update)}/pin.json", pinning, exclusive=True)
        except FileExistsError:
            return self.pinning(pinning.update) or pinning
        return pinning

    def fetch_base(self, update: str, into: Path) -> Path | None:
        """Copy the version that the update starts from, if any. It must be a copy, since a trainer may write to it."""
        if (pinning := self.pinning(update)) is None or not pinning.base_version:
            return None
        if pinning.base:
            self.files.download(pinning.base, into)
            return into
        return self.copy_version(pinning.base_version, into)

    def copy_version(self, number: int, into: Path) -> Path:
        return self._checked(self.version(number), into, download=True)

    def fetch_version(self, version: Version, into: Path) -> Path:
        """Verify a version, and return a folder to read it from: its own in a local store, or a copy in `into`."""
        if isinstance(self.files, Folder):
            return self._checked(version, Path(self.files.url(version.folder)), download=False)
        return self._checked(version, into, download=True)

    def check_version(self, version: Version) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            self.fetch_version(version, Path(scratch))

    def check_sizes(self, version: Version) -> None:
        checksums = self.checksums(version)
        stats = self.files.stats(version.folder, by_path(checksums))
        self.refuse(version, difference_in_sizes(checksums, stats))

    def checksums(self, version: Version) -> Checksums | None:
        found = self.read(version.checksums, Checksums) if version.checksums else None
        self.refuse(version, "its checksums are gone" if version.checksums and found is None else None)
        return found

    def refuse(self, version: Version, damage: str | None) -> None:
        """Raise Damaged, if there is any damage."""
        if damage:
            raise Damaged(
                f'version {version.version} of "{self.name}" is damaged: {damage}; '
                f"restore {self.files.url(version.folder)} from a backup, or roll back to a version that is whole"
                + "; if it is a waiting candidate, reject it"
                * isinstance(version, Candidate)
            )

    def _checked(self, version: Version, folder: Path, *, download: bool) -> Path:
        checksums = self.checksums(version)
        if download:
            with suppress(FileNotFoundError):
                self.files.download(version.folder, folder)
        self.refuse(version, difference_in_content(checksums, folder))
        return folder

    def roll_back(self, version: int | None = None, by: str | None = None) -> Record:
        """Make an earlier, undamaged version live again: by default, the one that was live before."""
        return self._roll_back(version, self.check_version, by)

    def save_checkpoint(self, update: str, attempt: str, epoch: int, folder: Path) -> None:
        key = f"{self.update_key(update)}/checkpoints/{safe(attempt)}"
        self.files.upload(folder, f"{key}/{epoch}")
        for old in sorted(map(int, filter(str.isdigit, self.files.list(key))))[:-KEPT_CHECKPOINTS]:
            self.files.remove(f"{key}/{old}")

    def fetch_checkpoint(self, update: str, checkpoint: Checkpoint, into: Path) -> Path:
        key = f"{self.update_key(update)}/checkpoints/{safe(checkpoint.attempt)}/{checkpoint.epoch}"
        try:
            self.files.download(key, into)
        except FileNotFoundError as error:
            raise CheckpointMissing(
                f"its checkpoint is gone, so the next attempt starts from the first epoch: {error}"
            ) from None
        return into

    def save_output(self, update: str, attempt: str, folder: Path) -> None:
        if not files_in(folder, "TACL_OUT"):
            raise TaclError("the trainer left no file in TACL_OUT")
        # This file lets the clean-up find output that arrives after its update has ended.
        self.write(f"{self.update_key(update)}/output.json", update)
        self.save_model(folder, self.output_key(update, attempt))

    def save_model(self, source: Path, key: str) -> None:
        """Store a folder or a file, with checksums that are taken before the upload."""
        checksums = checksums_of(source)
        self.files.upload(source, key)
        self.write(self.checksums_key(key), with_stamps(checksums, self.files.stats(key)))

    def save_log(self, update: str, attempt: str, file: Path) -> None:
        """Store a trainer's log, replacing the earlier copy."""
        with open(file, "rb") as log:
            self.files.put(f"logs/{safe(update)}.{safe(attempt)}.log", iter(partial(log.read, 1 << 20), b""))

    def logs(self, update: str | None = None) -> list[TrainerLog]:
        """The log of each of an update's attempts, oldest first.

        With None, of the last update that logged, except trials.
        """
        times = self.files.list("logs")
        names = [name.split(".") for name in sorted(times, key=times.__getitem__) if not name.startswith(UNFINISHED)]
        own = [name[0] for name in names if not name[0].startswith(TRIAL_PREFIX)]
        wanted = (safe(update), update) if update is not None else own[-1:]
        found = []
        for name in names:
            if name[0] in wanted and len(name) == 3:
                with self.files.open(f"logs/{'.'.join(name)}") as file:
                    found.append(TrainerLog(update or name[0], name[1], file.read().decode(errors="replace")))
        return found
