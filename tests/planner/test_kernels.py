"""Each kernel against a plain twin. Called from Python, a kernel runs uncompiled; the entry points run compiled."""

import math
from random import Random

import numpy as np
import pytest

from planning import checked_cost, energy_cost, job_of, planned, problem_of, random_problem
from tacl.estimates.modes import Mode
from tacl.planner import prices
from tacl.planner.kernels import costs, insertion, rebuild, repair, search, shift, windows
from tacl.planner.kernels.arrays import INF, NONE


def shard_of(planner):
    [shard] = planner._shards
    return shard, shard.table.plan


def summed_cost(plan):
    return sum(job.cost for job in plan.jobs if job.used and not job.joined)


def marks_of(plan):
    return [plan.marks[index, : each.mark_count].tolist() for index, each in enumerate(plan.classes)]


def plain_marks(plan):
    changes = [{} for _ in plan.classes]
    for job, legs in zip(plan.jobs, plan.legs, strict=True):
        for leg in legs[: job.leg_count if job.used else 0]:
            for at_s, change in ((leg.start_s, leg.parts), (leg.end_s, -leg.parts)):
                changes[leg.worker_class][at_s] = changes[leg.worker_class].get(at_s, 0) + change
    return [sorted(mark for mark in each.items() if mark[1]) for each in changes]


@pytest.mark.parametrize("seed", range(30))
def test_running_cost_is_the_integral_of_the_tariff_and_the_class_price(seed):
    problem, rng = random_problem(seed), Random(seed)
    _, plan = shard_of(planned(problem, 0))
    context, tariff = plan.context[0], problem.cluster.tariff
    span_s = context.ramp_s = max(tariff.starts_s[-1] - problem.now_s, 10.0)
    for start_s in [*tariff.starts_s[1:], problem.now_s + span_s * rng.random()]:
        end_s = start_s + span_s * rng.random()
        middles_s = start_s - problem.now_s + (np.arange(2000) + 0.5) * (end_s - start_s) / 2000
        wanted_s = np.minimum(middles_s / span_s, 1).mean() * (end_s - start_s)
        in_force = max(index for index, step in enumerate(plan.tariff) if step.start_s <= start_s)
        assert costs.step_at(context, plan.tariff, start_s) == in_force
        assert costs.running_cost(context, plan.tariff, 90.0, 2e-5, start_s, end_s) == pytest.approx(
            energy_cost(tariff, 90.0, start_s, end_s) + 2e-5 * wanted_s, rel=1e-5, abs=1e-9
        )


def test_an_even_tariffs_step_is_found_on_its_boundaries():
    problem = random_problem(0)
    hourly = type(problem.cluster.tariff)(tuple(problem.now_s + 3600.0 * n for n in range(99)), tuple(range(99)))
    _, plan = shard_of(planned(problem._replace(cluster=problem.cluster._replace(tariff=hourly)), 50))
    for step, start_s in enumerate(hourly.starts_s):
        assert costs.step_at(plan.context[0], plan.tariff, start_s) == step
        assert costs.step_at(plan.context[0], plan.tariff, start_s + 3599.99) == step


