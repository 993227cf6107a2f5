"""What the algorithms share: members, and one slot for each in which a solution waits for its fitness."""

from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[Any]
# What `ask` answers when nothing can be offered before the next `tell`.
WAIT = -1


def below(rng: Generator, count: int) -> int:
    return int(rng.random() * count)


def copy(source: Array, into: Array) -> None:
    """Compiled, this is several times quicker than assigning a slice."""
    for position in range(len(source)):
        into[position] = source[position]


def all_equal(rows: Array, to: Array, width: int) -> bool:
    for row in range(len(rows)):
        for position in range(width):
            if rows[row, position] != to[position]:
                return False
    return True


class Population:
    """A solution has a gene below `levels[i]` at each position i, and fitness is maximised.

    `ask` returns a slot, or WAIT. The solution to evaluate is `offered[slot]`, until `tell` brings its fitness.
    """

    def populate(self, levels: Array, size: int, rng: Generator, synchronous: bool) -> None:
        self.levels, self.size, self.rng, self.synchronous = levels, size, rng, synchronous
        self.genes = np.zeros((size, len(levels)), np.uint8)
        for member in range(size):
            for position in range(len(levels)):
                self.genes[member, position] = below(rng, levels[position])
        self.fitness = np.full(size, -np.inf)
        self.offered = self.genes.copy()
        # Whether each slot still holds its member of the first generation.
        self.initial = np.ones(size, np.bool_)
        # A ring buffer of the slots that can be offered, first come first served.
        self.ready = np.arange(size)
        self.head, self.queued = 0, size

    def ask(self) -> int:
        raise NotImplementedError

    def tell(self, slot: int, fitness: float) -> None:
        raise NotImplementedError

    def has_converged(self, width: int) -> bool:
        """Whether all members agree in their first `width` genes."""
        return all_equal(self.genes, self.genes[0], width)

    def enqueue(self, slot: int) -> None:
        self.ready[(self.head + self.queued) % self.size] = slot
        self.queued += 1

    def dequeue(self) -> int:
        slot: int = self.ready[self.head]
        self.head, self.queued = (self.head + 1) % self.size, self.queued - 1
        return slot
