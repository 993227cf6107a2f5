"""The arrays that the kernels work on. Kernels read a row's fields as attributes.

A job is a row for one request. Rows of a model are chained in order of arrival, and a row that is `joined` is served
by the update of the row before it. The first row of such a group leads it, and only leaders have legs.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

Row: TypeAlias = Any
Table: TypeAlias = Any

NONE = -1
INF = np.inf
# Times closer than this are the same time.
EPS_S = 1e-5
# A plan holds this many legs of an update, and a move takes out this many updates.
MAX_LEGS, MAX_TAKEN = 4, 6
WINDOWS_PER_CLASS = 5
J_PER_KWH = 3.6e6
# A leg takes its load times its width of a class. That is counted in parts, of which one worker has so many.
WORKER = 1000


def _record(*, floats: str = "", ints: str = "", flags: str = "") -> Any:
    kinds = ((floats, "f8"), (ints, "i8"), (flags, "?"))
    return np.dtype((np.record, [(name, kind) for names, kind in kinds for name in names.split()]), align=True)


CONTEXT = _record(
    # ramp_s: class prices reach their full height this far ahead. steps_per_s: how dense the tariff is.
    floats="now_s overhead_s ramp_s steps_per_s penalty wake_s",
    # The lengths in use of Plan.leaders, Plan.order and Plan.undo; and the job that moves should favour.
    ints="random leader_count leg_count undo_count focus",
    flags="merging",
)
JOB = _record(
    floats=(
        # The request's own bound, and its penalty: miss + per_s × x + eta × (exp(x / scale_s) − 1).
        "arrival_s due_s miss per_s eta scale_s "
        # What it adds to an update that it joins; its least energy cost; and the charges for a leg and for waiting.
        "samples worth leg_fee haste "
        # The saving if another request joins it; the odds that one comes; the usual and the longest wait for it.
        "merge_saving merge_odds gap_s longest_gap_s "
        # While it runs: when epoch `boundary_epoch` ends, the time and margin of each further one, and when seen.
        "boundary_s epoch_s pad seen_s "
        # Its workers on `gather_class` cannot be brought together before then.
        "gather_s "
        # Derived for a leader, over its whole group.
        "ready_s first_due_s joined_samples margin_s end_s slack_s cost penalty"
    ),
    ints=(
        "before after lane epochs epochs_done gather_class "
        # While it runs: the class, level and parts of its leg, and the end that the worker has been told.
        "held_class held_level held_parts boundary_epoch until_epoch "
        # Derived: its place in its lane, the last row of its group, the epochs still to plan, and the legs for them.
        "rank last left leg_count"
    ),
    # like_before: same recipe as the row before. switched: its limit changes at the boundary. must_pause: it has
    # been told to leave its worker at the boundary.
    flags="used startable sealed like_before joined movable switched must_pause",
)
# Indexed by job, class and level (a power limit). A leg's margin is `pad` for each second, plus `risk_s`. Besides its
# energy it costs `rent` for each second, and `fee` for starting a worker.
MODE = _record(
    floats="epoch_s sample_s spare_samples watts startup_s handover_s pad risk_s rent fee", ints="parts", flags="usable"
)
# A leg that `stays` goes on from the epoch under way, on the same worker. `floor_s` is a wait on purpose.
LEG = _record(
    floats="start_s end_s floor_s cost margin_s",
    ints="worker_class level parts epochs track before after",
    flags="stays",
)
# `price` is what requests that are yet to come would give for a second of it; `surcharge` is a move's random one.
# No new leg starts on it before `open_s`. It is `uneven` unless each leg takes one whole worker of a fixed number.
CLASS = _record(floats="price surcharge open_s", ints="capacity first_track track_count mark_count", flags="uneven")
# Capacity over time: from `at_s` on, the class has `gone` workers fewer.
DEPARTURE = _record(floats="at_s", ints="worker_class gone")
# Prices are per joule, and `spent` is the cost of one watt from the first step's start to this one's.
STEP = _record(floats="start_s price spent")
# A chain of legs that one worker of an even class could run. The real worker is picked when a leg starts.
TRACK = _record(floats="open_s free_s", ints="worker_class first last")
MARK = _record(floats="at_s", ints="change")
WINDOW = _record(
    floats="from_s to_s epoch_s lead_s handover_s watts pad risk_s price surcharge fee start_fee",
    ints="worker_class level",
    flags="stays",
)
# The epochs of one job that are to be placed as legs `slot` and on, and the best one or two legs found so far.
HOLE = _record(
    floats="from_s to_s margin_s cost start_s second_start_s",
    ints="job slot epochs window_count window second_window first_epochs",
    flags="ends splits",
)
UNDO = _record(floats="start_s end_s cost margin_s job_cost job_end_s job_penalty", ints="node")


class Plan(NamedTuple):
    """One cell's problem, its current plan and the kernels' scratch space."""

    context: Table
    jobs: Table
    modes: Table
    legs: Table
    classes: Table
    tariff: Table
    departures: Table
    tracks: Table
    marks: Table
    windows: Table
    holes: Table
    saved_jobs: Table
    saved_legs: Table
    undo: Table
    leaders: Table
    order: Table


def allocate(jobs: int, classes: int, levels: int, workers: int, tariff: Table, departures: Table) -> Plan:
    legs = jobs * MAX_LEGS
    return Plan(
        context=np.zeros(1, CONTEXT),
        jobs=np.zeros(jobs, JOB),
        modes=np.zeros((jobs, classes, levels), MODE),
        legs=np.zeros((jobs, MAX_LEGS), LEG),
        classes=np.zeros(classes, CLASS),
        tariff=tariff,
        departures=departures,
        tracks=np.zeros(workers + jobs, TRACK),
        marks=np.zeros((classes, 2 * (legs + jobs) + len(departures) + 1), MARK),
        windows=np.zeros(classes * WINDOWS_PER_CLASS, WINDOW),
        holes=np.zeros(MAX_TAKEN, HOLE),
        saved_jobs=np.zeros(MAX_TAKEN, JOB),
        saved_legs=np.zeros((MAX_TAKEN, MAX_LEGS), LEG),
        undo=np.zeros(legs, UNDO),
        leaders=np.zeros(jobs, np.int64),
        order=np.zeros(legs, np.int64),
    )


def tariff_table(starts_s: tuple[float, ...], prices: tuple[float, ...], now_s: float) -> Table:
    """The steps from the one in force at `now_s` on."""
    first = max(0, int(np.searchsorted(starts_s, now_s, "right")) - 1)
    if len(set(prices[first:])) == 1:
        first = len(prices) - 1
    table = np.zeros(len(prices) - first, STEP)
    table["start_s"] = (now_s, *starts_s[first + 1 :])
    table["price"] = np.array(prices[first:]) / J_PER_KWH
    table["spent"][1:] = np.cumsum(np.diff(table["start_s"]) * table["price"][:-1])
    return table
