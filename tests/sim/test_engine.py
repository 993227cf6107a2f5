import math
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
from msgspec import structs

from tacl.errors import TaclError
from tacl_ops.simulator.engine import simulate
from tacl_ops.simulator.ledger import measure
from tacl_ops.simulator.policies import BASELINES, BUILT_IN, make_policy, run_policies
from tacl_ops.simulator.snapshot import FunctionPolicy

REQUESTS = "id,model,profile,arrival_s,samples,epochs,bound_s,slowdown\n"


def run(scenario, decide):
    return [structs.astuple(row)[:6] for row in simulate(scenario, FunctionPolicy(decide, seed=0))]


def mode(pool, job, worker_class, limit=None):
    return next(mode for mode in pool.modes(job) if mode[:2] == (worker_class, limit))


def test_only_a_move_or_a_pause_costs_a_handover(scenario_of):
    def decide(pool):
        for job in pool.ready():
            if job.epochs_done == 4 and pool.now_s < 200:
                pool.wake_at(200)
            else:
                pool.start(
                    job, mode(pool, job, "fast" if job.epochs_done < 2 else "slow"), until_epoch=job.epochs_done + 1
                )

    assert run(scenario_of(), decide) == [
        ("a", "fast-1", None, 5, 25, 2),
        ("a", "slow-1", None, 25, 112, 2),
        ("a", "slow-1", None, 200, 287, 2),
    ]


def test_a_new_limit_holds_from_the_next_epoch_boundary_and_is_free(scenario_of):
    def decide(pool):
        for job in pool.ready():
            pool.start(job, mode(pool, job, "fast"), until_epoch=3)
        if pool.now_s < 18:
            pool.wake_at(18)
        else:
            for job in pool.running():
                pool.resize(job, until_epoch=6, power_limit_w=200)

    assert run(scenario_of(), decide) == [("a", "fast-1", None, 5, 25, 2), ("a", "fast-1", 200, 25, 85, 4)]


def test_a_policy_learns_of_a_slowdown_only_from_the_first_epoch(scenario_of):
    seen = {}

    def decide(pool):
        for job in [*pool.ready(), *pool.running()]:
            seen[pool.now_s] = mode(pool, job, "fast").epoch_s
        BASELINES["fastest"](pool)

    assert run(scenario_of(requests=REQUESTS + "a,,net,0,10,3,99,2"), decide) == [("a", "fast-1", None, 0, 60, 3)]
    assert seen == {0: 10, 20: 20}


def test_deferrable_merges_once_the_waiting_equals_the_fixed_cost(scenario_of):
    scenario = scenario_of(
        workers="class,count,memory_gb\nfast,1,16",
        profiles="profile,class,seconds_per_sample,seconds_per_epoch,watts,memory_gb_per_sample\nnet,fast,1,50,100,1",
        requests=REQUESTS + "a,m,net,0,5,2,999,1\nb,m,net,20,5,1,999,2\nc,m,net,30,8,1,999,1",
    )
    # By 50 s the three have waited 100 s in all. With the third, they would not fit in memory.
    assert run(scenario, BASELINES["deferrable"]) == [
        ("a+b", "fast-1", None, 50, 290, 2),
        ("c", "fast-1", None, 290, 348, 1),
    ]


@pytest.mark.parametrize(("policy", "worker"), [("fastest", "fast-1"), ("thriftiest", "slow-1")])
def test_first_come_policies_pick_their_worker_and_set_no_limit(scenario_of, policy, worker):
    [row] = run_policies(scenario_of(), [policy], 0)[policy]
    assert (row.worker, row.power_limit_w) == (worker, None)


def propose_nonsense(pool):
    for job in pool.ready():
        pool.start(job, pool.modes(job)[0]._replace(power_limit_w=123))


@pytest.mark.parametrize(
    ("decide", "message"),
    [
        (lambda pool: None, "never starts a,"),
        (lambda pool: pool.wake_at(pool.now_s + 60), "never starts a,"),
        (lambda pool: pool.wake_at(0), "never starts a,"),
        (propose_nonsense, "refused for: cannot run there"),
    ],
)
def test_a_policy_that_starts_nothing_ends_in_an_error(scenario_of, decide, message):
    with pytest.raises(TaclError, match=message):
        run(scenario_of(), decide)


