"""Promotes and rejects candidates. Each decision is one record, so of two that race, the second sees the first.

Candidates form a line above the live version: each is trained from the one before it, and the newest is the head,
from which the next update starts. So a candidate's data counts as learnt while it waits, and a promotion changes only
which version is live. A rejected candidate is named by a label: its number, or "r" and the number of its record if it
failed the gate and so never got one.
"""

from contextlib import suppress
from itertools import chain

from msgspec.structs import replace

from tacl.bus.messages import new_id
from tacl.errors import TaclError
from tacl.sources.pieces import source_of
from tacl.store import Store, records, renames
from tacl.store.history import Overtaken
from tacl.store.ledger import Ledger
from tacl.store.model import ModelStore
from tacl.store.records import (
    Candidate,
    CandidateRejection,
    Promotion,
    Record,
    Rejection,
    Trained,
    Version,
    VersionState,
)
from tacl.store.upstream import discredited
from tacl.views.data import Waiting


class NotWaiting(TaclError):
    """The candidate has been decided on already, or there is no such candidate."""


class Barred(TaclError):
    """The candidate may not go live, because of what it was trained with."""


def promote(
    models: Store,
    ledger: Ledger,
    label: str,
    *,
    by: str,
    reason: str = "",
    keep: int | None = None,
    override: bool = True,
) -> Record:
    """Make a candidate of the ledger's model live. With `override`, it may be a rejected one that has its files."""
    store, checked = models.model(ledger.history.name), None
    while True:
        ledger.refresh()
        last = ledger.last
        if last is None or not (label in map(str, last.state.waiting) or (override and last.state.keeps(label))):
            raise NotWaiting(_why_not(store, label, last))
        record = store.record_of(label, last)
        if label.isdecimal() and ledger.exclusions.learnt_by(int(label)):
            raise Barred(f'version {label} of "{store.name}" cannot go live: it has learnt excluded data')
        version = _as_version(record, last.state)
        if why := discredited(models, version.upstream):
            raise Barred(
                f'candidate {label} of "{store.name}" cannot go live: it was trained with {why}; '
                f'"tacl submit {store.name}" trains another'
            )
        if record != checked:
            store.check_version(version)
            checked = record
        with suppress(Overtaken):
            promoted = store.commit(last, _promotion(store, record, last, by, reason), keep=keep)
            store.update_links()
            return promoted


def reject(store: ModelStore, version: int, *, by: str, reason: str = "") -> Record:
    """Turn down a waiting candidate, and with it the later ones, which were trained from it."""
    while True:
        last = store.last()
        if last is None or version not in last.state.waiting:
            raise NotWaiting(_why_not(store, str(version), last))
        state = last.state
        next_head = max((each for each in state.waiting if each < version), default=state.live)
        leaving, _ = store.path(state.head, next_head, last)
        undone = tuple(each for each in leaving if each <= version)
        withdrawn = tuple(each for each in leaving if each > version)
        with suppress(Overtaken):
            change = CandidateRejection(version=version, by=by, reason=reason, undone=undone, withdrawn=withdrawn)
            rejected = store.commit(last, change)
            store.update_links()
            return rejected


def waiting(store: ModelStore, last: Record | None) -> Waiting | None:
    """The candidates that wait as of this record, if any do."""
    if last is None or not (versions := last.state.waiting):
        return None
    since_s = store.record_of(str(versions[0]), last).at_s
    return Waiting(versions, last.state.canary, since_s, versions[-1] in last.state.barred)


def _as_version(record: Record, state: VersionState) -> Version:
    """A candidate that failed the gate gets the next number, but only once it is promoted."""
    if isinstance(change := record.change, Version):
        return change
    assert isinstance(change, Rejection) and change.folder
    facts = {name: getattr(change, name) for name in Trained.__struct_fields__}
    facts["joined"] = ()  # The rejection's record has already taken that data out of its holds.
    number = state.last_version + 1
    return Version(version=number, folder=change.folder, checksums=change.checksums, overrides=record.number, **facts)


def _promotion(store: ModelStore, record: Record, last: Record, by: str, reason: str) -> Promotion | Version:
    state, version = last.state, _as_version(record, last.state)
    if version.version in state.waiting:
        return Promotion(version=version.version, by=by, reason=reason)
    if isinstance(version, Candidate):
        _, restored = store.path(state.head, version.version, last)
        for each in (store.record_of(str(number), last) for number in restored):
            _require_same_data(store, each, last)
        return Promotion(version=version.version, by=by, reason=reason, restored=restored)
    changes = _require_same_data(store, record, last)
    pieces = renames.followed(store.pieces(version.data.key), changes) if version.data else ()
    return replace(version, data=store.write_pieces(f"data/{new_id()}.jsonl", pieces), by=by, reason=reason)


def _require_same_data(store: ModelStore, record: Record, last: Record) -> list[records.AnyChange]:
    """The changes since a rejected candidate was trained. Raises TaclError if they make it unsafe to promote.

    A rejected file may be corrected in place, and is then new. If the candidate went live as well, the file's other
    rows would be learnt twice. That cannot happen to a source that the trainer gets whole.
    """
    trained = record.change
    assert isinstance(trained, Trained)
    changes = [store.record(number).change for number in range(record.number + 1, last.number + 1)]
    whole = {source for source, extent in trained.extents.items() if extent.digest}
    once = [
        piece
        for piece in (store.pieces(trained.data.key) if trained.data else ())
        if source_of(piece.path) not in whole
    ]
    paths = {piece.path for piece in chain(once, renames.followed(once, changes))}
    mended = {path for change in changes if isinstance(change, records.Noticed) for path in change.mended}
    why = None
    if any(isinstance(change, records.Decided) and change.decision == "drop" for change in changes):
        why = "held data has been dropped since it was trained"
    elif any(isinstance(change, records.Excluded | records.Readmitted) for change in changes):
        why = "data has been excluded or readmitted since it was trained"
    elif paths & mended or any(path.startswith("/") for path in paths) or renames.became_repeats(once, changes):
        why = "files that it learnt have been changed since"
    if why:
        raise TaclError(f'that candidate of "{store.name}" cannot go live: {why}; "tacl submit {store.name}" retrains')
    return changes


def _why_not(store: ModelStore, label: str, last: Record | None) -> str:
    state = last.state if last else VersionState()
    if last and label.isdecimal() and 1 <= int(label) <= state.last_version:
        name = f'version {label} of "{store.name}"'
        if int(label) == state.live:
            return f'{name} is live already; "tacl rollback {store.name}" undoes that'
        if label in state.rejected:
            return f"{name} has been rejected already"
        if store.was_live(store.version(int(label), last), last):
            return f'{name} is no candidate: it was live before; "tacl rollback {store.name} {label}" makes it so again'
        what = f"{name} is no candidate any more: a later version or a rollback has taken its place"
    else:
        what = f'model "{store.name}" has no candidate {label}'
    waiting = f"waiting: {', '.join(map(str, state.waiting))}" if state.waiting else "none is waiting"
    return f"{what}; {waiting}" + f"; rejected but kept: {', '.join(state.rejected)}" * bool(state.rejected)
