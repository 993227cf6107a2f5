"""Requests that a caller names by a key, so that a pipeline's task can be run again safely."""

import hashlib
import json

from msgspec.structs import replace

from tacl.bus import Bus
from tacl.bus.messages import message
from tacl.core.domain import REMEMBER_S
from tacl.core.events import Requested
from tacl.core.outcomes import ended_well
from tacl.errors import TaclError

# A key's note outlasts its request, which may have been open for long before its week of being remembered began.
NOTE_S = 4 * REMEMBER_S


def submit(bus: Bus, key: str, request: Requested) -> str:
    """Append the request, unless the last one with this key is open or succeeded.

    Returns the id of the one to wait for.
    """
    name = f"{request.model}:{key}"
    digest = hashlib.sha256(
        json.dumps([request.params] if request.from_scratch else request.params, sort_keys=True).encode()
    ).hexdigest()[:16]
    while True:
        note = bus.key_note(name)
        tries, _, noted_digest = (note or f"1 {digest}").partition(" ")
        number, last = int(tries), _id(request.model, key, int(tries))
        if bus.knows(last):
            if noted_digest != digest:
                raise TaclError(
                    f'the key "{key}" was used for "{request.model}" with other params or from_scratch; '
                    "give these a key of their own"
                )
            outcome = bus.outcomes([last]).get(last)
            if outcome and ended_well(outcome):
                return last
            number += outcome is not None
        asking = message(replace(request, id=(own := _id(request.model, key, number))))
        if bus.append_keyed(name, note, f"{number} {digest}", NOTE_S, asking):
            return own


def _id(model: str, key: str, number: int) -> str:
    return f"{model}:{key}" if number == 1 else f"{model}@{number}:{key}"
