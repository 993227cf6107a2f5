"""Works out a model's state, for `tacl status`, the page, /metrics and the alerts. No other module does.

To add a trouble, add a line to TROUBLES, and a row to the table of states in docs/operating.md.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from tacl.core import recipes
from tacl.core.units import show_duration
from tacl.views.data import DataView, Waiting
from tacl.views.live import StoreView
from tacl.views.scheduler import ModelView

# A watcher reports on each model every 10 to 20 seconds. After the first of these times without a report, the model's
# data is unknown. After the second, the watcher counts as missing.
WATCHER_DOUBTED_S, WATCHER_MISSING_S = 30.0, 60.0

# "error" and "warning" need attention. "notice" is something that a person chose.
Level = Literal["error", "warning", "notice", "busy", "good", "plain"]


class Trouble(Struct, frozen=True):
    condition: str
    detail: str


class ModelFacts(NamedTuple):
    """What the scheduler, the watcher and the store say about one model."""

    name: str
    now_s: float
    requests: ModelView
    data: DataView | None = None
    # None: the store has not been read.
    stored: StoreView | None = None
    # The time since a watcher last reported on the model, infinite if none has. None if it needs no watcher.
    silence_s: float | None = None
    has_source: bool = False
    # The scheduler began to lead so recently that a watcher may still be starting.
    starting: bool = False
    # `ModelConfig.recipe_digest` in the current config.
    recipe_digest: str | None = None
    # The id of the recipe that it would be trained with now, which also covers the code.
    recipe_id: str = ""
    # The live version of each model that it comes after.
    upstream: Mapping[str, int | None] = {}


def _late(model: ModelFacts) -> Iterable[str]:
    if count := model.requests.overdue:
        which = "a request is" if count == 1 else f"{count:,} requests are up to"
        late_by = show_duration(max(model.now_s - (model.requests.due_s or model.now_s), 0.1))
        yield f'{which} {late_by} past the bound; see "tacl explain {model.name}"'


def _failing(model: ModelFacts) -> Iterable[str]:
    if model.requests.tally.unmet_s is not None:
        yield model.requests.error or f'a request has failed; see "tacl history {model.name} --trouble"'


def _store(model: ModelFacts) -> Iterable[str]:
    if model.stored and model.stored.error:
        yield model.stored.error


def _unwatched(model: ModelFacts) -> Iterable[str]:
    if model.silence_s is not None and model.silence_s >= WATCHER_MISSING_S and not model.starting:
        yield 'no watcher looks after it, so nothing triggers an update; start "tacl watch"'


def _at_risk(model: ModelFacts) -> Iterable[str]:
    if model.requests.at_risk:
        yield f'an update is planned to end after its bound, or cannot run; see "tacl explain {model.name}"'


def _retrying(model: ModelFacts) -> Iterable[str]:
    own = model.requests
    if own.error and own.open_requests and own.tally.unmet_s is None and not _rejections(model):
        yield own.error


def _outdated(model: ModelFacts) -> Iterable[str]:
    live = model.stored.live if model.stored else None
    what = recipes.difference(live.recipe_id, model.recipe_id) if live else None
    if live and live.recipe_digest and model.recipe_digest not in (None, live.recipe_digest):
        what = "command, params, epochs or train_on"
    if live and what:
        way_out = f'"tacl submit {model.name} --from-scratch" trains it anew'
        yield f"its {what} changed since v{live.version} was trained; {way_out}"
    for name, version in model.upstream.items():
        if live and version and (used := live.upstream.get(name)) != version:
            how = f"with v{used} of" if used else "without"
            yield f'v{live.version} was trained {how} "{name}", whose live version is now v{version}'


def _candidates(model: ModelFacts) -> Iterable[str]:
    if model.stored and (waiting := model.stored.waiting):
        yield about_candidates(model.name, waiting, model.data)


def about_candidates(name: str, waiting: Waiting, data: DataView | None) -> str:
    """What a model's candidates wait for, and how a person decides on them."""
    first, last = waiting.versions[0], waiting.versions[-1]
    if waiting.canary is None and waiting.is_barred:
        return f"v{last} has learnt data that was then excluded, and the next update replaces it"
    if waiting.canary is None:
        which = f"v{last} waits" if first == last else f"{len(waiting.versions)} candidates, v{first} to v{last}, wait"
        return f'{which} for approval: "tacl promote {name} {last}" or "tacl reject {name} {last}"'
    is_current = data and data.canary_progress and data.waiting and data.waiting.canary == waiting.canary
    progress = f"; {data.canary_progress}" if data and is_current else ""
    others = f", and {len(waiting.versions) - 1} more wait" * (first != last)
    return (
        f'v{waiting.canary} is the canary{others}{progress}; "tacl promote {name} {waiting.canary}" makes it live now'
    )


