"""Random events, many of them stale, repeated or out of place, never break the state's own rules."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from tacl.bus.messages import decode, encode
from tacl.core import events
from tacl.core.domain import Energy, Hardware, ModelPolicy, Trial, WorkerInfo
from tacl.core.instructions import Publish, Replan, Settle
from tacl.core.pools import PoolPolicy
from tacl.machine import State, apply
from tacl.planner import AnnealingPolicy
from tacl.views.history.recorder import Recorder
from tacl.views.scheduler import scheduler_view

HARDWARE = [Hardware("small", "cpu", 8.0), Hardware("large", "gpu", 80.0, (100.0,))]
POOLS = {"p": PoolPolicy(2, hourly_price=1.0, boot_s=5.0)}
RESULTS = ["finished", "finished", "paused", "interrupted", "failed", "out_of_memory", "checkpoint_missing"]


def any_event(draw, state, past):
    pick = draw.choice
    model, worker, limit = pick("ab"), pick(["w", "x", "y", "z", "p-1"]), pick([None, None, 100.0])
    update, attempt = pick([*state.updates, "gone"]), pick([*state.attempts, *state.stopped, "gone"])
    lane = state.models[model].lane if model in state.models else []
    epoch, energy, seconds = draw.randint(0, 6), Energy(draw.random()), pick([0.0, 1.0, 3.0])
    policy = ModelPolicy(pick([None, 20.0]), pick([None, 5, 5]), device="any", retries=draw.randint(0, 1))
    size, within_s, rank = pick([1, 1, 1, 2]), pick([None, None, 500.0]), pick([0, 0, 0, 1])
    info = WorkerInfo(worker, pick("sssst"), HARDWARE[worker == "w"], pick([None, None, None, ("a",)]))
    info = replace(info, neighbours=int(worker != "w"), site=pick(["", "", "", "far"]), most_legs=3)
    rental = state.rentals[worker].id if worker in state.rentals else ""
    info = replace(info, rental=rental, until_s=state.now_s + 30 if epoch == 1 else None)
    workers = tuple(draw.sample([*state.workers], min(size, len(state.workers))))
    kind = pick(["guaranteed", "guaranteed", "opportunistic", "borrowed"])
    terms = {"kind": kind, "packed": pick([True, False]), "evict": (pick([*state.updates, ""]),) * (epoch < 2)}
    start = events.StartProposed(update, workers, limit, epoch, **terms)
    attempts = tuple(state.workers[worker].attempts) if worker in state.workers else ()
    request = events.Requested(f"r{len(past)}", model, pick([None, 0, 50]), pick([None, "x"]), alone=epoch < 3)
    configured = events.Configured(dict.fromkeys(pick(["ab", "ab", "ab", "a"]), policy), pools=pick([{}, POOLS, POOLS]))
    if len(past) > 50 and not state.models:  # Until a config has come, nothing can be trained.
        return configured
    choices = [
        (1, configured),
        (1, events.ProfileGiven(model, "small", None, 0.0, 1.0, 10.0, load=pick([None, 0.3, 0.6]))),
        (6, replace(request, workers=size, within_s=within_s)),
        (1, events.Requested(f"t{len(past)}", model, trial=Trial(model, pick([None, "small"])), workers=size)),
        (1, events.GuaranteeProposed(update)),
        (1, events.ReserveProposed(update, workers)),
        (1, events.RentProposed("p", "p-1")),
        (1, pick([events.ReturnProposed(worker), events.PoolLimited("p", pick([None, 0, 1]))])),
        (1, events.StartDelayed(worker, rental, "no room")),
        (1, events.RentalEnded(worker, rental, preempted=epoch < 3)),
        (8, events.Loaded(worker, attempts, draw.random(), 4.0)),
        (1, events.Cancelled(pick([*state.requests, "gone"]))),
        (3, events.WorkerJoined(info)),
        (1, events.WorkerLeft(worker, "s", pick([True, False]))),
        (14, start),
        (9, events.StartProposed(lane[0] if lane else "", workers, None, 5, tuple(lane[1:epoch]), **terms)),
        (2, events.ResizeProposed(update, epoch, limit)),
        (2, events.PinDelayed(update)),
        (15, events.Pinned(update, pick([None, 70]))),
        (8, events.EpochDone(attempt, epoch, seconds, energy, limit)),
        (2, events.Checkpointed(attempt, epoch)),
        (
            9,
            events.LegEnded(
                attempt, pick(RESULTS), epoch, seconds, energy, pick([None, 2.0, 9.0]), rank=rank, load=0.3
            ),
        ),
        (9, events.Concluded(update, pick(["published", "published", "rejected", "stale"]), 1)),
        (1, events.RolledBack(model)),
        (1, events.Paused(model, epoch == 0)),
        (1, events.Drained(worker, epoch == 0)),
        (5, pick(past)),
    ]
    if not state.models:  # Until the first config, no other event would do anything.
        return draw.choice([choices[0][1], request])
    return draw.choices([event for _, event in choices], [weight for weight, _ in choices])[0]


def check(state):
    assert sorted(r.id for u in state.updates.values() for r in u.requests) == sorted(state.requests)
    assert state.attempts == {u.attempt.leg.attempt: u.id for u in state.updates.values() if u.attempt}
    running = [u.attempt for u in state.updates.values() if u.attempt]
    seated = [(name, attempt) for name, w in state.workers.items() for attempt in w.attempts]
    wanted = {(name, each.leg.attempt) for each in running for name in each.leg.workers}
    # A gang's member may leave once its rank has ended, while the first rank still saves.
    needed = {(name, each.leg.attempt) for each in running for _, name in each.open_ranks}
    assert len(seated) == len(set(seated)) and needed <= set(seated) <= wanted
    assert all(len(set(u.attempt.leg.workers)) == u.workers for u in state.updates.values() if u.attempt)
    for w in state.workers.values():
        own = state.attempts_on(w)
        planned, borrowed = [each.leg for each in own if not each.borrowed], [each.leg for each in own if each.borrowed]
        assert [each.leg for each in own] == planned + borrowed
        assert not any(leg.guaranteed or leg.packed for leg in borrowed)
        if len(planned) > 1:
            assert all(leg.packed for leg in planned) and len({leg.power_limit_w for leg in planned}) == 1
            assert not borrowed and len(planned) <= w.info.most_legs
            assert sum(leg.memory_gb for leg in planned) <= w.info.hardware.memory_gb + 1e-6
        assert len(borrowed) <= w.info.neighbours + (not planned)
    for name, workers in state.classes.items():
        members = {w.info.id: w for w in state.workers.values() if w.worker_class == name}
        assert workers.count == len(members) == sum(workers.sites.values()) and (members or workers.pool)
        assert set(workers.idle) == {key for key, w in members.items() if not w.attempts}
    for name, pool in state.pools.items():
        assert pool.rented == sum(each.pool == name for each in state.rentals.values()) <= pool.policy.most
    assert not state.to_replan
    assert not state.stopped.keys() & state.attempts.keys()
    for name, model in state.models.items():
        assert sorted(model.lane) == sorted(u.id for u in state.updates.values() if u.model == name and not u.alone)
        assert all(state.updates[update].phase == "waiting" for update in model.lane[1:])
        waiting = [r.arrival_s for update in model.lane for r in state.updates[update].requests]
        assert waiting == sorted(waiting)


@pytest.mark.parametrize("seed", range(30))
def test_the_rules_hold_and_a_snapshot_decides_the_same(seed):
    draw, state, past, settled, twin = random.Random(seed), State(), [events.Ticked()], Counter(), State()
    recorder = Recorder(state)
    for number in range(600):
        past.append(event := any_event(draw, state, past))
        entry = events.Entry(f"e{number}", number + draw.uniform(-3, 3), event)
        todo = apply(state, entry)
        assert apply(twin, entry) == todo
        check(state)
        recorder.note(event, todo)
        training = {u.attempt.leg.attempt for u in state.updates.values() if u.phase == "running"}
        assert {leg.attempt for leg in recorder.running_legs(state.now_s)} == training
        assert not any(each.update.startswith("t") for each in todo if isinstance(each, Publish))
        settled.update(each.outcome.request for each in todo if isinstance(each, Settle) and each.outcome.update)
        if number % 40 == 0:
            twin = decode(encode(state), State)
            assert sum(scheduler_view(state, state.now_s, {}, {}).phases.values()) == len(state.updates)
    assert set(settled.values()) == {1} and not settled.keys() & state.requests.keys()


@pytest.mark.parametrize("seed", range(12))
def test_the_planner_copes_with_any_history_and_proposes_only_what_fits(seed):
    draw, state, past, policy = random.Random(seed), State(), [events.Ticked()], AnnealingPolicy(seed)
    for number in range(400):
        past.append(event := any_event(draw, state, past))
        if isinstance(event, events.Proposal):
            continue
        todo, proposals = apply(state, events.Entry(f"e{number}", number, event)), None
        for round_ in range(20):
            changed = {each.update for each in todo if isinstance(each, Replan)}
            if not (proposals := policy.propose(state, None if None in changed else changed)):
                break
            entries = (events.Entry(f"e{number}.{round_}.{n}", number, each) for n, each in enumerate(proposals))
            todo = [each for entry in entries for each in apply(state, entry)]
        check(state)
        assert not proposals, "it does not come to rest"
    assert "no room" not in state.refusals and "no such workers" not in state.refusals
