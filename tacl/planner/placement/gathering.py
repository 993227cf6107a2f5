"""How many workers of a class should be in use.

A worker costs something merely for being in use: a GPU draws power for holding any process, and a pool's worker costs
its rent and idle power from its start. So work with slack gathers until it can fill one, and a worker that cannot be
kept full is given up. Bounds come first: enough workers are opened, early enough, for all the work to meet them.
"""

from collections import deque
from collections.abc import Sequence
from math import ceil, floor

from tacl.core.domain import NEVER
from tacl.planner import terms
from tacl.planner.changes import Job
from tacl.planner.placement.board import Bank, Station
from tacl.planner.placement.packing import SNUG_LOAD
from tacl.planner.placement.turn import Turn, latest
from tacl.planner.placement.wants import Want
from tacl.planner.terms import FULL_LOAD, WORTH_WAITING_J

# An update that waits for company leaves this share of its bound unused, besides its margin.
SPARE_BOUND = 0.02
# Company is given up on after a silence of this many times the longest recent gap between arrivals.
SILENCE = 2.0
# A further worker is opened once the bounds need this much more than the workers in use.
SHORTFALL = 0.6
# Without a bound that presses, a worker is started only for this many times its start-up of work.
BOOTS_OF_WORK = 40.0
# Legs are paused only if that saves this many times what their handovers cost.
PAUSE_GAIN = 1.5


class Arrivals:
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

    def hope_until_s(self, by_s: float) -> float:
        """Until when a further one may be expected, by work that can wait no longer than `by_s`."""
        if self._last is None:
            return -NEVER
        last_s = self._last[0]
        return min(last_s + SILENCE * max((each for each in self._gaps_s if last_s + each < by_s), default=0.0), by_s)


