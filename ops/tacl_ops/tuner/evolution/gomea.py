"""The gene-pool optimal mixing evolutionary algorithm. A change competes only with its own parent."""

import math

import numpy as np
from numpy.random import Generator

from tacl_ops.tuner.evolution.linkage import linkage_tree
from tacl_ops.tuner.evolution.population import WAIT, Array, Population, below, copy

# The phases of a member's job, which is one round of mixing and, if that fails, of forced improvement.
IDLE, MIXING, FORCING = 0, 1, 2


def take(donors: Array, donor: int, subset: Array, into: Array) -> bool:
    """Copy the donor's genes on the subset, and say whether that changed anything."""
    changed = False
    for place in range(1, int(subset[0]) + 1):
        position = subset[place]
        changed |= into[position] != donors[donor, position]
        into[position] = donors[donor, position]
    return changed


def mix(donors: Array, order: Array, subset: Array, into: Array, rng: Generator) -> bool:
    """Take the subset from a donor drawn among those that differ on it, if any does."""
    for drawn in range(len(order)):
        pick = drawn + below(rng, len(order) - drawn)
        order[drawn], order[pick] = order[pick], order[drawn]
        if take(donors, order[drawn], subset, into):
            return True
    return False


class Gomea(Population):
    """Each slot works through its own member's job. With `immediate`, other jobs see an accepted change at once."""

    def __init__(self, levels: Array, size: int, rng: Generator, synchronous: bool, immediate: bool) -> None:
        self.populate(levels, size, rng, synchronous)
        self.immediate = immediate
        self.tree = np.zeros((max(2 * len(levels) - 2, 1), len(levels) + 1), np.uint8)
        self.elitist, self.elitist_fitness = self.genes[:1].copy(), -math.inf
        self.jobs, self.order = 0, np.arange(size)
        # Slots whose job has ended, and that wait for the generation's end or for another slot's result.
        self.resting, self.rested = np.zeros(size, np.int64), 0
        # Each job's own copy of the tree and the population, and its progress. `kept` is its solution before the
        # change.
        self.trees = np.zeros((size, len(self.tree), len(levels) + 1), np.uint8)
        self.snapshots = np.zeros((size, size, len(levels)), np.uint8)
        self.kept = self.genes.copy()
        self.phase, self.step = np.zeros(size, np.int64), np.zeros(size, np.int64)
        self.stalls = np.zeros(size, np.int64)
        self.evaluated, self.changed = np.zeros(size, np.bool_), np.zeros(size, np.bool_)
        self.improved = np.zeros(size, np.bool_)

    def ask(self) -> int:
        while self.queued or self.passes_barrier():
            slot = self.dequeue()
            if self.initial[slot]:
                return slot
            if self.phase[slot] == IDLE:
                self.begin(slot)
            if self.advance(slot):
                return slot
            self.end(slot)
        return WAIT

    def passes_barrier(self) -> bool:
        if not self.synchronous or self.rested < self.size or self.has_converged(len(self.levels)):
            return False
        for slot in range(self.size):
            self.begin(slot)
        self.wake()
        return True

    def tell(self, slot: int, fitness: float) -> None:
        if not self.synchronous:
            self.wake()
        offered, before = self.offered[slot], self.fitness[slot]
        if fitness > self.elitist_fitness:
            copy(offered, self.elitist[0])
            self.elitist_fitness = fitness
        self.evaluated[slot] = True
        if self.initial[slot]:
            self.initial[slot], self.fitness[slot] = False, fitness
            self.end(slot)
        elif fitness < before:
            copy(self.kept[slot], offered)
            self.enqueue(slot)
        else:
            copy(offered, self.kept[slot])
            self.fitness[slot], self.changed[slot] = fitness, True
            self.improved[slot] |= fitness > before
            if self.immediate or self.phase[slot] == FORCING:
                copy(offered, self.genes[slot])
            if self.phase[slot] == FORCING:
                if fitness > before:
                    self.stalls[slot] = 0
                self.end(slot)
            else:
                self.enqueue(slot)

    def begin(self, slot: int) -> None:
        if self.jobs % self.size == 0:
            self.tree = linkage_tree(self.genes, self.levels, self.rng)
        self.jobs += 1
        copy(self.tree.ravel(), self.trees[slot].ravel())
        copy(self.genes.ravel(), self.snapshots[slot].ravel())
        self.phase[slot], self.step[slot] = MIXING, 0
        self.evaluated[slot] = self.changed[slot] = self.improved[slot] = False

    def advance(self, slot: int) -> bool:
        """Put the job's next change in `offered`. Returns False if the job is over."""
        tree, offered, step = self.trees[slot], self.offered[slot], self.step
        if self.phase[slot] == MIXING:
            while step[slot] < len(tree):
                step[slot] += 1
                if mix(self.snapshots[slot], self.order, tree[step[slot] - 1], offered, self.rng):
                    return True
            copy(offered, self.genes[slot])
            self.stalls[slot] = 0 if self.improved[slot] else self.stalls[slot] + 1
            if self.changed[slot] and self.stalls[slot] <= 1 + int(math.log2(self.size)):
                return False
            self.phase[slot], step[slot] = FORCING, 0
        while step[slot] < len(tree):
            step[slot] += 1
            if take(self.elitist, 0, tree[step[slot] - 1], offered):
                return True
        copy(self.elitist[0], offered)
        copy(offered, self.kept[slot])
        copy(offered, self.genes[slot])
        self.fitness[slot] = self.elitist_fitness
        return False

    def end(self, slot: int) -> None:
        self.phase[slot] = IDLE
        if self.evaluated[slot] and not self.synchronous:
            self.enqueue(slot)
        else:
            self.resting[self.rested] = slot
            self.rested += 1

    def wake(self) -> None:
        for place in range(self.rested):
            self.enqueue(self.resting[place])
        self.rested = 0
