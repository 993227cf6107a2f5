"""Trials in the scheduler's machine and in the store."""

import pytest
from msgspec import to_builtins

from driver import CPU, Driver, only
from learning import Project, table
from tacl.domain import Energy, Hardware, Trial, TrialRun
from tacl.events import LegEnded, Pinned, Requested, StartProposed, WorkerLeft
from tacl.instructions import Discard, Notice, Pin, Publish, Settle
from tacl.views import survey


def trial(driver, name="t", hardware=None):
    return driver.feed(Requested(name, "m", 7, params={"lr": 1}, trial=Trial("s", hardware)))


def own(driver):
    """All that the model knows and shows of itself."""
    state = driver.state
    view = survey(state, driver.now_s, {}, {}).models["m"]
    known = [to_builtins(each) for each in (state.models["m"], view)]
    return [each | {"trials": 0, "open_trials": 0} for each in known], to_builtins([state.profiles, state.scatter])


@pytest.mark.parametrize("result", ["finished", "failed", "out_of_memory"])
def test_a_trial_ends_once_and_leaves_its_model_as_it_was(result):
    driver = Driver()
    driver.request("r")
    before = own(driver)
    trial(driver)
    leg = driver.start("t")
    assert own(driver) == before and driver.state.updates["t"].due_s == float("inf") and leg.params == {"lr": 1}
    todo = driver.feed(LegEnded(leg.attempt, result, 10, 5.0, Energy(3, 4), metrics={"loss": 0.5}, error="no"))
    [settled] = only(Settle, todo)
    assert settled.outcome.status == ("finished" if result == "finished" else "failed")
    assert settled.outcome.metrics == ({"loss": 0.5} if result == "finished" else {})
    assert settled.outcome.trial.energy == driver.state.models["m"].trials.energy == Energy(3, 4)
    assert only(Discard, todo) and not only(Publish | Notice, todo)
    assert own(driver) == before


def test_energy_that_an_interruption_lost_is_told_apart():
    driver = Driver(CPU, CPU)
    trial(driver)
    driver.feed(LegEnded(driver.start("t").attempt, "interrupted", 0, 1.0, Energy(5)))
    driver.feed(WorkerLeft(driver.start("t").workers[0], "s", lost=True))
    driver.run(driver.start("t", until=4))
    [settled] = only(Settle, driver.run(driver.start("t")))
    assert settled.outcome.trial == TrialRun("cpu", Energy(5 + 60 + 80), lost_j=5)


def test_a_trial_keeps_to_the_hardware_of_its_search():
    driver = Driver(CPU, Hardware("other", "cpu", 16.0))
    trial(driver, hardware="other")
    assert not only(Pin, driver.feed(StartProposed("t", "cpu", None, 10)))
    assert only(Pin, driver.feed(StartProposed("t", "other", None, 10))) == [Pin("t", "m", (), True, "s")]


def run_trial(project, name, search="s"):
    """The rows that it was given, and those of its base."""
    assert isinstance(project.releases.pin(Pin(name, "m", (), True, search)), Pinned)
    given = project.train(name)
    with project.store.files.open(f"{project.store.output_key(name, 'attempt')}/rows") as file:
        rows = file.read().decode().split()
    project.releases.discard(Discard(name, "m"))
    return given, rows[: -len(given)]


@pytest.mark.parametrize(("train_on", "seen"), [("new", (["b"], ["a"])), ("all", (["a", "b"], ["a", "a", "b"]))])
def test_all_trials_see_the_same_while_the_model_moves_on(tmp_path, train_on, seen):
    project = Project(tmp_path, settings="keep = 1\nsettle = 0", train_on=train_on)
    project.write("rows.csv", table("a"))
    project.run()
    project.append("rows.csv", "b")
    project.run()
    assert run_trial(project, "first") == seen
    for row in "cde":
        project.append("rows.csv", row)
        assert project.run()[1][-1] == row
    project.restart()
    project.releases.tend("m", set())
    assert not project.store.files.exists(project.store.version(2).folder)
    assert run_trial(project, "second") == seen != run_trial(project, "third", search="another")
    assert project.store.live().version == 5


def test_data_that_only_trials_have_seen_is_still_new(tmp_path):
    project = Project(tmp_path, settings="settle = 0")
    assert project.releases.pin(Pin("early", "m", (), True, "s")).status == "failed"
    project.write("rows.csv", table("a"))
    assert run_trial(project, "first") == (["a"], [])
    assert project.store.live() is None and project.run()[1] == ["a"]
