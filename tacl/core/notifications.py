"""What people are told through webhooks, chat and mail."""

from typing import Literal

from tacl.core.domain import Value

EventKind = Literal["failed", "rejected", "late", "held", "waiting", "rolled_back", "problem", "published"]


class Notification(Value, frozen=True):
    """One event. A webhook gets it as JSON, so the fields' names are part of the manual.

    `id` is the same each time the event is delivered. `model` is None for an event that concerns no one model.
    """

    id: str
    kind: EventKind
    at_s: float
    model: str | None
    detail: str
    team: str | None = None
    update: str | None = None
    request: str | None = None
    version: int | None = None
    hold: int | None = None
