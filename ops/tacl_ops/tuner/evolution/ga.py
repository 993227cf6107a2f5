"""The genetic algorithm."""

import math

import numpy as np
from numpy.random import Generator

from tacl_ops.tuner.evolution.breeding import Breeder, shuffle
from tacl_ops.tuner.evolution.population import Array, below, copy


def swap(one: Array, other: Array, start: int, end: int) -> None:
    for position in range(start, end):
        one[position], other[position] = other[position], one[position]


def mutate(child: Array, levels: Array, rng: Generator) -> None:
    """Change each of the L positions with probability 1/L, by drawing the gaps between the changed positions."""
    scale = 1 / math.log(1 - 1 / len(child)) if len(child) > 1 else 0.0
    position = int(math.log(1 - rng.random()) * scale)
    while position < len(child):
        child[position] = (int(child[position]) + 1 + below(rng, levels[position] - 1)) % levels[position]
        position += 1 + int(math.log(1 - rng.random()) * scale)


class Ga(Breeder):
    """Crossover swaps each of `blocks`, rows of (start, end), with probability 0.5.

    Single positions make that uniform crossover. With no blocks it is two-point crossover.
    """

    def __init__(
        self, levels: Array, size: int, rng: Generator, synchronous: bool, generational: bool, blocks: Array
    ) -> None:
        self.populate(levels, size, rng, synchronous)
        self.select_by(generational, 4)
        self.blocks = blocks
        self.deck, self.dealt = np.arange(size), size
        self.sibling, self.has_sibling = np.zeros(len(levels), np.uint8), False

    def breed(self, child: Array) -> None:
        rng, sibling, blocks = self.rng, self.sibling, self.blocks
        if self.has_sibling:
            copy(sibling, child)
        else:
            if self.dealt + 2 > self.size:
                shuffle(self.deck, rng)
                self.dealt = 0
            copy(self.genes[self.deck[self.dealt]], child)
            copy(self.genes[self.deck[self.dealt + 1]], sibling)
            self.dealt += 2
            for block in range(len(blocks)):
                if rng.random() < 0.5:
                    swap(child, sibling, blocks[block, 0], blocks[block, 1])
            if not len(blocks):
                one, other = below(rng, len(child) + 1), below(rng, len(child) + 1)
                swap(child, sibling, min(one, other), max(one, other))
        self.has_sibling = not self.has_sibling
        mutate(child, self.levels, rng)
