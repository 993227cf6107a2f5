"""Budgets and scores in tacl.toml, and what is made of them."""

from datetime import datetime

import pytest

from tacl.config import load
from tacl.config.budget import Budget
from tacl.errors import TaclError
from tacl.store import Store
from tacl.store.records import Version
from tacl.views.gains import buys_nothing, gains_of
from tacl.views.worth import BudgetView
from tacl_daemon.watcher.worth.budgets import _tariff

DATA = 'data = "d"\ntrain_on = "new"\n'


def loaded(folder, text):
    (folder / "tacl.toml").write_text(text)
    return load(folder / "tacl.toml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('models.m.trigger = "auto"', "needs a budget"),
        ('budget.teams.a.money = 3\nmodels.m = { trigger = "auto", team = "b" }', "needs a budget"),
        ("budget.energy = 50", '"50 kWh"'),
        ('budget = { energy = "1 kWh", money = 3 }', "give one of"),
        ('budget = { money = 3, per = "fortnight" }', "a duration such as"),
        ('budget.teams.a.per = "week"', "one of"),
        ("models.m.trigger.importance = 2", "auto = true"),
        (f"budget.money = 3\n[models.m]\n{DATA}trigger = {{ auto = true, go_back = true }}", "trains afresh"),
        ('models.m.score.better = "lower"', "give either"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(TaclError, match=cause):
        loaded(tmp_path, text)


def test_a_team_has_its_own_budget_and_a_gate_lends_its_command(tmp_path):
    budgets = 'budget = { energy = "50 kWh", teams.growth = { carbon = "500 g", per = "Week" } }\n'
    config = loaded(tmp_path, f'{budgets}[models.m]\n{DATA}Trigger = "Auto"\ngate.command = "score"')
    assert [config.budget.of(config.budget.owner(team)).limit for team in (None, "ads", "growth")] == [
        1.8e8,
        1.8e8,
        0.5,
    ]
    assert config.model("m").scoring.command == "score"


@pytest.mark.parametrize(
    ("per", "start", "end"),
    [("day", "2024-12-31", "2025-01-01"), ("week", "2024-12-30", "2025-01-06"), ("month", "2024-12-01", "2025-01-01")],
)
def test_periods_follow_the_calendar(per, start, end):
    now_s, *edges_s = (
        datetime.fromisoformat(f"{at}Z").timestamp() for at in ("2024-12-31T13", f"{start}T00", f"{end}T00")
    )
    assert Budget(money=1, per=per).period_s(now_s) == tuple(edges_s)


def test_money_and_carbon_need_their_prices(tmp_path):
    config = loaded(tmp_path, 'tariff = { price = 300, unit = "g/kWh" }\nreport.cost = { price = 20, unit = "p/kWh" }')
    assert _tariff(config, Budget(money=1), 0.0).prices == (0.2,)
    assert _tariff(config, Budget(carbon=1.0), 0.0).prices == (0.3,)
    with pytest.raises(TaclError, match=r"needs a \[tariff\] in money"):
        _tariff(loaded(tmp_path, ""), Budget(money=1), 0.0)


def test_fixed_triggers_that_will_exceed_the_budget_raise_an_alert():
    assert not BudgetView("", "EUR", 300, 0, 100, 0, 100, 1.0).alert
    assert (
        'more than the budget of team "ads" of 300.00 EUR' in BudgetView("ads", "EUR", 300, 0, 200, 0, 200, 1.0).alert
    )


def test_a_gate_shows_updates_that_buy_nothing_under_any_trigger(tmp_path):
    config = loaded(tmp_path, 'models.m.gate.command = "score"')
    store, last = Store(config.store).model("m"), None
    for number, scores in enumerate([(0.9, None), (0.9, 0.9), (0.901, 0.9), (0.9, 0.901)], 1):
        last = store.commit(last, Version(update=str(number), parent=None, version=number, folder="f", scores=scores))
    gains = [gain for _, gain in gains_of(store, config.model("m"), 0.0, last.at_s + 1)]
    assert len(gains) == 3 and buys_nothing(gains) and not buys_nothing([0.05] * 3)
