"""Runs a model's scoring command: on a candidate for the gate, or on stored versions for the automatic trigger."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

from tacl.config.model import Command
from tacl.errors import TaclError
from tacl.store import ModelStore
from tacl.system.masking import Mask
from tacl_workers.leg import trainer
from tacl_workers.leg.transfers import SAVE_TIMEOUT_S, EarlyEnd, Transfers

# Takes a name for errors, the command, its environment, and its standard output and error. Raises EarlyEnd.
RunCommand = Callable[[str, Command, dict[str, str], IO[bytes], IO[bytes]], None]


@dataclass(frozen=True)
class Scorer:
    command: Command
    env: dict[str, str]
    run_command: RunCommand
    store: ModelStore
    transfers: Transfers
    folder: trainer.LegFolder
    log: IO[bytes]
    # Fetches the upstream versions that a stored version was trained with, and returns their variables.
    fetch_upstream: Callable[[int], dict[str, str]]

    def score_candidate(self) -> tuple[float, float]:
        """The scores of the model in TACL_OUT and of the live version, which need not be the one that it started from.

        The second is NaN if there is no live version, or the gate's command fails on it.
        """
        candidate_score = self._score("the gate", "the candidate", self.folder.out)
        if (version := self.transfers.run("fetch the live version", self.store.live, SAVE_TIMEOUT_S)) is None:
            return candidate_score, math.nan
        copy = partial(self.store.copy_version, version.version, self.folder.root / "live")
        live = self.transfers.run("fetch the live version", copy, SAVE_TIMEOUT_S)
        scorer = self._for_version(version.version)
        try:
            return candidate_score, scorer._score("the gate", "the live version", live)
        except TaclError as error:
            why = str(error)
        except EarlyEnd as end:
            # A gate that was killed, or ran out of memory, says nothing of the live version.
            if end.result != "failed" or not 0 < end.status < 128:
                raise
            why = end.cause
        self.log.write(f"tacl: the live version has no score: {why}\n".encode())
        return candidate_score, math.nan

    def score_versions(self, versions: Sequence[int]) -> dict[str, float]:
        """Scores by version. A failure on the first, the live one, fails the leg; on a later one it is skipped.

        A score that is not finite means that the labels have not come yet, and ends the scoring.
        """
        scores = dict[str, float]()
        for version in versions:
            copy = partial(self.store.copy_version, version, self.folder.root.absolute() / f"version-{version}")
            try:
                folder = self.transfers.run("fetch a version", copy)
                score = self._for_version(version)._score("scoring", f"version {version}", folder)
            except (TaclError, EarlyEnd) as error:
                if not scores or (isinstance(error, EarlyEnd) and error.result != "failed"):
                    raise
                continue
            if not math.isfinite(score):
                break
            scores[str(version)] = score
        return scores

    def _for_version(self, version: int) -> "Scorer":
        fetch = partial(self.fetch_upstream, version)
        return replace(self, env=self.env | self.transfers.run("fetch an upstream version", fetch, SAVE_TIMEOUT_S))

    def _score(self, purpose: str, model_name: str, model: Path) -> float:
        printed, env = self.folder.printed, self.env | {"TACL_EPOCHS": "", "TACL_MODEL": str(model)}
        self.log.write(f"tacl: scoring {model_name}\n".encode())
        with printed.open("wb") as stdout:
            self.run_command(f"{purpose}, on {model_name},", self.command, env, stdout, self.log)
        self.log.write(f"{trainer.last_lines(printed, self.folder.mask)}\n".encode())
        return read_score(printed, self.folder.mask)


def read_score(printed: Path, mask: Mask) -> float:
    """The number on the last line of a scoring command's output. It may be NaN or infinite."""
    try:
        return float(trainer.last_lines(printed, Mask({})).rpartition("\n")[2])
    except ValueError:
        last = trainer.last_lines(printed, mask).rpartition("\n")[2].strip()[:200]
        raise TaclError(f"a scoring command must print its score as its last line, and printed {last!r}") from None
