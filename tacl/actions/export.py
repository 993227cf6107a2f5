"""What `tacl export` makes a scenario from."""

from msgspec import Struct

from tacl.actions.context import Context
from tacl.actions.lookup import Moment, period_s
from tacl.bus.messages import encode
from tacl.views.history.records import Digest


class ExportedHistory(Struct):
    """`state` is the scheduler's snapshot, with its workers and profiles, in tacl's own format."""

    from_s: float
    to_s: float
    past: Digest
    state: bytes


def export(context: Context, since: Moment = "7d", until: Moment | None = None) -> ExportedHistory:
    """Give the requests, legs and rentals since a time, from which `tacl export` writes a scenario."""
    reader = context.history()
    from_s, to_s = period_s(since, until, reader.now_s())
    return ExportedHistory(from_s, to_s, reader.since(from_s), encode(reader.state))
