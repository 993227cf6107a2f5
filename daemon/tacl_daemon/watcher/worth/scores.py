"""Gets a model's scores: from its command on a worker, or from servers' reports."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from math import isfinite
from statistics import fmean

from tacl.bus import Bus
from tacl.bus.messages import message, new_id
from tacl.config.data import MAIN
from tacl.core.domain import SCORING_PREFIX, Trial
from tacl.core.events import Requested
from tacl.sources.pieces import Piece, RowRange, source_of
from tacl.sources.source_set import SourceSet
from tacl.store import ModelStore
from tacl.store.records import Pinning
from tacl.worth.journal import SentRequest

# These two files take turns: one lists the data that has been scored, and the other the data being scored.
_LISTINGS = ("worth-a.jsonl", "worth-b.jsonl")


def new_request() -> str:
    return SCORING_PREFIX + new_id()


def unscored(sources: SourceSet, store: ModelStore, scored: str) -> Iterator[Piece]:
    """The pieces of the model's own `data` that are neither requested, nor in the listing `scored`."""
    seen = defaultdict[tuple[str, str], list[RowRange]](list)
    for piece in store.pieces(scored) if scored and store.files.exists(scored) else ():
        seen[piece.path, piece.lead].append(piece.range)
    for piece in _unrequested(sources, MAIN):
        yield from piece.without(seen.get((piece.path, piece.lead), ()))


def pin(request: str, sources: SourceSet, store: ModelStore, scored: str) -> str:
    """Fix what the request scores on: the unscored data, and the inputs as an update would get them.

    Return the listing that takes the place of `scored` once that is done.
    """
    sources.seal()
    inputs = (
        sources.catalogs[name].snapshot(None) if config.gives_all else _unrequested(sources, name)
        for name, config in sources.configs.items()
        if name != MAIN
    )
    data = store.write_pieces(
        f"{store.update_key(request)}/new.jsonl", chain(unscored(sources, store, scored), *inputs)
    )
    store.pin(Pinning(request, sources.ledger.number, None, new=data))
    store.write_pieces(listing := _LISTINGS[scored == _LISTINGS[0]], _unrequested(sources, MAIN))
    return listing


def send(asked: SentRequest, model: str, versions: Sequence[int], bus: Bus) -> None:
    """Ask for the versions to be scored. Like a tuning trial, that uses spare capacity and publishes nothing."""
    params, trial = {"versions": list(versions)}, Trial(f"{model}/scoring")
    request = Requested(asked.request, model, cause="score", params=params, trial=trial, workers=1, most_j=asked.most_j)
    bus.append(message(request))


def reported(bus: Bus, model: str, metric: str, after: str, live: int, live_s: float) -> tuple[str, dict[int, float]]:
    """The position of the last report, and the mean of each version's reports since `after`."""
    values = defaultdict[int, list[float]](list)
    while reports := bus.quality_after(model, after):
        for after, report in reports:
            # A report that names no version counts for the version that was live when it came.
            version = report.version or (live if int(after.partition("-")[0]) / 1000 >= live_s else None)
            if version and isfinite(value := report.metrics.get(metric, float("nan"))):
                values[version].append(value)
    return after, {version: fmean(own) for version, own in values.items()}


def _unrequested(sources: SourceSet, source: str) -> Iterator[Piece]:
    return (piece for piece in sources.unlearnt.pieces() if source_of(piece.path) == source)
