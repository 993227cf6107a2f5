"""The arrays that the kernels work on. Kernels read a row's fields as attributes.

A job is the row of one request. A model's jobs are chained in order of arrival, and that chain is its lane. A job that
is `joined` is merged into the update of the job before it. The first job of such a group is its leader, and only
leaders have legs. A slot is a leg's position among its leader's legs, and a level is the index of a power limit.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

Row: TypeAlias = Any
Table: TypeAlias = Any

NONE = -1
INF = np.inf
# Times closer than this are the same time.
EPS_S = 1e-5
# An update has at most MAX_LEGS planned legs, and a rebuild move takes out at most MAX_TAKEN updates.
MAX_LEGS, MAX_TAKEN = 4, 6
WINDOWS_PER_CLASS = 5
J_PER_KWH = 3.6e6
# Capacity is counted in parts, and one worker has this many. A leg takes its load times its number of workers.
WORKER = 1000


def _record(*, floats: str = "", ints: str = "", flags: str = "") -> Any:
    kinds = ((floats, "f8"), (ints, "i8"), (flags, "?"))
    return np.dtype((np.record, [(name, kind) for names, kind in kinds for name in names.split()]), align=True)


CONTEXT = _record(
    # ramp_s: class prices reach their full height this far ahead. steps_per_s: the tariff's steps per second.
    # least_price and most_price: the tariff's extremes. penalty: the plan's summed lateness cost.
    floats="now_s overhead_s ramp_s steps_per_s penalty wake_s least_price most_price",
    # The lengths in use of Plan.leaders, Plan.order and Plan.undo; and the job that moves should favour.
    ints="random leader_count leg_count undo_count focus",
    flags="merging",
)
JOB = _record(
    floats=(
        # The request's own bound, and its penalty: miss + per_s × x + eta × (exp(x / scale_s) − 1).
        "arrival_s due_s miss per_s eta scale_s "
        # The samples that it adds to a merge; its least energy cost; the charge per leg and per second of waiting.
        "samples least_cost leg_fee wait_rate "
        # The saving if another request joins it; the odds that one comes; the usual and the longest wait for it.
        "merge_saving merge_odds gap_s longest_gap_s "
        # While it runs: when epoch `boundary_epoch` ends, each further epoch's time and margin, and when observed.
        "boundary_s epoch_s margin_rate seen_s "
        # A gang's workers on `gang_class` cannot all be free before this time.
        "gang_ready_s "
        # Derived for a leader, over its whole group.
        "ready_s first_due_s joined_samples margin_s end_s slack_s cost penalty"
    ),
    ints=(
        "before after lane epochs epochs_done gang_class "
        # While it runs: the class, level and parts of its leg, and the end that the worker has been told.
        "running_class running_level running_parts boundary_epoch until_epoch "
        # Derived: its place in its lane, the last row of its group, the epochs still to plan, and the legs for them.
        "rank last left leg_count"
    ),
    # like_before: it has the recipe of the row before. sealed: its merging is settled. switched: its power limit
    # changes after `boundary_epoch`. must_pause: it has been told to leave its worker then.
    flags="used startable sealed like_before joined movable switched must_pause",
)
# Indexed by job, class and level. A leg's margin is `margin_rate` for each second, plus `risk_s`. Besides its energy it
# costs `rent` for each second, and `fee` for starting a worker.
MODE = _record(
    floats="epoch_s sample_s spare_samples watts startup_s handover_s margin_rate risk_s rent fee",
    ints="parts",
    flags="usable",
)
# A leg that `stays` continues the running leg on the same worker. `not_before_s` is a deliberate wait.
LEG = _record(
    floats="start_s end_s not_before_s cost margin_s",
    ints="worker_class level parts epochs track before after",
    flags="stays",
)
# `price` is what a second of the class is worth to future requests, and `surcharge` is one move's random addition. No
# new leg starts on it before `open_s`. It is `uneven` unless its size is fixed and each leg takes one whole worker.
CLASS = _record(floats="price surcharge open_s", ints="capacity first_track track_count mark_count", flags="uneven")
# Capacity over time: from `at_s` on, the class has `gone` workers fewer.
DEPARTURE = _record(floats="at_s", ints="worker_class gone")
# Prices are per joule, and `spent` is the cost of one watt from the first step's start to this one's.
STEP = _record(floats="start_s price spent")
# A chain of legs that one worker of an even class could run. The real worker is picked when a leg starts.
TRACK = _record(floats="open_s free_s", ints="worker_class first last")
# At `at_s`, a class's parts in use change by `change`.
MARK = _record(floats="at_s", ints="change")
# A span in which a class has room for the job that is being inserted, and that job's times and costs there.
WINDOW = _record(
    floats="from_s to_s epoch_s lead_s handover_s watts margin_rate risk_s price surcharge fee start_fee least_rate",
    ints="worker_class level",
    flags="stays",
)
# The epochs of one job that are to be inserted as legs from `slot` on, and the best one or two legs found so far.
# It `ends` the update if no leg follows, and `splits` if it may use two legs.
INSERTION = _record(
    floats="from_s to_s margin_s cost start_s second_start_s",
    ints="job slot epochs window_count window second_window first_epochs",
    flags="ends splits",
)
# A leg's times and costs before a shift move, so that the move can be undone.
UNDO = _record(floats="start_s end_s cost margin_s job_cost job_end_s job_penalty", ints="node")


class Plan(NamedTuple):
    """One shard's problem, its current plan and the kernels' scratch space."""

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
    insertions: Table
    saved_jobs: Table
    saved_legs: Table
    undo: Table
    leaders: Table
    order: Table
    spare_order: Table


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
        insertions=np.zeros(MAX_TAKEN, INSERTION),
        saved_jobs=np.zeros(MAX_TAKEN, JOB),
        saved_legs=np.zeros((MAX_TAKEN, MAX_LEGS), LEG),
        undo=np.zeros(legs, UNDO),
        leaders=np.zeros(jobs, np.int64),
        order=np.zeros(legs, np.int64),
        spare_order=np.zeros(legs, np.int64),
    )


def tariff_table(starts_s: tuple[float, ...], prices: tuple[float, ...], now_s: float) -> Table:
    """The tariff's steps, from the one in force at `now_s` on."""
    first = max(0, int(np.searchsorted(starts_s, now_s, "right")) - 1)
    if len(set(prices[first:])) == 1:
        first = len(prices) - 1
    table = np.zeros(len(prices) - first, STEP)
    table["start_s"] = (now_s, *starts_s[first + 1 :])
    table["price"] = np.array(prices[first:]) / J_PER_KWH
    table["spent"][1:] = np.cumsum(np.diff(table["start_s"]) * table["price"][:-1])
    return table
