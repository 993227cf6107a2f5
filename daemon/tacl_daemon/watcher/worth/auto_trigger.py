"""Gets a model's versions scored and, under an automatic trigger, decides whether an update is worth its cost now.

The plain period is the time between updates if the budget were shared out evenly on a fixed schedule.
"""

from contextlib import suppress
from math import isfinite

import msgspec
import structlog
from msgspec.structs import replace

from tacl.bus import Bus
from tacl.bus.messages import message
from tacl.config.code import code_of, recipe_id
from tacl.config.model import ModelConfig
from tacl.core import recipes
from tacl.core.events import Cancelled, Requested
from tacl.errors import TaclError
from tacl.sources.source_set import SourceSet
from tacl.store import ModelStore, records
from tacl.store.history import Overtaken
from tacl.store.ledger import Ledger
from tacl.store.model import Damaged
from tacl.views.data import Amount
from tacl.views.worth import WorthView
from tacl.worth import journal as journals
from tacl.worth import policy
from tacl.worth.journal import ScoreJournal, SentRequest, VersionChange, VersionScore
from tacl.worth.policy import Belief, ModelCosts, SharedBudget
from tacl_daemon.watcher.worth import scores
from tacl_daemon.watcher.worth.budgets import Budgets, BudgetTracker

log = structlog.get_logger()

CAUSE = "auto"
_PAYS = "an update pays, and is asked for unless its cooldown holds it back"
# As multiples of the energy that such work last took: what the budget must have left, and the most it may use.
LEAST_ROOM, MOST_ROOM = 1.25, 4.0
# A model that has just got this trigger learns its costs and its versions from so many records.
FIRST_RECORDS = 50
# Scoring that finds no worker is given up after a plain period, but no sooner than this.
LEAST_PATIENCE_S = 60.0
# How often in a plain period servers' reports are averaged, and scoring that gave no result is tried again.
LOOKS_A_PERIOD = 12
# Without a budget, nothing is weighed against a cost. Scores are then taken as often as this period allows.
_NO_BUDGET = SharedBudget(plain_s=600.0, threshold=0.0)


