"""What each page shows. A function here gives its template's values, or None if there is no such thing."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple, TypeVar, get_args

from tacl.store.records import Trained, Version
from tacl.views.explain import explain, remaining, story_of
from tacl.views.history.records import LegRecord, RequestRecord
from tacl.views.history.totals import add_up, summed
from tacl.views.history.updates import updates_of
from tacl.views.scheduler import SchedulerView, UpdateView, is_past, name_order, update_view, worker_views
from tacl.views.status import BAD, NEEDS_ATTENTION, Condition, ModelStatus, absentees, condition_of
from tacl_daemon.web import drawing
from tacl_daemon.web.drawing import Row, Window
from tacl_daemon.web.memory import LIVE_S, LONGEST_LIVE_S, Memory, Past

T = TypeVar("T")
Values = dict[str, Any]

DAY_S = 86_400
MODELS_A_PAGE, WORKERS_A_PAGE, SHOWN_UPDATES, SHOWN_CLASSES, SHOWN_METRICS = 40, 200, 30, 8, 12
# With more workers than this, a class is a bar and not a square for each.
MOST_SQUARES = 1500
# A row draws the plans of this many of its model's updates.
PLANS_A_ROW = 20


class Slice(NamedTuple):
    """One page of a long list."""

    rows: list[Any]
    number: int
    pages: int
    total: int


class ModelRow(NamedTuple):
    name: str
    status: ModelStatus
    update: UpdateView | None
    row: Row


class Contents:
    def __init__(self, memory: Memory, view: SchedulerView, query: Mapping[str, str]) -> None:
        self._memory, self._scene, self._view, self._query = memory, memory.scene, view, query
        self._past, self._now_s = memory.past(query.get("id", "")), memory.scene.now_s()
        with self._scene.lock:
            self._hardware = {name: each.hardware.name for name, each in self._scene.state.classes.items()}
        self._colours = drawing.colours_of({leg.hardware for leg in self._past.legs}, self._hardware)

    def overview(self) -> Values:
        scene, view = self._scene, self._view
        statuses = {name: self._status(name) for name in view.models}
        # The store may have a version that the log knows nothing of.
        blank = [name for name, status in statuses.items() if status.condition == "no version"]
        self._add_lives({name: statuses[name] for name in blank}, LONGEST_LIVE_S)
        order = {
            condition: n if condition in NEEDS_ATTENTION else inf for n, condition in enumerate(get_args(Condition))
        }
        names = sorted(statuses, key=lambda name: (order[statuses[name].condition], name_order(name)))
        shown = self._slice(self._filtered(names, lambda name: (name, statuses[name].condition)), MODELS_A_PAGE)
        window, span = self._window(self._past.requests)
        with scene.lock:
            few = len(scene.state.workers) <= MOST_SQUARES
            workers = worker_views(scene.state, scene.readings) if few else []
        classes = sorted(sorted(view.classes, key=lambda each: -each.workers)[:SHOWN_CLASSES], key=lambda c: c.name)
        readings = [each.watts for each in view.classes]
        return self._totals(self._past) | {
            "conditions": Counter(status.condition for status in statuses.values()),
            "attention": [name for name in names if statuses[name].condition in NEEDS_ATTENTION],
            "bad": any(status.condition in BAD for status in statuses.values()),
            "absentees": absentees(view, dict(scene.data), scene.config, self._now_s),
            "models": shown._replace(rows=self._model_rows({name: statuses[name] for name in shown.rows}, window)),
            "window": window,
            "span": span,
            "legend": self._legend(),
            "classes": [(each, [one for one in workers if one.worker_class == each.name]) for each in classes],
            "watts": None if None in readings else sum(filter(None, readings)),
            "power": drawing.power(self._past.legs, scene.readings, window.from_s, self._now_s, self._colours),
            "colours": self._colours,
        }

    def model(self) -> Values | None:
        name = self._query.get("name", "")
        if name not in self._view.models or (model := self._scene.state.models.get(name)) is None:
            return None
        requests = [each for each in self._past.requests if each.model == name and not each.trial]
        past = Past(self._past.from_s, [leg for leg in self._past.legs if leg.model == name], requests)
        window, span = self._window(past.requests)
        [row] = self._model_rows({name: self._status(name)}, window)
        series: dict[str, list[tuple[int | None, float]]] = {}
        for record in reversed(self._memory.records(name, row.status.live)):
            if isinstance(change := record.change, Trained):
                for metric, value in change.metrics.items():
                    series.setdefault(metric, []).append(
                        (change.version if isinstance(change, Version) else None, value)
                    )
        return self._totals(past) | {
            "model": row,
            "policy": model.policy,
            "window": window,
            "span": span,
            "legend": self._legend(past.legs),
            "curves": [drawing.curve(metric, own[::-1]) for metric, own in list(series.items())[:SHOWN_METRICS]],
            "more_metrics": max(len(series) - SHOWN_METRICS, 0),
            "updates": self._slice(updates_of(past.legs, past.requests)[::-1], SHOWN_UPDATES),
            "colours": self._colours,
        }

    def update(self) -> Values | None:
        scene = self._scene
        requests, legs = story_of(self._query.get("id", ""), self._past.legs, self._past.requests)
        if not requests:
            return None
        scene.want([requests[0].update])
        with scene.lock:
            told = explain(scene.state, requests, legs, self._now_s, scene.forecasts.get(requests[0].update))
        ends_s = [told.due_s, told.end_s or self._now_s, *(leg.end_s for leg in told.planned)]
        window = Window.covering(min(each.arrival_s for each in requests), max(filter(None, ends_s)), self._now_s)
        row = Row(window, self._colours)
        for request in requests:
            row.add_request(request, doomed=request.end_s is None and is_past(told.end_s, request.due_s))
        for leg in legs:
            row.add_leg(leg)
        for planned in told.planned:
            row.add_plan(planned, told.update)
        rates = self._memory.rates(self._past)
        totals = summed(add_up(legs, (), rates, (-inf, inf)).values())
        values = {"told": told, "window": window, "row": row, "totals": totals, "currency": rates.currency}
        return values | {"colours": self._colours}

    def workers(self) -> Values:
        with self._scene.lock:
            workers = worker_views(self._scene.state, self._scene.readings)
        found = self._filtered(workers, lambda each: (each.id, each.worker_class, each.model or "", each.state))
        shown = self._slice(sorted(found, key=lambda each: name_order(each.id)), WORKERS_A_PAGE)
        return {"workers": shown, "states": Counter(each.state for each in workers), "colours": self._colours}

    def _status(self, name: str) -> ModelStatus:
        status = ModelStatus(None, self._view.models[name], self._scene.data.get(name))
        status.condition = condition_of(status)
        return status

    def _add_lives(self, statuses: dict[str, ModelStatus], oldest_s: float) -> None:
        lives = self._memory.lives(list(statuses), self._past, oldest_s)
        for name, status in statuses.items():
            status.live = lives.get(name)
            status.condition = condition_of(status)

    def _model_rows(self, statuses: dict[str, ModelStatus], window: Window) -> list[ModelRow]:
        scene = self._scene
        self._add_lives(statuses, LIVE_S)
        rows, firsts, ends_s, wanted = {name: Row(window, self._colours) for name in statuses}, {}, {}, []
        with scene.lock:
            state = scene.state
            for name in statuses.keys() & state.models.keys():
                for update in (state.updates[each] for each in state.models[name].lane[:PLANS_A_ROW]):
                    wanted.append(update.id)
                    if name not in firsts:
                        firsts[name] = update_view(state, update, self._now_s, scene.forecasts.get(update.id))
                    for leg in remaining(state, update, self._now_s, scene.forecasts.get(update.id)):
                        rows[name].add_plan(leg, update.id)
                        ends_s[update.id] = leg.end_s
        scene.want(sorted(wanted))
        for request in self._past.requests:
            if request.model in rows and not request.trial:
                doomed = is_past(ends_s.get(request.update), request.due_s)
                rows[request.model].add_request(request, doomed=doomed)
        for ran in self._past.legs:
            if ran.model in rows:
                rows[ran.model].add_leg(ran)
        return [ModelRow(name, status, firsts.get(name), rows[name]) for name, status in statuses.items()]

    def _totals(self, past: Past) -> Values:
        from_s, rates = max(past.from_s, self._now_s - DAY_S), self._memory.rates(self._past)
        legs = [leg for leg in past.legs if leg.end_s >= from_s]
        totals = summed(add_up(legs, past.requests, rates, (from_s, inf)).values())
        return {"totals": totals, "period_s": self._now_s - from_s, "currency": rates.currency}

    def _window(self, requests: Sequence[RequestRecord]) -> tuple[Window, str]:
        span = self._query.get("span", "")
        span = span if span in drawing.SPANS_S else drawing.fitting_span(requests, self._now_s)
        return Window.around(self._now_s, drawing.SPANS_S[span]), span

    def _legend(self, legs: Iterable[LegRecord] = ()) -> dict[str, str]:
        names = sorted({leg.hardware for leg in legs} or set(self._hardware.values()))
        return {name: self._colours[name] for name in names[:SHOWN_CLASSES]}

    def _filtered(self, rows: Sequence[T], texts: Callable[[T], tuple[str, ...]]) -> list[T]:
        """Those with what was typed in one of their texts. A whole state or class, after the name, means just that."""
        wanted = self._query.get("q", "").strip().lower()
        found = [row for row in rows if any(wanted in text.lower() for text in texts(row))]
        return [row for row in found if wanted and wanted in map(str.lower, texts(row)[1:])] or found

    def _slice(self, rows: Sequence[T], size: int) -> Slice:
        pages, asked = max(-(-len(rows) // size), 1), self._query.get("page", "")
        number = min(max(int(asked), 1), pages) if asked.isdecimal() and len(asked) < 10 else 1
        return Slice(list(rows[(number - 1) * size : number * size]), number, pages, len(rows))
