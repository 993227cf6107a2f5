"""On a fast class that takes 100 s and 30 kJ, and a slow one that takes 400 s and 12 kJ."""

import pytest

from operate.told import Told
from tacl.core import events
from tacl.core.domain import Hardware, Tariff
from tacl.views.forecasts import Forecast, ForecastLeg


def pool(within_s):
    told = Told(Hardware("fast", "cpu", 16.0), Hardware("slow", "cpu", 16.0), within_s=within_s)
    for name, epoch_s, watts in (("fast", 10.0, 300.0), ("slow", 40.0, 30.0)):
        told.feed(events.ProfileGiven("m", name, None, epoch_s / 200, epoch_s / 2, watts))
    told.request("r")
    return told


def condition(told, forecasts=None):
    return ", ".join(told.status(forecasts).models["m"].conditions)


@pytest.mark.parametrize(
    ("within_s", "on", "why"),
    [
        (1000, "slow", "least energy here, 60% less than on fast"),
        (250, "fast", "slow needs 60% less energy, but all of it there would end 2m30s past the bound"),
        (1000, "fast", "slow needs 60% less energy, but the plan"),
    ],
)
def test_why_there(within_s, on, why):
    told = pool(within_s)
    told.start("r", on)
    assert why in told.explain("r").legs[0].why


def test_a_busy_thrifty_class_is_the_reason():
    told = pool(1000)
    told.request("other", alone=True)
    told.start("other", "slow")
    told.start("r", "fast")
    assert told.explain("r").legs[0].why.endswith("every such worker was busy")


def test_a_looser_bound_is_weighed_against_the_best_split_within_the_present_one():
    [saving] = pool(250).explain("r").looser_bounds
    assert (saving.within_s, saving.share) == pytest.approx((440, 1 - 12 / 21)) and "slow" in saving.how
    assert pool(400).explain("r").looser_bounds == []


def test_a_looser_bound_would_reach_a_lower_tariff():
    told = pool(500)
    told.feed(events.TariffChanged(Tariff((0.0, told.now_s + 7200), (0.4, 0.1), "EUR")))
    [saving] = told.explain("r").looser_bounds
    assert (saving.what, saving.share, saving.within_s) == ("cost", pytest.approx(0.75), pytest.approx(7640))
    assert "the tariff is lower later. It starts in 2h" in told.explain("r", Forecast(8200, 8600, "slow")).summary


def test_a_looser_bound_would_merge_requests():
    told = pool(500)
    for name in "st":
        told.now_s += 600
        told.request(name)
    [saving] = told.explain("t").looser_bounds
    assert saving.share == pytest.approx(0.25) and "10m apart" in saving.how


def test_the_plan_goes_on_from_the_running_leg():
    told = pool(300)
    told.start("r", "fast", until=5)
    later = ForecastLeg("slow", None, 1050.0, 1280.0, 5)
    explained = told.explain("r", Forecast(1000.0, 1280.0, "fast", (later,)))
    assert explained.planned == [ForecastLeg("fast", None, 1000.0, 1050.0, 5), later]
    assert explained.summary == "Training on w1, 0 of 10 epochs. It should end in 4m40s, 20s before its bound."


def test_a_merged_request_is_told_with_its_update():
    told = pool(1000)
    told.request("s")
    told.run(told.start("r", "slow", merge=("s",)), epoch_s=60.0, watts=30.0)
    told.feed(events.Concluded("r", "published", 7))
    explained = told.explain("s")
    assert (explained.update, len(explained.requests)) == ("r", 2) and "as version 7" in explained.summary
    assert explained.legs[0].saved_j == pytest.approx(2 * 30_000 - 18_000)


def test_a_models_condition_follows_its_requests():
    told = pool(50)
    assert condition(told) == "updating"
    assert condition(told, {"r": Forecast(1000.0, 1100.0, "fast")}) == "at risk"
    told.feed(events.Drained("w1"))
    told.feed(events.Drained("w2"))
    assert condition(told) == "at risk" and "is drained" in told.explain("r").summary
    told.feed(events.Paused("m"))
    assert condition(told) == "at risk, paused"
    told.feed(events.Ticked(), 51)
    assert condition(told) == "late, paused"
    told.feed(events.Cancelled("r"))
    told.feed(events.Paused("m", paused=False))
    assert condition(told) == "no version"
