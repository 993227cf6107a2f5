"""Runs a search: it submits recipes to the scheduler as trials, and records each step in the store first."""

import math
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.bus.messages import message
from tacl.config import Config
from tacl.config.tune import TuneConfig
from tacl.core.domain import Outcome, Params, Trial
from tacl.core.events import Cancelled, Requested
from tacl.errors import TaclError, Unreachable
from tacl.store import Store
from tacl.views.scheduler import SchedulerView
from tacl_ops.tuner.journal import EPOCHS, Goal, SearchJournal, SearchSubject, TrialRecord, is_same
from tacl_ops.tuner.search import Search
from tacl_ops.tuner.space import Recipe, Space

JOURNAL = "search.json"
MOST_TRIALS = 10_000
POLL_S, CHECK_S = 0.1, 3.0
# How long the outcomes of cancelled trials, with their energy, are waited for.
CANCEL_S = 5.0
LONGEST_REASON = 500


class SearchBudget(NamedTuple):
    """Trials and joules count over the whole search, and seconds only from the start of this run."""

    trials: int = MOST_TRIALS
    seconds: float = math.inf
    joules: float = math.inf


def tune_of(config: Config, name: str) -> TuneConfig:
    model = config.model(name)
    if model.tune is None:
        example = f'[models.{name}.tune]\nmaximize = "accuracy"\nspace = {{ batch = [32, 64] }}'
        raise TaclError(f'model "{name}" has nothing to tune; add to tacl.toml, for example:\n{example}')
    counts = model.tune.values().get(EPOCHS, ()) if model.epochs else ()
    if not all(type(count) is int and 1 <= count <= 10**9 for count in counts):
        raise TaclError(f"models.{name}.tune: space.{EPOCHS} must hold whole numbers from 1, not {counts}")
    return model.tune


