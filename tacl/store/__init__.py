"""The store, in a folder or on S3: each model's versions, and the authoritative record of the data that they learnt."""

from typing import TYPE_CHECKING

from tacl.config import NAME, NAME_RULE
from tacl.errors import TaclError
from tacl.store.files import UNFINISHED, files_at
from tacl.store.model import ModelStore, TrainerLog
from tacl.store.watermarks import Watermarks

if TYPE_CHECKING:
    from tacl.bus import Bus

__all__ = ["ModelStore", "Store", "TrainerLog"]

# No model can have this name.
RESERVED = "_tacl"


class Store:
    """Opens each model's part of the store. It is thread-safe, and an OSError means "try again later"."""

    def __init__(self, url: str, bus: "Bus | None" = None) -> None:
        """With a `bus`, as the daemons give, the store notices when a model's history has been lost.

        See `watermarks`.
        """
        self.url = url.rstrip("/")
        self._watermarks = Watermarks(bus, self.url) if bus else None
        self._own = files_at(f"{self.url}/{RESERVED}")
        self._models: dict[str, ModelStore] = {}

    def model(self, name: str) -> ModelStore:
        if name not in self._models:
            self._models[name] = ModelStore(files_at(f"{self.url}/{_checked(name)}"), name, self._watermarks)
        return self._models[name]

    # These methods store tacl's own files, such as the log's archive, under keys like "archive/000001".

    def put(self, key: str, data: bytes) -> None:
        self._own.put(_key(key), [data])

    def get(self, key: str) -> bytes:
        with self._own.open(_key(key)) as file:
            return file.read()

    def list(self, folder: str) -> list[str]:
        """The keys right under a folder, in order."""
        return sorted(f"{folder}/{name}" for name in self._own.list(_key(folder)) if not name.startswith(UNFINISHED))

    def delete(self, key: str) -> None:
        self._own.remove(_key(key))


def _checked(name: str) -> str:
    if not NAME.fullmatch(name):
        raise TaclError(f"{name!r} cannot be a name in the store; {NAME_RULE}")
    return name


def _key(key: str) -> str:
    return "/".join(map(_checked, key.split("/")))
