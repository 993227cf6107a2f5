import math
from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest

import population_study as study
from population_study import Cell
from tacl_ops.tuner.evolution.breeding import tournament
from tacl_ops.tuner.evolution.ecga import Ecga, partition
from tacl_ops.tuner.evolution.ga import Ga, mutate
from tacl_ops.tuner.evolution.gomea import Gomea
from tacl_ops.tuner.evolution.linkage import linkage_tree
from tacl_ops.tuner.evolution.population import WAIT

BITS, TWO_POINT = np.full(12, 2), np.zeros((0, 2), np.int64)


def plain_entropy(genes, positions):
    counts = Counter(map(tuple, genes[:, positions].tolist()))
    return -sum(count / len(genes) * math.log2(count / len(genes)) for count in counts.values())


def plain_partition(genes, levels):
    def cost(group):
        return math.log2(len(genes) + 1) * (levels[group].prod() - 1) + len(genes) * plain_entropy(genes, group)

    groups = [[position] for position in range(len(levels))]
    while len(groups) > 1:
        gain, one, other = max((cost(a) + cost(b) - cost(a + b), a, b) for a, b in combinations(groups, 2))
        if gain <= 0:
            break
        groups = [group for group in groups if group not in (one, other)] + [one + other]
    return {frozenset(group) for group in groups}


def plain_clusters(genes):
    def similarity(i, j):
        return (plain_entropy(genes, [i]) + plain_entropy(genes, [j])) / plain_entropy(genes, [i, j]) - 1

    clusters, made = [frozenset([position]) for position in range(genes.shape[1])], []
    while len(clusters) > 2:
        one, other = max(
            combinations(clusters, 2), key=lambda pair: np.mean([similarity(*ij) for ij in product(*pair)])
        )
        made.append(one | other)
        clusters = [cluster for cluster in clusters if cluster not in (one, other)] + made[-1:]
    return made


def linked(seed):
    """Rows of 2 or 3 values a position, in which some columns mostly follow others."""
    rng = np.random.default_rng(seed)
    levels = rng.integers(2, 4, 7)
    genes = rng.integers(levels, size=(150, 7))
    for position in range(2, 7):
        follows = rng.random(150) < rng.random()
        genes[follows, position] = genes[follows, rng.integers(position)] % levels[position]
    return genes.astype(np.uint8), levels, rng


def drain(population):
    return list(iter(population.ask, WAIT))


@pytest.mark.parametrize("seed", range(8))
def test_partition_matches_plain_twin(seed):
    genes, levels, rng = linked(seed)
    weights = rng.integers(1, 4, len(genes))
    groups = partition(genes, weights, levels)
    found = {frozenset(np.flatnonzero(groups == group).tolist()) for group in set(groups)}
    assert found == plain_partition(np.repeat(genes, weights, axis=0), levels)


@pytest.mark.parametrize("seed", range(8))
def test_linkage_tree_matches_plain_twin(seed):
    genes, levels, rng = linked(seed)
    subsets = [frozenset(row[1 : 1 + row[0]].tolist()) for row in linkage_tree(genes, levels, rng)]
    assert subsets == [frozenset([position]) for position in range(7)] + plain_clusters(genes)


def test_the_fittest_wins_once_in_each_pass_through_the_deck():
    wins = Counter(tournament(np.arange(16.0), 4, 16, np.random.default_rng(0)).tolist())
    assert wins[15] == 4 and not wins.keys() & {0, 1, 2}


def test_mutation_changes_one_position_on_average_and_all_alike():
    rng, children = np.random.default_rng(0), np.zeros((4000, 5), np.uint8)
    for child in children:
        mutate(child, np.full(5, 3), rng)
    assert (children != 0).mean(axis=0) == pytest.approx([0.2] * 5, abs=0.02)
    assert set(children.ravel()) == {0, 1, 2}


def test_mutation_reaches_every_other_value_among_the_most_that_a_setting_can_have():
    rng, children = np.random.default_rng(0), np.full((5000, 1), 254, np.uint8)
    for child in children:
        mutate(child, np.full(1, 255), rng)
    assert set(children.ravel()) == set(range(254))


@pytest.mark.parametrize("synchronous", [True, False])
@pytest.mark.parametrize(("kind", "options"), [(Gomea, [True]), (Ga, [False, TWO_POINT]), (Ecga, [True])])
def test_only_a_synchronous_population_waits_for_the_slowest(kind, options, synchronous):
    population = kind(BITS, 8, np.random.default_rng(0), synchronous, *options)
    *quick, slow = drain(population)
    for slot in quick:
        population.tell(slot, float(population.offered[slot].sum()))
    assert len(drain(population)) == (0 if synchronous else 7)
    population.tell(slow, 0.0)
    assert len(drain(population)) == (8 if synchronous else 1)


@pytest.mark.parametrize("immediate", [True, False])
def test_gomea_keeps_a_change_that_is_no_worse_and_shows_it_at_once_or_at_the_end(immediate):
    gomea = Gomea(BITS, 8, np.random.default_rng(0), False, immediate)
    for slot in drain(gomea):
        gomea.tell(slot, 1.0)
    drain(gomea)
    members, changes = gomea.genes.copy(), gomea.offered.copy()
    gomea.tell(0, 1.0)
    gomea.tell(1, 0.5)
    assert (gomea.offered[0] == changes[0]).all() and (gomea.offered[1] == members[1]).all()
    assert (gomea.genes[0] == (changes if immediate else members)[0]).all()


def test_the_problems_are_the_published_ones():
    trap, nk = study.trap(), study.nk()
    assert [study.score(trap, np.full(50, bit)) for bit in (0, 1)] == [40, 50]
    assert [study.score(nk, bits) for bits in (np.zeros(40), np.ones(40), nk.optimum)] == [101_986, 81_763, 157_942]
    # The best sum so far, for each value of the three bits that the next window shares.
    best = [0] * 8
    for row in nk.table:
        best = [max(best[value >> 2] + row[value] for value in range(shared, 32, 8)) for shared in range(8)]
    assert max(best) == 157_942


@pytest.mark.parametrize(
    ("setting", "size"),
    [
        *((("GOMEA", "", "", mode), 48) for mode in ("sync", "a/e", "a/i")),
        *((("GA", "SFX", *way), 300) for way in product(["steady-state", "generational"], ["sync", "async"])),
        (("ECGA", "", "generational", "async"), 1000),
    ],
)
def test_a_large_enough_population_solves_the_trap(setting, size):
    assert study.run(Cell("trap", *setting, "1:100"), study.trap(4), size, seed=0, compiled=False)


def test_uniform_crossover_is_deceived_where_gomea_is_not():
    def solved(*setting):
        return sum(
            study.run(Cell("trap", *setting, "1:1"), study.trap(5), 64, seed, compiled=False) for seed in range(4)
        )

    assert solved("GA", "UX", "steady-state", "async") == 0
    assert solved("GOMEA", "", "", "a/i") >= 3


def test_compiling_changes_no_result():
    runs = [
        (Cell("trap", "GA", "SFX", "steady-state", "async", "100:1"), study.trap(2), 24, seed) for seed in range(12)
    ]
    plain = [study.run(*run, compiled=False) for run in runs]
    assert [study.run(*run) for run in runs] == plain and len(set(plain)) == 2


@pytest.mark.parametrize(("least", "found"), [(1, 8), (44, 44), (45, 48), (3000, 3000), (2**20 + 1, math.inf)])
def test_bisection(least, found):
    assert study.least_population(lambda size: size >= least) == found
