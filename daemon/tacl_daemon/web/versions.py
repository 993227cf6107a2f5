"""A model's versions, rejected candidates and rollbacks, as its page lists them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tacl.store.records import Record, Rejection, Rollback, Trained, Version
from tacl.views.live import LiveVersion


class Step(NamedTuple):
    """For a rollback, `version` and `metrics` are those of the version that it made live again."""

    kind: Literal["version", "rejected", "rollback"]
    at_s: float | None
    version: int | None
    metrics: dict[str, float]
    trained: Trained | None = None
    is_live: bool = False
    # The live version does not descend from it.
    is_undone: bool = False

    @property
    def name(self) -> str:
        return {"version": f"v{self.version}", "rollback": f"rollback to v{self.version}"}.get(self.kind, self.kind)


def steps_of(records: Sequence[Record], live: LiveVersion | None) -> list[Step]:
    """In the order of the records, which are a model's latest."""
    versions = {each.change.version: each.change for each in records if isinstance(each.change, Version)}
    metrics = {number: each.metrics for number, each in versions.items()}
    metrics |= {live.version: live.metrics} if live else {}
    lineage, number = set(), live.version if live else None
    while number in versions:
        lineage.add(number)
        number = versions[number].parent
    steps = []
    for record in records:
        change = record.change
        if isinstance(change, Version | Rollback):
            kind: Literal["version", "rollback"] = "version" if isinstance(change, Version) else "rollback"
            is_live = live is not None and change.version == live.version
            # A version that is newer than `live` may only have been published a moment ago.
            is_undone = change.version in versions and change.version not in lineage
            is_undone &= live is not None and record.at_s <= live.since_s
            trained = change if isinstance(change, Version) else None
            own = metrics.get(change.version, {})
            steps.append(Step(kind, record.at_s, change.version, own, trained, is_live, is_undone))
        elif isinstance(change, Rejection):
            steps.append(Step("rejected", record.at_s, None, change.metrics, change))
    return steps
