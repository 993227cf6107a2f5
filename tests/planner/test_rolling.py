"""The planner with the real state machine: in the simulator, and fed by hand with what only happens live."""

import json
from dataclasses import replace
from functools import partial
from random import Random

import pytest
from msgspec import structs
from typer.testing import CliRunner

from driver import Driver
from tacl.core.domain import NEVER, Hardware, Tariff
from tacl.core.events import Concluded, Pinned, ProfileGiven, StartProposed, WorkerLeft
from tacl.planner import AnnealingPolicy, Planner, horizon, observe
from tacl.planner.kernels.jit import interpreted
from tacl_ops import cli
from tacl_ops.simulator.engine import simulate
from tacl_ops.simulator.folder import write_scenario
from tacl_ops.simulator.ledger import measure
from tacl_ops.simulator.offline import plan_once
from tacl_ops.simulator.policies import make_policy
from tacl_ops.simulator.reference import reference_day

SMALL, BIG = Hardware("small", "cpu", 16.0), Hardware("big", "cpu", 16.0)


def small_day(seed=0, count=16, **changes):
    """A tenth of the reference cluster's epochs, on two workers of each class. `changes` are functions of a request."""
    day = reference_day("mid", count, seed)
    requests = {}
    for name, row in day.requests.items():
        row = structs.replace(row, epochs=20, arrival_s=row.arrival_s / 20, bound_s=row.bound_s / 8)
        requests[name] = structs.replace(row, **{field: change(row) for field, change in changes.items()})
    classes = {name: structs.replace(row, count=2) for name, row in day.classes.items()}
    return replace(day, classes=classes, requests=requests)


def test_legs_save_energy_and_miss_nothing():
    day = reference_day("mid", 30)
    own, whole = (measure(day, simulate(day, make_policy(name, 0))) for name in ("tacl", "whole"))
    assert own.late == 0 and own.kwh < 0.9 * whole.kwh and whole.legs_per_update == 1


@pytest.mark.parametrize("seed", range(6))
def test_a_later_request_changes_nothing_before_it(seed):
    rng = Random(seed)
    day = small_day(seed, model=lambda row: row.profile * (seed % 2), slowdown=lambda row: rng.uniform(0.8, 1.2))
    day = replace(day, tariff=Tariff((0.0, 2000.0, 4000.0), (1.0, -0.1, 0.5)) if seed > 3 else day.tariff)
    later = day.requests["r12"]
    other = replace(day, requests=day.requests | {"r12": structs.replace(later, samples=900.0, bound_s=50.0)})
    first, again, second = (simulate(each, AnnealingPolicy(seed)) for each in (day, day, other))

    def before(ledger):
        began = sorted((row.start_s, row.requests, row.worker) for row in ledger if row.start_s < later.arrival_s)
        return began, [row for row in ledger if row.end_s < later.arrival_s]

    assert first == again != second
    assert before(first) == before(second)


def test_a_hundredth_of_every_time_gives_the_same_quality():
    day = small_day(samples=lambda row: 10 * row.samples, bound_s=lambda row: 10 * row.bound_s)
    quick = small_day(
        samples=lambda row: row.samples / 10,
        bound_s=lambda row: row.bound_s / 10,
        arrival_s=lambda row: row.arrival_s / 100,
    )
    quick = replace(quick, settings=structs.replace(day.settings, handover_s=0.3))
    slow, fast = (measure(each, simulate(each, AnnealingPolicy(0))) for each in (day, quick))
    assert 100 * fast.kwh == pytest.approx(slow.kwh, rel=0.02) and fast.late == slow.late


def test_a_steady_stream_is_worth_waiting_for():
    day = small_day(count=24, model=lambda row: "m", profile=lambda row: "vgg16", bound_s=lambda row: 6000.0)
    profiles = {
        key: structs.replace(row, seconds_per_sample=row.seconds_per_sample / 100, seconds_per_epoch=5.0)
        for key, row in day.profiles.items()
    }
    day = replace(day, profiles=profiles)
    figures = measure(day, simulate(day, AnnealingPolicy(0)))
    assert figures.updates <= 3 and figures.late == 0


