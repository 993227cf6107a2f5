"""What each page shows. Each page's method gives its template's values, or None if the query names nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from msgspec.structs import replace

from tacl.views.charts.axes import Axis, axis_around, elapsed_axis
from tacl.views.charts.tracks import Bar, Track, track
from tacl.views.conditions import LEVELS
from tacl.views.explain import explain, records_of_update, remaining
from tacl.views.history.records import LegRecord, RequestRecord
from tacl.views.history.totals import add_up, summed
from tacl.views.history.updates import updates_of
from tacl.views.scheduler import UpdateView, WorkerView, is_past, name_order, update_view, worker_views
from tacl.views.status import ModelStatus, assess
from tacl_daemon.web import drawing
from tacl_daemon.web.listing import filtered, page_of
from tacl_daemon.web.page_data import PageData, RecentHistory
from tacl_daemon.web.versions import VersionEntry, entries_of

Values = dict[str, Any]

DAY_S = 86_400
MODELS_A_PAGE, WORKERS_A_PAGE, UPDATES_A_PAGE, VERSIONS_A_PAGE = 40, 100, 30, 10
SHOWN_CLASSES, SHOWN_METRICS = 8, 12
# With more workers than this, a class is a bar and not a square for each.
MOST_SQUARES = 1500
# A row draws the plans of this many of its model's updates. Then the most bars in a model's row, and in a worker's.
PLANS_A_ROW, BARS_A_MODEL, BARS_A_WORKER = 20, 300, 60
WORKER_STATES = ("idle", "reserved", "busy", "draining", "drained", "packed")


class ModelRow(NamedTuple):
    status: ModelStatus
    within_s: float | None
    update: UpdateView | None
    track: Track


class PageContents:
    def __init__(self, data: PageData, query: Mapping[str, str]) -> None:
        self._data, self._leader, self._query = data, data.leader, query
        reports = data.leader.reports
        assert reports is not None and reports.view is not None
        self._reports, self._view = reports, reports.view
        self._past, self._now_s = data.past(query.get("id", "")), data.leader.now_s()
        with self._leader.lock:
            self._hardware = {name: each.hardware.name for name, each in self._leader.state.classes.items()}
        self._colours = drawing.colours_of({leg.hardware for leg in self._past.legs}, self._hardware)

    def shared(self) -> Values:
        """The values that every page's template needs."""
        return {"view": self._view, "whole": assess(self._reports, self._now_s, ()), "colours": self._colours}

    def overview(self) -> Values:
        leader, view, statuses = self._leader, self._view, list(assess(self._reports, self._now_s).models.values())
        ranks = {condition: rank for rank, condition in enumerate(LEVELS)}
        statuses.sort(key=lambda each: (ranks[each.condition] if each.needs_attention else inf, name_order(each.name)))
        running_on = defaultdict[str, list[str]](list)
        for leg in self._past.legs:
            if leg.result == "running":
                running_on[leg.model] += leg.workers
        typed = self._query.get("q", "")
        found = filtered(statuses, typed, lambda each: (each.name, *each.conditions, *running_on[each.name]), LEVELS)
        shown = page_of(found, self._query.get("page", ""), MODELS_A_PAGE)
        axis, span = self._axis(self._past.requests)
        with leader.lock:
            few = len(leader.state.workers) <= MOST_SQUARES
            workers = worker_views(leader.state, leader.readings) if few else []
        classes = sorted(sorted(view.classes, key=lambda each: -each.workers)[:SHOWN_CLASSES], key=lambda c: c.name)
        readings, counts = [each.watts for each in view.classes], Counter(c for e in statuses for c in e.conditions)
        so_far = axis_around(self._now_s, drawing.SPANS_S[span], thirds_ahead=0)
        return self._totals(self._past) | {
            "conditions": {condition: counts[condition] for condition in LEVELS if counts[condition]},
            "attention": [each for each in statuses if each.needs_attention],
            "models": shown._replace(rows=self._model_rows(shown.rows, axis)),
            "axis": axis,
            "span": span,
            "legend": self._legend(),
            "classes": [(each, [one for one in workers if one.worker_class == each.name]) for each in classes],
            "watts": None if None in readings else sum(filter(None, readings)),
            "power": drawing.power(self._past.legs, leader.readings, so_far, self._colours),
        }

    def model(self) -> Values | None:
        name, config = self._query.get("name", ""), self._leader.config
        if name not in self._view.models:
            return None
        status = assess(self._reports, self._now_s, [name]).models[name]
        requests = [each for each in self._past.requests if each.model == name and not each.trial]
        past = RecentHistory(self._past.from_s, [leg for leg in self._past.legs if leg.model == name], requests)
        axis, span = self._axis(past.requests)
        [row] = self._model_rows([status], axis)
        entries, live_metrics = self._entries(name), status.live.metrics if status.live else {}
        metrics = list(dict.fromkeys([*live_metrics, *(metric for entry in entries[::-1] for metric in entry.metrics)]))
        curves = {metric: drawing.curve(metric, entries) for metric in metrics[:SHOWN_METRICS]}
        versions = page_of(entries[::-1], self._query.get("versions", ""), VERSIONS_A_PAGE)
        updates = updates_of(past.legs, past.requests)[::-1]
        journal = self._data.journal(name) if config and name in config.models and config.models[name].scoring else None
        return self._totals(past) | {
            "model": row,
            "train_on": config.models[name].train_on if config and name in config.models else None,
            "axis": axis,
            "span": span,
            "legend": self._legend(past.legs),
            "curves": curves,
            "quality": drawing.quality(journal, self._now_s) if journal else None,
            "live_metrics": live_metrics,
            "more_metrics": len(metrics) - len(curves),
            "versions": versions._replace(rows=[(entry, self._data.files(name, entry)) for entry in versions.rows]),
            "updates": page_of(updates, self._query.get("page", ""), UPDATES_A_PAGE),
        }

    def version(self) -> Values | None:
        name, number = self._query.get("name", ""), self._query.get("number", "")
        if name not in self._view.models or not (number.isdecimal() and len(number) < 10):
            return None
        made = self._data.provenance(name, int(number))
        return {"made": made} if made else None

    def update(self) -> Values | None:
        leader = self._leader
        requests, legs = records_of_update(self._query.get("id", ""), self._past.legs, self._past.requests)
        if not requests:
            return None
        leader.want([requests[0].update])
        with leader.lock:
            told = explain(leader.state, requests, legs, self._now_s, leader.forecasts.get(requests[0].update))
        ends_s = [told.due_s, told.end_s or self._now_s, *(leg.end_s for leg in told.planned)]
        from_s = min(each.arrival_s for each in requests)
        axis = elapsed_axis(from_s, max(filter(None, ends_s)), origin="request", margin=1 / 20)._replace(
            now=self._now_s
        )
        bars = list(drawing.leg_bars(legs, axis, self._colours))
        bars += (drawing.plan_bar(planned, told.update, self._colours) for planned in told.planned)
        for request in requests:
            will_be_late = request.end_s is None and is_past(told.end_s, request.due_s)
            bars += drawing.request_bars(request, axis, self._now_s, will_be_late=will_be_late)
        rates = self._data.rates(self._past)
        return {
            "told": told,
            "axis": axis,
            "track": track(bars, axis, BARS_A_MODEL),
            "totals": summed(add_up(legs, (), rates, (-inf, inf)).values()),
            "currency": rates.currency,
            "results": [(entry, self._data.files(told.model, entry)) for entry in self._results(requests[0])],
        }

    def workers(self) -> Values:
        with self._leader.lock:
            everyone, drained = list(self._leader.state.workers), list(self._leader.state.drained)
        names = sorted(everyone, key=name_order)
        if typed := self._query.get("q"):
            names = [each.id for each in filtered(self._worker_views(names), typed, _terms_of, WORKER_STATES)]
        shown = page_of(names, self._query.get("page", ""), WORKERS_A_PAGE)
        workers = self._worker_views(shown.rows)
        axis, span = self._axis(self._past.requests, thirds_ahead=0)
        legs: dict[str, list[LegRecord]] = {each.id: [] for each in workers}
        for leg in self._past.legs:
            for name in leg.workers:
                if name in legs:
                    legs[name].append(leg)
        tracks = [track(drawing.leg_bars(own, axis, self._colours), axis, BARS_A_WORKER) for own in legs.values()]
        running = [name for leg in self._past.legs if leg.result == "running" for name in leg.workers]
        active = self._worker_views([*running, *drained])
        states = Counter(each.state for each in active)
        states["reserved"] = sum(each.reserved for each in self._view.classes)
        states["idle"] += len(everyone) - states.total()
        states["packed"] = sum(bool(each.packed) for each in active)
        rows = list(zip(workers, tracks, strict=True))
        return {"workers": shown._replace(rows=rows), "states": +states, "axis": axis, "span": span}

    def _worker_views(self, names: Iterable[str]) -> list[WorkerView]:
        """Make views of only these workers, so that a page costs no more than the rows that it shows."""
        with self._leader.lock:
            state = self._leader.state
            some = {name: state.workers[name] for name in names if name in state.workers}
            return worker_views(replace(state, workers=some), self._leader.readings)

    def _entries(self, name: str) -> list[VersionEntry]:
        stored = (self._reports.stored or {}).get(name)
        return entries_of(self._data.records(name, stored.last_record), stored.live) if stored else []

    def _results(self, request: RequestRecord) -> list[VersionEntry]:
        """The version or the rejected candidate that a request ended in."""
        if request.status not in ("published", "candidate", "rejected"):
            return []
        found = [
            entry for entry in self._entries(request.model) if entry.trained and entry.trained.update == request.update
        ]
        if not found and request.version and (older := self._data.version(request.model, request.version)):
            return [VersionEntry("version", request.end_s, older.version, older.metrics, older)]
        return found[-1:]

    def _model_rows(self, statuses: Sequence[ModelStatus], axis: Axis) -> list[ModelRow]:
        leader, bars = self._leader, {status.name: list[Bar]() for status in statuses}
        firsts, ends_s, within_s, wanted = {}, {}, {}, []
        with leader.lock:
            state = leader.state
            for name in bars.keys() & state.models.keys():
                within_s[name] = state.models[name].policy.within_s
                for update in (state.updates[each] for each in state.models[name].lane[:PLANS_A_ROW]):
                    wanted.append(update.id)
                    if name not in firsts:
                        firsts[name] = update_view(state, update, self._now_s, leader.forecasts.get(update.id))
                    for leg in remaining(state, update, self._now_s, leader.forecasts.get(update.id)):
                        bars[name].append(drawing.plan_bar(leg, update.id, self._colours))
                        ends_s[update.id] = leg.end_s
        leader.want(sorted(wanted))
        for request in self._past.requests:
            if request.model in bars and not request.trial:
                will_be_late = is_past(ends_s.get(request.update), request.due_s)
                bars[request.model] += drawing.request_bars(request, axis, self._now_s, will_be_late=will_be_late)
        for ran in self._past.legs:
            if ran.model in bars:
                bars[ran.model] += drawing.leg_bars([ran], axis, self._colours)
        return [
            ModelRow(each, within_s.get(each.name), firsts.get(each.name), track(bars[each.name], axis, BARS_A_MODEL))
            for each in statuses
        ]

    def _totals(self, past: RecentHistory) -> Values:
        from_s, rates = max(past.from_s, self._now_s - DAY_S), self._data.rates(self._past)
        legs = [leg for leg in past.legs if leg.end_s >= from_s]
        totals = summed(add_up(legs, past.requests, rates, (from_s, inf), past.rentals).values())
        return {"totals": totals, "period_s": self._now_s - from_s, "currency": rates.currency}

    def _axis(self, requests: Sequence[RequestRecord], thirds_ahead: int = 2) -> tuple[Axis, str]:
        span = self._query.get("span", "")
        span = span if span in drawing.SPANS_S else drawing.fitting_span(requests, self._now_s)
        return axis_around(self._now_s, drawing.SPANS_S[span], thirds_ahead), span

    def _legend(self, legs: Iterable[LegRecord] = ()) -> dict[str, str]:
        names = sorted({leg.hardware for leg in legs} or set(self._hardware.values()))
        return {name: self._colours[name] for name in names[:SHOWN_CLASSES]}


def _terms_of(worker: WorkerView) -> list[str]:
    terms = [worker.id, worker.worker_class, worker.state]
    if worker.model:
        terms += [worker.model, *(other.model for other in (*worker.packed, *worker.neighbours))]
    return terms + ["packed"] * bool(worker.packed)
