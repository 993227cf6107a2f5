"""Keeps a model's part of the store bounded: expired versions, old logs and what ended updates left."""

import re
import time
from collections.abc import Callable
from contextlib import suppress

from tacl.core.domain import TRIAL_PREFIX
from tacl.store import ModelStore
from tacl.store.files import UNFINISHED, Folder
from tacl.store.history import Overtaken
from tacl.store.ledger import Ledger
from tacl.store.records import Abandoned, Candidate, Rejection, Result, Version, rejection_label, safe

KEPT_LOGS = 200
# An update's folder is a leftover once the scheduler has not had it open for this long.
LEFTOVER_S = 600.0
# Only a crash leaves a half-written file, so each scheduler looks once for those that are this old.
DRAFT_S = 86_400.0
# How often tacl checks whether other models still use a version that has expired.
SPARED_S = 60.0
_EXPIRED, _SPARED = "expired.json", "spared.json"
_LABEL = re.compile(r"r?[1-9][0-9]*")
# A project may have had a models/NAME/logs of its own before it came to tacl.
_OWN_LOG = re.compile(rf"[^.]+\.[^.]+\.log|{re.escape(UNFINISHED)}\w+")


class Upkeep:
    def __init__(self, store: ModelStore, ledger: Callable[[], Ledger], needed: Callable[[], set[int]] = set) -> None:
        """`needed` returns the versions that other models still use. Those keep their files past `keep`."""
        self._store, self._ledger, self._needed = store, ledger, needed
        self._spared: list[int] | None = None
        self._next_spared_s = 0.0
        self._expired: int | None = None
        self._strays: set[str] = set()
        self._next_sweep_s = 0.0
        # The id of the last record as of which no candidate's files were due for removal.
        self._candidates_checked = ""

    def discard(self, update: str) -> None:
        self._clear(safe(update))
        if (ledger := self._ledger()).standing.rejected or ledger.standing.waiting:
            self._expire_candidates()
        ledger.summarise()

    def tend(self, open_updates: set[str]) -> None:
        self._expire()
        self._expire_candidates()
        if time.monotonic() >= self._next_sweep_s:
            if not self._next_sweep_s and isinstance(self._store.files, Folder):
                self._sweep_drafts(self._store.files)
            self._sweep(open_updates)
            self._next_sweep_s = time.monotonic() + LEFTOVER_S

    def _clear(self, name: str) -> None:
        """The update's own folder goes last, since by it a sweep finds what a crash has left."""
        files, outputs, ledger = self._store.files, f"outputs/{name}", self._ledger()
        if attempts := files.list(outputs):
            result = None if name.startswith(TRIAL_PREFIX) else self._final_result(ledger, name)
            if isinstance(result, Version | Rejection) and result.folder:
                if isinstance(result, Candidate | Rejection):
                    label = (
                        str(result.version)
                        if isinstance(result, Candidate)
                        else rejection_label(ledger.record_of(name))
                    )
                    files.point(f"candidates/{label}", "../" * isinstance(files, Folder) + result.folder)
                    self._candidates_checked = ""
                for folder in (f"{outputs}/{attempt}" for attempt in attempts):
                    if folder not in (result.folder, result.checksums):
                        files.remove(folder)
            else:
                files.remove(outputs)
        files.remove(f"updates/{name}")

    def _final_result(self, ledger: Ledger, name: str) -> Result:
        """Another scheduler may be about to publish the update, so the records decide which of the two holds."""
        while (result := ledger.result_of(name)) is None:
            with suppress(Overtaken):
                ledger.commit(Abandoned(folder=name))
        return result

    def _expire(self) -> None:
        store, last = self._store, self._store.last()
        if self._expired is None or self._expired >= (last.standing.oldest_kept if last else 1):  # It was restored.
            self._expired = store.read(_EXPIRED, int) or 0
        if self._spared is None:
            self._spared = store.read(_SPARED, list[int]) or []
        oldest_kept = last.standing.oldest_kept if last else 0
        due = range(self._expired + 1, oldest_kept)
        if not due and not (self._spared and time.monotonic() >= self._next_spared_s):
            return
        expired, needed = sorted({*due, *(each for each in self._spared if each < oldest_kept)}), self._needed()
        for version in (each for each in expired if each not in needed):
            store.files.remove(f"versions/{version}")
            # An update from scratch starts from the version that `start_from` gave, so that one keeps its files.
            if not (stored := store.version(version, last)).update.startswith("start_from-"):
                store.files.remove(stored.folder.rpartition("/")[0])
        if (spared := [each for each in expired if each in needed]) != self._spared:
            store.write(_SPARED, spared)
        if due:
            store.write(_EXPIRED, due[-1])
            self._expired = due[-1]
        self._spared, self._next_spared_s = spared, time.monotonic() + SPARED_S

    def _expire_candidates(self) -> None:
        """Remove the files of candidates that can no longer be promoted. Each has a link in candidates/ until then."""
        store, last = self._store, self._store.last()
        if last is None or last.id == self._candidates_checked:
            return
        for label in filter(_LABEL.fullmatch, store.files.list("candidates")):
            if last.standing.keeps(label):
                continue
            # It is later than `last`, or than a backup that was restored.
            if int(label.lstrip("r")) > (last.standing.last_version if label.isdecimal() else last.number):
                continue
            record, closing = store.record_of(label, last), store.closing_record(label, last)
            folder, live = getattr(record.change, "folder", None), closing and closing.standing.live
            if folder and not (live and store.version(live, last).folder == folder):
                store.files.remove(folder.rpartition("/")[0])
            store.files.remove(f"candidates/{label}")
        self._candidates_checked = last.id

    def _sweep_drafts(self, files: Folder) -> None:
        for folder in (".", "data", "records", "versions", "candidates"):
            for name, written_s in files.list(folder).items():
                if name.startswith(UNFINISHED) and time.time() - written_s > DRAFT_S:
                    files.remove(f"{folder}/{name}")

    def _sweep(self, open_updates: set[str]) -> None:
        files = self._store.files
        strays = files.list("updates").keys() - map(safe, open_updates)
        for name in strays & self._strays:
            self._clear(name)
        self._strays = strays - self._strays
        logs = {name: at_s for name, at_s in files.list("logs").items() if _OWN_LOG.fullmatch(name)}
        trials = {name for name in logs if name.startswith(TRIAL_PREFIX)}
        for kind in (trials, logs.keys() - trials):
            for name in sorted(kind, key=logs.__getitem__)[:-KEPT_LOGS]:
                files.remove(f"logs/{name}")
