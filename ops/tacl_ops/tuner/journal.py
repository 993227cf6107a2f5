"""A search's settings and trials as they are kept in the store, and the goal that ranks the trials."""

import hashlib
import json
import math

import msgspec
from msgspec import Struct

from tacl.config.model import ModelConfig
from tacl.config.tune import TuneConfig
from tacl.core.domain import TRIAL_PREFIX, Energy, Params
from tacl_ops.tuner.space import Score

# In a space, this setting is also the model's `epochs`, if it has that key.
EPOCHS = "epochs"


class TrialRecord(Struct):
    """One trial. `params` are its changes to the current recipe, so the current recipe's trial has none."""

    request: str
    params: Params
    status: str = "open"
    metric: float | None = None
    # `spent` is all the trial's energy. `joules` leaves out lost attempts, so it is what one run of the recipe takes.
    spent: Energy = Energy()
    joules: float = 0.0
    reason: str = ""


class SearchSubject(Struct):
    """What must stay the same for trials to be comparable. The space, the algorithm and `reach` may change."""

    command: str
    env: str
    data: str
    train_on: str | None
    current: Params
    metric: str

    @classmethod
    def of(cls, model: ModelConfig, tune: TuneConfig) -> "SearchSubject":
        current = msgspec.json.decode(
            msgspec.json.encode(model.params | ({EPOCHS: model.epochs} if model.epochs else {}))
        )
        # The command, environment and data may hold secrets, so only their digests are kept.
        return cls(
            _digest(model.command), _digest(model.env), _digest(model.data), model.train_on, current, tune.metric
        )


class SearchJournal(Struct):
    id: str
    subject: SearchSubject
    seed: int
    hardware: str | None = None
    trials: list[TrialRecord] = []

    def changes(self, params: Params) -> Params:
        """The params that differ from the current recipe."""
        current = self.subject.current
        return {name: value for name, value in params.items() if not is_same(value, current.get(name))}

    def open(self, params: Params) -> TrialRecord:
        """Add a trial. Its id is derived from its recipe, so the scheduler runs a recipe only once.

        A recipe whose trial was cancelled gets a new id.
        """
        stem = f"{TRIAL_PREFIX}{self.id}-{_digest(params)}"
        before = sum(entry.request.startswith(stem) for entry in self.trials)
        self.trials.append(TrialRecord(f"{stem}-{before}" if before else stem, params))
        return self.trials[-1]

    def counted(self) -> list[TrialRecord]:
        return [entry for entry in self.trials if entry.status != "cancelled"]

    @property
    def baseline(self) -> TrialRecord | None:
        return next((entry for entry in self.counted() if not entry.params), None)

    @property
    def spent(self) -> Energy:
        return sum((entry.spent for entry in self.trials), Energy())


class Goal(Struct, frozen=True):
    """The best metric, or with a `target` the least energy that reaches it. `sign` is 1 where higher is better."""

    metric: str
    sign: int
    target: float | None

    @classmethod
    def of(cls, tune: TuneConfig, journal: SearchJournal) -> "Goal":
        current = journal.baseline.metric if journal.baseline else None
        return cls(tune.metric, 1 if tune.maximize else -1, current if tune.reach == "current" else tune.reach)

    def score(self, entry: TrialRecord) -> Score | None:
        if entry.metric is None:
            return None
        if self.target is None:
            return Score(self.sign * entry.metric)
        return Score(-math.log(max(entry.joules, 1e-9)), self.sign * (entry.metric - self.target))

    def best(self, entries: list[TrialRecord]) -> TrialRecord | None:
        """The best trial among those that reach the target. Ties go to the one that took less energy."""
        scored = [(score.value, entry) for entry in entries if (score := self.score(entry)) and score.margin >= 0]
        return max(scored, key=lambda pair: (pair[0], -pair[1].joules))[1] if scored else None


def is_same(one: object, other: object) -> bool:
    """Whether a trainer would see two values as equal: 1 is neither 1.0 nor true."""
    return one == other and type(one) is type(other)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]
