"""What is past a stated limit is refused by the sender at once, and set aside if it reaches the log all the same."""

import math

import pytest

from driver import CPU, Driver
from tacl.bus import Bus
from tacl.bus.log import BEGINNING, Log
from tacl.bus.messages import MAX_MESSAGE_BYTES, encode
from tacl.client import Client
from tacl.core.domain import Energy, WorkerInfo
from tacl.core.events import MAX_PARAMS_DEPTH, EpochDone, Ticked, WorkerJoined
from tacl.errors import TaclError
from tacl.machine import requests
from tacl.store.recording import Line


def nested(depth):
    value = 1
    for _ in range(depth):
        value = {"in": value}
    return value


def read(event, at_s=1.0):
    return Line("1-0", at_s, encode(("id", event))).entry()


def request(**fields):
    return {"type": "Requested", "id": "r", "model": "m", **fields}


def test_a_client_is_told_the_limit_and_sends_nothing(fake_redis_url):
    client, log = Client(redis=fake_redis_url), Log(Bus(fake_redis_url).connection)
    for params, message in [
        (nested(MAX_PARAMS_DEPTH + 1), "nested more than 32 deep"),
        (nested(5000), "params must be a JSON object"),
        ({"text": "x" * MAX_MESSAGE_BYTES}, "over the limit of 8,000,000"),
    ]:
        with pytest.raises(TaclError, match=message):
            client.submit("m", params=params)
    client.submit("m", params=nested(MAX_PARAMS_DEPTH))
    assert [line.entry().event.params for line in log.read(BEGINNING, 0)] == [nested(MAX_PARAMS_DEPTH)]


@pytest.mark.parametrize(
    "event",
    [
        request(params=nested(MAX_PARAMS_DEPTH + 1)),
        request(params={"rate": math.nan}),
        request(params={"raw": b"bytes"}),
        request(cause="x" * MAX_MESSAGE_BYTES),
        request(id="x" * 1001),
        request(penalty={"kind": "exponential", "scale_s": 0}),
        {"type": "TariffChanged", "tariff": {"starts_s": [], "prices": []}},
        WorkerJoined(WorkerInfo("", "s", CPU)),
    ],
    ids=range(8),
)
def test_an_entry_past_a_limit_is_set_aside(event):
    assert read(request()) and read(event) is None


@pytest.mark.parametrize("at_s", [math.inf, math.nan, 1e300])
def test_a_time_that_no_redis_gives_does_not_move_the_clock(at_s):
    assert read(Ticked(), at_s).at_s == 0


def test_a_report_with_endless_energy_counts_its_epoch_and_no_joule():
    machine = Driver()
    machine.request("r")
    machine.feed(EpochDone(machine.start("r").attempt, 1, 1.0, Energy(math.inf, math.nan)))
    tally = machine.state.models["m"].tally
    assert (tally.epochs, tally.energy) == (1, Energy())


def test_a_request_past_the_limit_of_open_ones_is_rejected_at_once(monkeypatch):
    monkeypatch.setattr(requests, "MAX_OPEN_REQUESTS", 1)
    machine = Driver()
    machine.request("first")
    [refusal] = machine.request("second")
    assert (refusal.outcome.status, refusal.outcome.reason) == ("rejected", "1 requests are open already")
