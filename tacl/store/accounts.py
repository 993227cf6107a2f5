"""A budget's account in the store. Each change is the exclusive creation of its next numbered copy."""

from collections.abc import Callable

from tacl.bus.messages import new_id
from tacl.core.domain import Value
from tacl.store import RESERVED, records
from tacl.store.files import files_at
from tacl.worth.account import BudgetAccount

KEPT_COPIES = 20


class _Copy(Value, frozen=True):
    id: str
    account: BudgetAccount


class StoredAccount:
    """A budget's account, which any number of watchers may change at once."""

    def __init__(self, store_url: str, namespace: str, owner: str) -> None:
        self._files = files_at(f"{store_url.rstrip('/')}/{RESERVED}")
        self._folder = f"budgets/{namespace}/{'team-' + records.safe(owner) if owner else 'pool'}"

    def change(self, step: Callable[[BudgetAccount], BudgetAccount]) -> BudgetAccount:
        """Apply `step` to the latest account, and store the result. `step` may be retried, also on its own result."""
        while True:
            numbers = sorted(int(name) for name in self._files.list(self._folder) if name.isdecimal())
            number = numbers[-1] if numbers else 0
            if (last := self._read(number)) is None:
                continue
            if (account := step(last.account)) == last.account:
                return account
            try:
                self._files.put(self._key(number + 1), [records.encode(_Copy(new_id(), account))], exclusive=True)
            except FileExistsError:
                continue
            # A very slow writer may have taken a number that had been used and deleted. The oldest copies are deleted
            # first, so that did not happen if the previous copy still exists.
            if self._read(number) == last and (number or self._is_first()):
                for old in numbers[:-KEPT_COPIES]:
                    self._files.remove(self._key(old))
                return account

    def _is_first(self) -> bool:
        return len(self._files.list(self._folder)) < KEPT_COPIES

    def _read(self, number: int) -> _Copy | None:
        if not number:
            return _Copy("", BudgetAccount())
        try:
            with self._files.open(self._key(number)) as file:
                return records.decode(file.read(), _Copy, self._files.url(self._key(number)))
        except FileNotFoundError:
            return None

    def _key(self, number: int) -> str:
        return f"{self._folder}/{number:012}"
