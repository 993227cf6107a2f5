"""How a version was made: its recipe, its training set, what it started from and where it ran."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from msgspec import Struct

from tacl.actions.exclusions import ledger_of, warning_of
from tacl.config import Config
from tacl.config.data import MAIN
from tacl.core.domain import Energy, Params
from tacl.core.provenance import Restart
from tacl.sources import patterns
from tacl.sources.pieces import Piece, source_of
from tacl.store import ModelStore, Store, provenance
from tacl.store.checksums import Checksums, by_path
from tacl.store.records import Version
from tacl.views.data import Amount

SHOWN_FILES = 10


class RecipeDetails(Struct, kw_only=True):
    # Two digests: of the command with the model's params, and of the code.
    id: str
    # Always None here. The command line fills it in if it reads the store itself.
    command: str | None
    # All that TACL_PARAMS held, with secrets masked.
    params: Params
    epochs: int | None
    # The names of the variables in the model's `env`.
    env: tuple[str, ...]
    # The start of each file's SHA-256, by its path from the model's workdir.
    code: dict[str, str]
    commit: str | None
    # Whether any file of the code differed from that commit.
    uncommitted: bool


class TrainingFile(Struct, kw_only=True):
    """Rows `first_row` to `last_row` of a file, or a batch of a table's rows, that the trainer of `version` got."""

    source: str
    path: str
    first_row: int
    last_row: int
    fingerprint: str
    version: int


class SourceDetails(Struct, kw_only=True):
    """What the trainer got of one source, and how much of that no earlier version had learnt."""

    name: str
    given: Amount
    new: Amount
    # Where its window began, and a Delta table's own version.
    since_s: float | None = None
    table_version: int | None = None
    # Whether any of it was excluded at the time. A table's amounts still count the excluded rows.
    has_exclusions: bool = False

    @property
    def summary(self) -> str:
        if self.table_version is not None:
            less = ", less the excluded ones" * self.has_exclusions
            return f"{self.given.rows:,} rows of the table's version {self.table_version}{less}"
        return str(self.given) + f", of which {self.new.rows:,} new" * (0 < self.new.rows < self.given.rows)


class LegDetails(Struct, kw_only=True):
    hardware: str
    workers: tuple[str, ...]
    first_epoch: int
    recipe_id: str


class VersionDetails(Struct, kw_only=True):
    model: str
    version: int
    live: bool
    at_s: float
    update: str
    # The version that it followed, and the one that its trainer started from. They differ after a `restart`.
    parent: int | None
    base: int | None
    restart: Restart | None
    # By name, the versions of the models that it comes after.
    upstream: dict[str, int]
    # None for a version from `start_from`, or from release 0.1.
    recipe: RecipeDetails | None
    sources: list[SourceDetails]
    # The first few, unless all were asked for.
    files: list[TrainingFile]
    # The paths that were excluded when it was trained.
    excluded: list[str]
    legs: list[LegDetails]
    metrics: dict[str, float]
    energy: Energy
    # The SHA-256 of each of its own files. It is empty once they have expired.
    outputs: dict[str, str]
    warnings: list[str]

    @property
    def start(self) -> str:
        """What its trainer started from, in words."""
        base = f"version {self.base}" if self.base else "nothing"
        if self.restart is None:
            return base
        why = "--from-scratch" if self.restart.cause == "asked" else "an exclusion"
        return f"{base}, instead of version {self.parent}, because of {why}"


def show(config: Config, model: str, version: int | None = None, all_files: bool = False) -> VersionDetails:
    """Say how a version was made, by default the live one. The text of its command is left out.

    With `all_files`, `files` is its whole training set: what its trainer got, and then what the versions that it was
    built on had learnt once.
    """
    config.model(model)
    store = Store(config.store).model(model)
    ledger = ledger_of(store)
    number = version if version is not None else ledger.state.live or ledger.state.head or 1
    details = describe(store, number)
    details.warnings += filter(None, [warning_of(ledger, number)])
    if all_files:
        details.files = list(_whole_training_set(store, store.version(number)))
    return details


