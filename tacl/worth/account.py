"""What a budget has spent and promised. Automatic work is sent only once its cost is reserved here.

Amounts are in the budget's unit. All other work is called fixed: it is charged too, but never refused.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from tacl.core.domain import Value

# This share of a limit is never reserved, since a worker's meter lags.
HELD_BACK = 0.01


class BudgetReservation(Value, frozen=True):
    amount: float
    at_s: float


class BudgetAccount(Value, frozen=True):
    # The budget's kind and period. When they change, the period is added up again.
    terms: str = ""
    start_s: float = 0.0
    end_s: float = 0.0
    automatic: float = 0.0
    fixed: float = 0.0
    # What fixed work took in the period before, if that is known.
    fixed_before: float | None = None
    # In a budget of money: the rent of the last update on rented workers, for each of its joules.
    rent_per_j: float = 0.0
    # By request.
    reserved: dict[str, BudgetReservation] = {}
    # Legs that ended before this time are charged, and so are these attempts, which ended at it.
    until_s: float = 0.0
    last_attempts: tuple[str, ...] = ()

    @property
    def spent(self) -> float:
        return self.automatic + self.fixed


class Charge(NamedTuple):
    """A leg that has ended. One that `is_cut_short` may have taken more than its worker could report."""

    attempt: str
    request: str
    end_s: float
    amount: float
    is_cut_short: bool = False


def in_period(account: BudgetAccount, terms: str, start_s: float, end_s: float) -> BudgetAccount:
    """A clock that is behind does not open an old period again. Reservations count in the period in which they end."""
    if terms != account.terms:
        return BudgetAccount(terms, start_s, end_s, until_s=start_s)
    if start_s <= account.start_s:
        return account
    before = account.fixed if start_s == account.end_s else None
    return replace(account, start_s=start_s, end_s=end_s, automatic=0.0, fixed=0.0, fixed_before=before)


def expected_fixed(account: BudgetAccount, now_s: float) -> float:
    """What fixed work will take in the rest of the period, at its rate so far."""
    length_s = account.end_s - account.start_s
    passed = min(max((now_s - account.start_s) / length_s, 0.0), 1.0)
    if account.fixed_before is None:
        return account.fixed / max(passed, 0.25) * (1 - passed)
    return (account.fixed + account.fixed_before) / (1 + passed) * (1 - passed)


def unspent(account: BudgetAccount, limit: float, now_s: float) -> float:
    """What is left for automatic work, that under way included."""
    return limit * (1 - HELD_BACK) - account.spent - expected_fixed(account, now_s)


def available(account: BudgetAccount, limit: float, now_s: float) -> float:
    return unspent(account, limit, now_s) - sum(each.amount for each in account.reserved.values())


def reserve(
    account: BudgetAccount, request: str, least: float, most: float, limit: float, now_s: float
) -> BudgetAccount:
    """As much as can be had between the two, or else nothing.

    A request that has a reservation already is being sent again, so what it took the first time is not known.
    """
    account = settle(account, (), account.until_s, ended=(), lost=[request])
    if (amount := min(most, available(account, limit, now_s))) < least:
        return account
    return replace(account, reserved=account.reserved | {request: BudgetReservation(amount, now_s)})


def settle(
    account: BudgetAccount, charges: Iterable[Charge], until_s: float, *, ended: Collection[str], lost: Collection[str]
) -> BudgetAccount:
    """Charge what is new in a history that reaches `until_s`, and holds all legs of the reservations that have ended.

    Where the cost of a request is not known, as for one that Redis has `lost`, its whole reservation is charged.
    """
    closed = {request: 0.0 for request in account.reserved if request in ended or request in lost}
    doubted, fixed, last = set(lost), account.fixed, set(account.last_attempts if until_s <= account.until_s else ())
    for charge in charges:
        if charge.end_s >= max(until_s, account.until_s):
            last.add(charge.attempt)
        if charge.request in closed:
            closed[charge.request] += charge.amount
            doubted |= {charge.request} if charge.is_cut_short else set()
        elif charge.request not in account.reserved and charge.attempt not in account.last_attempts:
            fixed += charge.amount * (charge.end_s >= max(account.until_s, account.start_s))
    costs = (max(cost, account.reserved[request].amount * (request in doubted)) for request, cost in closed.items())
    return replace(
        account,
        automatic=account.automatic + sum(costs),
        fixed=fixed,
        reserved={request: own for request, own in account.reserved.items() if request not in closed},
        until_s=max(until_s, account.until_s),
        last_attempts=tuple(sorted(last)),
    )
