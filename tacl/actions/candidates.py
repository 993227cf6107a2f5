"""Lists a model's candidates, and promotes or rejects one. It works on the store, whether or not tacl is running."""

import re
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from tacl.bus import Bus
from tacl.bus.messages import message
from tacl.config import Config
from tacl.core.events import RolledBack
from tacl.errors import TaclError
from tacl.store import ModelStore, Store
from tacl.store import candidates as decisions
from tacl.store.ledger import Ledger
from tacl.store.records import CandidateRejection, Promotion, Record, Trained, Version

LONGEST_REASON = 1000


class CandidateInfo(Struct):
    """A model that is trained and not live. `label` is what `promote` takes: "7", or "r12" if it failed the gate."""

    label: str
    state: Literal["waiting", "canary", "rejected"]
    trained_s: float
    parent: int | None
    metrics: dict[str, float]
    # Where its files are.
    url: str


class CandidateDecision(Struct):
    model: str
    decision: Literal["promoted", "rejected"]
    version: int
    by: str
    # The version that is live now.
    live: int | None
    # The candidates that still wait.
    waiting: tuple[int, ...]
    # The candidates that were trained from the rejected one, and so were rejected with it.
    withdrawn: tuple[int, ...] = ()
    # The promoted candidate had been rejected.
    overrode: bool = False


def candidates(config: Config, model: str) -> list[CandidateInfo]:
    """All that can be promoted, oldest first: those that wait, and then rejected ones whose files are still kept."""
    store = _open(config, model)
    if (last := store.last()) is None:
        return []
    state, found = last.state, []
    for label in (*map(str, state.waiting), *state.rejected):
        record = store.record_of(label, last)
        trained = record.change
        assert isinstance(trained, Trained)
        url = store.files.url(getattr(trained, "folder", ""))
        info = CandidateInfo(label, "rejected", record.at_s, trained.parent, trained.metrics, url)
        if label not in state.rejected:
            info.state = "canary" if int(label) == state.canary else "waiting"
        found.append(info)
    return found


def promote(
    config: Config, model: str, version: int | str, *, by: str, reason: str = "", bus: Bus | None = None
) -> CandidateDecision:
    """Make a candidate live, once its files have passed their checksums. It may be one that was rejected."""
    ledger, keep = Ledger(_open(config, model)), config.model(model).keep
    record = decisions.promote(Store(config.store), ledger, _label(version), by=by, reason=_checked(reason), keep=keep)
    return _report(config, model, record, bus)


def reject(
    config: Config, model: str, version: int | str, *, by: str, reason: str = "", bus: Bus | None = None
) -> CandidateDecision:
    """Turn down a waiting candidate, and those trained from it. Its data joins the next update."""
    if not (label := _label(version)).isdecimal():
        raise decisions.NotWaiting(f'{label} of "{model}" is no waiting candidate; the gate has rejected it already')
    record = decisions.reject(_open(config, model), int(label), by=by, reason=_checked(reason))
    return _report(config, model, record, bus)


def _open(config: Config, model: str) -> ModelStore:
    config.model(model)
    return Store(config.store).model(model)


def _label(version: int | str) -> str:
    if (found := re.fullmatch(r"(?:v|(r))?0*([0-9]{1,10})", str(version).strip().lower())) is None:
        raise TaclError(f"a candidate is named by its version, as 7, or by a label, as r12; not {str(version)[:50]!r}")
    return (found[1] or "") + found[2]


def _checked(reason: str) -> str:
    if len(reason) > LONGEST_REASON or not reason.isprintable():
        raise TaclError(f"a reason must be one line of at most {LONGEST_REASON:,} printable characters")
    return reason


def _report(config: Config, model: str, record: Record, bus: Bus | None) -> CandidateDecision:
    """If the head has changed, the scheduler is told, so that an update under way starts again at once."""
    change, state = record.change, record.state
    assert isinstance(change, Promotion | Version | CandidateRejection)
    moved_head = state.head_since == record.number
    if moved_head:
        with suppress(TaclError):  # Without Redis, the store turns that update down when it ends.
            (bus or Bus.of(config)).append(message(RolledBack(model)))
    result = CandidateDecision(model, "promoted", change.version, change.by or "", state.live, state.waiting)
    if isinstance(change, CandidateRejection):
        result.decision, result.withdrawn = "rejected", tuple(sorted(change.withdrawn))
    else:
        result.overrode = moved_head
    return result
