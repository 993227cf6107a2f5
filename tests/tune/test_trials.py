"""Trials in the scheduler and in the store."""

import pytest
from msgspec import to_builtins

from driver import CPU, Planned, legs, only, stops
from learning import Project, table
from tacl.core.domain import Energy, Hardware, Trial, TrialRun
from tacl.core.events import Checkpointed, EpochDone, LegEnded, Pinned, ProfileGiven, Requested, Ticked
from tacl.core.instructions import Discard, Notice, Pin, Publish, Settle
from tacl.machine.updates import MOST_TRIAL_PREEMPTIONS
from tacl.views.scheduler import scheduler_view


def trial(driver, name="t", hardware=None, search="s"):
    return driver.feed(Requested(name, "m", 7, params={"lr": 1}, trial=Trial(search, hardware)))


def own(driver):
    """All that the model knows and shows of itself."""
    state = driver.state
    view = scheduler_view(state, driver.now_s, {}, {}).models["m"]
    known = [to_builtins(each) for each in (state.models["m"], view)]
    return [each | {"trials": 0, "open_trials": 0} for each in known], to_builtins([state.profiles, state.accuracy])


@pytest.mark.parametrize("result", ["finished", "failed", "out_of_memory"])
def test_a_trial_ends_once_and_leaves_its_model_as_it_was(result):
    driver = Planned(CPU, CPU)
    driver.request("r")
    before = own(driver)
    trial(driver)
    leg = driver.leg("t")
    assert own(driver) == before and driver.state.updates["t"].due_s == float("inf") and leg.params == {"lr": 1}
    todo = driver.feed(LegEnded(leg.attempt, result, 10, 5.0, Energy(3, 4), metrics={"loss": 0.5}, error="no"))
    [settled] = only(Settle, todo)
    assert settled.outcome.status == ("finished" if result == "finished" else "failed")
    assert settled.outcome.metrics == ({"loss": 0.5} if result == "finished" else {})
    assert settled.outcome.trial.energy == driver.state.models["m"].trials.energy == Energy(3, 4)
    assert only(Discard, todo) and not only(Publish | Notice, todo)
    assert own(driver) == before


def test_a_trial_gives_way_at_once_and_goes_on_from_its_checkpoint():
    driver = Planned()
    trial(driver)
    first = driver.leg("t")
    driver.feed(EpochDone(first.attempt, 4, 1.0, Energy(40)))
    driver.feed(Checkpointed(first.attempt, 4))
    driver.feed(EpochDone(first.attempt, 5, 1.0, Energy(50)))
    assert not first.guaranteed and stops(driver.request("r")) == [("w1", first.attempt)]
    for _ in range(2):
        driver.feed(LegEnded(first.attempt, "interrupted", 5, 6.0, Energy(55)))
    assert not legs(driver.run(driver.leg("r")))
    [second] = legs(driver.feed(Ticked(), driver.policy.wake_s - driver.now_s))
    assert (second.first_epoch, second.until_epoch) == (4, 10)
    [settled] = only(Settle, driver.run(second))
    assert settled.outcome.trial == TrialRun("cpu", Energy(55 + 80), lost_j=15)


def test_an_idle_worker_is_taken_before_a_lent_one_and_then_the_newest_trial_gives_way():
    driver = Planned(CPU, CPU, CPU)
    for name in ("old", "new"):
        trial(driver, name)
    for name, running in (("a", ["old", "new", "a"]), ("b", ["old", "a", "b"])):
        driver.request(name, alone=True)
        assert list(driver.state.attempts.values()) == running


def test_a_trial_that_never_finds_a_gap_ends():
    driver, todo = Planned(), []
    trial(driver)
    for number in range(MOST_TRIAL_PREEMPTIONS):
        todo += driver.request(name := f"r{number}", alone=True)
        driver.run(driver.leg(name))
        driver.feed(Ticked(), 1)
    [settled] = only(Settle, todo)
    assert settled.outcome.status == "failed" and "preempted" in settled.outcome.reason


def test_searches_take_turns():
    driver, order = Planned(), []
    for name in ("a1", "a2", "a3", "a4", "b1", "b2"):
        trial(driver, name, search=name[0])
    while driver.state.attempts:
        order += driver.state.attempts.values()
        driver.run(driver.leg(order[-1]))
    assert order == ["a1", "a2", "b1", "a3", "b2", "a4"]


def test_a_trial_waits_for_the_hardware_of_its_search_or_else_its_models_thriftiest():
    driver = Planned(CPU, Hardware("other", "cpu", 16.0))
    for hardware, watts in (("cpu", 9.0), ("other", 5.0)):
        driver.feed(ProfileGiven("m", hardware, None, 0.0, 1.0, watts))
    assert only(Pin, trial(driver, "first")) == [Pin("first", "m", (), True, "s")]
    assert not only(Pin, trial(driver, "second", "other"))
    trial(driver, "third", "cpu", search="another")
    assert [driver.leg(name).workers for name in ("first", "third")] == [("w2",), ("w1",)]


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
    project.releases.maintain("m", set())
    assert not project.store.files.exists(project.store.version(2).folder)
    assert run_trial(project, "second") == seen != run_trial(project, "third", search="another")
    assert project.store.live().version == 5


def test_data_that_only_trials_have_seen_is_still_new(tmp_path):
    project = Project(tmp_path, settings="settle = 0")
    assert project.releases.pin(Pin("early", "m", (), True, "s")).status == "failed"
    project.write("rows.csv", table("a"))
    assert run_trial(project, "first") == (["a"], [])
    assert project.store.live() is None and project.run()[1] == ["a"]
