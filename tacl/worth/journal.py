"""What is kept of one model's scores and updates, in its part of the store."""

from typing import Literal

from msgspec import Struct

from tacl.worth.policy import Belief

KEY = "worth.json"
KEPT_SCORES, KEPT_CHANGES = 500, 200


class VersionScore(Struct, frozen=True, array_like=True):
    """Of a version while it was live, on data that it had not learnt."""

    at_s: float
    version: int
    value: float


class VersionChange(Struct):
    """A version went live. `gains` are those on its predecessor, each on the same later data."""

    at_s: float
    version: int
    kind: Literal["update", "back"]
    gains: list[float] = []


class SentRequest(Struct, frozen=True):
    """A request that was sent. For scoring, `listing` names the data that is scored once it has ended."""

    request: str
    at_s: float
    most_j: float | None
    listing: str = ""


class ScoreJournal(Struct):
    # The last of the model's records that it has taken in.
    record: int = 0
    belief: Belief | None = None
    # The energy of the last update, and of the last scoring. None is not known.
    update_j: float | None = None
    scoring_j: float | None = None
    update: SentRequest | None = None
    scoring: SentRequest | None = None
    # The listing of the unlearnt data that has been scored, and the position of the last report that has counted.
    scored: str = ""
    reports_at: str = "0"
    # Scores compare only while the model's `score` stays the same.
    scored_by: str = ""
    scores: list[VersionScore] = []
    changes: list[VersionChange] = []

    def trim(self) -> None:
        del self.scores[:-KEPT_SCORES], self.changes[:-KEPT_CHANGES]
