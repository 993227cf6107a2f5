"""Whatever a trainer writes, its leg ends with a report that the scheduler can read."""

import math
import os
import random
from contextlib import closing, suppress

import pytest

from tacl.bus.messages import Message, decode, encode
from tacl.core.domain import Energy, Leg
from tacl.core.events import EpochDone, LegEnded, Report
from tacl.errors import TaclError
from tacl.system.masking import Mask
from tacl_workers.leg import machine, output, scoring
from tacl_workers.leg.protocol import LONGEST_LINE_BYTES, Pipes, parse

LINES = [b"start", b"saved", b"done", b"epoch -1", b"epoch 9999999999", b"epoch " + b"9" * 5000, b"epoch nan", b""]
LINES += [b"epoch \xd9\xa1", b"\xff\xfe\0", b"epoch 1 epoch 2", b"\r", b"\xed\xa0\x80", b"x" * 40_000]
VALUES = ["NaN", "-Infinity", "1e999", "9" * 5000, "0.5", "true", '"\\ud800"', "[" * 100_000, '{"a":' * 2000, "\0"]


def logged(report):
    return decode(encode(Message("id", report)), Message).event


@pytest.mark.parametrize("seed", range(100))
def test_any_bytes_in_any_chunks_count_each_epoch_once_or_fail_the_leg(seed, tmp_path):
    draw, state, todo = random.Random(seed), machine.LegState(), []
    script = [b"start", *(b"epoch %d" % epoch for epoch in range(1, 6))]
    for _ in range(draw.randint(0, 2)):
        script.insert(draw.randint(0, len(script)), draw.choice([*LINES, draw.randbytes(draw.randint(1, 300))]))
    stream = draw.choice([b"\n", b"\r\n"]).join([*script, b""])
    machine.apply(state, machine.Ordered(Leg("a", "u", "m", ("w",), 5, 5, 1.0, "m")), 0.0, Energy())
    with closing(Pipes(tmp_path / "reports", tmp_path / "answers")) as pipes:
        while stream:
            stream = stream[os.write(pipes.fileno(), stream[: draw.choice([1, 7, 4000])]) :]
            for line in pipes.lines():
                todo += machine.apply(state, parse("a", line), 1.0, Energy())
            assert len(pipes._partial) <= LONGEST_LINE_BYTES
    todo += machine.apply(state, machine.Exited("a", "finished"), 2.0, Energy())
    *epochs, ended = [logged(each) for each in todo if isinstance(each, Report)]
    assert [(type(each), each.epoch) for each in epochs] == [(EpochDone, n + 1) for n in range(len(epochs))]
    assert (ended.result, bool(ended.error)) == (("failed", True) if machine.Kill() in todo else ("finished", False))
    assert len(ended.error) < 1000


def test_any_metrics_are_finite_and_any_score_is_a_number_or_they_are_refused(tmp_path):
    draw, file = random.Random(0), tmp_path / "metrics.json"
    for _ in range(300):
        pairs = map(": ".join, zip(['"score"', VALUES[6]], draw.choices(VALUES, k=2), strict=True))
        file.write_text(draw.choice(["{" + ", ".join(pairs) + "}", draw.choice(VALUES)]))
        with suppress(ValueError, TaclError):
            report = LegEnded("a", "finished", 0, 1.0, Energy(), metrics=output.read_metrics(tmp_path))
            assert logged(report) == report and set(report.metrics.values()) <= {0.5}
        with suppress(TaclError):
            assert (score := scoring.read_score(file, Mask({}))) == 0.5 or not math.isfinite(score)
