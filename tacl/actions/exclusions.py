"""Taking bad data out of a model's training for good, listing what is excluded, and undoing that."""

from contextlib import suppress

from msgspec import Struct

from tacl.bus import Bus
from tacl.bus.messages import message, new_id
from tacl.config import Config
from tacl.core.events import Requested, RolledBack
from tacl.core.units import show_names
from tacl.errors import TaclError, Unreachable
from tacl.sources import excluding, patterns
from tacl.sources.pieces import source_of
from tacl.store import ModelStore, Store
from tacl.store.history import Overtaken
from tacl.store.ledger import Ledger
from tacl.store.records import Excluded, Readmitted, Version

MAX_PATHS, MAX_TEXT_LENGTH = 10_000, 1000


class Exclusion(Struct, kw_only=True):
    """`id` is the number of its record. An input's paths begin with the input's name and a colon."""

    id: int
    model: str
    paths: list[str]
    # The versions that learnt the data, or started from one that had.
    versions: tuple[int, ...]
    by: str
    reason: str
    at_s: float


class ExclusionChange(Struct, kw_only=True):
    exclusion: Exclusion
    # How many files in the model's sources a new exclusion matches. A table's rows are not counted.
    files: int = 0
    # How many learnt files are gone, whose rows tacl would not recognise if they were compacted into another file.
    untraceable_files: int = 0
    # Whether the live version must be replaced. `request` is then the update's request, unless Redis is out of reach,
    # in which case the watcher asks later.
    retrains: bool = False
    request: str | None = None


def exclude(config: Config, model: str, paths: tuple[str, ...], *, by: str, reason: str = "") -> ExclusionChange:
    """Keep files, folders or partitions out of all later training, and retrain if the live version has learnt them.

    A path is absolute, a URL, relative to tacl.toml's folder, or else relative to the model's `data`. For an input,
    write its name and a colon first, as in "labels:day=2027-01-02". The data itself is not touched.
    """
    sources, store = config.model(model).sources, Store(config.store).model(model)
    if not sources:
        raise TaclError(f'model "{model}" has no "data", so there is nothing to exclude')
    if not 0 < len(paths) <= MAX_PATHS:
        raise TaclError(f"give 1 to {MAX_PATHS:,} paths, not {len(paths):,}; a folder or a wildcard stands for many")
    for text in (*paths, reason):
        if len(text) > MAX_TEXT_LENGTH or not text.isprintable():
            raise TaclError(f"a path or a reason takes up to {MAX_TEXT_LENGTH:,} printable characters: {text[:80]!r}")
    wanted = tuple(dict.fromkeys(excluding.pattern_of(path, sources, config.path.parent) for path in paths))
    ledger = ledger_of(store)
    found, versions, read = excluding.find(wanted, sources, ledger), list[Version](), 0
    while True:
        # A pipeline that repeats the command gets the same exclusion.
        same = (number for number, each in ledger.exclusions.active.items() if set(wanted) <= set(each.paths))
        if number := next(same, None):
            return _retrain(config, ledger, _described(ledger, number), found)
        changes = [store.record(number + 1).change for number in range(read, ledger.number)]
        versions, read = versions + [each for each in changes if isinstance(each, Version)], ledger.number
        learnt = excluding.versions_that_learnt(wanted, found, versions, store, ledger)
        samples = store.write_pieces(f"data/{new_id()}.jsonl", found.samples)
        with suppress(Overtaken):
            record = ledger.commit(Excluded(paths=wanted, versions=learnt, by=by, reason=reason, samples=samples))
            store.update_links()  # Canary servers must drop a candidate that has learnt the data.
            return _retrain(config, ledger, _described(ledger, record.number), found)


