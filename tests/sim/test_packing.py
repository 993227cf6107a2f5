"""Packed, rented and unknown workers, through the real planner."""

from itertools import pairwise
from random import Random

import pytest

from tacl.errors import TaclError
from tacl.machine import apply
from tacl_ops.simulator.engine import simulate
from tacl_ops.simulator.ledger import ends_s, measure, write_ledger
from tacl_ops.simulator.policies import make_policy

WORKERS = "class,count,memory_gb,idle_watts,awake_watts,boot_s,hourly_price\n"
PROFILES = (
    "profile,class,seconds_per_sample,watts,memory_gb,load\n"
    "light,gpu,1,140,2,0.25\nmedium,gpu,1,210,6,0.3\nheavy,gpu,1,400,12,1"
)
LOADS, MEMORY_GB = {"light": 0.25, "medium": 0.3, "heavy": 1.0}, {"light": 2, "medium": 6, "heavy": 12}


def day(scenario_of, seed, boot_s="", price=0, **files):
    draw = Random(seed)
    rows = (
        f"r{n},{draw.choice(['light', 'light', 'light', 'medium', 'heavy'])},{draw.randint(0, 12_000)},"
        f"{draw.randint(10, 60)},10,{draw.choice([2500, 6000, 15_000])}"
        for n in range(50)
    )
    requests = "id,profile,arrival_s,samples,epochs,bound_s\n" + "\n".join(rows)
    return scenario_of(
        workers=f"{WORKERS}gpu,4,20,70,45,{boot_s},{price}", profiles=PROFILES, requests=requests, **files
    )


def replayed(scenario, ledger):
    """Each request's seconds of work and the joules above idle, by the model of sharing alone."""
    work_s, joules = dict.fromkeys(scenario.requests, 0.0), 0.0
    for worker in scenario.workers:
        own = [row for row in ledger if row.worker == worker]
        for from_s, to_s in pairwise(sorted({at_s for row in own for at_s in (row.start_s, row.end_s)})):
            names = [row.requests for row in own if row.start_s <= from_s < row.end_s]
            profiles = [scenario.requests[name].profile for name in names]
            assert sum(MEMORY_GB[each] for each in profiles) <= 20
            speed = 1 / max(1, sum(LOADS[each] for each in profiles))
            own_w = sum(scenario.profiles[each, "gpu", None].watts - 70 - 45 for each in profiles)
            joules += (45 * bool(names) + speed * own_w) * (to_s - from_s)
            for name in names:
                work_s[name] += speed * (to_s - from_s)
    return work_s, joules


@pytest.mark.parametrize("known", ["true", "false"])
@pytest.mark.parametrize("seed", range(3))
def test_packing_saves_energy_misses_nothing_and_the_legs_joules_add_up(scenario_of, seed, known):
    scenario, states = day(scenario_of, seed, scenario=f"handover_s = 7\nprofiles_known = {known}"), []

    def step(state, entry):
        states[:] = [state]
        return apply(state, entry)

    ledger = simulate(scenario, make_policy("tacl", seed), step=step)
    figures, (work_s, joules) = measure(scenario, ledger), replayed(scenario, ledger)
    for name, request in scenario.requests.items():
        handovers = sum(row.requests == name for row in ledger) - 1
        assert work_s[name] == pytest.approx(10 * request.samples + 7 * handovers)
    assert figures.kwh * 3.6e6 == pytest.approx(joules) == states[0].models[""].tally.energy.total_j
    alone = measure(scenario, simulate(scenario, make_policy("fastest", 0), hooked=False))
    assert figures.late == 0 and figures.kwh < 0.9 * alone.kwh and not states[0].refusals


@pytest.mark.parametrize("seed", range(3))
def test_rented_workers_are_up_for_their_legs_and_cost_a_fraction_of_an_autoscalers(scenario_of, seed, tmp_path):
    scenario = day(scenario_of, seed, 120, 3)
    ledgers = [simulate(scenario, make_policy(name, 0), hooked=name == "tacl") for name in ("tacl", "fastest")]
    for ledger in ledgers:
        for row in ledger:
            up = (each for each in ledger.uptime if each.worker == row.worker)
            assert any(each.start_s + 120 <= row.start_s + 1e-6 and row.end_s <= each.end_s for each in up)
    own, scaled = (measure(scenario, ledger) for ledger in ledgers)
    assert own.late == 0 and own.rent < 0.5 * scaled.rent and own.bill == own.rent + own.energy_cost
    write_ledger(tmp_path / "legs.csv", ledgers[0])
    assert (tmp_path / "uptime.csv").read_text().startswith("worker,start_s,end_s\ngpu-1,")


def spot(scenario_of, market, bound_s=15_000):
    return scenario_of(
        workers=f"{WORKERS}spot,1,16,0,0,100,1\ndemand,1,16,0,0,100,3",
        profiles="profile,class,seconds_per_sample,watts\nnet,spot,1,100\nnet,demand,1,100",
        requests=f"id,profile,arrival_s,samples,epochs,bound_s\na,net,0,100,100,{bound_s}",
        availability="class,start_s,count\n" + "\n".join(f"spot,{at_s},{count}" for at_s, count in market),
    )


def test_work_waits_out_a_short_gap_in_the_spot_market_and_loses_only_the_epoch_under_way(scenario_of):
    ledger = simulate(spot(scenario_of, [(0, 1), (1050, 0), (2000, 1)]), make_policy("tacl", 0))
    assert [(row.worker, row.epochs, row.end_s) for row in ledger] == [("spot-1", 9, 1000), ("spot-1", 91, 11_207)]


@pytest.mark.parametrize("seed", range(6))
def test_no_spot_market_costs_a_bound(scenario_of, seed):
    times_s = sorted(Random(seed).sample(range(1, 15_000), 3 * seed))
    scenario = spot(scenario_of, [(at_s, n % 2) for n, at_s in enumerate([0, *times_s])])
    assert ends_s(simulate(scenario, make_policy("tacl", 0)))["a"] <= 15_000


def test_a_pool_that_knows_nothing_finds_the_class_that_meets_each_bound(scenario_of):
    requests = "\n".join(f"r{n},net,{5000 * n},10,100,{bound_s}" for n, bound_s in enumerate([1400, 1100, 9000]))
    scenario = scenario_of(
        scenario="handover_s = 7\nprofiles_known = false",
        workers="class,count,memory_gb\nslow,1,24\nfast,1,8",
        profiles="profile,class,seconds_per_sample,watts\nnet,slow,3,50\nnet,fast,1,300",
        requests="id,profile,arrival_s,samples,epochs,bound_s\n" + requests,
    )
    ledger = simulate(scenario, make_policy("tacl", 0))
    assert measure(scenario, ledger).late == 0
    assert [row.worker for row in ledger if row.requests == "r2"] == ["slow-1"]


def test_rent_or_a_market_for_workers_that_are_always_up_is_refused_by_name(scenario_of):
    with pytest.raises(TaclError, match="give boot_s too"):
        day(scenario_of, 0, price=3)
    with pytest.raises(TaclError, match='"gpu" are always up'):
        day(scenario_of, 0, availability="class,start_s,count\ngpu,0,1")