def test_a_hopeless_request_is_served_while_urgent_ones_keep_coming():
    day = small_day()
    row = structs.replace(day.requests["r1"], profile="vgg16", epochs=1, arrival_s=0.0)
    takes_s = day.profiles["vgg16", "rtx3090", None].epoch_s(row.samples)
    requests = {"hopeless": structs.replace(row, id="hopeless", bound_s=1.0, weight=100.0)}
    for n in range(400):
        requests[f"r{n}"] = structs.replace(row, id=f"r{n}", arrival_s=n * takes_s, bound_s=takes_s, weight=200.0)
    day = replace(day, classes={"rtx3090": structs.replace(day.classes["rtx3090"], count=1)}, requests=requests)
    day = replace(day, profiles={key: each for key, each in day.profiles.items() if key[1] == "rtx3090"})
    [served] = [leg for leg in simulate(day, AnnealingPolicy(0)) if leg.requests == "hopeless"]
    assert 0 < served.start_s < 390 * takes_s


@pytest.mark.parametrize("whole", [True, False])
def test_planning_once_gives_a_ledger_that_serves_everything(whole):
    day = small_day(model=lambda row: row.profile * (row.profile == "vgg16"), slowdown=lambda row: 1.1)
    ledger = plan_once(day, 0.05, whole=whole)
    assert sorted({name for row in ledger for name in row.requests.split("+")}) == sorted(day.requests)
    for row in ledger:
        assert row.start_s >= max(day.requests[name].arrival_s for name in row.requests.split("+"))
        beside = [o for o in ledger if o.worker == row.worker or o.requests == row.requests]
        assert [o for o in beside if o.start_s <= row.start_s < o.end_s] == [row]


def test_the_plan_command_writes_its_files_and_refuses_a_bad_budget(tmp_path):
    write_scenario(small_day(), tmp_path / "day")
    command = ["plan", str(tmp_path / "day"), "--out", str(tmp_path / "out"), "--whole", "--budget"]
    assert CliRunner().invoke(cli.build(), [*command, "0"]).exit_code == 0
    assert json.loads((tmp_path / "out/summary.json").read_text())["policies"]["plan"]["legs_per_update"] == 1
    assert "--budget is nan" in str(CliRunner().invoke(cli.build(), [*command, "nan"]).exception)


class Live(Driver):
    """A pool at Unix time. With `epoch_s`, profiles are known: "big" is four times as fast, on twice the energy."""

    def __init__(self, *hardware, epoch_s=None, **policy):
        super().__init__(*hardware, **policy)
        self.now_s, self.planner = 1.8e9, Planner()
        for name, speed, watts in (("small", 1, 40.0), ("big", 4, 320.0)) if epoch_s else ():
            self.feed(ProfileGiven("m", name, None, 0.0, epoch_s / speed, watts))

    def plan(self, *changed):
        self.planner.absorb(observe(self.state, set(changed) or None))
        self.planner.improve()
        return self.planner.proposals(self.now_s)


@pytest.mark.parametrize("within_s", [3600.0, None])
def test_a_short_script_starts_at_once_on_the_thrifty_class_however_often_it_comes(within_s):
    live = Live(SMALL, BIG, epoch_s=2.0, epochs=1, within_s=within_s)
    for name in "abcdef":
        live.request(name)
        assert live.plan() == [
            StartProposed(name, ("w1",), None, 1, kind="guaranteed" if within_s else "opportunistic")
        ]
        live.run(live.start(name, "small", 1), 2.0)
        live.feed(Concluded(name, "published", 1))
    assert live.plan() == [] and live.planner.wake_s == NEVER and not live.planner.improve()


def test_an_unknown_model_starts_at_once_and_is_proposed_once():
    live = Live(SMALL, BIG, within_s=86_400.0)
    live.request("a")
    [start] = live.plan()
    assert start.until_epoch == 10 and live.planner.proposals(live.now_s + 1) == []
    # It was refused or lost, so the update is reported as still waiting.
    live.now_s += 2
    assert [proposal.update for proposal in live.plan("a")] == ["a"]


