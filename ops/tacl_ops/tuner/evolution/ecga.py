"""The extended compact genetic algorithm, which samples from a marginal product model."""

import math

import numpy as np
from numpy.random import Generator

from tacl_ops.tuner.evolution.breeding import Breeder, tournament
from tacl_ops.tuner.evolution.linkage import entropy
from tacl_ops.tuner.evolution.population import Array, all_equal, below, copy


def partition(genes: Array, weights: Array, levels: Array) -> Array:
    """Each position's group, named after its first position. Groups merge while that shortens the description.

    Row i of `genes` stands for `weights[i]` solutions.
    """
    length, total = len(levels), weights.sum()
    groups, widths = np.arange(length), levels.copy()
    patterns, bits = np.zeros((length, len(genes)), np.uint32), np.zeros(length)
    for group in range(length):
        copy(genes[:, group], patterns[group])
        bits[group] = entropy(patterns[group], 0, patterns[group], widths[group], weights)
    gains, stale = np.zeros((length, length)), -1
    while True:
        best, first, second = 0.0, 0, 0
        for one in range(length):
            for other in range(one + 1, length):
                if groups[one] != one or groups[other] != other:
                    continue
                if stale in (-1, one, other):
                    model_bits = math.log2(total + 1) * (widths[one] - 1) * (widths[other] - 1)
                    gains[one, other] = 0.0
                    # A merge saves at most the smaller entropy. This also keeps the tables of patterns small.
                    if model_bits < total * min(bits[one], bits[other]):
                        joint = entropy(patterns[one], widths[one], patterns[other], widths[other], weights)
                        gains[one, other] = total * (bits[one] + bits[other] - joint) - model_bits
                if gains[one, other] > best:
                    best, first, second = gains[one, other], one, other
        if best <= 0:
            return groups
        bits[first] = entropy(patterns[first], widths[first], patterns[second], widths[second], weights)
        for row in range(len(genes)):
            patterns[first, row] = patterns[first, row] * widths[second] + patterns[second, row]
        widths[first] *= widths[second]
        for position in range(length):
            if groups[position] == second:
                groups[position] = first
        stale = first


class Ecga(Breeder):
    def __init__(self, levels: Array, size: int, rng: Generator, synchronous: bool, generational: bool) -> None:
        self.populate(levels, size, rng, synchronous)
        self.select_by(generational, 2)
        self.selected, self.groups = self.genes.copy(), np.arange(len(levels))
        self.donors = np.zeros(len(levels), np.int64)
        self.sampled = 0

    def breed(self, child: Array) -> None:
        if self.sampled % self.size == 0:
            self.learn()
        self.sampled += 1
        groups, donors, selected, rng = self.groups, self.donors, self.selected, self.rng
        for position in range(len(child)):
            if groups[position] == position:
                donors[position] = below(rng, len(selected))
            child[position] = selected[donors[groups[position]], position]

    def learn(self) -> None:
        genes, wins = self.genes, np.zeros(self.size, np.int64)
        for number, winner in enumerate(tournament(self.fitness, 4, self.size, self.rng)):
            copy(genes[winner], self.selected[number])
            wins[winner] += 1
        # Under half of the winners are different members, and each is counted once.
        distinct, count = np.empty_like(genes), 0
        for member in range(self.size):
            if wins[member]:
                copy(genes[member], distinct[count])
                wins[count] = wins[member]
                count += 1
        self.groups = partition(distinct[:count], wins[:count], self.levels)

    def has_converged(self, width: int) -> bool:
        first = self.genes[0]
        return all_equal(self.genes, first, width) and all_equal(self.offered, first, width)
