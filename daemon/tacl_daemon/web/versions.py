"""A model's versions, candidates, decisions and rollbacks, as its page lists them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tacl.store.records import (
    Candidate,
    CandidateRejection,
    Promotion,
    Record,
    Rejection,
    Rollback,
    Trained,
    Version,
    rejection_label,
)
from tacl.views.live import LiveVersion


class VersionEntry(NamedTuple):
    """A row of that list. For a rollback or a promotion, `version` and `metrics` are of the version it made live."""

    kind: Literal["version", "candidate", "promoted", "rejected", "rollback"]
    at_s: float | None
    version: int | None
    metrics: dict[str, float]
    trained: Trained | None = None
    is_live: bool = False
    # The live version does not descend from it.
    is_undone: bool = False
    # For a candidate that has never been live: "candidate" while it waits, "canary", "rejected" or "never live".
    state: str = ""
    # Who decided and why, or why the gate rejected it.
    note: str = ""

    @property
    def name(self) -> str:
        names = {"version": "", "candidate": "", "rollback": "rollback to "}
        return f"{names.get(self.kind, f'{self.kind} ')}v{self.version}" if self.version else self.kind

    @property
    def went_live(self) -> bool:
        return self.kind in ("version", "promoted", "rollback")


def entries_of(records: Sequence[Record], live: LiveVersion | None) -> list[VersionEntry]:
    """The rows for a model's latest records, in the same order."""
    versions = {each.change.version: each.change for each in records if isinstance(each.change, Version)}
    metrics = {number: each.metrics for number, each in versions.items()}
    metrics |= {live.version: live.metrics} if live else {}
    lineage, number = set(), live.version if live else None
    while number in versions:
        lineage.add(number)
        number = versions[number].parent
    states, entries = _candidate_states(records), []
    for record in records:
        change, at_s = record.change, record.at_s
        if isinstance(change, Rejection):
            label = rejection_label(record.number)
            kept = f"; kept as {label}" * records[-1].state.keeps(label)
            entries.append(VersionEntry("rejected", at_s, None, change.metrics, change, note=change.reason + kept))
        elif isinstance(change, CandidateRejection):
            entries.append(VersionEntry("rejected", at_s, change.version, {}, note=_by(change.by, change.reason)))
        elif isinstance(change, Version | Promotion | Rollback):
            is_live, state = live is not None and change.version == live.version, states.get(change.version, "")
            # A version that is newer than `live` may only have been published a moment ago.
            is_undone = change.version in versions and change.version not in lineage and not state
            is_undone &= live is not None and at_s <= live.since_s
            entry = VersionEntry(
                "rollback", at_s, change.version, metrics.get(change.version, {}), None, is_live, is_undone
            )
            if isinstance(change, Candidate):
                entry = entry._replace(kind="candidate", trained=change, state=state)
            elif isinstance(change, Version):
                note = f"failed the gate, and promoted {_by(change.by, change.reason)}" if change.overrides else ""
                entry = entry._replace(kind="version", trained=change, note=note)
            elif isinstance(change, Promotion):
                entry = entry._replace(kind="promoted", note=_by(change.by, change.reason))
            entries.append(entry)
    return entries


def _candidate_states(records: Sequence[Record]) -> dict[int, str]:
    states: dict[int, str] = {}
    for change in (record.change for record in records):
        if isinstance(change, Candidate):
            states[change.version] = "never live"
        elif isinstance(change, CandidateRejection):
            states |= dict.fromkeys((change.version, *change.withdrawn), "rejected")
        elif isinstance(change, Promotion):
            states.pop(change.version, None)
    for version in records[-1].state.waiting if records else ():
        states[version] = "canary" if version == records[-1].state.canary else "candidate"
    return states


def _by(who: str | None, reason: str) -> str:
    return f"by {who}: {reason}" if reason else f"by {who}"