def test_a_refused_merge_is_planned_afresh():
    live = Live(SMALL, epoch_s=2.0)
    live.request("a"), live.request("b")
    assert live.plan()[0].merge == ("b",)
    requests = live.state.updates["b"].requests
    requests[0] = structs.replace(requests[0], params={"other": "recipe"})
    live.planner.absorb(observe(live.state, {"a"}))
    assert live.plan("b")[0].merge == ()


def test_a_request_stops_waiting_for_a_worker_that_overruns():
    live = Live(SMALL, BIG, epoch_s=1000.0, epochs=None, within_s=5000.0)
    live.request("a", alone=True)
    [start] = live.plan()
    live.feed(start), live.feed(Pinned("a"))
    live.request("b", alone=True)
    proposals, began_s = live.plan(), live.now_s
    assert live.planner.forecast("b") == (began_s + 1000, began_s + 2000, "small")
    while not proposals:
        live.now_s = live.planner.wake_s
        live.planner.improve()
        proposals = live.planner.proposals(live.now_s)
    assert proposals == [StartProposed("b", ("w2",), None, 1)] and live.now_s + 250 <= began_s + 5000


def test_a_lost_workers_update_moves_and_one_with_no_worker_waits_quietly():
    live = Live(SMALL, BIG, epoch_s=1.0)
    live.request("a")
    live.feed(*live.plan())
    live.feed(WorkerLeft("w1", "s", lost=True))
    assert live.plan() == [StartProposed("a", ("w2",), None, 10)]
    live.feed(WorkerLeft("w2", "s"))
    assert live.plan() == [] and live.planner.wake_s == NEVER and live.planner.forecast("a") is None


@pytest.mark.parametrize("seed", range(12))
def test_a_backlog_beyond_the_horizon_is_all_served(seed, monkeypatch):
    for name, value in {"WAITING": 2, "WAITING_PER_WORKER": 0, "LANE_LENGTH": 3}.items():
        monkeypatch.setattr(horizon, name, value)
    rng = Random(seed)
    day = small_day(
        seed,
        count=40,
        model=lambda row: rng.choice(["", row.profile]),
        arrival_s=lambda row: row.arrival_s // 1500,
        samples=lambda row: rng.choice([1.0, row.samples]),
    )
    ledger = simulate(day, AnnealingPolicy(seed))
    assert sorted(name for names in {row.requests for row in ledger} for name in names.split("+")) == sorted(
        day.requests
    )
    assert max(row.requests.count("+") for row in ledger) < 3


def test_a_backlog_holds_up_neither_an_urgent_request_nor_another_class():
    live = Live(SMALL, BIG, within_s=3600.0, epochs=1)
    small, big = (("small", None),), (("big", None),)
    for profile, hardware in (("m", "small"), ("other", "big")):
        live.feed(ProfileGiven(profile, hardware, None, 0.0, 0.01, 40.0))
    for number in range(500):
        live.request(f"u{number}", alone=True, only_on=small)
    live.planner.absorb(observe(live.state, None))
    assert len(live.planner.legs()) == 2
    live.request("urgent", alone=True, within_s=0.01, only_on=small)
    live.request("elsewhere", alone=True, profile="other", within_s=9000.0, only_on=big)
    live.planner.absorb(observe(live.state, {"urgent", "elsewhere"}))
    live.planner.improve()
    assert {start.update for start in live.planner.proposals(live.now_s)} == {"urgent", "elsewhere"}


class InsertionOnly(AnnealingPolicy):
    """The scheduler's planner while it is being compiled."""

    def __init__(self):
        super().__init__()
        self.planner.improve = partial(self.planner.improve, moves=0)


def test_the_interpreted_kernels_make_the_same_plans():
    day = small_day(model=lambda row: row.profile)
    day = replace(day, tariff=Tariff((0.0, 2000.0, 4000.0), (1.0, -0.1, 0.5)))
    compiled = simulate(day, InsertionOnly())
    with interpreted():
        assert simulate(day, InsertionOnly()) == compiled
