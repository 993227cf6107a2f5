"""Removes what a model no longer needs: expired versions and candidates, old logs and the files of ended updates."""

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


class Cleanup:
    def __init__(self, store: ModelStore, ledger: Callable[[], Ledger], needed: Callable[[], set[int]] = set) -> None:
        """`needed` returns the versions that other models still use. Those keep their files past `keep`."""
        self._store, self._ledger, self._needed = store, ledger, needed
        self._spared: list[int] | None = None
        self._next_spared_s = 0.0
        self._expired: int | None = None
        self._leftovers: set[str] = set()
        self._next_sweep_s = 0.0
        # The id of the last record as of which no candidate's files were due for removal.
        self._candidates_checked = ""

    def discard(self, update: str) -> None:
        self._clear(safe(update))
        if (ledger := self._ledger()).state.rejected or ledger.state.waiting:
            self._expire_candidates()
        ledger.summarise()

    def run(self, open_updates: set[str]) -> None:
        """The regular clean-up. It leaves the files of `open_updates` alone."""
        self._expire()
        self._expire_candidates()
        if time.monotonic() >= self._next_sweep_s:
            if not self._next_sweep_s and isinstance(self._store.files, Folder):
                self._remove_half_written(self._store.files)
            self._sweep(open_updates)
            self._next_sweep_s = time.monotonic() + LEFTOVER_S

    def _clear(self, name: str) -> None:
        """Remove an ended update's files, except a model that its record names.

        Its folder under updates/ goes last, because that folder is how `_sweep` finds an update after a crash.
        """
        files, outputs, ledger = self._store.files, f"outputs/{name}", self._ledger()
        if attempts := files.list(outputs):
            result = None if name.startswith(TRIAL_PREFIX) else self._final_result(ledger, name)
            if isinstance(result, Version | Rejection) and result.folder:
                if isinstance(result, Candidate | Rejection):
                    self._link_candidate(result, ledger.record_of(name))
                for folder in (f"{outputs}/{attempt}" for attempt in attempts):
                    if folder not in (result.folder, result.checksums):
                        files.remove(folder)
            else:
                files.remove(outputs)
        files.remove(f"updates/{name}")

    def _link_candidate(self, candidate: Candidate | Rejection, record: int) -> None:
        """People read a candidate's files through this link, and `_expire_candidates` finds them by it."""
        files = self._store.files
        label = str(candidate.version) if isinstance(candidate, Candidate) else rejection_label(record)
        files.point(f"candidates/{label}", f"{'../' * isinstance(files, Folder)}{candidate.folder}")
        self._candidates_checked = ""

    def _final_result(self, ledger: Ledger, name: str) -> Result:
        """The update's result. If it has none, record it as abandoned, so that no other scheduler can publish it."""
        while (result := ledger.result_of(name)) is None:
            with suppress(Overtaken):
                ledger.commit(Abandoned(folder=name))
        return result

    def _expire(self) -> None:
        """Remove the files of the versions that `keep` no longer covers, unless another model still uses them."""
        store, last = self._store, self._store.last()
        if self._expired is None or self._expired >= (last.state.oldest_kept if last else 1):  # The store went back.
            self._expired = store.read(_EXPIRED, int) or 0
        if self._spared is None:
            self._spared = store.read(_SPARED, list[int]) or []
        oldest_kept = last.state.oldest_kept if last else 0
        due = range(self._expired + 1, oldest_kept)
        if not due and not (self._spared and time.monotonic() >= self._next_spared_s):
            return
        expired, needed = sorted({*due, *(each for each in self._spared if each < oldest_kept)}), self._needed()
        for version in (each for each in expired if each not in needed):
            store.files.remove(f"versions/{version}")
            # An update from scratch starts from the version that `start_from` gave, so that one keeps its files.
            if not (stored := store.version(version, last)).is_imported:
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
            if last.state.keeps(label):
                continue
            if int(label.lstrip("r")) > (last.state.last_version if label.isdecimal() else last.number):
                continue  # It was made after `last` was read.
            # A restored backup may have links whose labels have since gone to other kinds of record.
            change, closing = store.record_of(label, last).change, store.closing_record(label, last)
            if isinstance(change, Candidate if label.isdecimal() else Rejection) and change.folder and closing:
                live = closing.state.live
                if live is None or store.version(live, last).folder != change.folder:
                    store.files.remove(change.folder.rpartition("/")[0])
            store.files.remove(f"candidates/{label}")
        self._candidates_checked = last.id

    def _remove_half_written(self, files: Folder) -> None:
        for folder in (".", "data", "records", "versions", "candidates"):
            for name, written_s in files.list(folder).items():
                if name.startswith(UNFINISHED) and time.time() - written_s > DRAFT_S:
                    files.remove(f"{folder}/{name}")

    def _sweep(self, open_updates: set[str]) -> None:
        """Clear the updates that were not open at this sweep or the last one, and remove the oldest logs."""
        files = self._store.files
        leftovers = files.list("updates").keys() - map(safe, open_updates)
        for name in leftovers & self._leftovers:
            self._clear(name)
        self._leftovers = leftovers - self._leftovers
        logs = {name: at_s for name, at_s in files.list("logs").items() if _OWN_LOG.fullmatch(name)}
        trials = {name for name in logs if name.startswith(TRIAL_PREFIX)}
        for kind in (trials, logs.keys() - trials):
            for name in sorted(kind, key=logs.__getitem__)[:-KEPT_LOGS]:
                files.remove(f"logs/{name}")
