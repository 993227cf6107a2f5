"""The automatic trigger's record of one model's scores and updates, as it is kept in the model's store."""

from typing import Literal

from msgspec import Struct

from tacl.worth.policy import Belief

KEY = "worth.json"
KEPT_SCORES, KEPT_CHANGES = 500, 200


class VersionScore(Struct, frozen=True, array_like=True):
    """A live version's score on data that it had not learnt."""

    at_s: float
    version: int
    value: float


class VersionChange(Struct):
    """A version went live. Each of `gains` compares it with its predecessor on the same later data."""

    at_s: float
    version: int
    kind: Literal["update", "back"]
    gains: list[float] = []


class SentRequest(Struct, frozen=True):
    """A request that was sent. For scoring, `listing` names the data that counts as scored once it has ended."""

    request: str
    at_s: float
    most_j: float | None
    listing: str = ""


class ScoreJournal(Struct):
    # The number of the model's last store record that has been read into this journal.
    record: int = 0
    belief: Belief | None = None
    # The energy of the last update and of the last scoring, or None if it is not known.
    update_j: float | None = None
    scoring_j: float | None = None
    update: SentRequest | None = None
    scoring: SentRequest | None = None
    # The listing of the unlearnt data that has been scored, and the position of the last score report read.
    scored: str = ""
    reports_at: str = "0"
    # The model's `score` setting. Scores are comparable only while it stays the same.
    scored_by: str = ""
    scores: list[VersionScore] = []
    changes: list[VersionChange] = []

    def trim(self) -> None:
        del self.scores[:-KEPT_SCORES], self.changes[:-KEPT_CHANGES]
