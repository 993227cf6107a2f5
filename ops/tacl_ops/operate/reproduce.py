"""Trains a version again on this machine, and compares the result with it. It writes nothing to the store.

Only the command in this machine's tacl.toml is ever run. The store gives data and parameters, and no command.
"""

import selectors
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any, Literal

from msgspec import Struct

from tacl.config import Config
from tacl.config.code import code_of
from tacl.config.data import Sql
from tacl.config.model import ModelConfig
from tacl.core.domain import Leg
from tacl.core.provenance import Recipe
from tacl.core.units import show_names
from tacl.errors import TaclError
from tacl.sources.pieces import Piece
from tacl.sources.protocol import Fetched, Outdated
from tacl.store import ModelStore, Store, provenance, renames
from tacl.store.checksums import by_path, checksums_of
from tacl.store.records import Listing, Pinning, Version
from tacl.system.masking import Mask, unmasked
from tacl.views.data import Amount
from tacl_workers.leg import trainer
from tacl_workers.leg.data import Cache, fetch_data
from tacl_workers.leg.machine import LegFailed
from tacl_workers.leg.process import GuardedProcess, GuardSettings
from tacl_workers.leg.protocol import Pipes, parse
from tacl_workers.leg.recipe import masked_command
from tacl_workers.leg.upstream import fetch_upstream

Verdict = Literal["same", "differs", "missing", "extra"]


class Reproduction(Struct, kw_only=True):
    model: str
    version: int
    # Whether every file came out the same, byte for byte.
    same: bool
    files: dict[str, Verdict]
    # How this run is known to have differed from the original, a sentence each.
    notes: list[str]


class _AsPinned(ModelStore):
    """A model's store that gives a published version's inputs as those of an open update."""

    def __init__(self, store: ModelStore, number: int) -> None:
        super().__init__(store.files, store.name)
        self.trained, self._store, last = store.version(number), store, store.last()
        assert last is not None
        self._changes = [each.change for each in store.records(after=store.record_of(str(number), last).number)]

    def pinning(self, update: str) -> Pinning:
        own, made = self.trained, self.trained.provenance
        everything = Listing("training set", Amount()) if own.data or (made and made.older_data) else None
        excluded = made.excluded if made else ()
        return Pinning(
            update, 0, own.parent, old=everything, extents=own.extents, restart=own.restart, excluded=excluded
        )

    def pieces(self, key: str) -> Iterator[Piece]:
        """Under the names that their files have now."""
        pieces = list(provenance.training_set(self._store, self.trained))
        for then, now in zip(pieces, renames.followed(pieces, self._changes), strict=True):
            yield then if now.path.startswith("/") else now


def reproduce(config: Config, name: str, number: int, *, anyway: bool = False, out: Path | None = None) -> Reproduction:
    """Raises TaclError if an input is gone, or the trainer fails. `out` is a new folder that is to keep the result.

    With `anyway`, today's command and code are used even though they are not those of the version.
    """
    model, stores = config.model(name), Store(config.store)
    store = _AsPinned(stores.model(name), number)
    version, title = store.trained, f'version {number} of "{name}"'
    if not (version.provenance and (recipe := version.provenance.recipe)):
        raise TaclError(f"{title} has no recipe on record: it came from start_from, or from release 0.1")
    if model.command is None:
        raise TaclError(f'{config.path} has no "command" for "{name}"; run this where a worker could train it')
    if (ranks := len(version.provenance.legs[0].workers)) > 1:
        raise TaclError(f"{title} was trained by a gang of {ranks} workers, and tacl reproduces only with one process")
    if out and out.exists():
        raise TaclError(f"{out} exists already; name a new folder")
    if not store.files.exists(version.folder):
        raise TaclError(f'the files of {title} are gone, so there is nothing to compare with; "keep" has removed them')
    expected, notes = by_path(store.checksums(version)), list(_recipe_changes(recipe, model, store))
    if notes and not anyway:
        commit = f" (git commit {recipe.commit[:12]})" if recipe.commit and not recipe.uncommitted else ""
        raise TaclError(
            f"{title} cannot be reproduced: {'; '.join(notes)}. "
            f"Put back what it was trained with{commit}, or add --anyway to use today's command and code"
        )
    notes += _other_changes(version, model)
    params = _params(recipe, model, notes)
    with tempfile.TemporaryDirectory(prefix="tacl-reproduce-") as scratch:
        folder = trainer.LegFolder(Path(scratch, "leg"))
        folder.make()
        try:
            data = fetch_data(store, version.update, model, folder.root / "inputs", Cache(Path(scratch, "cache")))
            base = _fetch_base(store, folder.root / "base")
            upstream = _fetch_upstream(stores, model, version, folder.root / "upstream")
        except (Outdated, FileNotFoundError) as error:
            raise TaclError(f"{title} cannot be reproduced, because an input is gone: {error}") from None
        folder.write_inputs({source: each.paths for source, each in data.items()}, params, None)
        leg = Leg("reproduce", version.update, name, (), recipe.epochs, recipe.epochs or 1, 0.0, name)
        env = trainer.environment(leg, model, folder, base=base, resume=None) | upstream
        _train(model, env, folder, data)
        found = by_path(checksums_of(folder.out))
        if out:
            shutil.copytree(folder.out, out)
    files: dict[str, Verdict] = dict.fromkeys(found, "extra")
    for path, checksum in expected.items():
        files[path] = "missing" if path not in found else "same" if found[path].sha256 == checksum.sha256 else "differs"
    named = {path.encode(errors="replace").decode(): verdict for path, verdict in sorted(files.items())}
    return Reproduction(model=name, version=number, same=set(files.values()) == {"same"}, files=named, notes=notes)


