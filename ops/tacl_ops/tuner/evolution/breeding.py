"""Algorithms whose offspring compete with the population, one at a time or a generation at once."""

import numpy as np
from numpy.random import Generator

from tacl_ops.tuner.evolution.population import WAIT, Array, Population, below, copy


def shuffle(deck: Array, rng: Generator) -> None:
    for last in range(len(deck) - 1, 0, -1):
        other = below(rng, last + 1)
        deck[last], deck[other] = deck[other], deck[last]


def tournament(fitness: Array, group: int, count: int, rng: Generator) -> Array:
    """`count` winners, each the fittest of a group dealt from a shuffled deck."""
    deck, dealt, winners = np.arange(len(fitness)), len(fitness), np.zeros(count, np.int64)
    for number in range(count):
        if dealt + group > len(deck):
            shuffle(deck, rng)
            dealt = 0
        winner = deck[dealt]
        for place in range(dealt + 1, dealt + group):
            if fitness[deck[place]] > fitness[winner]:
                winner = deck[place]
        winners[number], dealt = winner, dealt + group
    return winners


class Breeder(Population):
    """A population with selection. A subclass implements `breed`, which makes one child."""

    def select_by(self, generational: bool, group: int) -> None:
        """Generational selection holds tournaments of `group` among the population and as many offspring."""
        self.generational, self.group = generational, group
        self.pool = np.zeros((2 * self.size, len(self.levels)), np.uint8)
        self.pool_fitness = np.zeros(2 * self.size)
        self.pooled, self.told = 0, 0
        # Whether each member is of the first generation and still waits for its fitness.
        self.unevaluated = np.ones(self.size, np.bool_)

    def breed(self, child: Array) -> None:
        raise NotImplementedError

    def ask(self) -> int:
        if not self.queued:
            return WAIT
        slot = self.dequeue()
        if not (self.synchronous or self.initial[slot]):
            self.breed(self.offered[slot])
        return slot

    def tell(self, slot: int, fitness: float) -> None:
        if self.initial[slot]:
            self.initial[slot] = False
            if self.unevaluated[slot]:
                self.fitness[slot] = fitness
        elif self.generational:
            copy(self.offered[slot], self.pool[self.pooled])
            self.pool_fitness[self.pooled] = fitness
            self.pooled += 1
            if self.pooled == self.size:
                self.next_generation()
        else:
            member = below(self.rng, self.size)
            if fitness >= self.fitness[member]:
                copy(self.offered[slot], self.genes[member])
                self.fitness[member], self.unevaluated[member] = fitness, False
        self.told += 1
        if not self.synchronous:
            self.enqueue(slot)
        elif self.told % self.size == 0:
            for each in range(self.size):
                self.breed(self.offered[each])
                self.enqueue(each)

    def next_generation(self) -> None:
        size, genes, pool, pool_fitness = self.size, self.genes, self.pool, self.pool_fitness
        copy(genes.ravel(), pool[size:].ravel())
        copy(self.fitness, pool_fitness[size:])
        for member, winner in enumerate(tournament(pool_fitness, self.group, size, self.rng)):
            copy(pool[winner], genes[member])
            self.fitness[member], self.unevaluated[member] = pool_fitness[winner], False
        self.pooled = 0
