"""The evaluation-time study: the least population that finds a known optimum, on a simulated clock."""

from collections.abc import Callable
from heapq import heappop, heappush
from inspect import getmembers, isfunction
from typing import Any, NamedTuple

import numba.experimental
import numpy as np
from numba.extending import register_jitable

from tacl_ops.tuner.evolution import breeding, ecga, ga, gomea, linkage, population
from tacl_ops.tuner.evolution.ecga import Ecga
from tacl_ops.tuner.evolution.ga import Ga
from tacl_ops.tuner.evolution.gomea import Gomea
from tacl_ops.tuner.evolution.population import WAIT, Array, Population

WINDOW = 5
LARGEST_POPULATION = 2**20

# It leaves a function plain Python, which compiled code may call too.
compilable = register_jitable(error_model="numpy")
for module in (breeding, ecga, ga, gomea, linkage, population):
    for _, function in getmembers(module, isfunction):
        if function.__module__ == module.__name__:
            compilable(function)


class Problem(NamedTuple):
    """Row i of `table` scores the bits from i × `stride` on, read as a number. Bits past the last row do not count."""

    table: Array
    stride: int
    optimum: Array


class Cell(NamedTuple):
    """One setting of the study. At the ratio "a:b" the optimum takes b to evaluate, and its complement a."""

    problem: str
    algorithm: str
    crossover: str
    selection: str
    mode: str
    ratio: str


def trap(blocks: int = 10) -> Problem:
    scores = [WINDOW if ones == WINDOW else WINDOW - 1 - ones for ones in map(int.bit_count, range(2**WINDOW))]
    return Problem(np.tile(scores, (blocks, 1)), WINDOW, np.ones(blocks * WINDOW, np.uint8))


def nk() -> Problem:
    """The instance of the published experiments."""
    draws = np.random.RandomState(42).uniform(size=2560 + 576)[2560:]
    optimum = np.array(list("1000011100110010110111010010111011110001"), np.uint8)
    return Problem(np.rint(draws * 10_000).astype(np.int64).reshape(18, 2**WINDOW), 2, optimum)


@compilable
def score(problem: Problem, bits: Array) -> float:
    total = 0
    for row in range(len(problem.table)):
        value = 0
        for position in range(WINDOW):
            value = 2 * value + int(bits[np.uint64(row * problem.stride + position)])
        total += problem.table[row, value]
    return float(total)


@compilable
def solves(population: Population, problem: Problem, far: int, near: int, budget: int) -> bool:
    """Run with a worker for each member. A bit that differs from the optimum's takes `far`, and another `near`."""
    optimum, offered, size = problem.optimum, population.offered, population.size
    best, width = score(problem, optimum), (len(problem.table) - 1) * problem.stride + WINDOW
    # A heap of the evaluations under way: their ends, their numbers and their slots.
    running = [(0, 0, 0)][:0]
    now = started = done = checked = 0
    while done < budget:
        slot = population.ask()
        while slot != WAIT:
            differing = 0
            for position in range(len(optimum)):
                differing += offered[slot, position] != optimum[position]
            end = now + far * int(differing) + near * (len(optimum) - int(differing))
            heappush(running, (end, started, int(slot)))
            slot, started = population.ask(), started + 1
        if not running:
            return False
        now = running[0][0]
        while running and running[0][0] == now:
            slot = heappop(running)[2]
            fitness = score(problem, offered[slot])
            if fitness == best:
                return True
            population.tell(slot, fitness)
            done += 1
        if done >= checked + size:
            checked = done
            if population.has_converged(width):
                return False
    return False


def run(cell: Cell, problem: Problem, size: int, seed: int, *, compiled: bool = True) -> bool:
    """Whether a population of `size` finds the optimum. Compiling takes some seconds, and changes no result."""
    length, synchronous, generational = len(problem.optimum), cell.mode == "sync", cell.selection == "generational"
    arguments: tuple[Any, ...] = np.full(length, 2), size, np.random.default_rng(seed), synchronous
    kind: type[Population]
    if cell.algorithm == "GOMEA":
        kind, arguments, budget = Gomea, (*arguments, cell.mode == "a/i"), 99 * size * length
    elif cell.algorithm == "ECGA":
        kind, arguments, budget = Ecga, (*arguments, generational), (100 if synchronous else 50) * size
    else:
        windows = [(row * problem.stride, row * problem.stride + WINDOW) for row in range(len(problem.table))]
        blocks = {"UX": [(bit, bit + 1) for bit in range(length)], "TPX": [], "SFX": windows}[cell.crossover]
        arguments = *arguments, generational, np.array(blocks, np.int64).reshape(-1, 2)
        kind, budget = Ga, (250 if synchronous else 125) * size
    far, near = map(int, cell.ratio.split(":"))
    make: Any = kind
    if not compiled:
        return solves(make(*arguments), problem, far, near, budget)
    if kind not in _compiled:
        fields = [(name, numba.typeof(value)) for name, value in vars(make(*arguments)).items()]
        _compiled[kind] = numba.experimental.jitclass(kind, fields)
    return bool(_compiled_solves(_compiled[kind](*arguments), problem, far, near, budget))


_compiled: dict[type, Any] = {}
_compiled_solves = numba.njit(solves, error_model="numpy")


def least_population(is_enough: Callable[[int], bool]) -> float:
    """Double from 8 until a size is enough, then bisect to within 8. Infinite if none is."""
    low = high = 8
    while not is_enough(high):
        low, high = high, 2 * high
        if high > LARGEST_POPULATION:
            return np.inf
    while high - low >= 8:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
