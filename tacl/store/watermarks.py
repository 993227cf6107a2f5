"""Keeps each model's watermark, the latest record that any daemon has seen, in Redis, to notice a store that lost it.

An unmounted store looks like an empty one. Without this, its models would begin again at version 1.
"""

import time
import zlib
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING

from tacl.core.domain import Value
from tacl.errors import TaclError

if TYPE_CHECKING:
    from tacl.bus import Bus

# The watermarks are read from Redis this often, so that any which Redis has lost are written again.
RELOAD_S = 60.0


class Watermark(Value, frozen=True, array_like=True):
    """A record's number and id, or 0 for none. `store` is a digest of the store's URL."""

    store: int
    number: int = 0
    id: str = ""


class Watermarks:
    """The watermarks of one store. Those made for another URL are ignored, since "store" was changed on purpose."""

    def __init__(self, bus: "Bus", store_url: str) -> None:
        self._bus, self._store = bus, zlib.crc32(store_url.encode(errors="replace"))
        self._marks: dict[str, Watermark] = {}
        self._in_redis: dict[str, Watermark] = {}
        self._loaded_s = -inf

    def mark(self, model: str) -> Watermark:
        """The model's watermark as this process knows it. Raises OSError until Redis has answered once."""
        if time.monotonic() > self._loaded_s + RELOAD_S:
            try:
                self._in_redis = self._bus.store_marks(Watermark)
            except TaclError as error:
                if self._loaded_s == -inf:
                    raise OSError(str(error)) from None
            self._loaded_s = time.monotonic()
        if model not in self._marks:
            kept = self._in_redis.get(model)
            self._marks[model] = kept if kept and kept.store == self._store else Watermark(self._store)
        return self._marks[model]

    def mark_in_redis(self, model: str) -> Watermark | None:
        """The model's current watermark in Redis, which `tacl resync` may have moved back."""
        with suppress(TaclError):
            return self._bus.store_marks(Watermark, model).get(model)
        return None

    def note(self, model: str, number: int, record_id: str) -> None:
        """Move the watermark to a record that has just been read."""
        mark = self._marks[model] = Watermark(self._store, number, record_id)
        if number and self._in_redis.get(model) != mark:
            with suppress(TaclError):  # The next look at the store tries again.
                self.reset(model, number, record_id)

    def reset(self, model: str, number: int, record_id: str) -> None:
        self._bus.mark_store(model, mark := Watermark(self._store, number, record_id))
        self._in_redis[model] = mark
