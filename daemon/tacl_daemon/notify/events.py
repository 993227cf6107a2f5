"""Which of the scheduler's decisions, and which of the store's records, are notifications."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from tacl.config import Config
from tacl.core.instructions import Instruction, Notice, Settle
from tacl.core.notifications import EventKind, Notification
from tacl.store import records

LONGEST_DETAIL = 1000
_KINDS_OF_NOTICES: dict[str, EventKind] = {"bound missed": "late", "worker cannot start": "failed"}


def of_instructions(position: str, at_s: float, instructions: Sequence[Instruction]) -> Iterator[Notification]:
    """For the instructions that the log entry at `position` led to. An attempt that is retried is not an event."""
    ended_updates: set[str] = set()
    for index, each in enumerate(instructions):
        origin = f"{position}/{index}"
        if isinstance(each, Settle) and not (outcome := each.outcome).trial:
            # Merged requests end together, and make one notification.
            if outcome.status in ("failed", "rejected") and (outcome.update or outcome.request) not in ended_updates:
                ended_updates.add(outcome.update or outcome.request)
                ids = {"update": outcome.update or None, "request": outcome.request, "version": outcome.version}
                yield new_notification(origin, outcome.status, at_s, outcome.model, outcome.reason, **ids)
        elif isinstance(each, Notice) and (kind := _KINDS_OF_NOTICES.get(each.what)):
            if each.model:
                detail = f'a request has passed its bound, and {each.detail}; see "tacl explain {each.model}"'
                yield new_notification(origin, kind, at_s, each.model, detail, request=each.subject)
            else:
                yield new_notification(origin, kind, at_s, None, f"worker {each.subject} cannot start: {each.detail}")


def of_record(model: str, record: records.Record) -> Notification | None:
    """A rejection by the gate is left out, since its request's outcome has been reported."""

    def notification(kind: EventKind, detail: str, **ids: Any) -> Notification:
        return new_notification(record.id, kind, record.at_s, model, detail, **ids)

    match change := record.change:
        case records.Held():
            why = f"{change.reason}: {change.detail}" if change.detail else change.reason
            detail = f'{change.data.amount} held from training, see "tacl held {model}"; {why}'
            return notification("held", detail, hold=record.number)
        case records.Shrunk() if change.lost:
            detail = f'{change.detail}; if that is meant, run "tacl held {model} --release {record.number}"'
            return notification("held", detail, hold=record.number)
        case records.Rollback():
            detail = f'version {change.version} is live again; "tacl held {model}" lists the data that this holds back'
            return notification("rolled_back", detail, version=change.version)
        case records.Candidate():
            decider = "its canary's reports" if change.canary else "approval"
            scores = "".join(f", {name} {value:.6g}" for name, value in list(change.metrics.items())[:3])
            commands = f'"tacl promote {model} {change.version}" or "tacl reject {model} {change.version}" decides'
            detail = f"version {change.version} waits for {decider}{scores}; {commands}"
            return notification("waiting", detail, version=change.version, update=change.update)
        case records.CandidateRejection():
            detail = f"version {change.version} was rejected by {change.by}" + f": {change.reason}" * bool(
                change.reason
            )
            return notification("rejected", detail, version=change.version)
        case records.Version() | records.Promotion():
            detail = f"version {change.version} is live" + f", promoted by {change.by}" * bool(change.by)
            return notification("published", detail, version=change.version, update=getattr(change, "update", None))
    return None


def wanted(notifications: Iterable[Notification | None], config: Config) -> list[Notification]:
    """Those that some target wants, each with its model's team."""
    found = []
    for each in filter(None, notifications):
        model = config.models.get(each.model or "")
        with_team = replace(each, team=model.team if model else None)
        if any(target.wants(with_team) for target in config.notify.values()):
            found.append(with_team)
    return found


def new_notification(
    origin: str, kind: EventKind, at_s: float, model: str | None, detail: str, **ids: Any
) -> Notification:
    """Its id follows from `origin`, which names what caused it."""
    if len(detail) > LONGEST_DETAIL:  # A traceback names its error last.
        detail = f"{detail[: LONGEST_DETAIL // 4]} … {detail[3 - LONGEST_DETAIL * 3 // 4 :]}"
    # A request for an unknown model may give it a name of any length.
    model = model and model[:100]
    return Notification(hashlib.sha256(origin.encode()).hexdigest()[:16], kind, round(at_s, 3), model, detail, **ids)