def _recipe_changes(recipe: Recipe, model: ModelConfig, store: ModelStore) -> Iterator[str]:
    if masked_command(model) != recipe.command:
        yield f"its command was {recipe.command!r}, and tacl.toml has another"
    then, now = provenance.code(store, recipe.id), code_of(model)
    if changed := [
        f"{path} {'has changed' if path in now else 'is gone'}" for path in then if then[path] != now.get(path)
    ]:
        yield f"of its code, {show_names(changed, 10)}"


def _other_changes(version: Version, model: ModelConfig) -> Iterator[str]:
    legs = version.provenance.legs if version.provenance else ()
    if len(legs) > 1:
        yield f"it was trained in {len(legs)} legs, and this run is in one"
    if names := sorted(set(legs[0].recipe.env) ^ model.env.keys()):
        yield f'the model\'s "env" has gained or lost {", ".join(names)}'
    for source in model.sources:
        if isinstance(source.data, Sql):
            yield f"{source.shown} keeps no history, so its rows are as they are now"


def _params(recipe: Recipe, model: ModelConfig, notes: list[str]) -> Any:
    """The recorded parameters, with today's values in place of the secrets that were masked."""
    restored: list[str] = []
    try:
        params = unmasked(recipe.params, model.params, "params", restored)
    except KeyError as error:
        name = error.args[0]
        raise TaclError(f"{name} looked like a secret, so its value was not recorded; put it in tacl.toml") from None
    notes += (f"{name} looked like a secret, so its value is the one in tacl.toml now" for name in restored)
    return params


def _fetch_base(store: _AsPinned, into: Path) -> Path | None:
    if (base := store.trained.base) and not store.files.exists(store.version(base).folder):
        raise FileNotFoundError(f'it started from version {base}, whose files "keep" has removed')
    return store.fetch_base(store.trained.update, into)


def _fetch_upstream(stores: Store, model: ModelConfig, version: Version, into: Path) -> dict[str, str]:
    for name, number in version.upstream.items():
        if not stores.model(name).files.exists(stores.model(name).version(number).folder):
            raise FileNotFoundError(f'it had version {number} of "{name}", whose files "keep" has removed')
    return fetch_upstream(stores, model, version.upstream, into)


def _train(model: ModelConfig, env: dict[str, str], folder: trainer.LegFolder, data: dict[str, Fetched]) -> None:
    folder.mask = Mask(env)
    with folder.log.open("wb") as log, closing(Pipes(folder.reports, folder.answers)) as pipes:
        status = _run_to_the_end(model, env, log, pipes)
    for fetched in data.values():
        fetched.check()
    if status:
        raise TaclError(f"{trainer.describe_exit('the trainer', status, '')}\n{folder.last_lines()}".rstrip())


def _run_to_the_end(model: ModelConfig, env: dict[str, str], log: IO[bytes], pipes: Pipes) -> int:
    """Return the exit status. A hooked trainer is told to go on after every epoch."""
    process = GuardedProcess(
        model.command or (), workdir=model.workdir, env=env, guard_settings=GuardSettings(), stdout=log, stderr=log
    )
    try:
        with selectors.PollSelector() as selector:
            for descriptor in (process.fileno(), pipes.fileno()):
                selector.register(descriptor, selectors.EVENT_READ)
            while not process.exit_status:
                ready = {key.fd for key, _ in selector.select()}
                for line in pipes.lines():
                    if isinstance(said := parse("", line), LegFailed):
                        raise TaclError(said.error)
                    pipes.answer("go")
                if process.fileno() in ready:
                    process.listen()
    finally:
        process.kill()
        while not process.exit_status:
            process.listen()
    return process.exit_status.status
