"""Teams: limits on workers, and weights that only the operator sets."""

import random

import pytest

from driver import CPU, Driver, Planned
from tacl.config import load
from tacl.core.domain import Energy, ModelPolicy, Penalty, Tariff, TeamPolicy
from tacl.core.events import (
    Concluded,
    Configured,
    LegEnded,
    ProfileGiven,
    Requested,
    StartProposed,
    TariffChanged,
    Ticked,
)
from tacl.errors import TaclError
from tacl.views.scheduler import update_view

RUN_S = 100.0


def configured(driver, limit, count=6, **policy):
    """Models a0, a1, ... of the team, and b0, b1, ... of none."""
    models = {
        f"{letter}{number}": ModelPolicy(team=team, **({"within_s": 1000.0} | policy))
        for letter, team in (("a", TeamPolicy("growth", limit)), ("b", None))
        for number in range(count)
    }
    driver.feed(Configured(models))
    for name in models:
        driver.feed(ProfileGiven(name, CPU.name, None, 0.0, RUN_S, 300.0))
    return driver


def running(driver):
    return sorted(update.model for update in driver.state.updates.values() if update.attempt)


def finish(driver, update):
    driver.feed(LegEnded(update.attempt.leg.attempt, "finished", 1, RUN_S, Energy(300 * RUN_S)))
    driver.feed(Concluded(update.id, "published", 1))


def run_all(driver, limit):
    """Each leg takes RUN_S. Returns how many bounds were missed."""
    while driver.state.updates:
        assert sum(name.startswith("a") for name in running(driver)) <= limit and driver.now_s < 100_000
        driver.feed(Ticked(), 10.0)
        for update in list(driver.state.updates.values()):
            if update.attempt and driver.now_s >= update.attempt.started_s + RUN_S:
                finish(driver, update)
    assert not any(driver.state.team_workers.values()) and not driver.state.refusals
    return sum(model.tally.missed for model in driver.state.models.values())


def test_the_machine_refuses_a_start_over_the_limit_and_says_why_the_update_waits():
    driver = configured(Driver(CPU, CPU), 1)
    for name in ("a0", "a1"):
        driver.feed(Requested(name, name, 1))
    driver.start("a0", until=1)
    driver.feed(StartProposed("a1", ("w2",), None, 1))
    assert running(driver) == ["a0"] and driver.state.refusals == {"team at its limit": 1}
    view = update_view(driver.state, driver.state.updates["a1"], driver.now_s, None)
    assert view.why == 'team "growth" may use 1 worker at once, and uses 1'
    [refusal] = driver.feed(Requested("gang", "a2", 1, workers=2))
    assert refusal.outcome.reason == 'it needs 2 workers, and team "growth" may use 1'


def test_a_team_at_its_limit_leaves_the_other_workers_to_others_and_goes_by_urgency():
    driver = configured(Planned(*[CPU] * 4), 2)
    for name, within_s in [("a0", 900), ("a1", 900), ("a2", 900), ("a3", 400), ("b0", 900), ("b1", 900)]:
        driver.feed(Requested(name, name, 1, within_s=within_s))
    assert running(driver) == ["a0", "a1", "b0", "b1"]
    finish(driver, driver.state.updates["a0"])
    assert running(driver) == ["a1", "a3", "b0", "b1"]
    finish(driver, driver.state.updates["b0"])
    assert running(driver) == ["a1", "a3", "b1"]
    assert running(configured(driver, 3)) == ["a1", "a2", "a3", "b1"]


def test_an_update_waits_for_a_lower_price_only_as_long_as_its_teams_queue_can():
    driver = configured(Planned(*[CPU] * 6), 1)
    driver.feed(TariffChanged(Tariff((0.0, driver.now_s + 800), (1.0, 0.1))))
    for number in range(6):
        driver.feed(Requested(f"a{number}", f"a{number}", 1))
        assert number or not running(driver)
    assert run_all(driver, 1) == 0


@pytest.mark.parametrize("seed", range(5))
def test_any_requests_all_end_within_the_limit(seed):
    draw = random.Random(seed)
    limit = draw.randint(1, 3)
    driver = configured(Planned(*[CPU] * draw.randint(2, 4)), limit, count=4)
    for number in range(12):
        model, within_s = draw.choice(list(driver.state.models)), draw.choice([150.0, 600.0, 5000.0])
        driver.feed(Requested(f"r{number}", model, 1, within_s=within_s, alone=draw.random() < 0.2), draw.random() * 5)
    run_all(driver, limit)


def loaded(folder, main, team_file=""):
    (folder / "growth.toml").write_text(team_file)
    (folder / "tacl.toml").write_text(main)
    return load(folder / "tacl.toml")


OPERATOR = '[teams.growth]\nweight = 2\nworkers = 2\ninclude = ["growth.toml"]\n[teams.fraud]\nweight = 5\n'


def test_neither_a_model_nor_a_request_outweighs_its_team(tmp_path):
    config = loaded(
        tmp_path, OPERATOR + '[models.f]\nteam = "fraud"', "[models.big]\nweight = 1e9\n[models.half]\nweight = 5e8"
    )
    driver = Driver()
    driver.feed(config.event())
    for name in config.models:
        driver.feed(Requested(name, name, 1))
    driver.feed(Requested("greedy", "half", 1, weight=1e15, penalty=Penalty("indicator")))
    requests = {name: update.requests[0] for name, update in driver.state.updates.items()}
    assert {name: each.weight for name, each in requests.items()} == {"f": 5, "big": 2, "half": 1, "greedy": 2}
    assert requests["greedy"].penalty == Penalty()


@pytest.mark.parametrize(
    ("main", "team_file", "said"),
    [
        (OPERATOR, '[models.m]\nteam = "fraud"', 'models.m.team: tacl.toml gives this file to team "growth"'),
        (OPERATOR, "[models.m]\nteam = false", 'gives this file to team "growth"'),
        (OPERATOR, '[defaults]\npenalty = "indicator"\n[models.m]', "only tacl.toml may set it"),
        (OPERATOR, "[models.m]\nworkers = 3", 'it needs 3 workers, and team "growth" may use 2'),
        (OPERATOR, "[teams.growth]\nweight = 9", 'unknown key "teams"'),
        ('include = ["growth.toml"]\n[teams.a]', "[models.m]", "a model in an included file needs one of: a"),
        ('include = ["growth.toml"]\n[teams.a]', '[models.m]\nteam = "b"', "has no [teams.b]; it has: a"),
    ],
)
def test_a_teams_file_cannot_escape_the_operators_settings(tmp_path, main, team_file, said):
    config = loaded(tmp_path, main, team_file)
    assert not config.models and said in config.mistakes[0]


def test_a_file_belongs_to_one_team(tmp_path):
    with pytest.raises(TaclError, match='already belongs to team "growth"'):
        loaded(tmp_path, OPERATOR + 'include = ["g*.toml"]')
