"""History by update: one line for the requests that ended together, with the legs that served them."""

from collections.abc import Iterable
from math import inf

from msgspec import Struct

from tacl.core.domain import Energy
from tacl.views.history.records import LegRecord, RequestRecord


class UpdateRecord(Struct):
    """One update. While it is open, `status` is its phase and `end_s` is None."""

    id: str
    model: str
    status: str
    version: int | None
    cause: str
    arrival_s: float
    due_s: float | None
    end_s: float | None
    late: bool
    reason: str
    requests: list[str] = []
    legs: int = 0
    hardware: list[str] = []
    energy: Energy = Energy()


def updates_of(legs: Iterable[LegRecord], requests: Iterable[RequestRecord]) -> list[UpdateRecord]:
    """Group the records by update: the ended updates in the order of their ends, and then the open ones."""
    updates: dict[tuple[str, float | None], UpdateRecord] = {}
    # A request's id may be used again after a week, so it can belong to several updates.
    by_request: dict[str, list[UpdateRecord]] = {}
    for each in requests:
        if (update := updates.get((each.update, each.end_s))) is None:
            facts = each.status, each.version, each.cause, each.arrival_s, each.due_s, each.end_s, False, each.reason
            update = updates[each.update, each.end_s] = UpdateRecord(each.update, each.model, *facts)
        update.requests.append(each.id)
        update.late |= each.late
        if each.due_s is not None and (update.due_s is None or each.due_s < update.due_s):
            update.due_s = each.due_s
        by_request.setdefault(each.id, []).append(update)
    for leg in legs:
        for update in by_request.get(leg.request, ()):
            if update.arrival_s <= leg.start_s <= (update.end_s or inf):
                update.legs, update.energy = update.legs + 1, update.energy + leg.energy
                update.hardware += [leg.hardware] * (leg.hardware not in update.hardware)
    return sorted(updates.values(), key=lambda update: (update.end_s or inf, update.arrival_s))