def _paused(model: ModelFacts) -> Iterable[str]:
    if model.requests.paused:
        yield f'it starts no training until "tacl resume {model.name}"'


# The worst first. Each function gives a sentence for every instance of its trouble, and none if all is well.
TROUBLES: dict[str, tuple[Level, Callable[[ModelFacts], Iterable[str]]]] = {
    "late": ("error", _late),
    "failing": ("error", _failing),
    "check store": ("error", _store),
    "unwatched": ("error", _unwatched),
    "check pool": ("warning", lambda model: model.requests.pool_troubles),
    "at risk": ("warning", _at_risk),
    "retrying": ("warning", _retrying),
    "check data": ("warning", lambda model: model.data.alerts if model.data else ()),
    "paused": ("notice", _paused),
    "candidate": ("notice", _candidates),
    "outdated": ("notice", _outdated),
}
# A model that needs no attention has one of these.
PROGRESS: dict[str, Level] = {
    "updating": "busy",
    "unknown": "plain",
    "no version": "plain",
    "rejected": "notice",
    "new data": "plain",
    "fresh": "good",
}
LEVELS: dict[str, Level] = {name: level for name, (level, _) in TROUBLES.items()} | PROGRESS
NEEDS_ATTENTION = frozenset(name for name, level in LEVELS.items() if level in ("error", "warning"))


def judge(model: ModelFacts) -> tuple[list[str], list[Trouble]]:
    """Every state that the model is in, the worst first, and a description of each trouble."""
    troubles = [Trouble(name, detail) for name, (_, check) in TROUBLES.items() for detail in check(model)]
    conditions = list(dict.fromkeys(trouble.condition for trouble in troubles))
    if NEEDS_ATTENTION.isdisjoint(conditions):
        progress = _progress(model)
        # A model with a waiting candidate or an outdated recipe is not fresh, but a paused one can be.
        if progress != "fresh" or conditions in ([], ["paused"]):
            conditions.append(progress)
        if progress == "rejected" and model.requests.error:
            troubles.append(Trouble(progress, f"its last update did not go live: {model.requests.error}"))
    return conditions, troubles


def _progress(model: ModelFacts) -> str:
    """The state of a model that needs no attention.

    "fresh" needs a live version, and a watcher that finds no new data.
    """
    data = model.data
    if model.requests.open_requests:
        return "updating"
    if model.stored is None or (model.silence_s or 0.0) >= WATCHER_DOUBTED_S:
        return "unknown"
    if model.has_source and (data is None or data.scanned_s is None):
        return "unknown"
    live = model.stored.live
    if model.has_source and live and live.restored and (model.silence_s or 0.0) > model.now_s - live.since_s:
        return "unknown"  # The watcher has yet to say which data the rollback has left unlearnt.
    if data and data.requested:
        return "updating"
    if live is None:
        return "no version"
    if _rejections(model) and not model.stored.waiting:
        return "rejected"
    if data and (data.unrequested or data.failed or data.held or data.unfinished_files or data.unreadable_files):
        return "new data"
    return "fresh"


def _rejections(model: ModelFacts) -> int:
    return model.stored.rejections_in_a_row if model.stored else 0
