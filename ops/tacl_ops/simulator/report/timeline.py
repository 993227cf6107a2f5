"""The page's timeline: a lane for each worker, or for an even sample of a large pool's."""

from collections import Counter, defaultdict
from typing import NamedTuple

from tacl.core.units import show_duration
from tacl_ops.simulator.ledger import LedgerRow
from tacl_ops.simulator.report.charts import Axis
from tacl_ops.simulator.scenario import Scenario

MOST_LANES = 120
# Bars on the whole page. A lane with more than its share draws neighbouring legs as one.
MOST_BARS = 6000


class Bar(NamedTuple):
    """`left` and `right` go from 0 to 1. `kind` is "whole", "legs" or "late"."""

    left: float
    right: float
    kind: str
    title: str


class Group(NamedTuple):
    name: str
    workers: int
    used: bool
    lanes: dict[str, list[Bar]]


class Timeline(NamedTuple):
    clock: Axis
    groups: list[Group]


def timeline(scenario: Scenario, ledger: list[LedgerRow], late: set[str], clock: Axis) -> Timeline:
    legs = Counter(row.requests for row in ledger if not row.rank)
    on_worker = defaultdict(list)
    for row in sorted(ledger, key=lambda row: row.start_s):
        on_worker[row.worker].append(row)

    def bar(row: LedgerRow) -> Bar:
        requests = row.requests.split("+")
        kind = "late" if late.intersection(requests) else "legs" if legs[row.requests] > 1 else "whole"
        name = requests[0] + (f" and {len(requests) - 1} more" if len(requests) > 1 else "")
        limit = f" at {row.power_limit_w:g} W" if row.power_limit_w else ""
        times = f"{show_duration(row.start_s)} to {show_duration(row.end_s)}"
        title = f"{name}: {row.epochs} epochs on {row.worker}{limit}, {times}"
        title += f", at {row.speed:.0%} of its speed alone" if row.held_s else ""
        return Bar(row.start_s / clock.high, row.end_s / clock.high, kind, title)

    shown: dict[str, list[str]] = {}
    for name, workers in scenario.classes.items():
        share = workers.count if len(scenario.workers) <= MOST_LANES else max(MOST_LANES // len(scenario.classes), 1)
        if lanes := min(workers.count, share):
            shown[name] = [f"{name}-{1 + n * workers.count // lanes}" for n in range(lanes)]
    most = max(MOST_BARS // sum(map(len, shown.values())), 1)
    used = {scenario.workers[row.worker].hardware.name for row in ledger}
    groups = []
    for name, sample in shown.items():
        bars = {worker: _thinned(list(map(bar, on_worker[worker])), most) for worker in sample}
        groups.append(Group(name, scenario.classes[name].count, name in used, bars))
    return Timeline(clock, groups)


def _thinned(bars: list[Bar], most: int) -> list[Bar]:
    """Join the bars that begin in the same `most`th of the width. One late leg makes the joint bar late."""
    if len(bars) <= most:
        return bars
    cells = defaultdict(list)
    for bar in bars:
        cells[int(bar.left * most)].append(bar)
    joined = []
    for cell in cells.values():
        kind = next(kind for kind in ("late", "legs", "whole") if any(bar.kind == kind for bar in cell))
        joined.append(Bar(cell[0].left, cell[-1].right, kind, f"{len(cell)} legs") if len(cell) > 1 else cell[0])
    return joined