class AutoTrigger:
    """Only the model's `ModelWatch` calls it. It saves its journal before it sends a request that is named there."""

    def __init__(
        self, store: ModelStore, ledger: Ledger, sources: SourceSet | None, bus: Bus, budgets: Budgets
    ) -> None:
        self._name, self._store, self._ledger, self._sources = store.name, store, ledger, sources
        self._bus, self._budgets = bus, budgets
        self.journal = store.read(journals.KEY, ScoreJournal) or ScoreJournal(max(ledger.number - FIRST_RECORDS, 0))
        self._written = msgspec.json.encode(self.journal)
        self.view = WorthView("it waits for its first look at the data")
        self._problem, self._error, self._shown_s, self._retry_s = "", "", 0.0, 0.0
        # The new data and the record at which nothing was found left to score.
        self._all_scored: tuple[Amount, int] | None = None
        # A model ages as its data comes. So an update is asked for soon after a delivery, and not just before the next.
        self._news, self._news_s = Amount(), 0.0

    @property
    def alerts(self) -> list[str]:
        return list(filter(None, [self._problem, self._error, self.view.budget.alert if self.view.budget else ""]))

    def step(self, now_s: float, model: ModelConfig, news: Amount, *, busy: bool) -> str:
        """Return the cause of an update that pays now, or "". It raises nothing that would hold up a fixed trigger.

        `news` is the data that no request has yet, and `busy` says that an update is on its way.
        """
        try:
            pays, self._error = self._step(now_s, model, news, busy=busy), ""
        except (TaclError, OSError) as error:
            pays, self._error = False, f"it is neither scored nor retrained automatically: {error}"
        return CAUSE * pays

    def _step(self, now_s: float, model: ModelConfig, news: Amount, *, busy: bool) -> bool:
        journal = self.journal
        if self._sources is None or (news and news != self._news):
            self._news_s = now_s
        self._news = news
        self._follow_records(model)
        budget = self._budgets.of(self._name) if model.trigger.auto else None
        if budget:
            budget.refresh()
        self._follow_update()
        costs, shared, demand = self._model_costs(model, budget), _NO_BUDGET, 0.0
        if (belief := journal.belief) and budget and journal.update_j is not None:
            shared, demand = budget.update_demand(self._name, belief, costs, self._news_s)
        elif belief:
            policy.advance(belief, self._news_s, shared.plain_s)
        if belief and model.scoring:
            self._collect(now_s, model, costs, shared, busy=busy)
            if not (busy or journal.scoring) and now_s >= self._retry_s:
                self._score(now_s, model, news, costs, shared, budget)
        self._save()
        has_news = bool(news) or self._sources is None
        return budget is not None and self._decide(now_s, has_news, costs, shared, demand, budget, busy=busy)

    def admit(self, request: Requested, now_s: float) -> Requested | None:
        """Add the energy allowance to an automatic request that is about to be sent. None: its budget is used up."""
        budget = self._budgets.of(self._name)
        if (request.cause != CAUSE and request.most_j is None) or budget is None:
            return replace(request, most_j=None)
        budget.refresh()
        if (most_j := budget.reserve(request.id, *self._room_j(budget))) is None:
            return None
        self.journal.update = SentRequest(request.id, now_s, most_j)
        self._save()
        return replace(request, most_j=most_j)

    def _room_j(self, budget: BudgetTracker) -> tuple[float, float]:
        """The least and the most to reserve for an update."""
        if (known_j := self.journal.update_j) is None:
            return budget.share_j() / 100, budget.share_j()
        return LEAST_ROOM * known_j, max(MOST_ROOM * known_j, budget.share_j() / 10)

    def _model_costs(self, model: ModelConfig, budget: BudgetTracker | None) -> ModelCosts:
        price, journal, rule = budget.prices()[1] if budget else 1.0, self.journal, model.trigger
        go_back = rule.go_back and model.scoring is not None and model.scoring.command is not None
        return ModelCosts(
            (journal.update_j or 1.0) * price, (journal.scoring_j or 0.0) * price, rule.importance, go_back
        )

    def _follow_records(self, model: ModelConfig) -> None:
        journal, state = self.journal, self._ledger.state
        if journal.record > self._ledger.number:  # The store was restored from a backup.
            journal.record, journal.belief = max(self._ledger.number - FIRST_RECORDS, 0), None
        for number in range(journal.record + 1, self._ledger.number + 1):
            self._take_record(self._store.record(number))
            journal.record = number
        if journal.belief is None and state.live is not None:
            since_s = self._store.record(state.live_since).at_s
            journal.belief = Belief(state.live, since_s, since_s)
        if belief := journal.belief:
            belief.rivals = [version for version in belief.rivals if version >= state.oldest_kept]
            if (belief.predecessor or 0) < state.oldest_kept:
                belief.predecessor = None
            if (scored_by := msgspec.json.encode(model.scoring).decode()) != journal.scored_by:
                journal.scored_by, journal.scores, journal.scored = scored_by, [], ""
                belief.usual, belief.latest, belief.scorings, belief.scored_s, self._problem = None, None, 0, None, ""

    def _take_record(self, record: records.Record) -> None:
        journal, change, live = self.journal, record.change, record.state.live
        if isinstance(change, records.Trained) and change.energy.total_j:
            journal.update_j = change.energy.total_j
        if live is None:
            return
        if record.state.live_since == record.number:
            journal.changes.append(
                VersionChange(record.at_s, live, "back" if isinstance(change, records.Rollback) else "update")
            )
        if (belief := journal.belief) is None:
            journal.belief = Belief(live, record.at_s, record.at_s)
        elif isinstance(change, records.Trained):
            asked = journal.update
            policy.retrained(belief, live, asked.at_s if asked and asked.request in change.requests else record.at_s)
        elif isinstance(change, records.Promotion):
            policy.retrained(belief, live, self._store.record_of(str(live), record).at_s)
        elif isinstance(change, records.Rollback) and belief.live != live:
            # A person rolled back, so tacl must not go back by itself to the versions that this undid.
            rejected = belief.live, *change.undone
            policy.went_back(belief, live, None)
            belief.rivals = [version for version in belief.rivals if version not in rejected]

    def _follow_update(self) -> None:
        """If the last update was stopped at its energy allowance, raise the estimate of what an update takes."""
        journal, asked = self.journal, self.journal.update
        if asked and asked.most_j and (outcome := self._bus.outcomes([asked.request]).get(asked.request)):
            if outcome.code == "over_budget":
                journal.update_j = max(journal.update_j or 0.0, asked.most_j)
            journal.update = replace(asked, most_j=None)

    def _score(
        self,
        now_s: float,
        model: ModelConfig,
        news: Amount,
        costs: ModelCosts,
        shared: SharedBudget,
        budget: BudgetTracker | None,
    ) -> None:
        journal, sources, belief = self.journal, self._sources, self.journal.belief
        assert belief and model.scoring
        if model.scoring.metric:
            since_s = journal.changes[-1].at_s if journal.changes else 0.0
            found = scores.reported(
                self._bus, self._name, model.scoring.metric, journal.reports_at, belief.live, since_s
            )
            journal.reports_at = found[0]
            if belief.live in found[1]:
                self._retry_s = now_s + shared.plain_s / LOOKS_A_PERIOD
                self._take_scores(now_s, found[1], model, costs, busy=False)
            return
        if sources is None or not news or self._all_scored == (news, journal.record) or sources.obstacle(now_s):
            return
        versions = policy.to_score(belief, costs, shared)
        if not versions or (budget is None and belief.scorings >= policy.PAIRS):
            return
        if next(scores.unscored(sources, self._store, journal.scored), None) is None:
            self._all_scored = news, journal.record
            return
        request, most_j = scores.new_request(), None
        if budget:
            least_j, most_j = self._room_j(budget)
            if known_j := journal.scoring_j:
                least_j, most_j = 2 * LEAST_ROOM * known_j, 2 * MOST_ROOM * known_j
            if not budget.affords(least_j) or (most_j := budget.reserve(request, least_j, most_j)) is None:
                return
        journal.scoring = SentRequest(request, now_s, most_j, scores.pin(request, sources, self._store, journal.scored))
        self._save()
        scores.send(journal.scoring, self._name, versions, self._bus)

    def _collect(
        self, now_s: float, model: ModelConfig, costs: ModelCosts, shared: SharedBudget, *, busy: bool
    ) -> None:
        journal = self.journal
        if (asked := journal.scoring) is None:
            return
        if (outcome := self._bus.outcomes([asked.request]).get(asked.request)) is None:
            if now_s > asked.at_s + max(shared.plain_s, LEAST_PATIENCE_S):
                self._bus.append(message(Cancelled(asked.request)))
            elif self._bus.knows(asked.request):
                return
            journal.scoring, self._retry_s = None, now_s + shared.plain_s
            return
        journal.scoring = None
        if outcome.trial and (outcome.status == "finished" or outcome.code == "over_budget"):
            journal.scoring_j = outcome.trial.energy.total_j or None
        values = {int(version): value for version, value in outcome.metrics.items() if isfinite(value)}
        if outcome.status == "failed":
            self._problem = f"its scoring fails, so it goes by its age: {outcome.reason.partition(chr(10))[0]}"
            self._retry_s = now_s + shared.plain_s
        elif not values:  # The labels may yet come, so the data stays unscored.
            self._retry_s = now_s + shared.plain_s * max(1 / LOOKS_A_PERIOD, costs.scoring_cost / costs.update_cost * 4)
        else:
            journal.scored = asked.listing
            self._take_scores(now_s, values, model, costs, busy=busy)

    def _take_scores(
        self, now_s: float, values: dict[int, float], model: ModelConfig, costs: ModelCosts, *, busy: bool
    ) -> None:
        journal, belief, scoring = self.journal, self.journal.belief, model.scoring
        assert belief and scoring
        losses = {version: scoring.loss(value) for version, value in values.items()}
        if wrong := [values[version] for version, loss in losses.items() if loss < 0]:
            self._problem = f'a score of {wrong[0]:.6g} is better than "best"; mend "best" or "better" under "score"'
            self._retry_s = now_s + 60.0
            return
        self._problem = ""
        if belief.live not in losses:
            return
        journal.scores.append(VersionScore(now_s, belief.live, values[belief.live]))
        if belief.scorings < policy.PAIRS and belief.predecessor in losses and journal.changes:
            journal.changes[-1].gains.append(policy.gain(losses[belief.live], losses[belief.predecessor]))
        if (better := policy.scored(belief, losses, costs)) is not None and not busy:
            self._go_back(better, losses[better], model)

    def _go_back(self, number: int, loss: float, model: ModelConfig) -> None:
        """Make an earlier version live because it scores better. Unlike a person's rollback, this holds no data."""
        belief, version = self.journal.belief, self._store.version(number)
        assert belief
        with suppress(Overtaken, Damaged):
            is_usable = _has_todays_recipe(version, model) and not self._ledger.exclusions.rules_out(number)
            is_usable = is_usable and version.upstream == self._store.version(belief.live).upstream
            if is_usable and self._ledger.state.head == belief.live:
                self._store.check_version(version)
                self._ledger.commit(records.Rollback(version=number, undone=()))
                log.info("went back", model=self._name, version=number, was=belief.live)
                policy.went_back(belief, number, loss)
                self._follow_records(model)
                self._store.update_links()
                return
        belief.rivals, belief.lead = [rival for rival in belief.rivals if rival != number], 0.0

    def _decide(
        self,
        now_s: float,
        has_news: bool,
        costs: ModelCosts,
        shared: SharedBudget,
        demand: float,
        budget: BudgetTracker,
        *,
        busy: bool,
    ) -> bool:
        journal, belief, payoff = self.journal, self.journal.belief, None
        if belief and journal.update_j is not None:
            # An hour in which energy is cheap or clean makes an update pay sooner.
            payoff = policy.payoff(belief, costs._replace(update_cost=journal.update_j * budget.prices()[0]), shared)
        # After an update that came to nothing, the next is not asked for at each new row.
        has_failed = journal.update and journal.update.at_s > (belief.trained_s if belief else 0.0)
        rest_s = journal.update.at_s + shared.plain_s / 2 - now_s if journal.update and has_failed else 0.0
        if busy:
            verdict = "an update is on its way"
        elif not budget.affords(self._room_j(budget)[0]):
            verdict = f"it waits for {budget.view().name}, which has too little left for an update"
        elif not has_news:
            verdict = "it waits for new data"
        elif journal.scoring:
            verdict = "it waits for its scores on the new data"
        elif payoff is not None and payoff < 1:
            verdict = f"it waits for an update to pay: one would gain {payoff:.0%} of what its cost buys elsewhere"
        elif rest_s > 0:
            verdict = "it waits a while, since its last update came to nothing"
        else:
            verdict = _PAYS
        view = WorthView(verdict, budget.view())
        if belief and payoff is not None:
            view = replace(view, payoff=payoff, update_cost=costs.update_cost, demand=demand, plain_s=shared.plain_s)
            measured = sum(bool(change.gains) for change in journal.changes)
            view = replace(view, decay=policy.decay(belief, shared.plain_s), measured_updates=measured)
            view = replace(view, observed_excess=policy.observed_excess(belief))
        if view.verdict != self.view.verdict or now_s >= self._shown_s + 10:
            with suppress(TaclError):
                self._bus.show({f"worth:{self._name}": view})
                self._shown_s = now_s
        self.view = view
        return verdict == _PAYS

    def _save(self) -> None:
        """Write the journal, unless only time has passed: a restart works out that part again."""
        self.journal.trim()
        belief = self.journal.belief
        significant = msgspec.json.encode(
            replace(self.journal, belief=belief and replace(belief, at_s=0.0, regret=0.0))
        )
        if significant != self._written:
            self._store.write(journals.KEY, self.journal)
            self._written = significant


def _has_todays_recipe(version: records.Version, model: ModelConfig) -> bool:
    recipe = version.provenance.recipe if version.provenance else None
    differs = recipe and recipes.difference(recipe.id, recipe_id(model, code_of(model)))
    return version.recipe_digest == model.recipe_digest() and not differs
