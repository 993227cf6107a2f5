"""One class's next legs get its workers, in the plan's order."""

from tacl.core.events import ReserveProposed
from tacl.planner.placement import packing, renting, reserving
from tacl.planner.placement.board import Bank, Station
from tacl.planner.placement.gathering import Gathering
from tacl.planner.placement.turn import Turn
from tacl.planner.placement.wants import Want
from tacl.planner.terms import PATIENCE_S

# After so many legs in a row have found no room ahead of their planned starts, no further ones are tried.
MOST_AHEAD = 16


class Dispatch:
    """`reserved` has the workers that each waiting update was last said to keep, and is kept up to date."""

    def __init__(self, turn: Turn, bank: Bank, gathering: Gathering, reserved: dict[str, tuple[str, ...]]) -> None:
        self._turn, self._bank, self._gathering, self._reserved = turn, bank, gathering, reserved
        # A worker that is started now is up by then.
        self._soon_s = turn.now_s + gathering.boot_s + 1e-3
        self._waiting: dict[Want, None] = {}
        # Whether those that wait for company warrant a further worker, if that has been worked out.
        self._opens: bool | None = None
        # By update, until when it waits for company or for a spot worker.
        self.held: dict[str, float] = {}
        # How many idle or starting workers the legs need, if the class is a pool.
        self.workers_needed = 0

    def run(self, wants: list[Want]) -> list[Want]:
        """Start what should start now. Returns the legs that wait for a busy worker."""
        bank, gathering = self._bank, self._gathering
        ready = [want for want in wants if self._is_ready(want)]
        for want in ready:
            # The plan counts on workers that are not opened. Those that are go first to the bounds that press.
            if gathering.saves_by_waiting(want) and gathering.pressed_s(want) <= self._soon_s:
                want.due |= want.latest_start_s >= self._turn.now_s
        ready.sort(key=lambda want: (0, want.latest_start_s) if want.due else (1, want.start_s))
        self._waiting = dict.fromkeys(ready)
        self._start_all()
        patient = self._patient()
        needed, again_s = gathering.workers_needed(patient)
        if bank.can_open:
            self._turn.wake_at(again_s)
        if bank.supply:
            eager = [want for want in self._waiting if not gathering.saves_by_waiting(want)]
            eager += [want for want in wants if self._is_coming(want)]
            # A start is not called off while there is work for it.
            starting = min(len(bank.supply.starting), gathering.workers_for(patient))
            self.workers_needed = max(needed, starting) + gathering.workers_for(eager)
        if bank.can_open and not needed:
            self.held |= {want.name: gathering.pressed_s(want) for want in patient}
        return [want for want in self._waiting if want.name not in self.held]

    def _is_ready(self, want: Want) -> bool:
        if want.moving or (want.on_purpose and not want.late):
            return False
        if not self._bank.vacant and (hope_s := renting.spot_hope_s(self._turn.board, want)) > self._soon_s:
            self.held[want.name] = hope_s
            self._turn.wake_at(hope_s - self._gathering.boot_s)
            return False
        return True

    def _is_coming(self, want: Want) -> bool:
        """It is planned for later, or still runs on another class, and its worker must be started now."""
        running = want.job.running
        if not (want.moving or want.on_purpose) or (running and running.mode.worker_class == self._bank.name):
            return False
        if want.start_s > self._soon_s:
            self._turn.wake_at(want.start_s - self._gathering.boot_s)
            return False
        return want not in self._waiting and renting.spot_hope_s(self._turn.board, want) <= self._soon_s

    def _patient(self) -> list[Want]:
        return [want for want in self._waiting if self._gathering.saves_by_waiting(want)]

    def _start_all(self) -> None:
        queue, has_reserved, fruitless = [*reversed(self._waiting)], False, 0
        while queue and fruitless <= MOST_AHEAD:
            want = queue.pop()
            if stations := self._stations_for(want):
                opens_for_packing = want.needs.packs and not stations[0].planned
                self._turn.start(want, stations)
                del self._waiting[want]
                self._opens, fruitless = None, 0
                if opens_for_packing:  # Those that were passed over may join it.
                    queue = [*reversed(self._waiting)]
            elif not has_reserved and self._needs_whole_workers(want):
                has_reserved = True
                self._reserve(want)
            else:
                fruitless += not want.due

    def _stations_for(self, want: Want) -> list[Station]:
        """Good company, else workers of its own, else a crowd."""
        turn, bank, packs = self._turn, self._bank, want.needs.packs
        if packs and (station := packing.snug_station(turn, want)):
            return [station]
        its_turn = want.due or (want.job.width == 1 and bool(self._reserved.get(want.name)))
        if bank.vacant and its_turn and not self._is_held(want):
            if want.job.width > 1:
                return reserving.vacant_together(turn, want)
            if station := turn.vacant(want):
                return [station]
        if packs:
            left_over = not bank.can_open and sum(map(self._gathering.share, self._waiting)) < 1
            if station := packing.crowded_station(turn, want, even_full=left_over):
                return [station]
        return []

    def _is_held(self, want: Want) -> bool:
        if not self._gathering.saves_by_waiting(want):
            return False
        if self._opens is None:
            self._opens = self._gathering.workers_needed(self._patient())[0] > 0
        return not self._opens

    def _needs_whole_workers(self, want: Want) -> bool:
        """Room that is free in the plan may be on several hosts, beside packed legs, or on workers that leave soon."""
        bank = self._bank
        if bank.supply and len(bank.stations) < bank.supply.capacity:
            return False
        if want.job.width > 1 or (bank.leaving and want.due and bank.vacant and not self._is_held(want)):
            return True
        return bool(bank.packing) and not bank.vacant and self._gathering.share(want) > packing.HEAVY_LOAD

    def _reserve(self, want: Want) -> None:
        turn, bank = self._turn, self._bank
        if (found := reserving.reservation(turn, want)) is None:
            if bank.leaving and want.due:  # No worker stays long enough, so the plan must look elsewhere.
                turn.schedule.delay(want.name, bank.name, turn.now_s + PATIENCE_S)
            return
        start_s = found.ready_s if want.due else max(found.ready_s, want.start_s)
        # Among workers that are all alike, the plan itself keeps enough free until it is due.
        if want.due or len(bank.sites) > 1 or bank.packing:
            turn.reserved |= {station.info.id: start_s for station in found.stations}
            turn.schedule.delay(want.name, bank.name, found.ready_s)
            for tenant in found.pauses:
                # It runs all the epochs that end in time.
                epoch_s = tenant.job.running.mode.epoch_s / tenant.speed if tenant.job.running else 0.0
                if (at_s := start_s - 1.5 * epoch_s) <= turn.now_s:
                    turn.pause(tenant)
                else:
                    turn.wake_at(at_s)
        if want.job.width > 1:
            turn.lendable |= {station.info.id: start_s for station in found.stations}
        names = tuple(sorted(each.info.id for each in found.stations if want.job.width == 1 or not each.planned))
        if self._reserved.get(want.name, ()) != names:
            self._reserved[want.name] = names
            turn.proposals.append(ReserveProposed(want.name, names))