@pytest.mark.parametrize("seed", range(60))
def test_the_compiled_cost_is_energy_plus_lateness(seed, bare_objective):
    problem = random_problem(seed, uneven=seed % 2)
    problem = problem._replace(cluster=problem.cluster._replace(costs=type(problem.cluster.costs)(miss_cost=1e5)))
    planner = planned(problem, 300, seed)
    assert planner.cost == pytest.approx(checked_cost(problem, planner.legs()), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_each_move_keeps_its_books_and_its_allowance(seed):
    problem = random_problem(seed, most_jobs=8, uneven=seed % 3 == 0)
    planner = planned(problem, 0)
    _, plan = shard_of(planner)
    for move in range(60):
        before, allowance = search.sweep(plan, 0.0, 0, 0), [0.0, 1e9][move % 2]
        if move % 3:
            repair.book_all(plan)
            rebuild.rebuild(plan, allowance, NONE)
            assert marks_of(plan) == plain_marks(plan)
        elif not plan.classes["uneven"].all():
            shift.shift(plan, allowance)
        after = summed_cost(plan)
        assert after <= before + allowance + 1e-9 * abs(before)
        for row, job in enumerate(plan.jobs):
            for slot in range(job.leg_count if job.used else 0):
                costs.time_leg(plan, row, slot, plan.legs[row, slot].start_s)
            if job.leg_count:
                costs.recount(plan.context[0], plan.jobs, plan.legs, row)
        assert summed_cost(plan) == pytest.approx(after)
        # Settling a valid plan only ever slides a leg to where it is cheaper.
        assert search.sweep(plan, 0.0, 0, 0) <= after + 1e-6 * abs(after)
        checked_cost(problem, planner.legs())


def one_hole(seed):
    """A plan with a flat price from which one movable update has been taken out."""
    problem = random_problem(seed, most_jobs=9, lanes=False, flat=True)
    planner = planned(problem, 100)
    shard, plan = shard_of(planner)
    row = shard.table.rows[Random(seed).choice(list(problem.updates))][0]
    job, hole = plan.jobs[row], plan.insertions[0]
    job.leg_count, job.movable = 0, True
    plan.classes["surcharge"] = 0.0
    for each in plan.classes:
        each.mark_count = 0
    for other, legs in zip(plan.jobs, plan.legs, strict=True):
        for leg in legs[: other.leg_count]:
            windows.book(plan.classes, plan.marks, leg, 1)
    hole.job, hole.slot, hole.epochs = row, 0, job.left
    return plan, job, hole


def is_free(plan, worker_class, start_s, end_s):
    legs = [
        leg
        for job, legs in zip(plan.jobs, plan.legs, strict=True)
        for leg in legs[: job.leg_count]
        if leg.worker_class == worker_class
    ]
    moments_s = [start_s + 1e-4, *(leg.start_s + 1e-4 for leg in legs if start_s < leg.start_s < end_s - 2e-4)]
    capacity = plan.classes[worker_class].capacity
    return all(sum(leg.start_s <= at_s < leg.end_s for leg in legs) < capacity for at_s in moments_s)


@pytest.mark.parametrize("seed", range(40))
def test_windows_are_free_and_cannot_be_longer(seed):
    plan, job, hole = one_hole(seed)
    hole.from_s, hole.to_s, hole.splits = job.ready_s, INF, True
    windows.list_windows(plan, hole, 0.0, INF)
    assert hole.window_count
    for window in plan.windows[: hole.window_count]:
        assert is_free(plan, window.worker_class, window.from_s, window.to_s)
        assert window.to_s == INF or not is_free(plan, window.worker_class, window.to_s, window.to_s + 1e-3)
        assert window.from_s == job.ready_s or not is_free(
            plan, window.worker_class, window.from_s - 1e-3, window.from_s
        )


@pytest.mark.parametrize("seed", range(40))
def test_a_leg_gets_the_first_start_at_which_its_size_fits_throughout(seed):
    rng = Random(seed)
    _, plan = shard_of(planned(random_problem(0), 0))
    plan.classes[0].mark_count, plan.classes[0].capacity = 0, 2
    others = [(start_s := rng.randint(0, 20), start_s + rng.randint(1, 9), rng.randint(1, 1500)) for _ in range(6)]
    for start_s, end_s, size in others:
        windows.mark(plan.classes, plan.marks, 0, start_s, size)
        windows.mark(plan.classes, plan.marks, 0, end_s, -size)
    leg, takes_s, from_s = plan.legs[0, 0], rng.randint(1, 8), rng.randint(0, 9)
    leg.worker_class, leg.start_s, leg.end_s, leg.parts = 0, 0, takes_s, rng.choice([300, 1000, 2000])
    fits = [leg.parts + sum(size for a, b, size in others if a <= at_s < b) <= 2000 for at_s in range(50)]
    assert windows.first_room_s(plan, leg, from_s) == next(s for s in range(from_s, 50) if all(fits[s : s + takes_s]))


@pytest.mark.parametrize("seed", range(60))
def test_insertion_finds_the_best_of_all_one_and_two_legs_that_are_in_time(seed):
    plan, job, hole = one_hole(seed)
    assert insertion.insert(plan, hole, 0.0, INF)
    offered, least = plan.windows[: hole.window_count], math.inf
    for one in offered:
        for two in offered:
            for epochs in range(1, job.left + 1):
                one_s = one.lead_s + epochs * one.epoch_s
                two_s = two.handover_s + (job.left - epochs) * two.epoch_s if epochs < job.left else 0.0
                end_s = max(one.from_s + one_s, two.from_s) + two_s if two_s else one.from_s + one_s
                if one.from_s + one_s <= one.to_s and (not two_s or end_s <= two.to_s) and end_s <= job.due_s:
                    cost = plan.tariff[0].price * (one_s * one.watts + two_s * two.watts)
                    least = min(least, cost + job.leg_fee * (2 if two_s else 1))
    assert job.cost <= least * (1 + 1e-6)
    assert job.leg_count in (1, 2)


@pytest.mark.parametrize("seed", range(20))
def test_the_epoch_under_way_is_estimated_as_by_counting(seed):
    rng = Random(seed)
    _, plan = shard_of(planned(random_problem(0), 0))
    context, job = plan.context[0], plan.jobs[0]
    epoch, end_s = job.boundary_epoch, job.boundary_s = 3, 50.0
    job.until_epoch, job.epoch_s, context.now_s = 12, rng.uniform(1, 9), rng.uniform(45, 110)
    while end_s <= context.now_s and epoch < 12:
        epoch, end_s = epoch + 1, end_s + job.epoch_s
    repair.advance(context, job)
    assert (job.boundary_epoch, job.boundary_s) == (epoch, pytest.approx(end_s))
    assert job.ready_s > context.now_s


def test_starts_fall_due_in_the_plans_order():
    jobs = {f"u{n}": job_of([Mode("a", None, 10.0 + n, 900.0, 0.0, 0.0, 0.0)], due_s=900.0) for n in range(5)}
    planner = planned(problem_of({"a": 2}, jobs), 0)
    shard, plan = shard_of(planner)
    rows, legs = np.zeros(len(plan.jobs), np.int64), planner.legs()
    due = {shard.table.names[row] for row in rows[: search.list_due(plan, rows)]}
    assert due == {leg.updates[0] for leg in legs if leg.start_s == 0}
    assert plan.context[0].wake_s == min(leg.start_s for leg in legs if leg.start_s > 0)


@pytest.mark.parametrize("seed", range(10))
def test_a_class_is_priced_at_the_saving_of_the_last_request_that_it_can_take(seed):
    """The thrifty class has room for half of the requests, so the plain answer is the median saving per second."""
    savings_j = np.random.default_rng(seed).uniform(10, 60, 100)
    takes_s = np.tile([1.0, INF, 1.0, INF], (100, 1))
    joules = np.column_stack([100 - savings_j, np.full(100, INF), np.full(100, 100.0), np.full(100, INF)])
    watts = np.zeros(2)
    for _ in range(10):
        prices.adjust(takes_s, joules, np.full(100, 5.0), np.array([50.0, 1000.0]), watts, 10.0, np.zeros(2))
    ranked = sorted(savings_j)
    assert ranked[47] < watts[0] < ranked[52] and watts[1] == 0
