"""Decides how many workers of a class should be in use.

A worker costs something merely for being in use: a GPU draws power for holding any process, and a pool's worker costs
rent and idle power from its start. So work with slack is deferred until there is enough to fill a worker, and a worker
that cannot be kept full is emptied. Bounds come first: enough workers are taken into use, early enough, to meet them.
"""

from collections import deque
from collections.abc import Sequence
from math import ceil, floor

from tacl.core.domain import NEVER
from tacl.planner import penalties
from tacl.planner.merging import WORTH_WAITING_J
from tacl.planner.observation import UpdateInfo
from tacl.planner.placement.allocation import ClassState, WorkerState
from tacl.planner.placement.next_legs import NextLeg
from tacl.planner.placement.packing import PACKED_LOAD
from tacl.planner.placement.round import Round, newest
from tacl.planner.rates import FULL_LOAD, worker_share

# A deferred update leaves this share of its bound unused, besides its margin.
SPARE_BOUND = 0.02
# No more updates are expected after a silence of this many times the longest recent gap between arrivals.
SILENCE = 2.0
# A further worker is taken into use once the bounds need this many workers more than are in use.
SHORTFALL = 0.6
# Unless a bound is at risk, a worker is started only for work that takes this many times its boot time.
BOOTS_OF_WORK = 40.0
# Legs are paused only if that saves this many times what their handovers cost.
PAUSE_GAIN = 1.5


class ArrivalForecast:
    """The gaps between the updates of different models that could share a class's workers."""

    def __init__(self) -> None:
        self._gaps_s: deque[float] = deque(maxlen=256)
        self._last: tuple[float, str] | None = None

    def note(self, at_s: float, model: str) -> None:
        if self._last and at_s < self._last[0]:
            return
        if self._last and model != self._last[1]:
            self._gaps_s.append(at_s - self._last[0])
        self._last = at_s, model

    def expected_until_s(self, by_s: float) -> float:
        """Until when another update can be expected, for work that can wait no longer than `by_s`."""
        if self._last is None:
            return -NEVER
        last_s = self._last[0]
        return min(last_s + SILENCE * max((each for each in self._gaps_s if last_s + each < by_s), default=0.0), by_s)


