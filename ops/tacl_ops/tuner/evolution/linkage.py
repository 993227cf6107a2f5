"""Finds which positions of a solution depend on each other, from their entropy in the population."""

import math

import numpy as np
from numpy.random import Generator

from tacl_ops.tuner.evolution.population import Array, below, copy


def entropy(one: Array, one_width: int, other: Array, other_width: int, weights: Array) -> float:
    """The joint entropy in bits of two columns with values below their widths. A `one_width` of 0 leaves `one` out."""
    counts, stride = np.zeros(max(one_width, 1) * other_width, np.int64), np.uint64(other_width if one_width else 0)
    for row in range(len(weights)):
        counts[one[row] * stride + other[row]] += weights[row]
    total, bits = counts.sum(), 0.0
    for count in counts:
        if count:
            bits -= count / total * math.log2(count / total)
    return bits


def linkage_tree(genes: Array, levels: Array, rng: Generator) -> Array:
    """The single positions, then the clusters in the order that UPGMA makes them, without the root.

    A row is a subset: the number of its positions, and then those.
    """
    length, ones = len(levels), np.ones(len(genes), np.int64)
    subsets = np.zeros((max(2 * length - 2, 1), length + 1), np.uint8)
    bits, similarity = np.zeros(length), np.zeros((length, length))
    for one in range(length):
        subsets[one, 0], subsets[one, 1] = 1, one
        bits[one] = entropy(genes[:, one], 0, genes[:, one], levels[one], ones)
        for other in range(one):
            joint = entropy(genes[:, one], levels[one], genes[:, other], levels[other], ones)
            similarity[one, other] = similarity[other, one] = (bits[one] + bits[other]) / joint - 1 if joint else 0.0
    # For each row of `similarity`, the subset that it stands for, or -1 once it has been merged away.
    clusters = np.arange(length)
    for merged in range(length, len(subsets)):
        first, second = most_similar(similarity, clusters, rng)
        size, more = int(subsets[clusters[first], 0]), int(subsets[clusters[second], 0])
        copy(subsets[clusters[first]], subsets[merged])
        copy(subsets[clusters[second]][1 : 1 + more], subsets[merged][1 + size :])
        subsets[merged, 0], clusters[first], clusters[second] = size + more, merged, -1
        for other in range(length):
            mean = (size * similarity[first, other] + more * similarity[second, other]) / (size + more)
            similarity[first, other] = similarity[other, first] = mean
    return subsets


def most_similar(similarity: Array, clusters: Array, rng: Generator) -> tuple[int, int]:
    best, ties, first, second = -math.inf, 0, 0, 0
    for one in range(len(clusters)):
        for other in range(one if clusters[one] >= 0 else 0):
            if clusters[other] >= 0 and similarity[one, other] >= best:
                best, ties = similarity[one, other], ties + 1 if similarity[one, other] == best else 1
                if below(rng, ties) == 0:
                    first, second = one, other
    return first, second