class Tuner:
    """Resumes the model's search, or with `fresh` begins a new one. `say` is told when the search has to wait."""

    def __init__(
        self, config: Config, name: str, say: Callable[[str], None], *, fresh: bool = False, seed: int | None = None
    ) -> None:
        self.tune, self._name, self._say = tune_of(config, name), name, say
        self._bus, self._store = Bus.of(config), Store(config.store).model(name)
        self._hooked, self._values = config.model(name).epochs is not None, self.tune.values()
        self._said, self._workers = "", Counter[str]()
        # What open trials had used when they were last seen.
        self._used_j: dict[str, float] = {}
        subject, journal = SearchSubject.of(config.model(name), self.tune), self._store.read(JOURNAL, SearchJournal)
        if journal and not fresh and journal.subject != subject:
            changed = [
                key for key in subject.__struct_fields__ if getattr(subject, key) != getattr(journal.subject, key)
            ]
            what = ", ".join(changed).replace("current", "params or epochs")
            raise TaclError(f'the {what} of "{name}" changed since its search began; --fresh begins a new one')
        if journal and fresh:
            self._cancel([entry for entry in journal.trials if entry.status == "open"])
        if journal is None or fresh:
            journal = SearchJournal(secrets.token_hex(4), subject, secrets.randbits(32) if seed is None else seed)
            self._store.write(JOURNAL, journal)
            self._store.files.remove("searches")
        self.journal: SearchJournal = journal

    @property
    def goal(self) -> Goal:
        return Goal.of(self.tune, self.journal)

    def use(self, hardware: str) -> None:
        if self.journal.hardware not in (None, hardware) and self.journal.counted():
            raise TaclError(f'the search runs on "{self.journal.hardware}"; --fresh begins one on "{hardware}"')
        if (pool := _workers_by_hardware(self._view())) and hardware not in pool:
            raise TaclError(f'no worker is of the class "{hardware}"; there are: {", ".join(pool)}')
        self.journal.hardware = hardware

    def run(
        self, budget: SearchBudget, parallel: int | None, stop: threading.Event, ended: Callable[[TrialRecord], None]
    ) -> None:
        """Run until the budget or the space is used up, or until `stop` is set, which leaves open trials running."""
        journal, until_s = self.journal, time.monotonic() + budget.seconds
        search, check_s = None, 0.0
        while not stop.is_set():
            try:
                if time.monotonic() >= check_s:
                    self._check_scheduler()
                    check_s = time.monotonic() + CHECK_S
                for entry in self._collect():
                    ended(entry)
                    if search and (recipe := self._recipe(entry)):
                        search.tell(recipe, self.goal.score(entry))
                under_way_j = sum(self._used_j.get(entry.request, 0.0) for entry in self._open())
                if time.monotonic() >= until_s or journal.spent.total_j + under_way_j >= budget.joules:
                    self._cancel_and_wait(ended)
                    return
                if journal.baseline is None:
                    self._submit(journal.open({}))
                elif journal.baseline.status != "open":
                    workers = parallel or self._workers[journal.hardware or ""] or 1
                    search = search or self._resume(workers)
                    while self._has_room(budget, workers) and (recipe := search.ask()):
                        self._submit(journal.open(self._params(recipe)))
                if not self._open():
                    return
            except Unreachable as error:
                if time.monotonic() >= until_s:
                    return
                self._report_wait(str(error))
                check_s = 0.0
            stop.wait(POLL_S)

    def _open(self) -> list[TrialRecord]:
        return [entry for entry in self.journal.trials if entry.status == "open"]

    def _has_room(self, budget: SearchBudget, workers: int) -> bool:
        """Whether the budget allows another trial, if each open one takes the mean energy of the finished ones."""
        trials, under_way = self.journal.counted(), len(self._open())
        expected_j = self.journal.spent.total_j * (len(trials) + 1) / (len(trials) - under_way)
        return under_way < workers and len(trials) < budget.trials and expected_j <= budget.joules

    def _resume(self, workers: int) -> Search:
        tune, names, baseline = self.tune, list(self._values), self.journal.baseline
        if tune.reach == "current" and baseline and baseline.metric is None:
            way_out = 'mend it and use --fresh, or give "reach" a number'
            raise TaclError(f"there is nothing to reach, as the current recipe failed: {baseline.reason}; {way_out}")
        groups: list[list[int]] | None = None if tune.crossover == "uniform" else []
        if not isinstance(tune.crossover, str):
            groups = [[names.index(name) for name in group] for group in tune.crossover]
        search = Search(
            Space.of(list(self._values.values())),
            tune.algorithm,
            seed=self.journal.seed,
            workers=workers,
            population=tune.population,
            generational=tune.selection == "generational",
            groups=groups,
        )
        goal = self.goal
        for entry in self.journal.counted():
            if recipe := self._recipe(entry):
                search.expect(recipe)
                if entry.status != "open":
                    search.tell(recipe, goal.score(entry))
        return search

    def _params(self, recipe: Recipe) -> Params:
        pairs = zip(self._values.items(), recipe, strict=True)
        return self.journal.changes({name: values[gene] for (name, values), gene in pairs})

    def _recipe(self, entry: TrialRecord) -> Recipe | None:
        """A trial's recipe. None if it is outside the space, as the current recipe or an older space's may be."""
        params = self.journal.subject.current | entry.params
        genes = [
            next((gene for gene, value in enumerate(values) if is_same(value, params.get(name))), -1)
            for name, values in self._values.items()
        ]
        return None if -1 in genes or entry.params.keys() - self._values.keys() else tuple(genes)

    def _submit(self, entry: TrialRecord) -> None:
        self._store.write(JOURNAL, self.journal)
        self._request(entry)

    def _request(self, entry: TrialRecord) -> None:
        epochs = (self.journal.subject.current | entry.params)[EPOCHS] if self._hooked else None
        trial = Trial(self.journal.id, self.journal.hardware)
        request = Requested(entry.request, self._name, cause="tune", epochs=epochs, params=entry.params, trial=trial)
        self._bus.append(message(request))

    def _check_scheduler(self) -> None:
        """Resend the requests that Redis never got or has lost, and report what the search is waiting for."""
        for entry in self._open():
            if not self._bus.knows(entry.request):
                self._request(entry)
        view, own = self._view(), {entry.request for entry in self._open()}
        updates = [update for update in view.updates if update.id in own] if view else []
        self._used_j = {update.id: update.energy.total_j for update in updates}
        waits = [update.why for update in updates]
        if not Log(self._bus.connection).has_leader():
            self._report_wait("no scheduler is running; the search goes on when one does")
        else:
            self._report_wait(waits[0] if waits and all(waits) else "")
        self._workers = _workers_by_hardware(view)

    def _report_wait(self, why: str) -> None:
        if why and why != self._said:
            self._say(f"waiting: {why}")
        self._said = why

    def _view(self) -> SchedulerView | None:
        return self._bus.views(["scheduler"], SchedulerView).get("scheduler")

    def _collect(self) -> list[TrialRecord]:
        """The trials that have just ended. One that could not start raises, since its recipe is not at fault."""
        entries = self._open()
        outcomes = self._bus.outcomes([entry.request for entry in entries]) if entries else {}
        ended = [self._record_outcome(entry, outcomes[entry.request]) for entry in entries if entry.request in outcomes]
        if ended:
            self._store.write(JOURNAL, self.journal)
        for entry in ended:
            if entry.status == "cancelled" != outcomes[entry.request].status:
                raise TaclError(f'a trial of "{self._name}" could not start: {entry.reason}')
        return ended

    def _record_outcome(self, entry: TrialRecord, outcome: Outcome) -> TrialRecord:
        run, name = outcome.trial, self.tune.metric
        entry.status = outcome.status if run and run.hardware else "cancelled"
        cause, _, last_words = outcome.reason.strip().partition("\n")
        entry.reason = " ".join([cause, last_words.rpartition("\n")[2]]).strip()[:LONGEST_REASON]
        if run:
            entry.spent, entry.joules = run.energy, run.energy.total_j - run.lost_j
            self.journal.hardware = self.journal.hardware or run.hardware
        if entry.status == "finished" and math.isfinite(outcome.metrics.get(name, math.nan)):
            entry.metric = outcome.metrics[name]
        elif entry.status == "finished":
            there = ", ".join(f"{key} = {value:g}" for key, value in outcome.metrics.items()) or "none"
            entry.status = "failed"
            entry.reason = f'its metrics.json has no finite "{name}"; it has: {there}'[:LONGEST_REASON]
        return entry

    def _cancel(self, entries: list[TrialRecord]) -> None:
        if entries:
            self._bus.append(*(message(Cancelled(entry.request)) for entry in entries))

    def _cancel_and_wait(self, ended: Callable[[TrialRecord], None]) -> None:
        self._cancel(self._open())
        give_up_s = time.monotonic() + CANCEL_S
        while self._open() and time.monotonic() < give_up_s:
            time.sleep(POLL_S)
            for entry in self._collect():
                ended(entry)


def _workers_by_hardware(view: SchedulerView | None) -> Counter[str]:
    """Workers by hardware."""
    pool = Counter[str]()
    for each in view.classes if view else ():
        pool[each.name.partition("#")[0]] += each.workers
    return pool
