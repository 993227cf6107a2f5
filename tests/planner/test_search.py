"""Whole searches: every plan is valid, and small ones are optimal."""

from itertools import combinations_with_replacement, pairwise, permutations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from planning import checked_cost, energy_cost, job_of, lateness_cost, planned, problem_of, random_problem
from tacl.core.domain import Costs, Penalty, Tariff
from tacl.estimates.modes import Mode
from tacl.planner import Options, Planner

THRIFTY, FAST = Mode("thrifty", None, 100.0, 40.0, 0.0, 5.0, 0.0), Mode("fast", None, 25.0, 300.0, 0.0, 5.0, 0.0)
PAIR = {"thrifty": 1, "fast": 1}


@given(st.integers(0, 10**9), st.sampled_from([0, 40, 3000]), st.booleans(), st.booleans())
def test_every_plan_is_valid(seed, moves, legs, merging):
    problem = random_problem(seed, most_jobs=25)
    plan = planned(problem, moves, seed, legs=legs, merging=merging).legs()
    checked_cost(problem, plan)
    assert legs or len(plan) == len({leg.updates for leg in plan})
    assert merging or all(len(leg.updates) == 1 for leg in plan)


def best_whole(problem):
    """Try every order on every worker in every mode."""
    cluster, jobs = problem.cluster, list(problem.updates.values())
    workers = [name for name, count in cluster.workers.items() for _ in range(count)]

    def on_one(worker, queue):
        for modes in product(*([mode for mode in job.modes if mode.worker_class == worker] for job in queue)):
            cost, free_s = 0.0, problem.now_s
            for job, mode in zip(queue, modes, strict=True):
                start_s = max(free_s, job.bounds[0].arrival_s)
                free_s = start_s + mode.startup_s + job.epochs * mode.epoch_s
                cost += energy_cost(cluster.tariff, mode.watts, start_s, free_s)
                cost += lateness_cost(cluster.costs, job.bounds[0], free_s)
            yield cost

    known = {}
    for order in permutations(range(len(jobs))):
        for cuts in combinations_with_replacement(range(len(jobs) + 1), len(workers) - 1):
            queues = [(name, order[a:b]) for name, (a, b) in zip(workers, pairwise((0, *cuts, None)), strict=True)]
            for name, queue in set(queues) - known.keys():
                known[name, queue] = min(on_one(name, [jobs[index] for index in queue]), default=float("inf"))
            yield sum(known[queue] for queue in queues)


@pytest.mark.parametrize("seed", range(40))
def test_small_cases_match_brute_force(seed, bare_objective):
    problem = random_problem(seed, most_jobs=5, lanes=False, flat=True)
    workers = dict.fromkeys(problem.cluster.workers, 1 + seed % 2 * (len(problem.cluster.workers) < 3))
    problem = problem._replace(cluster=problem.cluster._replace(workers=workers, costs=Costs(miss_cost=1e4)))
    found = checked_cost(problem, planned(problem, 8000, seed, legs=False).legs())
    assert found == pytest.approx(min(best_whole(problem)), rel=1e-4)


@pytest.mark.parametrize("due_s", [520.0, 900.0, 1333.0, 1990.0])
def test_an_update_spends_as_many_epochs_on_the_thrifty_class_as_its_bound_allows(due_s):
    legs = planned(problem_of(PAIR, {"u": job_of([THRIFTY, FAST], epochs=20, due_s=due_s)}), 0).legs()
    most = max(n for n in range(20) if 100 * n + 25 * (20 - n) + 5 * (n > 0) <= due_s)
    assert sum(leg.epochs for leg in legs if leg.worker_class == "thrifty") == most


def test_it_pauses_through_dear_hours_and_uses_negative_ones():
    tariff = Tariff((0.0, 1000.0, 1600.0, 3000.0, 3600.0), (1.0, -0.2, 1.0, 0.1, 1.0))
    problem = problem_of({"thrifty": 1}, {"u": job_of([THRIFTY], epochs=10, due_s=9000.0)}, tariff=tariff)
    first, second = planned(problem, 500).legs()
    assert (first.start_s, first.epochs, second.epochs) == (1000.0, 6, 4)
    assert second.start_s >= 3000 and second.end_s <= 3600


def test_a_miss_outweighs_energy_in_any_unit_of_price():
    jobs = {"u": job_of([THRIFTY, FAST], epochs=2000, due_s=60_000.0, movable=False)}
    [leg] = planned(problem_of(PAIR, jobs, tariff=Tariff((0.0,), (450.0,))), 200).legs()
    assert leg.worker_class == "fast"


@pytest.mark.parametrize(("kind", "late"), [("default", 1), ("indicator", 1), ("linear", 3), ("exponential", 3)])
def test_step_penalties_give_up_one_request_where_the_others_spread_lateness(kind, late):
    # Doing "big" first makes all three a little late. Doing it last makes only it late, by much.
    penalty = Penalty(kind, scale_s=500.0)
    jobs = {"big": job_of([THRIFTY], epochs=10, due_s=900.0, weight=9.0, penalty=penalty)}
    jobs |= {name: job_of([THRIFTY], epochs=4, due_s=1350.0, penalty=penalty) for name in "ab"}
    planner = planned(problem_of({"thrifty": 1}, jobs), 4000, legs=False)
    assert len(planner.late()) == late


def test_requests_merge_as_far_as_memory_allows():
    mode = THRIFTY._replace(sample_s=10.0, max_samples=2.0)
    jobs = {f"u{n}": job_of([mode], due_s=9000.0, model="m") for n in range(4)}
    planner = planned(problem_of({"thrifty": 1}, jobs), 500)
    assert [leg.updates for leg in planner.legs()] == [("u0", "u1"), ("u2", "u3")]
    assert planner.legs_of("u3") == planner.legs()[1:]


def test_a_merge_that_no_longer_fits_is_undone():
    mode = THRIFTY._replace(sample_s=10.0)
    jobs = {f"u{n}": job_of([mode], due_s=9000.0, model="m") for n in range(2)}
    planner = planned(problem_of({"thrifty": 1}, jobs), 0)
    assert len(planner.legs()) == 1
    smaller = {name: job._replace(modes=[mode._replace(max_samples=1.0)]) for name, job in jobs.items()}
    planner.absorb(problem_of({"thrifty": 1}, smaller))
    assert [leg.updates for leg in planner.legs()] == [("u0",), ("u1",)]


def test_a_large_pool_is_planned_in_cells_and_a_rare_class_is_found():
    rare = FAST._replace(worker_class="rare")
    jobs = {f"u{n}": job_of([THRIFTY], due_s=100.0) for n in range(700)}
    jobs |= {"only": job_of([rare], due_s=30.0), "tight": job_of([THRIFTY, rare], due_s=60.0)}
    problem = problem_of({"thrifty": 800, "rare": 1}, jobs)
    planner = planned(problem, 50)
    checked_cost(problem, planner.legs())
    assert planner.late() == []
    # With one worker more, the rare one is dealt to another cell.
    grown = problem_of({"thrifty": 801, "rare": 1}, jobs)
    planner.absorb(grown)
    checked_cost(grown, planner.legs())


def test_the_callers_stop_rule_ends_the_search():
    problem, spent = random_problem(3), iter(range(1000))
    planner = Planner(0, Options(live=False))
    planner.absorb(problem)
    first = planner.cost
    planner.improve_until(lambda: next(spent) / 20)
    assert next(spent) == 21 and planner.cost <= first
