"""Measures how much each update has improved a model, whichever trigger the model has."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from tacl.config.model import ModelConfig
from tacl.config.scoring import Scoring
from tacl.store import ModelStore
from tacl.store.records import Rollback
from tacl.worth.journal import KEY, ScoreJournal
from tacl.worth.policy import gain

# Updates count as useless once at least this many are measured, and their mean gain is below this.
ENOUGH_GAINS, NEGLIGIBLE_GAIN = 3, 0.01


def gains_of(store: ModelStore, model: ModelConfig, from_s: float, to_s: float) -> Iterator[tuple[float, float]]:
    """The time and the gain of each measured update that went live in this period.

    The gain is measured on later data if the model has `scoring`, and otherwise by its gate's command.
    """
    if model.scoring:
        changes = (store.read(KEY, ScoreJournal) or ScoreJournal()).changes
        yield from ((each.at_s, fmean(each.gains)) for each in changes if each.gains and from_s <= each.at_s < to_s)
    elif model.gate and model.gate.command and (last := store.last()):
        scoring = Scoring(command=model.gate.command, better=model.gate.better)
        for record in map(store.record, range(last.number, 0, -1)):
            if record.at_s < from_s:
                return
            if (
                record.at_s < to_s
                and record.state.live_since == record.number
                and not isinstance(record.change, Rollback)
            ):
                scores = store.version(record.state.live or 0, record).scores or ()
                losses = [scoring.loss(score) for score in scores if score is not None]
                if len(losses) == 2 and min(losses) >= 0:
                    yield record.at_s, gain(*losses)


def buys_nothing(gains: Sequence[float]) -> bool:
    return len(gains) >= ENOUGH_GAINS and fmean(gains) < NEGLIGIBLE_GAIN
