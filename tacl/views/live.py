"""Reads a model's current state from the store: its live version, its waiting candidates and any damage."""

from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from tacl.errors import TaclError
from tacl.store import Store, candidates
from tacl.store.files import Folder
from tacl.store.model import Damaged
from tacl.store.records import Rollback
from tacl.views.data import Waiting


class LiveVersion(Struct):
    version: int
    since_s: float
    metrics: dict[str, float]
    # It is live because of a rollback.
    restored: bool = False
    recipe_digest: str | None = None
    # The id of the recipe that its worker ran.
    recipe_id: str = ""
    # The versions of other models that it was trained with.
    upstream: dict[str, int] = {}


class StoreView(Struct):
    live: LiveVersion | None = None
    last_record: int = 0
    rejections_in_a_row: int = 0
    # Why the model's part of the store cannot be trusted. It makes the model's state "check store".
    error: str = ""
    waiting: Waiting | None = None


def store_views(store: Store, names: Sequence[str]) -> dict[str, StoreView]:
    read = partial(store_view, store)
    if len(names) < 2 or isinstance(store.model(names[0]).files, Folder):
        return {name: read(name) for name in names}
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(16) as pool:
        return dict(zip(names, pool.map(read, names), strict=True))


def store_view(store: Store, name: str) -> StoreView:
    try:
        model = store.model(name)
        if (last := model.last()) is None:
            return StoreView()
        state, live, waiting = last.state, None, candidates.waiting(model, last)
        if state.live is not None:
            since = last if state.live_since == last.number else model.record(state.live_since)
            version = model.version(state.live, last)
            restored = isinstance(since.change, Rollback)
            live = LiveVersion(version.version, since.at_s, version.metrics, restored, version.recipe_digest)
            live.recipe_id = recipe.id if version.provenance and (recipe := version.provenance.recipe) else ""
            live.upstream = version.upstream
            # A quick check of a local store. The scheduler checks more thoroughly, and S3 too, but only periodically.
            if version.checksums and isinstance(model.files, Folder):
                model.check_sizes(version)
        if waiting and isinstance(model.files, Folder):
            model.check_sizes(model.version(waiting.versions[-1], last))
        return StoreView(live, last.number, state.rejections_in_a_row, waiting=waiting)
    except Damaged as damage:
        return StoreView(live, last.number if last else 0, error=str(damage), waiting=waiting)
    except (OSError, TaclError) as error:
        return StoreView(error=f"cannot read its versions: {error}")
