"""Rows as 64-bit hashes. A table may have equal rows, so collections of hashes are multisets."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.uint64]
Mask = NDArray[np.bool_]

NONE: Numbers = np.empty(0, np.uint64)


class Hashes(NamedTuple):
    """For each row, a hash of its content and one of its key. `times_s` is empty unless a window needs rows' times."""

    contents: Numbers = NONE
    keys: Numbers = NONE
    times_s: NDArray[np.float64] = np.empty(0)

    @classmethod
    def joined(cls, parts: Iterable["Hashes"]) -> "Hashes":
        contents, keys, times_s = zip(cls(), *parts, strict=True)
        return cls(np.concatenate(contents), np.concatenate(keys), np.concatenate(times_s))

    @property
    def rows(self) -> int:
        return len(self.contents)

    def where(self, mask: Mask) -> "Hashes":
        return Hashes(self.contents[mask], self.keys[mask], self.times_s[mask] if len(self.times_s) else self.times_s)


class Multiset:
    """Hashes in sorted runs of doubling length, so adding or counting a few costs little however many there are."""

    def __init__(self, numbers: Numbers = NONE) -> None:
        self._runs: list[Numbers] = []
        self.add(numbers)

    def add(self, numbers: Numbers) -> None:
        while self._runs and len(self._runs[-1]) <= 2 * len(numbers):
            numbers = np.concatenate([self._runs.pop(), numbers])
        if len(numbers):
            self._runs.append(np.sort(numbers))

    def counts(self, numbers: Numbers) -> NDArray[np.intp]:
        found = (np.searchsorted(run, numbers, "right") - np.searchsorted(run, numbers) for run in self._runs)
        return sum(found, np.zeros(len(numbers), np.intp))


def surplus(numbers: Numbers, *others: Multiset) -> Mask:
    """The multiset difference as a mask: True for each number that is left once those in `others` are taken away."""
    order = np.argsort(numbers, kind="stable")
    ordered = numbers[order]
    spare = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    for other in others:
        spare -= other.counts(ordered)
    mask = np.empty(len(numbers), np.bool_)
    mask[order] = spare >= 0
    return mask


class RowPicker:
    """Picks the rows with given hashes from successive batches, each as many times as its hash was given."""

    def __init__(self, contents: Numbers) -> None:
        self._wanted, self._picked, self.left = Multiset(contents), Multiset(), len(contents)

    def pick(self, contents: Numbers) -> Mask:
        """A mask of the batch's rows that are still wanted. `left` counts those that have yet to be found."""
        order = np.argsort(contents, kind="stable")
        ordered, mask = contents[order], np.empty(len(contents), np.bool_)
        earlier = np.arange(len(ordered)) - np.searchsorted(ordered, ordered) + self._picked.counts(ordered)
        mask[order] = earlier < self._wanted.counts(ordered)
        self._picked.add(contents[mask])
        self.left -= int(mask.sum())
        return mask
