"""The report's timeline: a track for each worker, or for an even sample of a large pool's."""

from collections import Counter, defaultdict
from typing import NamedTuple

from tacl.core.units import show_duration
from tacl.views.charts.axes import Axis
from tacl.views.charts.tracks import Bar, Track, track
from tacl_ops.simulator.ledger import LedgerRow
from tacl_ops.simulator.scenario import Scenario

MOST_TRACKS = 120
# What each style of leg stands for.
WHOLE, IN_LEGS, LATE = "c1", "c4", "late"
KEY = {"ran whole": WHOLE, "ran in several legs": IN_LEGS, "missed a bound": LATE}


class ClassTracks(NamedTuple):
    name: str
    workers: int
    used: bool
    tracks: dict[str, Track]


def timeline(
    scenario: Scenario, ledger: list[LedgerRow], late: set[str], clock: Axis, most_bars: int
) -> list[ClassTracks]:
    legs = Counter(row.requests for row in ledger if not row.rank)
    on_worker = defaultdict(list)
    for row in ledger:
        on_worker[row.worker].append(row)

    def bar(row: LedgerRow) -> Bar:
        requests = row.requests.split("+")
        style = LATE if late.intersection(requests) else IN_LEGS if legs[row.requests] > 1 else WHOLE
        name = requests[0] + (f" and {len(requests) - 1} more" if len(requests) > 1 else "")
        limit = f" at {row.power_limit_w:g} W" if row.power_limit_w else ""
        times = f"{show_duration(row.start_s)} to {show_duration(row.end_s)}"
        title = f"{name}: {row.epochs} epochs on {row.worker}{limit}, {times}"
        title += f", at {row.speed:.0%} of its speed alone" if row.held_s else ""
        return Bar("leg", style, row.start_s, row.end_s, title)

    shown: dict[str, list[str]] = {}
    for name, workers in scenario.classes.items():
        share = workers.count if len(scenario.workers) <= MOST_TRACKS else max(MOST_TRACKS // len(scenario.classes), 1)
        if count := min(workers.count, share):
            shown[name] = [f"{name}-{1 + n * workers.count // count}" for n in range(count)]
    # The workers that have legs share the bars in proportion to them.
    all_legs = sum(len(on_worker[worker]) for sample in shown.values() for worker in sample)
    used = {scenario.workers[row.worker].hardware.name for row in ledger}
    groups = []
    for name, sample in shown.items():
        tracks = {
            worker: track(map(bar, on_worker[worker]), clock, most_bars * len(on_worker[worker]) // max(all_legs, 1))
            for worker in sample
        }
        groups.append(ClassTracks(name, scenario.classes[name].count, name in used, tracks))
    return groups