def undo_exclusion(config: Config, model: str, exclusion: int, *, by: str) -> ExclusionChange:
    """Let the data be learnt again, and retrain if the live version would otherwise never get it."""
    sources, ledger = config.model(model).sources, ledger_of(Store(config.store).model(model))
    while True:
        if (change := ledger.exclusions.active.get(exclusion)) is None:
            there = ", ".join(map(str, ledger.exclusions.active)) or "none"
            raise TaclError(f'model "{model}" has no exclusion {exclusion}; it has: {there}')
        names, described = set(map(source_of, change.paths)), _described(ledger, exclusion)
        # The watcher finds other data by itself: files that were never learnt, and any of a source that is given whole.
        own, state = [source for source in sources if source.name in names], ledger.state
        since = range(ledger.history.record(exclusion).state.last_version + 1, state.last_version + 1)
        if any(map(excluding.is_table, own)):
            lacking = {*since, state.head}  # Rows that came while they were excluded were passed over.
        else:
            lacking = set(since) if change.versions and not all(source.gives_all for source in own) else set()
        with suppress(Overtaken):
            ledger.commit(Readmitted(exclusion=exclusion, versions=tuple(sorted(filter(None, lacking))), by=by))
            return _retrain(config, ledger, described)


def list_exclusions(config: Config, model: str) -> list[Exclusion]:
    """List the exclusions that are in force, oldest first."""
    config.model(model)
    ledger = ledger_of(Store(config.store).model(model))
    return [_described(ledger, number) for number in ledger.exclusions.active]


def warning_of(ledger: Ledger, version: int | None) -> str | None:
    """A sentence that says so, if the version has learnt excluded data or lacks data that is no longer excluded."""
    exclusions = ledger.exclusions
    if numbers := exclusions.learnt_by(version):
        return learnt_warning(
            version, [patterns.shown(path) for each in numbers for path in exclusions.active[each].paths]
        )
    return f"version {version} lacks data that is no longer excluded" if exclusions.rules_out(version) else None


def alert_of(ledger: Ledger, bus: Bus) -> str | None:
    """The warning about the live version, if there is one, with the way to replace that version."""
    state, name = ledger.state, ledger.history.name
    if (warning := warning_of(ledger, state.live)) is None:
        return None
    if not ledger.exclusions.rules_out(state.head):
        return f'{warning}; "tacl promote {name} {state.head}" replaces it'
    if bus.knows(request := _request_id(ledger)) and not bus.outcomes([request]):
        return f'{warning}; an update has been asked for, and "tacl explain {name}" says how that goes'
    return f'{warning}; "tacl submit {name}" replaces it'


def learnt_warning(version: int | None, paths: list[str]) -> str:
    some = show_names(paths, 3)
    return f"version {version} learnt data that is now excluded ({some})"


def owed_request(ledger: Ledger) -> Requested | None:
    """The request that replaces a live version or candidate which an exclusion rules out, unless it was chosen since.

    Its id follows from the store, so the command and every watcher ask for the same one, also after Redis is lost.
    """
    exclusions, state, name = ledger.exclusions, ledger.state, ledger.history.name
    was_chosen_since = state.head == state.live and state.live_since > exclusions.changed_at
    if was_chosen_since or not exclusions.rules_out(state.head):
        return None
    return Requested(_request_id(ledger), name, cause="exclusion")


def _request_id(ledger: Ledger) -> str:
    return f"exclusion-{ledger.exclusions.changed_id}"


def ledger_of(store: ModelStore) -> Ledger:
    ledger = Ledger(store)
    ledger.refresh()
    return ledger


def _described(ledger: Ledger, number: int) -> Exclusion:
    change, history = ledger.exclusions.active[number], ledger.history
    return Exclusion(
        id=number,
        model=history.name,
        paths=list(map(patterns.shown, change.paths)),
        versions=change.versions,
        by=change.by,
        reason=change.reason,
        at_s=history.record(number).at_s,
    )


def _retrain(
    config: Config, ledger: Ledger, exclusion: Exclusion, found: excluding.Found | None = None
) -> ExclusionChange:
    """Stop any update under way, which the store would turn down, and ask for the one that is owed."""
    result, request = ExclusionChange(exclusion=exclusion), owed_request(ledger)
    if found:
        result.files, result.untraceable_files = found.files, found.untraceable
    result.retrains = request is not None
    with suppress(Unreachable):
        bus = Bus.of(config)
        try:
            if request is None or not bus.knows(request.id):
                bus.append(message(RolledBack(exclusion.model)), *([message(request)] if request else []))
            result.request = request.id if request else None
        finally:
            bus.close()
    return result
