"""The pure machine, by example and under any order of events."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driver import CPU, Driver
from tacl.core.domain import NEVER, Checkpoint, Energy, Leg
from tacl.core.events import Checkpointed, EpochDone, LegEnded, PauseRequested
from tacl.core.instructions import StopLeg
from tacl_workers.leg import machine as m
from tacl_workers.leg.protocol import parse

NONE = Energy()


def leg(attempt="a", epochs=9, until=9, **more):
    return Leg(attempt, "u", "m", ("w",), epochs, until, 1.0, "m", **more)


def started(*arguments, settings=None, **more):
    state = m.LegState()
    m.apply(state, m.Ordered(leg(*arguments, **more), settings or m.LegSettings()), 0.0, NONE)
    return lambda event, now_s=0.0: m.apply(state, event, now_s, NONE)


def test_an_epochs_time_leaves_out_start_up_and_checkpoints():
    feed = started(resume=Checkpoint("old", 3), settings=m.LegSettings(checkpoint_every_s=5))
    assert feed(m.TrainerSaid("a", "start"), 10) == [m.Answer("go")]
    assert feed(m.TrainerSaid("a", "epoch", 4), 17) == [EpochDone("a", 4, 7, NONE), m.Answer("save")]
    assert feed(m.TrainerSaid("a", "saved"), 30) == [m.StoreCheckpoint(4), m.Answer("go")]
    assert feed(m.TrainerSaid("a", "epoch", 5), 38) == [EpochDone("a", 5, 8, NONE), m.Answer("go")]
    assert feed(m.CheckpointStored("a", 4), 39) == [Checkpointed("a", 4)]
    assert feed(m.TrainerSaid("a", "epoch", 6), 40)[-1] == m.Answer("go")
    feed(m.CheckpointLogged("a", 4))
    assert feed(m.TrainerSaid("a", "epoch", 7), 41)[-1] == m.Answer("save")


def test_an_extension_that_comes_while_it_saves_keeps_it_running():
    feed = started(until=1)
    feed(m.TrainerSaid("a", "start"))
    feed(m.TrainerSaid("a", "epoch", 1))
    feed(m.Ordered(leg(until=5)))
    assert feed(m.TrainerSaid("a", "saved")) == [m.StoreCheckpoint(1), m.Answer("go")]


def test_a_trainer_that_ignores_its_checkpoint_is_refused():
    feed = started(resume=Checkpoint("old", 3))
    feed(m.TrainerSaid("a", "start"))
    assert feed(m.TrainerSaid("a", "epoch", 1)) == [m.Kill()]
    assert feed(m.Exited("a", "interrupted"))[0].error == 'the trainer said "epoch 1" where tacl expected "epoch 4"'


def test_by_default_work_runs_however_long_it_takes_and_a_hang_is_ended():
    feed = started(epochs=None)
    assert not any(feed(m.Tick(active=True), day * 86_400) for day in range(100))
    assert feed(m.Tick(), 100 * 86_400) == [m.Kill()]


@pytest.mark.parametrize(("epoch_s", "patience_s"), [(1, 1800), (7200, 20 * 7200)])
def test_a_busy_hang_is_judged_by_earlier_epochs(epoch_s, patience_s):
    feed = started()
    feed(m.TrainerSaid("a", "start"))
    feed(m.TrainerSaid("a", "epoch", 1), epoch_s)
    assert feed(m.Tick(active=True), epoch_s + patience_s - 1) == []
    assert feed(m.Tick(active=True), epoch_s + patience_s + 1) == [m.Kill()]


@pytest.mark.parametrize("settings", [m.LegSettings(timeout_s=10), m.LegSettings(stall_s=10)])
@pytest.mark.parametrize("hooked", [False, True])
def test_the_time_for_which_a_leg_is_held_back_counts_towards_no_limit(settings, hooked):
    feed = started(settings=settings)
    if hooked:
        feed(m.TrainerSaid("a", "start"))
    assert feed(m.Tick(throttled_s=991), 1000) == []
    assert feed(m.Tick(throttled_s=8), 1010) == [m.Kill()]


def test_a_leg_that_comes_after_its_stop_or_the_goodbye_does_not_run():
    state = m.LegState()
    m.apply(state, StopLeg("a"), 0, NONE)
    assert [each.result for each in m.apply(state, m.Ordered(leg()), 0, NONE)] == ["interrupted"]
    m.apply(state, m.Leaving(5), 0, NONE)
    assert m.apply(state, m.Ordered(leg("b")), 0, NONE) == []
    assert state.gone


@pytest.mark.parametrize(("rank", "at_once"), [(0, [m.Kill()]), (1, [PauseRequested("a")])])
def test_a_gangs_further_rank_asks_for_a_pause_and_waits_at_most_its_grace(rank, at_once):
    state = m.LegState()
    m.apply(state, m.Ordered(leg(rank=rank)), 0, NONE)
    assert m.apply(state, m.Leaving(5), 0, NONE) == at_once
    assert m.apply(state, m.Tick(), 5, NONE) == [m.Kill()] * rank


@pytest.mark.parametrize("has_started", [True, False])
def test_a_gangs_first_rank_saves_and_ends_when_another_leaves(has_started):
    driver = Driver(CPU, CPU)
    driver.request("a")
    own, state = driver.start("a"), m.LegState()
    m.apply(state, m.Ordered(own), 0, NONE)
    if has_started:
        m.apply(state, m.TrainerSaid(own.attempt, "start"), 0, NONE)
    (send,) = driver.feed(PauseRequested(own.attempt))
    assert send.worker == own.workers[0]
    assert m.apply(state, send.order, 1, NONE) == [m.Kill()] * (not has_started)
    if has_started:
        assert m.apply(state, m.TrainerSaid(own.attempt, "epoch", 1), 2, NONE)[-1] == m.Answer("save")
        assert m.apply(state, m.TrainerSaid(own.attempt, "saved"), 2, NONE)[-1] == m.Answer("exit")
        assert not state.leaving


attempts = st.sampled_from("abc")
orders = st.builds(leg, attempts, st.just(4), st.integers(1, 4), power_limit_w=st.sampled_from([None, 200.0]))
disturbances = st.one_of(
    st.builds(m.Ordered, orders, st.just(m.LegSettings(checkpoint_every_s=3, stall_s=9))),
    st.builds(StopLeg, attempts),
    st.builds(m.Leaving, st.sampled_from([0, 5, NEVER])),
    st.builds(m.Tick),
    st.builds(m.TrainerSaid, attempts, st.sampled_from(["start", "epoch", "saved", "done"]), st.integers(0, 5)),
    st.builds(m.LegFailed, attempts, st.just("broke")),
    st.builds(m.Exited, attempts, st.sampled_from(["finished", "failed", "paused"])),
)


@settings(max_examples=300)
@given(orders, st.lists(st.tuples(st.integers(0, 5), disturbances), max_size=12))
def test_whatever_happens_a_leg_runs_once_and_claims_only_what_is_stored(first, script):
    """Between disturbances, a well-behaved trainer and store take some steps."""
    state, due, launched, stored, ended, told_to_exit = m.LegState(), [], [], set(), {}, set()
    limit, now_s = None, 0.0
    for event in [m.Ordered(first), *(each for steps, other in script for each in (*[None] * steps, other))]:
        if event is None and not due:
            continue
        event, now_s = event or due.pop(0), now_s + 1
        if isinstance(event, m.CheckpointStored):
            stored.add((event.attempt, event.epoch))
        for todo in m.apply(state, event, now_s, NONE):
            attempt = launched[-1] if launched else None
            match todo:
                case m.Launch(new):
                    assert new.attempt not in launched and set(launched) <= ended.keys()
                    launched.append(new.attempt)
                    due.append(m.TrainerSaid(new.attempt, "start"))
                case m.Answer("go") if state.run.phase == "looping":
                    due.append(m.TrainerSaid(attempt, "epoch", state.run.epoch + 1))
                case m.Answer("save"):
                    due.append(m.TrainerSaid(attempt, "saved"))
                case m.Answer() | m.Kill():
                    told_to_exit |= {attempt} if todo != m.Answer("go") else set()
                    due += [m.TrainingEnded(attempt), m.Exited(attempt, "finished")]
                case m.StoreCheckpoint(epoch):
                    due.append(m.CheckpointStored(attempt, epoch))
                case m.SetLimit(watts):
                    limit = watts
                case Checkpointed():
                    assert (todo.attempt, todo.epoch) in stored
                case LegEnded():
                    assert ended.setdefault(todo.attempt, todo) == todo
                    assert todo.result != "paused" or ((todo.attempt, todo.epoch) in stored and todo.epoch < 4)
                    assert todo.result != "finished" or todo.attempt not in told_to_exit or todo.epoch == 4
        assert limit == (state.run.power_limit_w if state.run else None)


@given(st.binary(max_size=300) | st.text("epoch 0123456789²-\r\t", max_size=30).map(str.encode))
def test_any_line_is_understood_or_refused(line):
    event = parse("a", line)
    assert isinstance(event, m.LegFailed) or line.split()[0] == event.word.encode()
