"""Charges finished legs to each budget, and works out what an update must gain to be worth a share of it."""

import threading
import time
from collections.abc import Callable
from math import inf

from msgspec.structs import replace

from tacl.bus import Bus
from tacl.config import Config
from tacl.config.budget import Budget
from tacl.config.tariff import TariffConfig
from tacl.config.tariff_files import load_tariff
from tacl.core.domain import CARBON, Tariff
from tacl.core.tariff import between, mean_price
from tacl.errors import TaclError
from tacl.store.accounts import StoredAccount
from tacl.system import remote
from tacl.views.history.reader import Reader
from tacl.views.history.records import LegRecord
from tacl.views.history.totals import J_PER_KWH
from tacl.views.worth import BudgetView, WorthView
from tacl.worth import account as accounts
from tacl.worth import policy
from tacl.worth.account import BudgetAccount, Charge

# The least pause between readings of history, also with a store on S3, and between those of other watchers' models.
SETTLE_S, REMOTE_SETTLE_S, OTHERS_S = 0.5, 5.0, 10.0
# A reserved request that Redis does not know after this long was never sent, or has been lost.
UNSENT_S = 30.0
# Work is expected to run within this long, and a price counts as at least this share of the highest until then.
AHEAD_S, LOWEST_PRICE = 86_400.0, 0.1
# A worker stops a request at this share of its reservation, since its meter lags.
STOP_AT = 0.9


class Budgets:
    """The `BudgetTracker` of each budget in the config. Any thread may use it."""

    def __init__(self, config: Config, bus: Bus, reader: Callable[[Config], Reader] = Reader) -> None:
        self.config, self.bus, self.lock = config, bus, threading.Lock()
        self._open_reader = reader
        self._reader: Reader | None = None
        self._trackers: dict[str, BudgetTracker] = {}

    def of(self, model: str) -> "BudgetTracker | None":
        with self.lock:
            own = self.config.models.get(model)
            if own is None or (owner := self.config.budget.owner(own.team)) is None:
                return None
            if owner not in self._trackers or self._trackers[owner].config is not self.config:
                self._trackers[owner] = BudgetTracker(self, owner)
            return self._trackers[owner]

    def history(self) -> Reader:
        self._reader = self._reader or self._open_reader(self.config)
        self._reader.catch_up()
        return self._reader

    def close(self) -> None:
        if self._reader and self._reader.bus:
            self._reader.bus.close()