class Gathering:
    """`price` is the usual one per joule."""

    def __init__(self, turn: Turn, bank: Bank, arrivals: Arrivals, price: float, cells: int) -> None:
        self._turn, self._bank, self._arrivals, self._cells = turn, bank, arrivals, cells
        supply = bank.supply
        self.boot_s = supply.boot_s if supply else 0.0
        # What a worker in use costs, as the watts that cost as much.
        self._rented_w = supply.policy.idle_watts + supply.policy.hourly_price / 3600 / price if supply else 0.0
        self._in_use_w = bank.example.awake_watts + self._rented_w

    def share(self, want: Want) -> float:
        return terms.share(want.mode, self._bank.example) * want.job.width

    def workers_for(self, wants: Sequence[Want]) -> int:
        return _workers_for([self.share(each) for each in wants])

    def saves_by_waiting(self, want: Want) -> bool:
        """It would leave much of a worker unused, or could share a worker's start."""
        return not want.job.unknown and bool(self._rented_w or (self._in_use_w and self.share(want) < 1))

    def pressed_s(self, want: Want) -> float:
        """When it must have a worker, with room to be slowed by its company."""
        slowed_s = (SNUG_LOAD - 1) * want.takes_s * want.mode.needs.packs
        return min(want.latest_start_s, want.dearer_s - want.takes_s) - slowed_s - self._spare_s(want.job)

    def _spare_s(self, job: Job) -> float:
        return SPARE_BOUND * min(job.due_s - job.bounds[0].arrival_s, terms.PATIENCE_S)

    def workers_needed(self, wants: Sequence[Want]) -> tuple[int, float]:
        """How many further workers these should have once they could be started, and when to ask again."""
        now_s, boot_s = self._turn.now_s, self.boot_s
        if not wants:
            return 0, NEVER
        shares, pressed_s = [self.share(each) for each in wants], [self.pressed_s(each) - boot_s for each in wants]
        work_s = sum(share * want.takes_s for share, want in zip(shares, wants, strict=True))
        unused_s = sum(max(1 - share, 0.0) * want.takes_s for share, want in zip(shares, wants, strict=True))
        worth_waiting = unused_s * self._in_use_w + boot_s * self._rented_w >= WORTH_WAITING_J
        hope_s = self._arrivals.hope_until_s(min(pressed_s))
        in_use = len(self._bank.stations) - self._bank.vacant
        fills = sum(shares) >= 1 and work_s >= max(want.takes_s for want in wants)
        starts = self.boot_s > 0 and not self._bank.vacant
        plenty = floor(work_s / (BOOTS_OF_WORK * boot_s)) - in_use if starts else 1
        # On a worker that is in use they will find company sooner or later.
        despairs = (not worth_waiting or hope_s <= now_s) and not (in_use and starts)
        urgent = [share for share, at_s in zip(shares, pressed_s, strict=True) if at_s <= now_s]
        for_bounds, again_s = self._for_bounds(wants, shares, in_use)
        needed = max(_workers_for(urgent), for_bounds, plenty * fills, ceil(shares[0]) * despairs)
        needed = needed and max(needed, wants[0].job.width)  # Part of a gang is of no use.
        later_s = [at_s for at_s in (*pressed_s, hope_s, again_s) if at_s > now_s]
        return min(needed, _workers_for(shares)), min(later_s, default=NEVER)

    def _for_bounds(self, wants: Sequence[Want], shares: list[float], in_use: int) -> tuple[int, float]:
        """The further workers that it takes to do all the work by its bounds, and when that will be one more."""
        now_s, needed, again_s, work_s = self._turn.now_s, 0.0, NEVER, 0.0
        starting_s = self._bank.supply.starting.values() if self._bank.supply else ()
        wait_s, time_s = max(min(starting_s, default=now_s) + self.boot_s - now_s, 0.0), 0.0
        ends_s = [self.pressed_s(want) + want.takes_s * SNUG_LOAD - wait_s for want in wants]
        for end_s, share, want in sorted(zip(ends_s, shares, wants, strict=True), key=lambda each: each[0]):
            work_s += share * want.takes_s * self._cells
            time_s = max(end_s - now_s, want.takes_s * SNUG_LOAD, time_s, 1e-9)
            needed = max(needed, work_s / time_s - in_use)
            again_s = min(again_s, now_s + ((in_use + SHORTFALL) * time_s - work_s) / SHORTFALL)
        return floor(needed + 1 - SHORTFALL + 1e-6), again_s

    def pause_stragglers(self) -> None:
        """Give up the emptiest worker that nothing is left to fill, if its legs can wait for the next company."""
        if not self._in_use_w:
            return
        for station in sorted(latest(self._bank.unfilled), key=lambda each: each.load):
            if station.load < FULL_LOAD and self._is_worth_pausing(station):
                for tenant in list(station.planned.values()):
                    self._turn.pause(tenant)
                return

    def _is_worth_pausing(self, station: Station) -> bool:
        turn, now_s = self._turn, self._turn.now_s
        left_s, unused_s, work_s, handovers_j, pressed_s = 0.0, 0.0, 0.0, 0.0, NEVER
        for tenant in station.planned.values():
            prospect, running = turn.prospect(tenant), tenant.job.running
            if running is None or not prospect.movable:
                return False
            mode, own_s = running.mode, prospect.end_s - prospect.boundary_s
            share = terms.share(mode, station.info)
            left_s, work_s, unused_s = max(left_s, own_s), work_s + share * own_s, unused_s + (1 - share) * own_s
            own_w = mode.watts - station.info.awake_watts + share * self._in_use_w
            handovers_j += mode.handover_s * own_w * (own_s > 0)
            room_s = prospect.slack_s - 2 * mode.handover_s - (SNUG_LOAD - 1) * own_s - 2 * self._spare_s(tenant.job)
            pressed_s = min(pressed_s, prospect.boundary_s + room_s - self.boot_s if own_s else NEVER)
        saves_j = (left_s - work_s) * self._in_use_w
        # They may come to need a start of their own: the less slack, the likelier.
        restart_j = self.boot_s * self._rented_w * min(1.0, 10 * self.boot_s / max(pressed_s - now_s, 1e-9))
        hopeful = self._arrivals.hope_until_s(pressed_s) > now_s + min(left_s, (pressed_s - now_s) / 2) > now_s
        worth_waiting = unused_s * self._in_use_w >= 1.2 * WORTH_WAITING_J
        return hopeful and worth_waiting and saves_j > PAUSE_GAIN * handovers_j + restart_j


def _workers_for(shares: Sequence[float]) -> int:
    whole = sum(share for share in shares if share >= 1)
    return round(whole) + ceil((sum(shares) - whole) / SNUG_LOAD - 1e-9)
