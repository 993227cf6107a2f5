"""What cancel, retry, pause and drain work out before they act, and how they see that it has taken effect."""

import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from math import inf

from tacl.config import Config
from tacl.errors import TaclError, Unreachable
from tacl.machine import State
from tacl.store import Store
from tacl.store.ledger import Ledger
from tacl.views.history.reader import Reader
from tacl.views.history.records import CAME_TO_NOTHING, RequestRecord
from tacl_ops.operate.lookup import completed, few, story

HEEDED_S, LONGEST_POLL_S = 10.0, 0.5


def open_requests(reader: Reader, config: Config, name: str) -> list[str]:
    """A model's, an update's or just that one. Where a request and its update share an id, it is the request."""
    state = reader.state
    if name in config.models or name in state.models:
        own = (update for update in state.updates.values() if update.model == name and not update.trial)
        return [request.id for update in own for request in update.requests]
    if name not in state.requests and name not in state.updates:
        if reader.bus and reader.bus.knows(name):
            return [name]
        ids = {own: own for own in (*state.requests, *state.updates)}
        name = completed(
            name, ids | {update.requests[0].id: own for own, update in state.updates.items()}, "open request", config
        )
    return [name] if name in state.requests else [request.id for request in state.updates[name].requests]


def prepare_retry(reader: Reader, config: Config, name: str, say: Callable[[str], None]) -> RequestRecord:
    """Release the model's data that is held for failing, and return the request to repeat."""
    if name in config.models:
        ended = reader.find(lambda each: each.model == name and each.end_s is not None and not each.trial, 1).requests
        if not ended:
            raise TaclError(f'no update of "{name}" has ended yet; "tacl submit {name}" asks for one')
        request = ended[-1]
    else:
        request = story(reader, config, name)[0][0]
    config.model(request.model)
    ledger = Ledger(Store(config.store).model(request.model))
    ledger.refresh()
    holds = [hold.id for hold in ledger.holds() if hold.reason == "failed"]
    if request.trial:
        raise TaclError(f"{request.id} is a tuning trial, and its search has counted it as it ended")
    if request.status not in CAME_TO_NOTHING and not (holds and name in config.models):
        how = "is still open" if request.end_s is None else f"was {request.status}"
        raise TaclError(
            f"update {request.update} {how}, so there is nothing to retry; "
            f'"tacl submit {request.model}" asks for a new one'
        )
    for hold in ledger.decide("release", holds):
        say(f"hold {hold.id} ({hold.amount}) counts as new data again")
    return request


def workers_named(state: State, patterns: list[str]) -> list[str]:
    known = [*state.workers, *(name for name in state.drained if name not in state.workers)]
    found: dict[str, None] = {}
    for pattern in patterns:
        matching = [pattern] if pattern in known else [name for name in known if fnmatchcase(name, pattern)]
        if not matching:
            raise TaclError(f"no worker is called {pattern!r}; there are {few(known)}")
        found |= dict.fromkeys(matching)
    return list(found)


def see_heeded(reader: Reader, holds: Callable[[State], bool]) -> None:
    if not reader.has_scheduler():
        raise Unreachable("no scheduler is running; this is noted, and takes effect when one starts")
    if not wait_until(reader, holds, HEEDED_S):
        raise TaclError(f'the scheduler has not acted on it within {HEEDED_S:g}s; "tacl status" shows whether it does')


def wait_until(reader: Reader, holds: Callable[[State], bool], timeout_s: float | None) -> bool:
    give_up_s, pause_s = time.monotonic() + (inf if timeout_s is None else timeout_s), 0.01
    while not holds(reader.state):
        if time.monotonic() >= give_up_s:
            return False
        time.sleep(pause_s := min(1.5 * pause_s, LONGEST_POLL_S))
        reader.catch_up()
    return True
