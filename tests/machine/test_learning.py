import pytest
from hypothesis import given
from hypothesis import strategies as st

from driver import CPU, Driver
from tacl.core.domain import Energy, Hardware, ModelPolicy
from tacl.core.events import Cancelled, Concluded, Configured, LegEnded
from tacl.estimates import outlook
from tacl.estimates.profiles import Line


def train(d, name, samples, epoch_s, on="cpu"):
    d.request(name, samples)
    d.run(d.start(name, on=on), epoch_s)
    d.feed(Concluded(name, "published", 1))


def modes(d, samples):
    d.request("probe", samples)
    return {mode.worker_class: mode for mode in outlook.modes(d.state, d.state.updates["probe"])}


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
    d = Driver(CPU, Hardware("new", "cpu", 16.0))
    train(d, "a", 100, 1.0)
    known, new = modes(d, 100).values()
    assert not new.tried and new.epoch_s > known.epoch_s and new.epoch_s * new.watts < known.epoch_s * known.watts


def test_a_trainer_without_the_hook_is_timed_whole_and_never_split():
    d = Driver()
    d.request("a")
    d.feed(LegEnded(d.start("a").attempt, "finished", 0, 30.0, Energy(0.0, 60.0)))
    d.feed(Concluded("a", "published", 1))
    assert modes(d, 100)["cpu"].epoch_s == pytest.approx(3.0)
    assert d.start("probe", until=4).until_epoch == 10


@given(st.lists(st.tuples(st.floats(0, 1e12), st.floats(0, 1e6)), min_size=1, max_size=20))
def test_no_history_gives_a_negative_prediction(points):
    line = Line()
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
    assert outlook.is_unknown(d.state, d.state.updates["hooked"])
    assert outlook.modes(d.state, d.state.updates["open"])[0].epoch_s == pytest.approx(600)


def test_the_timers_of_ended_requests_do_not_pile_up():
    d = Driver(within_s=1e9)
    d.request("open", alone=True)
    for number in range(3000):
        d.request(str(number), alone=True)
        d.feed(Cancelled(str(number)))
    assert len(d.state.timers) < 1010 and "open" in [subject for *_, subject in d.state.timers]
