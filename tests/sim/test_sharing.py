"""Pair speeds and gangs, through the real planner."""

from itertools import pairwise
from random import Random

import pytest
from msgspec.structs import replace

from tacl.core.events import LegEnded, Requested
from tacl.errors import TaclError
from tacl.machine import apply
from tacl_ops.simulator.engine import simulate
from tacl_ops.simulator.ledger import ends_s, measure, write_ledger
from tacl_ops.simulator.policies import make_policy

HEAD = "id,profile,arrival_s,samples,epochs,bound_s,workers\n"
PROFILES = "profile,class,seconds_per_sample,watts\nlight,gpu,1,100\nheavy,gpu,1,200"


def pool(count):
    return {"workers": f"class,count,memory_gb\ngpu,{count},16", "profiles": PROFILES}


def pairs(speed):
    rows = (f"gpu,{one},{other},{speed}" for one in ("light", "heavy") for other in ("light", "heavy"))
    return "\n".join(["class,profile,neighbour,speed", *rows])


def unbounded(entry):
    """A scenario's requests all have bounds, so one of 0 stands for none."""
    if isinstance(entry.event, Requested) and not entry.event.within_s:
        return replace(entry, event=replace(entry.event, within_s=None))
    return entry


def test_a_neighbour_gets_what_the_tolerance_leaves_and_is_upgraded_in_place(scenario_of, tmp_path):
    requests = HEAD + "a,light,0,100,30,5000,1\nb,heavy,10,100,30,6500,1"
    scenario = scenario_of(**pool(1), requests=requests, pairs=pairs(0.9))
    host, neighbour = ledger = simulate(scenario, make_policy("tacl", 0))
    assert (neighbour.start_s, neighbour.epochs, neighbour.guaranteed) == (30, 30, True)
    assert host.end_s == pytest.approx(30 + 2970 * 1.05)
    share = (1 - 1 / 1.05) / 0.1
    assert neighbour.end_s == pytest.approx(host.end_s + 3000 - (host.end_s - 30) * share * 0.9)
    assert measure(scenario, ledger).kwh == pytest.approx(3000 * 300 / 3.6e6)
    write_ledger(tmp_path / "legs.csv", ledger)
    assert (tmp_path / "legs.csv").read_text().partition("\n")[0].endswith("epochs,held_s,guaranteed,rank")


@pytest.mark.parametrize("policy", ["tacl", "fastest"])
@pytest.mark.parametrize("seed", range(4))
def test_every_request_is_served_whole_and_no_worker_is_overbooked(scenario_of, seed, policy):
    draw = Random(seed)
    rows = (
        f"r{n},{draw.choice(['light', 'heavy'])},{draw.randint(0, 9000)},{draw.randint(20, 200)},"
        f"{draw.randint(1, 20)},{draw.choice([2000, 50_000])},{draw.choice([1, 1, 1, 2, 4])}"
        for n in range(30)
    )
    scenario = scenario_of(**pool(4), requests=HEAD + "\n".join(rows), pairs=pairs(draw.choice([0.7, 0.95])))
    tallies = []

    def step(state, entry):
        tallies[:] = [model.tally for model in state.models.values()]
        return apply(state, entry)

    ledger = simulate(scenario, make_policy(policy, seed), step=step)
    assert ends_s(ledger).keys() == scenario.requests.keys()
    assert measure(scenario, ledger).kwh * 3.6e6 == pytest.approx(tallies[0].energy.total_j)
    for request in scenario.requests.values():
        own = [row for row in ledger if row.requests == request.id]
        assert sum(row.epochs for row in own) >= request.epochs
        if request.workers > 1:
            assert len({row.worker for row in own}) == request.workers == len(own)
            assert len({row.start_s for row in own}) == 1
    for worker in scenario.workers:
        edges = sorted(edge for row in ledger if row.worker == worker for edge in ((row.start_s, 1), (row.end_s, -1)))
        assert max(sum(change for _, change in edges[:n]) for n in range(len(edges))) <= 2
        solid = sorted((row.start_s, row.end_s) for row in ledger if row.worker == worker and not row.held_s)
        assert all(one[1] <= other[0] + 1e-6 or other[0] == other[1] for one, other in pairwise(solid))


@pytest.mark.parametrize(
    ("hooked", "bound_s", "start_s"), [(True, 9000, 1010), (False, 9000, 3000), (False, 500, 1010)]
)
def test_by_default_a_bound_takes_the_worker_of_a_model_with_none_unless_that_wastes_work(
    scenario_of, hooked, bound_s, start_s
):
    scenario = scenario_of(**pool(1), requests=HEAD + f"a,light,0,50,60,0,1\nb,heavy,1010,100,3,{bound_s},1")

    def step(state, entry):
        if isinstance(entry.event, Requested):
            state.models[""].movable = hooked
        return apply(state, unbounded(entry))

    ledger = simulate(scenario, make_policy("tacl", 0), hooked=hooked, step=step)
    assert [row.start_s for row in ledger if row.requests == "b"] == [start_s]
    assert len(ledger) == (3 if start_s == 1010 else 2)


def test_the_plan_does_not_hand_the_worker_straight_back(scenario_of):
    scenario, ends = scenario_of(**pool(1), requests=HEAD + "a,light,0,0.01,20,0,1\nb,heavy,0.055,0.01,6,100,1"), []

    def step(state, entry):
        if isinstance(entry.event, LegEnded):
            ends.append(entry.event.result)
        return apply(state, unbounded(entry))

    simulate(scenario, make_policy("tacl", 0), step=step)
    assert ends == ["interrupted", "finished", "finished"]


def test_a_gang_larger_than_the_pool_and_an_unknown_pair_are_refused_by_name(scenario_of):
    with pytest.raises(TaclError, match=r'"big" needs 4 workers, but .* has 2'):
        scenario_of(**pool(2), requests=HEAD + "big,light,0,1,1,100,4")
    with pytest.raises(TaclError, match='no "huge" on class "gpu"'):
        scenario_of(**pool(2), requests=HEAD + "a,light,0,1,1,100,1", pairs=pairs(1) + "\ngpu,light,huge,1")