@pytest.mark.parametrize(
    ("penalty", "cost"),
    [("", 100 + 10 * 140 / 3600), ("Linear", 5 * 140 / 3600), ("exponential", 5 * math.expm1(2)), ("indicator", 1e6)],
)
def test_the_figures_of_a_late_request(scenario_of, penalty, cost):
    scenario = scenario_of(
        scenario="penalty_eta = 5\npenalty_scale_s = 70",
        requests=f"id,profile,arrival_s,samples,epochs,bound_s,weight,penalty\na,net,0,10,6,100,2,{penalty}",
        tariff="start_s,price\n60,-1\n0,4",
    )
    figures = measure(scenario, run_policies(scenario, ["thriftiest"], 0)["thriftiest"])
    energy_cost = 0.036 * (4 * 60 - 180) / 3600
    assert (figures.late, figures.worst_late_s, figures.wh_per_request) == pytest.approx((1, 140, 2.4))
    assert (figures.energy_cost, figures.cost) == pytest.approx((energy_cost, energy_cost + 2 * cost))


def crowded(scenario_of, seed):
    rng = Random(seed)
    rows = [
        f"r{n},{rng.choice(['', 'm', 'k'])},net,{rng.randrange(900)},{rng.randint(1, 9)},{rng.randint(1, 8)},"
        f"{rng.randrange(400)},{rng.choice([0.75, 1, 1.25])}"
        for n in range(25)
    ]
    return scenario_of(workers="class,count,memory_gb\nfast,2,16\nslow,2,8", requests=REQUESTS + "\n".join(rows))


def erratic(pool):
    rng = pool.rng
    for job in pool.ready():
        if rng.random() < 0.7:
            pool.start(job, rng.choice(pool.modes(job)), until_epoch=rng.randint(0, 9), merge=rng.randrange(3))
    for job in pool.running():
        if rng.random() < 0.2:
            pool.resize(job, until_epoch=rng.randint(0, 9), power_limit_w=rng.choice([None, 200]))
    pool.wake_at(pool.now_s + rng.uniform(0, 20))


@pytest.mark.parametrize("seed", range(25))
def test_whatever_a_policy_proposes_the_ledger_is_possible(scenario_of, seed):
    scenario = crowded(scenario_of, seed)
    ledger = simulate(scenario, FunctionPolicy(erratic, seed))
    for worker in scenario.workers:
        assert all(a.end_s <= b.start_s for a, b in pairwise(row for row in ledger if row.worker == worker))
    updates = {row.requests: [scenario.requests[name] for name in row.requests.split("+")] for row in ledger}
    assert sorted(request.id for group in updates.values() for request in group) == sorted(scenario.requests)
    for name, group in updates.items():
        rows = [row for row in ledger if row.requests == name]
        assert rows[0].start_s >= max(request.arrival_s for request in group)
        assert sum(row.epochs for row in rows) == max(request.epochs for request in group)
        work = sum(request.samples for request in group) * max(request.slowdown for request in group)
        for before, row in pairwise([None, *rows]):
            moved = before is not None and (before.worker, before.end_s) != (row.worker, row.start_s)
            sample_s = 4 if row.worker.startswith("slow") else 1.5 if row.power_limit_w else 1
            assert row.end_s - row.start_s == pytest.approx(row.epochs * work * sample_s + 7 * moved)
    for model in "mk":
        rows = [row for row in ledger if updates[row.requests][0].model == model]
        assert all(a.end_s <= b.start_s for a, b in pairwise(rows))
        arrivals_s = [updates[row.requests][0].arrival_s for row in rows]
        assert arrivals_s == sorted(arrivals_s)


@pytest.mark.parametrize("policy", BASELINES)
def test_a_whole_run_needs_no_epoch_reports(scenario_of, policy):
    scenario = crowded(scenario_of, 1)
    assert simulate(scenario, make_policy(policy, 3)) == simulate(scenario, make_policy(policy, 3), hooked=False)


@pytest.mark.parametrize("policy", BUILT_IN)
@pytest.mark.parametrize("seed", range(2))
def test_a_seed_fixes_the_ledger_and_a_later_request_never_changes_the_past(scenario_of, policy, seed):
    scenario = crowded(scenario_of, seed)
    requests = list(scenario.requests.values())
    cut_s = requests[15].arrival_s
    other = [structs.replace(row, samples=30, epochs=9, bound_s=50, slowdown=2, model="new") for row in requests[15:20]]
    changed = replace(scenario, requests={row.id: row for row in requests[:15] + other})
    ledger, again, different = (run_policies(each, [policy], seed)[policy] for each in (scenario, scenario, changed))

    def past(rows):
        return [(*structs.astuple(row)[:4], min(row.end_s, cut_s)) for row in rows if row.start_s < cut_s]

    assert ledger == again != different
    assert past(ledger) == past(different) != []
