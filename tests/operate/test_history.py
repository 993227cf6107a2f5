"""History agrees with the machine's own counts, and with the simulator's independent ledger."""

import random
from collections import Counter
from dataclasses import replace
from math import inf

import pytest

from machine.test_any_history import any_event
from operate.told import Told
from tacl.bus.messages import decode, encode
from tacl.core import events
from tacl.core.domain import CARBON, TRIAL_PREFIX, Energy, Tariff, Trial
from tacl.core.instructions import Settle
from tacl.machine import State, apply
from tacl.planner import AnnealingPolicy
from tacl.views.explain import explain, records_of_update
from tacl.views.history.recorder import Recorder
from tacl.views.history.records import joined
from tacl.views.history.totals import J_PER_KWH, Rates, add_up, summed
from tacl.views.history.updates import updates_of
from tacl_ops.operate.history_text import explanation_text
from tacl_ops.simulator.engine import simulate
from tacl_ops.simulator.ledger import measure
from tacl_ops.simulator.reference import reference_day


@pytest.mark.parametrize("seed", range(15))
def test_any_log_gives_the_same_history_wherever_it_is_cut(seed):
    draw, past, settled, spent_j = random.Random(seed), [events.Ticked()], Counter(), 0.0
    whole, part, digests = Recorder(State()), Recorder(State()), []
    for number in range(600):
        past.append(event := any_event(draw, whole.state, past))
        tallies = [tally for model in whole.state.models.values() for tally in (model.tally, model.trials)]
        spent_j -= sum(tally.energy.total_j for tally in tallies)
        for recorder in (whole, part):
            if todo := apply(recorder.state, events.Entry(f"e{number}", number, event)):
                recorder.note(event, todo)
        spent_j += sum(tally.energy.total_j for tally in tallies)
        settled.update((each.outcome.request, each.outcome.status) for each in todo if isinstance(each, Settle))
        if draw.random() < 0.03 and not part.state.stopped:
            digests += [part.cut()] * draw.randint(1, 2)
            part = Recorder(decode(encode(part.state), State))
    told, pieced = whole.so_far(600), joined([*digests, part.so_far(600)])
    assert Counter((each.id, each.status) for each in told.requests if each.end_s is not None) == settled
    assert sum(leg.energy.total_j for leg in told.legs) == pytest.approx(spent_j)
    admitted_trials = [each for each in told.requests if each.id.startswith("t") and each.profile]
    assert not add_up([], admitted_trials, Rates(), (0, inf)), "a report counts no trial as a request"
    assert (told.requests, told.pool) == (pieced.requests, pieced.pool)
    facts = [{(leg.attempt, leg.result, leg.end_s, leg.energy) for leg in own.legs} for own in (told, pieced)]
    assert facts[0] == facts[1] and len(told.legs) == len(pieced.legs)
    for update in updates_of(told.legs, told.requests):
        explanation = explain(whole.state, *records_of_update(update.requests[0], told.legs, told.requests), 600, None)
        assert update.requests[0] in [each.id for each in explanation.requests]
        assert explanation.summary in explanation_text(explanation)


def test_energy_cost_and_bounds_equal_the_simulators_ledger():
    scenario = replace(reference_day(count=12), tariff=Tariff((0.0, 30_000.0, 60_000.0), (0.3, 0.1, 0.2), "EUR"))
    recorders = []

    def step(state, entry):
        recorders[:] = recorders or [Recorder(state)]
        recorders[0].note(entry.event, todo := apply(state, entry))
        return todo

    figures = measure(scenario, simulate(scenario, AnnealingPolicy(), step=step))
    past = recorders[0].cut()
    by_hour = add_up(past.legs, past.requests, Rates(currency="EUR"), range(0, 200_000, 3600))
    total = summed(by_hour.values())
    assert len(by_hour) > 20 and (total.bounds, total.bounds_met) == (12, 12 - figures.late)
    assert total.estimated_j / J_PER_KWH == pytest.approx(figures.kwh)
    assert total.cost.amount == pytest.approx(figures.energy_cost) and total.carbon.amount is None
    fastest = (scenario.profiles[each.profile, "rtx3090", None] for each in scenario.requests.values())
    fastest_j = sum(200 * row.epoch_s(50_000) * row.watts for row in fastest)
    assert total.saved_j == pytest.approx(fastest_j - total.estimated_j, rel=0.01)


def totals(told, rates=None):
    past = told.recorder.so_far(told.now_s)
    return summed(add_up(past.legs, past.requests, rates or Rates(currency="EUR"), (0, inf)).values())


def test_a_leg_is_priced_as_the_tariff_stood_while_it_ran():
    told = Told()
    told.feed(events.TariffChanged(Tariff(prices=(0.2,), unit="EUR")))
    told.request("r")
    leg = told.start("r")
    told.feed(events.TariffChanged(Tariff(prices=(0.6,), unit="EUR")), 30)
    told.feed(events.LegEnded(leg.attempt, "finished", 10, 40.0, Energy(J_PER_KWH)), 10)
    told.feed(events.TariffChanged(Tariff(prices=(9.0,), unit=CARBON)))
    assert totals(told).cost.amount == pytest.approx(0.3) and totals(told).carbon.amount is None


def test_a_trial_that_is_refused_is_no_request_in_a_report():
    d = Told()
    d.feed(events.Requested(f"{TRIAL_PREFIX}1", "unknown", trial=Trial("search")))
    d.feed(events.Configured({}), 10)
    [record] = d.recorder.so_far(d.now_s).requests
    assert record.status == "rejected" and not add_up([], [record], Rates(), (0, inf))


def test_what_is_not_known_is_not_zero():
    told = Told()
    told.request("r")
    told.start("r")
    told.feed(events.WorkerLeft("w1", "s", lost=True), 50)
    own = totals(told)
    assert (own.energy, own.cost.amount, own.saved_j, own.cut_short, own.busy_s) == (None, None, None, 1, 50)


@pytest.mark.parametrize("end", [events.Cancelled("r"), events.RolledBack("m"), events.WorkerLeft("w1", "s", True)])
def test_the_last_report_of_a_stopped_leg_counts_once(end):
    told = Told()
    told.request("r")
    leg = told.start("r")
    told.feed(events.EpochDone(leg.attempt, 1, 1.0, Energy(10.0)), 1)
    told.feed(end, 50)
    for _ in range(2):
        told.feed(events.LegEnded(leg.attempt, "interrupted", 1, 52.0, Energy(500.0)), 1)
    assert told.state.models["m"].tally.energy == totals(told).energy == Energy(500.0)
    assert not totals(told).cut_short and not told.state.stopped


def test_energy_with_no_price_is_left_out_and_said_to_be():
    told = Told()
    for name in "rs":
        told.request(name)
        told.run(told.start(name))
        told.feed(events.Concluded(name, "published", 1))
    own = totals(told, Rates(carbon=Tariff((0.0, 1012.0), (float("nan"), 0.5), CARBON)))
    assert own.cost.amount is None and own.coverage(own.carbon) == pytest.approx(0.5)
    assert own.carbon.amount == pytest.approx(0.5 * 120 / J_PER_KWH)


def test_a_failed_or_overdue_request_has_not_met_its_bound():
    told = Told(retries=0)
    for name in ("fails", "cancelled", "overdue"):
        told.request(name)
    told.fail(told.start("fails"))
    told.feed(events.Cancelled("cancelled"))
    assert (totals(told).bounds, totals(told).bounds_met) == (1, 0)
    told.feed(events.Ticked(), 101)
    assert (totals(told).requests, totals(told).bounds, totals(told).bounds_met) == (2, 2, 0)
