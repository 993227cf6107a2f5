"""A model's versions and held data. These actions work on the store itself, whether or not tacl is running."""

from contextlib import suppress
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tacl.actions.context import MOST_NAMES, Context, Names
from tacl.bus.messages import message
from tacl.config import NAME
from tacl.core.events import RolledBack
from tacl.errors import TaclError
from tacl.store import ModelStore
from tacl.store.files import Folder
from tacl.store.ledger import Ledger
from tacl.store.records import Decision, Record, Trained, Version
from tacl.store.watermarks import Watermarks
from tacl.views.data import Hold


class VersionHistory(Struct):
    """`records` are oldest first. `states` has live, waiting, canary, rejected or "never live", by version."""

    live: int | None
    records: list[Record]
    states: dict[int, str]


class HeldFile(Struct):
    """The rows of a file that a hold covers, counted from 1."""

    hold: int
    path: str
    first_row: int
    last_row: int


class ResyncedModel(Struct):
    model: str
    # None: it begins a new history.
    live_version: int | None


def versions(context: Context, model: str, last: Annotated[int, Meta(ge=1)] = 30) -> VersionHistory:
    """List the latest records of a model: its versions, candidates, promotions, rejections, rollbacks and holds."""
    store = model_store(context, model)
    head = store.last()
    records = list(map(_without_provenance, store.records(after=max(head.number - last, 0)))) if head else []
    listed = (record.change for record in records if isinstance(record.change, Version))
    states = {each.version: state for each in listed if (state := _state_of(each, records[-1], store))}
    return VersionHistory(records[-1].state.live if records else None, records, states)


def rollback(context: Context, model: str, version: int | None = None) -> Record:
    """Make an earlier version live again, by default the live version's parent. The data learnt since is held."""
    record = model_store(context, model).roll_back(version, context.by)
    # If the scheduler is not told, the store turns down an update that is under way, and that starts again.
    with suppress(TaclError):
        context.bus.append(message(RolledBack(model)))
    return record


def held(context: Context, model: str) -> list[Hold]:
    """List the data that is held from training."""
    return _ledger(context, model).holds()


def held_files(context: Context, model: str) -> list[HeldFile]:
    """List every file that is held from training, with its rows."""
    ledger = _ledger(context, model)
    return [
        HeldFile(hold.id, piece.path, piece.rows_before + 1, piece.rows_through)
        for hold in ledger.holds()
        for piece in ledger.held(hold.id)
    ]


def decide_held(
    context: Context,
    model: str,
    decision: Decision,
    holds: Annotated[list[int], Meta(max_length=MOST_NAMES)] | Literal["all"],
) -> list[Hold]:
    """Release held data to be learnt as new, drop it for good, or ignore it as if it were learnt."""
    return Ledger(model_store(context, model)).decide(decision, None if holds == "all" else holds, context.by)


def resync(context: Context, models: Names = ()) -> list[ResyncedModel]:
    """Go on from what the store holds now, after it was restored or a model's history was deleted."""
    for name in models:
        context.require_model(name)
    bus, store, resynced = context.bus, context.store, []
    for name in models or context.config.models:
        own, watermarks = store.model(name), Watermarks(bus, store.url)
        if gaps := own.missing_records():
            raise TaclError(f'record {gaps[0]} of "{name}" is missing among later ones; restore it from a backup')
        if isinstance(own.files, Folder):
            own.files.root.mkdir(parents=True, exist_ok=True)
        last, mark = own.last(), watermarks.mark(name)
        went_back = mark.number and (last is None or last.number < mark.number or own.record(mark.number).id != mark.id)
        if went_back:
            bus.forget_quality(name)
        watermarks.reset(name, last.number if last else 0, last.id if last else "")
        if went_back:
            bus.append(message(RolledBack(name)))
        resynced.append(ResyncedModel(name, last.state.live if last else None))
    return resynced


def model_store(context: Context, model: str) -> ModelStore:
    """A model that has a history is found even while its own config file has a mistake, so it can be rolled back."""
    if not (context.config.errors and NAME.fullmatch(model) and context.store.model(model).last()):
        context.require_model(model)
    return context.store.model(model)


def _without_provenance(record: Record) -> Record:
    """Provenance has the trainer's command, which must not travel through the API. `provenance.show` gives the rest."""
    change = record.change
    return replace(record, change=replace(change, provenance=None)) if isinstance(change, Trained) else record


def _state_of(version: Version, last: Record, store: ModelStore) -> str:
    """A word for a version that is live or has never been; nothing for one that was live before."""
    state = last.state
    if version.version == state.live:
        return "live"
    if version.version in state.waiting:
        return "canary" if version.version == state.canary else "waiting"
    if str(version.version) in state.rejected:
        return "rejected"
    return "" if store.was_live(version, last) else "never live"


def _ledger(context: Context, model: str) -> Ledger:
    ledger = Ledger(model_store(context, model))
    ledger.refresh()
    return ledger