def command_of(config: Config, model: str, version: int) -> str | None:
    """A version's command, with secrets masked. The HTTP API does not offer this: no command travels through it."""
    made = Store(config.store).model(model).version(version).provenance
    return made.recipe.command if made and made.recipe else None


def describe(store: ModelStore, number: int) -> VersionDetails:
    """What the version's own record says. Unlike `show`, it does not read the model's history for later exclusions."""
    last = store.last()
    version = store.version(number, last)
    assert last is not None
    made, recipe = version.provenance, None
    if made and (own := made.recipe):
        recipe = RecipeDetails(
            id=own.id,
            command=None,
            params=own.params,
            epochs=own.epochs,
            env=own.env,
            code=provenance.code(store, own.id),
            commit=own.commit,
            uncommitted=own.uncommitted,
        )
    legs = [
        LegDetails(hardware=leg.hardware, workers=leg.workers, first_epoch=leg.first_epoch, recipe_id=leg.recipe.id)
        for leg in (made.legs if made else ())
    ]
    checksums = store.read(version.checksums, Checksums) if version.checksums else None
    return VersionDetails(
        model=store.name,
        version=number,
        live=last.state.live == number,
        at_s=store.record_of(str(number), last).at_s,
        update=version.update,
        parent=version.parent,
        base=version.base,
        restart=version.restart,
        upstream=version.upstream,
        recipe=recipe,
        sources=_sources(store, version),
        files=list(islice(_files(provenance.training_set(store, version), number), SHOWN_FILES)),
        excluded=[patterns.shown(path) for path in (made.excluded if made else ())],
        legs=legs,
        metrics=version.metrics,
        energy=version.energy,
        outputs={_text(name): checksum.sha256 for name, checksum in by_path(checksums).items()},
        warnings=list(_warnings(version, legs)),
    )


def _warnings(version: Version, legs: list[LegDetails]) -> Iterator[str]:
    if len({leg.recipe_id for leg in legs}) > 1:
        yield "its recipe was edited between its legs, and only the first leg's is shown"
    if (restart := version.restart) and restart.missing_rows:
        yield f"it lacks {restart.missing_rows:,} rows of earlier versions, whose files were deleted or overwritten"


def _sources(store: ModelStore, version: Version) -> list[SourceDetails]:
    given = _amounts(provenance.training_set(store, version))
    new = _amounts(store.pieces(version.data.key) if version.data else ())
    found = []
    for name in sorted(given.keys() | version.extents.keys(), key=lambda name: (name != MAIN, name)):
        found.append(own := SourceDetails(name=name, given=given.get(name, Amount()), new=new.get(name, Amount())))
        own.has_exclusions = name in map(source_of, version.provenance.excluded if version.provenance else ())
        if extent := version.extents.get(name):
            own.since_s, own.table_version = extent.since_s, extent.version
            if extent.digest and (extent.since_s is not None or extent.version is not None or not version.provenance):
                own.given = Amount(extent.files, extent.rows)
    return found


def _amounts(pieces: Iterable[Piece]) -> dict[str, Amount]:
    amounts: dict[str, Amount] = {}
    for path, group in groupby(pieces, key=lambda piece: piece.path):
        parts, name = list(group), source_of(path)
        own = Amount(1, sum(each.rows for each in parts), sum(each.end - each.start for each in parts))
        amounts[name] = amounts.get(name, Amount()) + own
    return amounts


def _files(pieces: Iterable[Piece], version: int) -> Iterator[TrainingFile]:
    for piece in pieces:
        source, parts = patterns.split(piece.path)
        yield TrainingFile(
            source=source,
            path="/".join(parts),
            first_row=piece.rows_before + 1,
            last_row=piece.rows_through,
            fingerprint=piece.fingerprint,
            version=version,
        )


def _whole_training_set(store: ModelStore, version: Version) -> Iterator[TrainingFile]:
    yield from _files(provenance.training_set(store, version), version.version)
    whole = {name for name, extent in version.extents.items() if extent.digest}
    has_others = not whole or any(source.name not in whole for source in _sources(store, version))
    while has_others and version.base:
        version = store.version(version.base)
        pieces = (piece for piece in provenance.training_set(store, version) if source_of(piece.path) not in whole)
        yield from _files(pieces, version.version)


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()
