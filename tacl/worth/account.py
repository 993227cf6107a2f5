"""What a budget has spent and reserved. The automatic trigger sends a request only once its cost is reserved here.

Amounts are in the budget's unit. Work that the automatic trigger did not ask for is called fixed: it is charged too,
but never refused.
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
    # The budget's kind and period. When they change, the period's spending is added up again.
    terms: str = ""
    start_s: float = 0.0
    end_s: float = 0.0
    automatic: float = 0.0
    fixed: float = 0.0
    # What fixed work took in the period before, if that is known.
    fixed_before: float | None = None
    # For a budget of money: the rent per joule of the last update on rented workers.
    rent_per_j: float = 0.0
    # By request id.
    reserved: dict[str, BudgetReservation] = {}
    # The legs that ended before `until_s` have been charged. So have `last_attempts`, which ended exactly then.
    until_s: float = 0.0
    last_attempts: tuple[str, ...] = ()

    @property
    def spent(self) -> float:
        return self.automatic + self.fixed


class Charge(NamedTuple):
    """The cost of a leg that has ended. One that `is_cut_short` may have used more than its worker could report."""

    attempt: str
    request: str
    end_s: float
    amount: float
    is_cut_short: bool = False


def in_period(account: BudgetAccount, terms: str, start_s: float, end_s: float) -> BudgetAccount:
    """The account for this period, with the spending reset if the period is new.

    A clock that is behind does not reopen an old period. A reservation counts in the period in which its work ends.
    """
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
    """What is left for automatic work, including what is reserved."""
    return limit * (1 - HELD_BACK) - account.spent - expected_fixed(account, now_s)


def available(account: BudgetAccount, limit: float, now_s: float) -> float:
    """What is left for automatic work and not reserved."""
    return unspent(account, limit, now_s) - sum(each.amount for each in account.reserved.values())


def reserve(
    account: BudgetAccount, request: str, least: float, most: float, limit: float, now_s: float
) -> BudgetAccount:
    """Reserve as much as is available up to `most`, or nothing if that is under `least`.

    A request that already has a reservation is being sent again. Its first cost is unknown, so that reservation is
    charged in full.
    """
    account = settle(account, (), account.until_s, ended=(), lost=[request])
    if (amount := min(most, available(account, limit, now_s))) < least:
        return account
    return replace(account, reserved=account.reserved | {request: BudgetReservation(amount, now_s)})


def settle(
    account: BudgetAccount, charges: Iterable[Charge], until_s: float, *, ended: Collection[str], lost: Collection[str]
) -> BudgetAccount:
    """Charge the legs that are not charged yet, and close the reservations of `ended` and `lost` requests.

    `charges` must reach until `until_s`, and hold all legs of the ended requests. A request whose cost is unknown, such
    as one that Redis has lost, is charged its whole reservation.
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
