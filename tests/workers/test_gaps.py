"""How a worker finds the gaps of a leg on a processor, on a fake clock."""

import random

import pytest

from tacl.hook import gaps
from tacl_workers.sharing.signals import GapWatcher


def watch(tmp_path, spans_s):
    """`spans_s` are busy and idle in turn. Return the parts of each that windows took, and the looks a second."""
    file = gaps.GapFile(tmp_path / gaps.FILE)
    watcher, now_s, end_s, looks = GapWatcher(file, 1.0), 1.0, 1.0, 0
    taken_s = [0.0, 0.0]
    for number, span_s in enumerate(spans_s):
        busy, end_s = number % 2 == 0, end_s + span_s
        while now_s < end_s:
            next_s = now_s + watcher.note(now_s, file.read().gap_share, busy=busy)
            until_s = max(now_s, min(next_s, file.read().closes_s))
            taken_s[busy] += min(until_s, end_s) - now_s
            taken_s[not busy] += max(0.0, until_s - end_s)
            now_s, looks = next_s, looks + 1
    return taken_s[False] / sum(spans_s[1::2]), taken_s[True] / sum(spans_s[::2]), looks / sum(spans_s)


@pytest.mark.parametrize(("busy_s", "idle_s"), [(0.025, 0.025), (0.01, 0.04), (0.2, 0.05), (2.0, 1.0)])
@pytest.mark.parametrize("jitter", [0.02, 0.3])
def test_windows_take_most_of_the_gaps_and_next_to_none_of_the_work(tmp_path, busy_s, idle_s, jitter):
    draw = random.Random(0)
    spans_s = [span_s * draw.uniform(1 - jitter, 1 + jitter) for span_s in [busy_s, idle_s] * 100]
    idle, busy, looks_per_s = watch(tmp_path, spans_s)
    assert idle > 0.65 and busy < 0.03 and looks_per_s < 900


def test_gaps_are_forgotten_once_the_leg_has_none(tmp_path):
    file = gaps.GapFile(tmp_path / gaps.FILE)
    watcher = GapWatcher(file, 1.0)
    for number in range(40):
        watcher.note(1 + number * 0.025, 0.4, busy=number % 2 == 1)
    assert file.read().gap_share == pytest.approx(gaps.USABLE / 2)
    assert watcher.note(60, 0.4, busy=True) >= 0.05 and file.read() == gaps.Window()
