"""Random events, many of them stale, repeated or out of place, never break the state's own rules."""

import random
from collections import Counter

import pytest

from tacl import events
from tacl.domain import Energy, Hardware, ModelPolicy, Trial, WorkerInfo
from tacl.instructions import Publish, Settle
from tacl.machine import State, apply
from tacl.messages import decode, encode
from tacl.views import survey

HARDWARE = [Hardware("small", "cpu", 8.0), Hardware("large", "gpu", 80.0, (100.0,))]
RESULTS = ["finished", "finished", "paused", "interrupted", "failed", "out_of_memory"]


def any_event(draw, state, past):
    pick = draw.choice
    model, worker, limit = pick("ab"), pick("wxy"), pick([None, None, 100.0])
    update, attempt = pick([*state.updates, "gone"]), pick([*state.attempts, *state.stopped, "gone"])
    lane = state.models[model].lane if model in state.models else []
    epoch, energy, seconds = draw.randint(0, 6), Energy(draw.random()), pick([0.0, 1.0, 3.0])
    policy = ModelPolicy(pick([None, 20.0]), pick([None, 5, 5]), device="any", retries=draw.randint(0, 1))
    choices = [
        (1, events.Configured(dict.fromkeys(pick(["ab", "ab", "ab", "a"]), policy))),
        (6, events.Requested(f"r{len(past)}", model, pick([None, 0, 50]), pick([None, "x"]), alone=epoch == 0)),
        (1, events.Requested(f"t{len(past)}", model, trial=Trial(model, pick([None, "small"])))),
        (1, events.Cancelled(pick([*state.requests, "gone"]))),
        (3, events.WorkerJoined(WorkerInfo(worker, pick("sst"), HARDWARE[worker == "w"], pick([None, ("a",)])))),
        (1, events.WorkerLeft(worker, "s", pick([True, False]))),
        (6, events.StartProposed(update, pick([*state.classes, "none"]), limit, epoch)),
        (9, events.StartProposed(lane[0] if lane else "", pick([*state.classes, ""]), None, 5, tuple(lane[1:epoch]))),
        (2, events.ResizeProposed(update, epoch, limit)),
        (15, events.Pinned(update, pick([None, 70]))),
        (8, events.EpochDone(attempt, epoch, seconds, energy, limit)),
        (2, events.Checkpointed(attempt, epoch)),
        (9, events.LegEnded(attempt, pick(RESULTS), epoch, seconds, energy, pick([None, 9.0]))),
        (9, events.Concluded(update, pick(["published", "published", "rejected", "stale"]), 1)),
        (1, events.RolledBack(model)),
        (1, events.Paused(model, epoch == 0)),
        (1, events.Drained(worker, epoch == 0)),
        (5, pick(past)),
    ]
    return draw.choices([event for _, event in choices], [weight for weight, _ in choices])[0]


def check(state):
    assert sorted(r.id for u in state.updates.values() for r in u.requests) == sorted(state.requests)
    assert state.attempts == {u.attempt.leg.attempt: u.id for u in state.updates.values() if u.attempt}
    assert sorted(w.attempt for w in state.workers.values() if w.attempt) == sorted(state.attempts)
    for name, workers in state.classes.items():
        members = [w for w in state.workers.values() if w.worker_class == name]
        assert workers.count == len(members) > 0
        assert set(workers.idle) == {w.info.id for w in members if w.attempt is None}
        lent = {w.info.id for w in members if w.attempt and state.updates[state.attempts[w.attempt]].trial}
        assert set(workers.lent) == lent
    assert all(u.attempt.leg.guaranteed == (not u.trial) for u in state.updates.values() if u.attempt)
    spare = [name for queue in state.spare.values() for name in queue]
    assert sorted(spare) == sorted(u.id for u in state.updates.values() if u.trial and u.phase == "waiting")
    assert not state.stopped.keys() & state.attempts.keys()
    for name, model in state.models.items():
        assert sorted(model.lane) == sorted(u.id for u in state.updates.values() if u.model == name and not u.alone)
        assert all(state.updates[update].phase == "waiting" for update in model.lane[1:])
        waiting = [r.arrival_s for update in model.lane for r in state.updates[update].requests]
        assert waiting == sorted(waiting)


@pytest.mark.parametrize("seed", range(30))
def test_the_rules_hold_and_a_snapshot_decides_the_same(seed):
    draw, state, past, settled, twin = random.Random(seed), State(), [events.Ticked()], Counter(), State()
    for number in range(600):
        past.append(event := any_event(draw, state, past))
        entry = events.Entry(f"e{number}", number + draw.uniform(-3, 3), event)
        todo = apply(state, entry)
        assert apply(twin, entry) == todo
        check(state)
        assert not any(each.update.startswith("t") for each in todo if isinstance(each, Publish))
        settled.update(each.outcome.request for each in todo if isinstance(each, Settle) and each.outcome.update)
        if number % 40 == 0:
            twin = decode(encode(state), State)
            assert sum(survey(state, state.now_s, {}, {}).phases.values()) == len(state.updates)
    assert set(settled.values()) == {1} and not settled.keys() & state.requests.keys()
