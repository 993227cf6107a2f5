"""No entry in the log, however wrong, stops the scheduler or spoils its state."""

import math
import random
from contextlib import suppress

import msgspec
import pytest
from msgspec.msgpack import Ext

from machine.test_any_history import any_event, check
from tacl.bus.messages import Heartbeat, Message, NewerFormat, Undecodable, decode, encode
from tacl.core import events
from tacl.core.domain import Costs, ModelPolicy, Penalty, Tariff
from tacl.core.instructions import Order, Replan
from tacl.machine import State, apply
from tacl.planner import Planner, observe
from tacl.store.recording import Decision, Line
from tacl.views.history.recorder import Recorder
from tacl.views.scheduler import scheduler_view

NUMBERS = [math.nan, math.inf, -math.inf, -1.0, 0.0, 5e-324, 1e-300, 1e18, 1e308, -1, 0, 10**9, 2**63, 2**64 - 1]
OTHERS = [None, True, "", "x" * 5000, "\0\n../", b"\xff", [], {}, {1: 2}, [[]], Ext(1, b"x")]
RARE = [
    events.ProfileGiven("a", "small", None, 0.1, 1.0, 50.0, 1.0, 0.01),
    events.TariffChanged(Tariff((0.0, 100.0), (1.0, 2.0))),
    events.Configured(dict.fromkeys("ab", ModelPolicy(20.0, 5, penalty=Penalty("exponential"), device="any")), Costs()),
]


def nested(depth, inner=b"\x01"):
    return msgspec.Raw(b"\x91" * depth + inner)


def spelt_out(value):
    """As plain containers, with the fields that are at their defaults too."""
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        return spelt_out(msgspec.structs.asdict(value)) | ({config.tag_field: config.tag} if config.tag else {})
    if isinstance(value, dict):
        return {key: spelt_out(each) for key, each in value.items()}
    return list(map(spelt_out, value)) if isinstance(value, tuple) else value


def places(tree):
    for key, value in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places(value)


def poisoned(draw, event):
    tree = spelt_out(event)
    if isinstance(event, events.Requested):
        tree |= {"penalty": spelt_out(Penalty(draw.choice(["linear", "exponential"]))), "params": {"rate": 0.1}}
    numeric = [(parent, key) for parent, key in places(tree) if isinstance(parent[key], int | float | None)]
    if numeric and draw.random() < 0.8:
        for parent, key in draw.choices(numeric, k=draw.randint(1, 2)):
            parent[key] = draw.choice(NUMBERS)
    else:
        parent, key = draw.choice(list(places(tree)))
        parent[key] = draw.choice([*OTHERS, nested(draw.choice([20, 900, 100_000]))])
    return tree


def assert_sound(value, path="state"):
    """Only a bound may be endless, and only what a trainer said of its model may be no number."""
    if isinstance(value, float):
        assert math.isfinite(value) or (value == math.inf and path.endswith(".due_s")), path
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in ("metrics", "scores"):
                assert_sound(each, f"{path}.{key}")


@pytest.mark.parametrize("seed", range(12))
def test_poisoned_entries_leave_the_state_sound_and_the_planner_planning(seed):
    draw, state, past, planner = random.Random(seed), State(), [events.Ticked(), *RARE], Planner(seed)
    recorder, proposed = Recorder(state), []
    for number in range(500):
        event = draw.choice(RARE) if draw.random() < 0.03 else any_event(draw, state, past)
        past.append(event := proposed.pop() if proposed and draw.random() < 0.5 else event)
        body = poisoned(draw, event) if draw.random() < 0.4 else event
        at_s = draw.choice(NUMBERS[:4]) if draw.random() < 0.01 else float(number)
        line = Line(f"{number}-0", at_s, encode((f"e{number}", body)))
        if (entry := line.entry()) is None:
            continue
        todo = apply(state, entry)
        recorder.note(entry.event, todo)
        check(state)
        if decision := Decision.of(line, todo):
            decode(encode(decision), Decision)
        if changed := {each.update for each in todo if isinstance(each, Replan)}:
            planner.absorb(observe(state, None if None in changed else changed))
            planner.improve()
            proposed = planner.proposals(state.now_s)
        if number % 10 == 0:
            snapshot = encode(state)
            assert encode(decode(snapshot, State)) == snapshot
            assert_sound(msgspec.msgpack.decode(snapshot))
            view = scheduler_view(state, state.now_s, {}, {})
            msgspec.json.encode(decode(encode(view), type(view)))


@pytest.mark.parametrize("kind", [Message, Heartbeat, Order, State])
def test_any_bytes_are_decoded_or_refused(kind):
    draw = random.Random(0)
    samples = [encode(Message("id", event)) for event in (*RARE, events.Requested("r", "m", params={"a": [1]}))]
    # Lengths of four thousand million, with nothing behind them.
    inserts = [b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xdb\xff\xff\xff\xff", b"\x91" * 50_000, b"\xc1"]
    for _ in range(3000):
        data = bytearray(draw.choice([*samples, encode(State())]))
        at = draw.randrange(len(data))
        data[at : at + draw.choice([0, 1, 1, 1000])] = draw.choice([*inserts, draw.randbytes(1), b""])
        with suppress(Undecodable, NewerFormat):
            decode(bytes(data), kind)
