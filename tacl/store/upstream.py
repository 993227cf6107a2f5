"""What the store says about chains: which upstream versions are live, and which ones a downstream model has had."""

from collections.abc import Iterable, Iterator, Mapping

from tacl.store import ModelStore, Store
from tacl.store.records import Pinning, Record, Rollback, Trained


def live_versions(store: Store, models: Iterable[str]) -> dict[str, int | None]:
    """The live version of each of these models, or None for one that has none yet."""
    records = {name: store.model(name).last() for name in models}
    return {name: last.state.live if last else None for name, last in records.items()}


def was_trained_with(result: Trained | None, upstream: Mapping[str, int | None]) -> bool:
    """Whether an update had all these upstream versions. It may also have had others, which are no longer named."""
    return result is not None and upstream.items() <= result.upstream.items()


def last_trained(store: ModelStore, last: Record, *, after: int = 0) -> Trained | None:
    """The result of the latest update since record `after`, whether or not it went live."""
    changes = (record.change for record in _backwards(store, last, after))
    return next((change for change in changes if isinstance(change, Trained)), None)


def was_rolled_back(store: ModelStore, version: int) -> bool:
    """Whether a rollback has undone a version since it was last live."""
    last = store.last()
    for record in _backwards(store, last, 0) if last else ():
        if record.state.live == version:
            break
        if isinstance(record.change, Rollback) and version in record.change.undone:
            return True
    return False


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