class BudgetTracker:
    """Tracks one budget until the config changes. Calls raise TaclError or OSError if its account is out of reach."""

    def __init__(self, budgets: Budgets, owner: str) -> None:
        self._budgets, self._bus, self._owner, self.config = budgets, budgets.bus, owner, budgets.config
        self.budget = self.config.budget.of(owner)
        models = self.config.models
        self._models = {name for name, own in models.items() if self.config.budget.owner(own.team) == owner}
        self._automatic = [name for name in self._models if models[name].trigger.auto]
        self._stored = StoredAccount(self.config.store, self.config.namespace, owner)
        self._account, self._tariff = BudgetAccount(), Tariff()
        # Each model's update cost and demand, and their sums.
        self._cost_and_demand: dict[str, tuple[float, float]] = {}
        self._costs = self._demands = 0.0
        self._pause_s = SETTLE_S if remote.local_path(self.config.store) else REMOTE_SETTLE_S
        self._own: set[str] = set()
        self._settle_s = self._others_s = self._offset_s = 0.0

    @property
    def _now_s(self) -> float:
        """The time on Redis's clock, which is the one that history uses."""
        return time.time() + self._offset_s

    @property
    def _period_s(self) -> float:
        return self._account.end_s - self._account.start_s

    def refresh(self) -> None:
        with self._budgets.lock:
            if time.monotonic() >= self._settle_s:
                began_s = time.thread_time()
                self._settle()
                self._settle_s = time.monotonic() + max(self._pause_s, 20 * (time.thread_time() - began_s))
            if time.monotonic() >= self._others_s:
                names = [f"worth:{name}" for name in self._automatic if name not in self._own]
                for name, view in self._bus.views(names, WorthView).items():
                    if view.update_cost is not None:
                        self._note(name.removeprefix("worth:"), view.update_cost, view.demand)
                self._others_s = time.monotonic() + OTHERS_S

    def prices(self) -> tuple[float, float, float]:
        """What a joule costs now, on average over the next day, and at most in that day."""
        now_s, tariff = self._now_s, self._tariff
        highest = max(max(between(tariff, now_s, now_s + AHEAD_S).prices), 1e-9)
        now, mean = (
            max(mean_price(tariff, now_s, now_s + ahead_s), LOWEST_PRICE * highest) for ahead_s in (1, AHEAD_S)
        )
        rent = self._account.rent_per_j
        return now / J_PER_KWH + rent, mean / J_PER_KWH + rent, highest / J_PER_KWH + rent

    def update_demand(
        self, model: str, belief: policy.Belief, terms: policy.ModelCosts, now_s: float
    ) -> tuple[policy.SharedBudget, float]:
        """Advance a model's belief to now. Return the state of the shared budget, and the model's demand on it."""
        with self._budgets.lock:
            limit, account = self.budget.limit, self._account
            self._own.add(model)
            self._note(model, terms.update_cost, self._cost_and_demand.get(model, (0.0, 0.0))[1])
            # Models that have not been heard from count as average ones.
            scale = max(len(self._automatic) / len(self._cost_and_demand), 1.0)
            plain_s = policy.plain_period_s([self._costs * scale], limit, self._period_s)
            policy.advance(belief, now_s, plain_s)
            self._note(model, terms.update_cost, demand := policy.demand(belief, terms, plain_s))
            left = accounts.unspent(account, limit, self._now_s)
            pace = policy.pace(left, account.end_s - self._now_s, limit, self._period_s)
            return policy.SharedBudget(plain_s, policy.threshold([self._demands * scale], pace)), demand

    def share_j(self) -> float:
        """One model's equal part of the budget."""
        return self.budget.limit / max(len(self._automatic), 1) / self.prices()[2] * STOP_AT

    def affords(self, joules: float) -> bool:
        return accounts.available(self._account, self.budget.limit, self._now_s) >= joules * self.prices()[2] / STOP_AT

    def reserve(self, request: str, least_j: float, most_j: float) -> float | None:
        """Reserve energy for a request in the stored account. Return the joules, or None if too few are left."""
        self.refresh()
        with self._budgets.lock:
            price, now_s = self.prices()[2] / STOP_AT, self._now_s
            bounds = least_j * price, most_j * price, self.budget.limit, now_s
            self._account = self._stored.change(lambda account: accounts.reserve(account, request, *bounds))
            own = self._account.reserved.get(request)
            return own.amount / price if own else None

    def view(self) -> BudgetView:
        account, now_s = self._account, self._now_s
        spent = account.automatic, account.fixed, sum(each.amount for each in account.reserved.values())
        to_come = accounts.expected_fixed(account, now_s), max(account.end_s - now_s, 0.0)
        return BudgetView(self._owner, self._tariff.unit, self.budget.limit, *spent, *to_come)

    def _note(self, model: str, cost: float, demand: float) -> None:
        old_cost, old_demand = self._cost_and_demand.get(model, (0.0, 0.0))
        self._cost_and_demand[model] = cost, demand
        self._costs, self._demands = self._costs + cost - old_cost, self._demands + demand - old_demand

    def _settle(self) -> None:
        self._offset_s = (now_s := self._bus.now_s()) - time.time()
        self._tariff = _tariff(self.config, self.budget, now_s)
        reader, budget = self._budgets.history(), self.budget

        def step(account: BudgetAccount) -> BudgetAccount:
            terms = f"{budget.kind} per {budget.per.lower()} since {budget.since}"
            account = accounts.in_period(account, terms, *budget.period_s(now_s))
            reserved = account.reserved
            from_s = min([account.until_s, *(each.at_s - UNSENT_S for each in reserved.values())])
            past = reader.since(from_s)
            legs = [leg for leg in past.legs if leg.end_s >= from_s and leg.result != "running"]
            legs = [leg for leg in legs if leg.model in self._models or leg.request in reserved]
            known = {each.id: each.end_s is not None for each in past.requests if each.id in reserved}
            ended = [request for request, has_ended in known.items() if has_ended]
            overdue = (request for request, own in reserved.items() if own.at_s < now_s - UNSENT_S)
            lost = [request for request in overdue if request not in ended and not self._bus.knows(request)]
            rented = [leg for leg in legs if self._rent(leg) and leg.energy.total_j and not leg.trial]
            if rented and (last := max(rented, key=lambda leg: leg.end_s)).end_s >= account.until_s:
                account = replace(account, rent_per_j=last.rent / last.energy.total_j)
            until_s = max((leg.end_s for leg in legs), default=-inf)
            return accounts.settle(account, map(self._charge, legs), until_s, ended=ended, lost=lost)

        self._account = self._stored.change(step)

    def _charge(self, leg: LegRecord) -> Charge:
        price = max(mean_price(self._tariff, leg.start_s, leg.end_s), 0.0) / J_PER_KWH
        is_cut_short = leg.result in ("lost", "stopped") and not leg.reported_later
        return Charge(leg.attempt, leg.request, leg.end_s, price * leg.energy.total_j + self._rent(leg), is_cut_short)

    def _rent(self, leg: LegRecord) -> float:
        return leg.rent if self.budget.kind == "money" else 0.0


def _tariff(config: Config, budget: Budget, now_s: float) -> Tariff:
    """The price of a kWh in the budget's own unit: joules, money or carbon."""
    if budget.kind == "energy":
        return Tariff(prices=(J_PER_KWH,))
    key = "carbon" if budget.kind == "carbon" else "cost"
    table: TariffConfig = getattr(config.report, key) or config.tariff
    tariff = load_tariff(table, config.path.parent, now_s)
    if tariff.unit is None or (tariff.unit == CARBON) != (budget.kind == "carbon"):
        raise TaclError(f"a budget in {budget.kind} needs a [tariff] in {budget.kind}, or [report.{key}]")
    return tariff