class Consolidation:
    """`price` is the typical price per joule, and `shards` is how many shards share the class."""

    def __init__(
        self, round_: Round, class_state: ClassState, arrivals: ArrivalForecast, price: float, shards: int
    ) -> None:
        self._round, self._class_state, self._arrivals, self._shards = round_, class_state, arrivals, shards
        pool = class_state.pool
        self.boot_s = pool.boot_s if pool else 0.0
        # A rented worker's cost, as the watts that would cost as much.
        self._rented_w = pool.policy.idle_watts + pool.policy.hourly_price / 3600 / price if pool else 0.0
        self._in_use_w = class_state.example.awake_watts + self._rented_w

    def share(self, leg: NextLeg) -> float:
        return worker_share(leg.mode, self._class_state.example) * leg.update.width

    def workers_for(self, legs: Sequence[NextLeg]) -> int:
        return _workers_for([self.share(each) for each in legs])

    def saves_by_waiting(self, leg: NextLeg) -> bool:
        """Whether the leg would leave part of a worker unused, or could share the cost of starting one."""
        return not leg.update.unknown and bool(self._rented_w or (self._in_use_w and self.share(leg) < 1))

    def start_by_s(self, leg: NextLeg) -> float:
        """When the leg must have a worker, allowing for the slowdown of packing and for a rise in the price."""
        slowed_s = (PACKED_LOAD - 1) * leg.takes_s * leg.mode.needs.packs
        return min(leg.latest_start_s, leg.price_rise_s - leg.takes_s) - slowed_s - self._spare_s(leg.update)

    def _spare_s(self, update: UpdateInfo) -> float:
        return SPARE_BOUND * min(update.due_s - update.bounds[0].arrival_s, penalties.PATIENCE_S)

    def workers_needed(self, legs: Sequence[NextLeg]) -> tuple[int, float]:
        """How many further workers these deferrable legs should get, and when to ask again."""
        now_s, boot_s = self._round.now_s, self.boot_s
        if not legs:
            return 0, NEVER
        shares, start_by_s = [self.share(each) for each in legs], [self.start_by_s(each) - boot_s for each in legs]
        work_s = sum(share * leg.takes_s for share, leg in zip(shares, legs, strict=True))
        unused_s = sum(max(1 - share, 0.0) * leg.takes_s for share, leg in zip(shares, legs, strict=True))
        worth_waiting = unused_s * self._in_use_w + boot_s * self._rented_w >= WORTH_WAITING_J
        expected_s = self._arrivals.expected_until_s(min(start_by_s))
        in_use = len(self._class_state.workers) - self._class_state.vacant
        fills = sum(shares) >= 1 and work_s >= max(leg.takes_s for leg in legs)
        starts = self.boot_s > 0 and not self._class_state.vacant
        plenty = floor(work_s / (BOOTS_OF_WORK * boot_s)) - in_use if starts else 1
        # Rather than start another worker, they wait for room on one that is in use.
        stops_waiting = (not worth_waiting or expected_s <= now_s) and not (in_use and starts)
        urgent = [share for share, at_s in zip(shares, start_by_s, strict=True) if at_s <= now_s]
        for_bounds, again_s = self._for_bounds(legs, shares, in_use)
        needed = max(_workers_for(urgent), for_bounds, plenty * fills, ceil(shares[0]) * stops_waiting)
        needed = needed and max(needed, legs[0].update.width)  # Part of a gang is of no use.
        later_s = [at_s for at_s in (*start_by_s, expected_s, again_s) if at_s > now_s]
        return min(needed, _workers_for(shares)), min(later_s, default=NEVER)

    def _for_bounds(self, legs: Sequence[NextLeg], shares: list[float], in_use: int) -> tuple[int, float]:
        """The further workers that it takes to do all the work by its bounds, and when that will be one more."""
        now_s, needed, again_s, work_s = self._round.now_s, 0.0, NEVER, 0.0
        starting_s = self._class_state.pool.starting.values() if self._class_state.pool else ()
        wait_s, time_s = max(min(starting_s, default=now_s) + self.boot_s - now_s, 0.0), 0.0
        ends_s = [self.start_by_s(leg) + leg.takes_s * PACKED_LOAD - wait_s for leg in legs]
        for end_s, share, leg in sorted(zip(ends_s, shares, legs, strict=True), key=lambda each: each[0]):
            work_s += share * leg.takes_s * self._shards
            time_s = max(end_s - now_s, leg.takes_s * PACKED_LOAD, time_s, 1e-9)
            needed = max(needed, work_s / time_s - in_use)
            again_s = min(again_s, now_s + ((in_use + SHORTFALL) * time_s - work_s) / SHORTFALL)
        return floor(needed + 1 - SHORTFALL + 1e-6), again_s

    def pause_underused_worker(self) -> None:
        """Pause the legs of the least loaded worker, if they can wait for more work and that saves energy."""
        if not self._in_use_w:
            return
        for worker in sorted(newest(self._class_state.unfilled), key=lambda each: each.load):
            if worker.load < FULL_LOAD and self._is_worth_pausing(worker):
                for placed in list(worker.planned.values()):
                    self._round.pause(placed)
                return

    def _is_worth_pausing(self, worker: WorkerState) -> bool:
        round_, now_s = self._round, self._round.now_s
        left_s, unused_s, work_s, handovers_j, start_by_s = 0.0, 0.0, 0.0, 0.0, NEVER
        for placed in worker.planned.values():
            leg_times, running = round_.leg_times(placed), placed.update.running
            if running is None or not leg_times.movable:
                return False
            mode, own_s = running.mode, leg_times.end_s - leg_times.boundary_s
            share = worker_share(mode, worker.info)
            left_s, work_s, unused_s = max(left_s, own_s), work_s + share * own_s, unused_s + (1 - share) * own_s
            own_w = mode.watts - worker.info.awake_watts + share * self._in_use_w
            handovers_j += mode.handover_s * own_w * (own_s > 0)
            room_s = (
                leg_times.slack_s - 2 * mode.handover_s - (PACKED_LOAD - 1) * own_s - 2 * self._spare_s(placed.update)
            )
            start_by_s = min(start_by_s, leg_times.boundary_s + room_s - self.boot_s if own_s else NEVER)
        saves_j = (left_s - work_s) * self._in_use_w
        # The paused legs may later need a worker started for them. The less slack they have, the likelier that is.
        restart_j = self.boot_s * self._rented_w * min(1.0, 10 * self.boot_s / max(start_by_s - now_s, 1e-9))
        expects_more = (
            self._arrivals.expected_until_s(start_by_s) > now_s + min(left_s, (start_by_s - now_s) / 2) > now_s
        )
        worth_waiting = unused_s * self._in_use_w >= 1.2 * WORTH_WAITING_J
        return expects_more and worth_waiting and saves_j > PAUSE_GAIN * handovers_j + restart_j


def _workers_for(shares: Sequence[float]) -> int:
    whole = sum(share for share in shares if share >= 1)
    return round(whole) + ceil((sum(shares) - whole) / PACKED_LOAD - 1e-9)
