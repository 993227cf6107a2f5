"""Stores what versions record about their making: the legs that ran, the code's checksums and the training set."""

import hashlib
from collections.abc import Iterable, Iterator
from heapq import merge
from zlib import crc32

import msgspec

from tacl.core.provenance import LegNote, Provenance
from tacl.sources.pieces import Piece
from tacl.store.model import ModelStore
from tacl.store.records import Pinning, Trained, safe

# A training set is stored in parts of about this many pieces. Versions share the parts that have not changed.
PART_PIECES = 256


def save_leg(store: ModelStore, update: str, attempt: str, note: LegNote, code: dict[str, str]) -> None:
    if code and not store.files.has_file(key := _code_key(note.recipe.id)):
        store.write(key, code)
    store.write(_leg_key(store, update, attempt), note)


def code(store: ModelStore, recipe_id: str) -> dict[str, str]:
    """The start of the SHA-256 of each file of a recipe's code, by its path from the model's workdir."""
    return store.read(_code_key(recipe_id), dict[str, str]) or {}


def collect(store: ModelStore, pinning: Pinning, attempt: str) -> Provenance:
    """Build the provenance of an attempt's output. It refers only to files that outlast the update's own folder."""
    legs: dict[str, LegNote] = {}
    earlier: str | None = attempt
    while earlier and earlier not in legs and (note := store.read(_leg_key(store, pinning.update, earlier), LegNote)):
        legs[earlier], earlier = note, note.resumed
    older_data = _save_in_parts(store, store.pieces(pinning.old.key)) if pinning.old else None
    return Provenance(legs=tuple(reversed(legs.values())), older_data=older_data, excluded=pinning.excluded)


def older_pieces(store: ModelStore, version: Trained) -> Iterator[Piece]:
    """What a version trained on besides its new data, in the order in which it was pinned."""
    if version.provenance and (key := version.provenance.older_data):
        if (parts := store.read(key, list[str])) is None:
            raise FileNotFoundError(f"{store.files.url(key)} is missing")
        for part in parts:
            yield from store.pieces(_part_key(part))


def training_set(store: ModelStore, version: Trained) -> Iterator[Piece]:
    """All the data that a version's trainer was given, in the order of the paths."""
    new = store.pieces(version.data.key) if version.data else ()
    return merge(older_pieces(store, version), new, key=lambda piece: piece.path)


def _save_in_parts(store: ModelStore, pieces: Iterable[Piece]) -> str:
    live = store.live()
    known = live.provenance.older_data if live and live.provenance else None
    stored, names = set(store.read(known, list[str]) or ()) if known else set(), []
    for part in _parts(pieces):
        names.append(name := _digest(part))
        if name not in stored:
            store.write_pieces(_part_key(name), part)
    store.write(key := f"provenance/{_digest(names)}.json", names)
    return key


def _parts(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Split pieces into parts at paths with a certain hash, so that adding or removing a file changes only one part."""
    part = []
    for piece in pieces:
        part.append(piece)
        if crc32(piece.path.encode()) % PART_PIECES == 0 or len(part) >= 8 * PART_PIECES:
            yield part
            part = []
    if part:
        yield part


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:24]


def _part_key(name: str) -> str:
    return f"provenance/{safe(name)}.jsonl"


def _code_key(recipe_id: str) -> str:
    return f"provenance/code-{safe(recipe_id.partition('.')[2])}.json"


def _leg_key(store: ModelStore, update: str, attempt: str) -> str:
    return f"{store.update_key(update)}/leg-{safe(attempt)}.json"
