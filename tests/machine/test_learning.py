import pytest
from hypothesis import given
from hypothesis import strategies as st

from driver import CPU, Driver, legs, only
from tacl.core.domain import Energy, Hardware, ModelPolicy
from tacl.core.events import (
    Cancelled,
    Concluded,
    Configured,
    EpochDone,
    LegEnded,
    Pinned,
    ResizeProposed,
    StartProposed,
)
from tacl.core.instructions import Replan
from tacl.estimates import predictions
from tacl.estimates.profiles import LinearFit


def train(d, name, samples, epoch_s, on="cpu"):
    d.request(name, samples)
    d.run(d.start(name, on=on), epoch_s)
    d.feed(Concluded(name, "published", 1))


def modes(d, samples):
    d.request("probe", samples)
    return {mode.worker_class: mode for mode in predictions.modes(d.state, d.state.updates["probe"])}


def test_a_profile_separates_the_cost_per_sample_from_the_fixed_one():
    d = Driver()
    for samples in (100, 400, 200, 800, 300):
        train(d, str(samples), samples, 0.5 + 0.01 * samples)
    mode = modes(d, 2000)["cpu"]
    assert (mode.epoch_s, mode.startup_s, mode.watts) == pytest.approx((20.5, 2.0, 10.0), rel=0.01)


def test_a_profile_follows_change():
    d = Driver()
    for number in range(16):
        train(d, str(number), 100, 1.0 if number < 10 else 2.0)
    assert modes(d, 100)["cpu"].epoch_s == pytest.approx(2.0, rel=0.1)


def test_an_untried_class_looks_slower_but_thriftier_so_that_loose_bounds_try_it():
    d = Driver(CPU, Hardware("new", "cpu", 16.0), epochs=2)
    d.request("a")
    d.run(d.start("a", until=2))
    known, new = modes(d, 100).values()
    assert not new.tried and new.epoch_s > known.epoch_s and new.epoch_s * new.watts < known.epoch_s * known.watts


def test_the_first_epoch_tells_every_update_of_the_model_what_the_class_takes():
    d = Driver()
    d.request("a", alone=True), d.request("b", alone=True)
    todo = d.feed(EpochDone(d.start("a").attempt, 1, 3.0, Energy(400.0)), 4)
    [mode] = predictions.modes(d.state, d.state.updates["b"])
    assert Replan("b") in only(Replan, todo) and (mode.epoch_s, mode.startup_s, mode.watts) == pytest.approx(
        (3, 1, 100)
    )


def test_other_models_ratios_are_the_first_guess_for_an_untried_class():
    d = Driver(CPU, Hardware("fast", "cpu", 16.0))
    for name, on, epoch_s in (("x", "cpu", 6.0), ("x", "fast", 2.0), ("m", "cpu", 30.0)):
        d.request(name + on, profile=name, alone=True)
        d.run(d.start(name + on, on=on), epoch_s)
    guess = modes(d, 100)["fast"]
    assert not guess.tried and guess.epoch_s == pytest.approx(10.0) and guess.scatter > 0


def test_a_model_that_has_become_slower_is_expected_to_be_so_on_every_class():
    d = Driver(CPU, Hardware("fast", "cpu", 16.0))
    d.request("a")
    d.run(d.start("a", until=5), 6.0), d.run(d.start("a", on="fast"), 2.0)
    d.feed(Concluded("a", "published", 1))
    for number in range(12):
        train(d, str(number), 100, 12.0)
    assert modes(d, 100)["fast"].epoch_s == pytest.approx(4.0, rel=0.02)


def test_a_ratio_that_one_odd_run_taught_wrongly_is_mended_by_later_ones():
    d = Driver(CPU, Hardware("fast", "cpu", 16.0))
    train(d, "odd", 100, 18.0)
    for number in range(20):
        train(d, f"fast{number}", 100, 2.0, on="fast"), train(d, f"slow{number}", 100, 6.0)
    assert [mode.epoch_s for mode in modes(d, 100).values()] == pytest.approx([6.0, 2.0], rel=0.02)


def test_what_one_class_shows_of_the_cost_per_sample_holds_on_a_new_one():
    d = Driver(CPU, Hardware("fast", "cpu", 16.0))
    for samples in (100, 4000, 900):
        train(d, str(samples), samples, 0.01 * samples)
    train(d, "new", 4000, 10.0, on="fast")
    assert modes(d, 100)["fast"].epoch_s == pytest.approx(0.25, rel=0.05)


def test_each_power_limit_of_a_leg_is_taught_its_own_watts():
    d = Driver(Hardware("gpu", "gpu", 16.0, (150.0,)), device="gpu", epochs=100, within_s=None)
    d.request("a")
    [leg] = legs(d.feed(StartProposed("a", ("w1",), None, 100)) + d.feed(Pinned("a")))
    joules = 0.0
    for epoch in range(1, 101):
        joules += 300.0 if epoch <= 90 else 150.0
        d.feed(EpochDone(leg.attempt, epoch, 1.0, Energy(joules), None if epoch <= 90 else 150.0), 1)
        if epoch == 89:
            d.feed(ResizeProposed("a", 100, 150.0))
    d.feed(LegEnded(leg.attempt, "finished", 100, 100.0, Energy(joules)))
    watts = {each.power_limit_w: each.watts for each in d.state.profiles["m"]["gpu"]}
    assert watts == pytest.approx({None: 300.0, 150.0: 150.0})


def test_a_trainer_without_the_hook_is_timed_whole_and_never_split():
    d = Driver()
    d.request("a")
    d.feed(LegEnded(d.start("a").attempt, "finished", 0, 30.0, Energy(0.0, 60.0)))
    d.feed(Concluded("a", "published", 1))
    assert modes(d, 100)["cpu"].epoch_s == pytest.approx(3.0)
    assert d.start("probe", until=4).until_epoch == 10


@given(st.lists(st.tuples(st.floats(0, 1e12), st.floats(0, 1e6)), min_size=1, max_size=20))
def test_no_history_gives_a_negative_prediction(points):
    line = LinearFit()
    for samples, value in points:
        line.learn(samples, value, fixed_share=0.2)
    assert line.per_sample >= 0 and line.fixed >= 0


def test_adding_the_hook_starts_the_profile_afresh_and_open_updates_keep_the_old():
    d = Driver(epochs=None)
    d.request("whole")
    d.feed(LegEnded(d.start("whole").attempt, "finished", 0, 600.0, Energy(1.0)), 600)
    d.request("open", alone=True)
    d.feed(Configured({"m": ModelPolicy(epochs=50)}))
    d.request("hooked", alone=True)
    assert predictions.is_unknown(d.state, d.state.updates["hooked"])
    assert predictions.modes(d.state, d.state.updates["open"])[0].epoch_s == pytest.approx(600)


def test_the_timers_of_ended_requests_do_not_pile_up():
    d = Driver(within_s=1e9)
    d.request("open", alone=True)
    for number in range(3000):
        d.request(str(number), alone=True)
        d.feed(Cancelled(str(number)))
    assert len(d.state.timers) < 1010 and "open" in [subject for *_, subject in d.state.timers]
