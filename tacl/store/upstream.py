"""What the store says about chains: which upstream versions are live, and which ones a downstream model has had."""

from collections.abc import Iterable, Iterator, Mapping

from tacl.store import ModelStore, Store
from tacl.store.records import CandidateRejection, Excluded, Pinning, Readmitted, Record, Rollback, Trained


def live_versions(store: Store, models: Iterable[str]) -> dict[str, int | None]:
    """The live version of each of these models, or None for one that has none yet."""
    records = {name: store.model(name).last() for name in models}
    return {name: last.state.live if last else None for name, last in records.items()}


def was_trained_with(result: Trained | None, upstream: Mapping[str, int | None]) -> bool:
    """Whether an update had all these upstream versions. It may also have had others, which are no longer named."""
    return result is not None and upstream.items() <= result.upstream.items()


def last_trained(store: ModelStore, last: Record, *, after: int = 0) -> Trained | None:
    """The result of the latest update since record `after`, whether or not it went live.

    Candidates that were withdrawn with a rejected one do not count, since nobody has judged them.
    """
    for record in _backwards(store, last, after):
        if isinstance(change := record.change, CandidateRejection) and change.withdrawn:
            return store.version(change.version, last)
        if isinstance(change, Trained):
            return change
    return None


def discredited(store: Store, upstream: Mapping[str, int]) -> str | None:
    """Why a model that was trained with these upstream versions must not go live, if anything.

    A version that merely has a successor is no reason: the model may go live, and another update then follows.
    """
    reasons = ((name, version, _why_replaced(store.model(name), version)) for name, version in upstream.items())
    return next((f'version {version} of "{name}", which {why}' for name, version, why in reasons if why), None)


def _why_replaced(store: ModelStore, version: int) -> str | None:
    """Says so if a version is no longer live, and was rolled back or has learnt excluded data."""
    last, undone_exclusions, was_live_since = store.last(), set[int](), False
    for record in _backwards(store, last, 0) if last and last.state.live != version else ():
        if record.state.last_version < version:
            break
        was_live_since |= record.state.live == version
        match change := record.change:
            case Rollback() if version in change.undone and not was_live_since:
                return "has been rolled back"
            case Readmitted():
                undone_exclusions.add(change.exclusion)
            case Excluded() if version in change.versions and record.number not in undone_exclusions:
                return "has learnt excluded data"
    return None


def versions_in_use(downstream: ModelStore, upstream: str) -> set[int]:
    """The versions of an upstream model whose files a downstream model still needs.

    They are those of its open updates and searches, of its waiting candidates, and of its live version and that one's
    parent.
    """
    # An update is in the records before its pinning is removed, so this order misses none.
    keys = [f"{folder}/{name}/pin.json" for folder in ("updates", "searches") for name in downstream.files.list(folder)]
    users: list[Pinning | Trained] = [pinning for key in keys if (pinning := downstream.read(key, Pinning))]
    if last := downstream.last():
        state = last.state
        numbers = set(filter(None, [state.live, *state.waiting]))
        if state.live and (parent := downstream.version(state.live, last).parent):
            numbers.add(parent)
        users += [downstream.version(number, last) for number in sorted(numbers)]
    return {user.upstream[upstream] for user in users if upstream in user.upstream}


def _backwards(store: ModelStore, last: Record, after: int) -> Iterator[Record]:
    for number in range(last.number, after, -1):
        yield last if number == last.number else store.record(number)
