"""Gives all trials of a search one base version and one set of data. None of it counts as learnt."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from tacl.bus.messages import new_id
from tacl.config.model import ModelConfig
from tacl.core.events import Concluded
from tacl.sources.kinds import open_source
from tacl.sources.pieces import source_of
from tacl.store import ModelStore
from tacl.store.ledger import Ledger
from tacl.store.records import Listing, Pinning
from tacl.system import remote


def pin_search(
    search: str,
    model: ModelConfig,
    store: ModelStore,
    ledger: Ledger,
    as_next_update: Callable[[], Pinning | Concluded],
    upstream: dict[str, int],
) -> Pinning | Concluded:
    """The pinning that all of a search's trials share, which the first trial creates.

    The base version is copied, since it may expire while the search goes on.
    """
    key = f"{store.search_key(search)}/pin.json"
    if found := store.read(key, Pinning):
        return found
    choice = _as_last_update(model, store, ledger) or as_next_update()
    if isinstance(choice, Concluded):
        return replace(choice, status="failed")
    folder = f"{store.search_key(search)}/{new_id()}"

    def kept(listing: Listing | None, name: str) -> Listing | None:
        return listing and store.write_pieces(f"{folder}/{name}.jsonl", store.pieces(listing.key))

    choice = replace(choice, new=kept(choice.new, "new"), old=kept(choice.old, "old"), joined=(), upstream=upstream)
    if choice.base_version:
        with tempfile.TemporaryDirectory() as scratch:
            store.files.upload(store.fetch_version(store.version(choice.base_version), Path(scratch)), f"{folder}/base")
        choice = replace(choice, base=f"{folder}/base")
    try:
        store.write(key, choice, exclusive=True)
    except FileExistsError:
        return store.read(key, Pinning) or choice
    return choice


def _as_last_update(model: ModelConfig, store: ModelStore, ledger: Ledger) -> Pinning | None:
    """The pinning of the update that made the live version, if that can be repeated.

    A model that learns only new data seldom has a full batch waiting, so its trials reuse the last one.
    """
    live = store.live()
    if live is None or live.data is None or not model.sources or any(source.gives_all for source in model.sources):
        return None
    if live.restart or ledger.exclusions.changed_at:
        return None
    if live.parent and not store.files.exists(store.version(live.parent).folder):
        return None
    for config in model.sources:
        own = (piece for piece in store.pieces(live.data.key) if source_of(piece.path) == config.name)
        if not open_source(config).still_has(own):
            return None
    place = remote.shown(model.data) if isinstance(model.data, str) else None
    return Pinning(live.update, 0, live.parent, place, live.data)
