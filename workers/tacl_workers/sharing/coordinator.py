"""Decides what each of a worker's legs may use, from what is seen of them. It has no I/O, clock or randomness."""

from collections.abc import Sequence

from msgspec.structs import replace

from tacl.core.domain import NEVER, Amount, Leg, Value
from tacl_workers.sharing.memory import MARGIN, SLICE, Need, Trader, divide
from tacl_workers.sharing.probe import Probe
from tacl_workers.sharing.seats import is_planned

# How long a neighbour may take to pause or to shrink.
ACKNOWLEDGE_S = 10.0
# A hook that has not been heard for this long is busy with something else, so signals take over.
QUIET_S = 1.0
# A guaranteed trainer that has ended no batch after this long, or an epoch without the hook, reports none.
UNPACED_S = 60.0
_ROUNDING_GB = 1e-6


class Pace(Value, frozen=True):
    """What a trainer's hook reports."""

    # It counts the reports.
    beat: int = 0
    # The last grant whose cap it has applied.
    serial: int = 0
    paused: bool = False
    # Running totals for this phase, less the time that it was made to idle.
    phase: str = "training"
    batches: int = 0
    busy_s: Amount = 0.0
    # Its most, with what it spilled; and the least that it can run in, if it can be capped.
    peak_gb: Amount = 0.0
    floor_gb: Amount | None = None


class Seen(Value, frozen=True):
    """One leg as it is now."""

    leg: Leg
    # It has a process, or has had its last one; or it is being killed.
    running: bool = False
    through: bool = False
    dying: bool = False
    epochs_done: int = 0
    power_limit_w: float | None = None
    # Of the memory that the worker is sized by, and of the host's.
    used_gb: float = 0.0
    host_gb: float = 0.0
    # Its hook's latest report, while its trainer runs; and whether the hook has ever made one.
    pace: Pace | None = None
    hooked: bool = False


class Grant(Value, frozen=True):
    """What a leg may use. `serial` rises whenever the cap changes."""

    share: float = 1.0
    cap_gb: float | None = None
    serial: int = 0
    # A guaranteed or packed leg spills ahead of its cap too, but is never refused memory.
    guaranteed: bool = False
    # Its trainer may be started.
    admitted: bool = False
    # Signals hold it to its share, since no hook does.
    signalled: bool = False
    # It runs at the lowest priority.
    low_priority: bool = False
    # On a GPU whose guaranteed leg has neighbours, their share. Its hook announces gaps, and theirs wait for them.
    neighbours_share: float | None = None
    # Why it must end, if it must.
    evicted: str = ""


class _Entry:
    """What the coordinator knows of one leg."""

    def __init__(self, seen: Seen, now_s: float) -> None:
        self.seen, self.grant = seen, Grant()
        self.peak_gb, self.hooked, self.paced = 0.0, False, False
        self.running_s = self.owing_s = NEVER
        self.heard_s = self.batch_s = now_s
        # By serial, the caps that its hook may still be going by.
        self.caps_gb: dict[int, float] = {}

    def see(self, seen: Seen, now_s: float) -> None:
        before, pace, self.seen = self.seen.pace or Pace(), seen.pace, seen
        self.peak_gb = max(self.peak_gb, seen.used_gb, pace.peak_gb if pace else 0.0)
        if seen.running:
            self.running_s = min(self.running_s, now_s)
        self.hooked |= seen.hooked or pace is not None
        if pace:
            self.paced |= pace.batches > 0
            self.heard_s = now_s if pace.beat != before.beat else self.heard_s
            self.batch_s = now_s if (pace.phase, pace.batches) != (before.phase, before.batches) else self.batch_s
            self.caps_gb = {serial: gb for serial, gb in self.caps_gb.items() if serial >= pace.serial}

    def change(self, **changes: object) -> None:
        self.grant = replace(self.grant, **changes)

    def cap(self, cap_gb: float | None) -> None:
        if cap_gb != self.grant.cap_gb:
            self.change(cap_gb=cap_gb, serial=self.grant.serial + 1)
        # Where it cannot be capped, only the room that is kept for it moves.
        self.caps_gb = self.caps_gb if self.floor_gb is not None else {}
        self.caps_gb[self.grant.serial] = NEVER if cap_gb is None else cap_gb

    @property
    def floor_gb(self) -> float | None:
        return self.seen.pace.floor_gb if self.seen.pace else None

    @property
    def need(self) -> Need:
        want_gb = 0.0 if self.seen.through else MARGIN * max(self.seen.leg.memory_gb, self.peak_gb)
        return Need(want_gb if self.floor_gb is None else min(self.floor_gb, want_gb), want_gb)

    @property
    def claim_gb(self) -> float:
        """The most that it may be using."""
        return max(self.caps_gb.values(), default=0.0)

    @property
    def still(self) -> bool:
        return not self.seen.running or (self.grant.signalled and not self.grant.share)


class Coordinator:
    """A worker runs several packed legs, or else one guaranteed leg at most, with up to `neighbours` beside it.

    `capacity_gb` is what its legs can have together. `low_priority`: neighbours can be put at the lowest priority.
    """

    def __init__(self, capacity_gb: float, *, neighbours: int, gpu: bool, low_priority: bool = False) -> None:
        self.capacity_gb, self._most_neighbours = capacity_gb, neighbours
        self._gpu, self._low_priority = gpu, low_priority
        # In the order in which the legs came, or last changed their kind.
        self._entries: dict[str, _Entry] = {}
        # A packed leg with no other beside it counts as the guaranteed one.
        self._guaranteed: _Entry | None = None
        self._probes: dict[str, Probe] = {}
        self._power_limit_w: float | None = None
        self._trader: Trader | None = None
        # The profiles whose last guaranteed leg reported no batch times.
        self._unpaced: set[str] = set()
        # The guaranteed leg has had a baseline.
        self.measured = False

    @property
    def paced(self) -> bool:
        return self._guaranteed is None or self._guaranteed.paced

    @property
    def unwanted_gb(self) -> float:
        """The largest peak that one more leg may have."""
        wanted_gb = self._reserve_gb() + sum(entry.need.want_gb for entry in self._neighbours())
        return max(0.0, self.capacity_gb - wanted_gb) / MARGIN

    def decide(self, legs: Sequence[Seen], now_s: float, gap_share: float = 0.0) -> dict[str, Grant]:
        """By attempt. Call it several times a second, and whenever a leg comes, goes or changes.

        `gap_share` is the share of the time that lies in the guaranteed leg's gaps, if they are known.
        """
        self._take_in(legs, now_s)
        self._evict_displaced()
        self._evict_misfits(now_s)
        share = self._probe(now_s, gap_share)
        self._set_caps()
        self._hold_to(share, now_s)
        return {attempt: entry.grant for attempt, entry in self._entries.items()}

    def _neighbours(self) -> list[_Entry]:
        """Oldest first."""
        return [each for each in self._entries.values() if not is_planned(each.seen.leg) and not self._is_going(each)]

    def _planned(self) -> list[_Entry]:
        return [each for each in self._entries.values() if is_planned(each.seen.leg) and not self._is_going(each)]

    @staticmethod
    def _is_going(entry: _Entry) -> bool:
        return entry.seen.dying or bool(entry.grant.evicted)

    def _take_in(self, legs: Sequence[Seen], now_s: float) -> None:
        present = {seen.leg.attempt: seen for seen in legs}
        self._entries = {attempt: each for attempt, each in self._entries.items() if attempt in present}
        for attempt, seen in present.items():
            entry = self._entries.get(attempt) or self._entries.setdefault(attempt, _Entry(seen, now_s))
            if is_planned(seen.leg) and (not is_planned(entry.seen.leg) or seen.leg.packed != entry.seen.leg.packed):
                self._entries[attempt] = self._entries.pop(attempt)
            if seen.pace and not entry.hooked and not self._low_priority:
                # Its start-up has left the GPU alone, so the share has risen untested.
                for probe in self._probes.values():
                    probe.back_off()
            entry.see(seen, now_s)

    def _evict_displaced(self) -> None:
        """Of legs that cannot run together, the newest stays. But a worker that takes neighbours ends those first."""
        staying = [each for each in reversed(self._entries.values()) if not self._is_going(each)]
        if self._most_neighbours:
            staying.sort(key=lambda each: not is_planned(each.seen.leg))
        kept, packed = 0, True
        for entry in staying:
            leg = entry.seen.leg
            is_neighbour = not is_planned(leg) and kept <= self._most_neighbours and not (packed and kept > 1)
            if not kept or (packed and leg.packed) or is_neighbour:
                kept, packed = kept + 1, packed and leg.packed
            else:
                entry.change(evicted="another leg has taken its place")
        planned, before = self._planned(), self._guaranteed
        self._guaranteed = planned[0] if len(planned) == 1 else None
        if self._guaranteed is not before:
            self._probes, self.measured = {}, False

    def _reserve_gb(self) -> float:
        """What is kept for the guaranteed leg: everything, until its need is known."""
        if (guaranteed := self._guaranteed) is None or guaranteed.seen.through:
            return 0.0
        known = guaranteed.seen.leg.memory_gb or (guaranteed.paced and guaranteed.peak_gb)
        return min(self.capacity_gb, guaranteed.need.want_gb) if known else NEVER

    def _evict_misfits(self, now_s: float) -> None:
        neighbours, guaranteed = self._neighbours(), self._guaranteed
        if guaranteed:
            profile = guaranteed.seen.leg.profile
            if guaranteed.paced:
                self._unpaced.discard(profile)
            elif (guaranteed.seen.epochs_done and not guaranteed.hooked) or now_s - guaranteed.running_s > UNPACED_S:
                self._unpaced.add(profile)
            while neighbours and profile in self._unpaced:
                if not (neighbour := neighbours.pop()).seen.through:
                    neighbour.change(evicted="the guaranteed trainer reports no batch times")
        room_gb = self.capacity_gb - self._reserve_gb()
        for number, neighbour in enumerate(neighbours):
            if (
                neighbour.need.floor_gb <= room_gb + _ROUNDING_GB
                or neighbour.seen.through
                or not (guaranteed or number)
            ):
                room_gb -= neighbour.need.floor_gb
            else:
                neighbour.change(evicted="there is no memory for it")

    def _probe(self, now_s: float, gap_share: float) -> float:
        """The share of the time in which the neighbours compute, all at once."""
        if (guaranteed := self._guaranteed) is None:
            return 1.0
        if (pace := guaranteed.seen.pace) is None:
            return 0.0
        if guaranteed.seen.power_limit_w != self._power_limit_w:
            self._probes, self._power_limit_w = {}, guaranteed.seen.power_limit_w
        if pace.phase not in self._probes:
            self._probes[pace.phase] = Probe(low_priority=self._low_priority)
        probe = self._probes[pace.phase]
        if probe.baseline_s and now_s - guaranteed.batch_s > probe.patience_s:
            probe.distrust()
        alone = all(each.still for each in self._entries.values() if each is not guaranteed)
        wanted = any(not each.seen.through for each in self._neighbours()) and not guaranteed.seen.leg.hurried
        probe.observe(pace.batches, pace.busy_s, alone=alone, wanted=wanted, gap_share=gap_share)
        self.measured |= probe.baseline_s is not None
        return probe.share

    def _set_caps(self) -> None:
        """A cap falls at once, and rises only into memory that the others are known to have let go."""
        neighbours, guaranteed = self._neighbours(), self._guaranteed
        if len(self._entries) == 1 or len(self._planned()) > 1:
            for entry in (*neighbours, *self._planned()):
                entry.cap(None)
            return
        spare_gb = max(0.0, self.capacity_gb - self._reserve_gb())
        targets_gb = self._targets_gb({each.seen.leg.attempt: each.need for each in neighbours}, spare_gb)
        others = [each for each in self._entries.values() if each is not guaranteed]
        for neighbour in neighbours:
            free_gb = spare_gb - sum(each.claim_gb for each in others if each is not neighbour)
            most_gb = max(free_gb, neighbour.grant.cap_gb or 0.0, neighbour.need.floor_gb)
            neighbour.cap(min(targets_gb[neighbour.seen.leg.attempt], most_gb))
        if guaranteed:
            left_gb = self.capacity_gb - sum(min(each.claim_gb, each.need.want_gb) for each in others)
            guaranteed.cap(max(0.0, left_gb) if others else None)

    def _targets_gb(self, needs: dict[str, Need], spare_gb: float) -> dict[str, float]:
        if self._guaranteed and not self.measured:
            return {attempt: need.floor_gb for attempt, need in needs.items()}
        caps_gb = divide(spare_gb, needs, len(needs) + bool(self._guaranteed))
        if self._guaranteed or sum(need.want_gb for need in needs.values()) <= spare_gb:
            self._trader = None
            return caps_gb
        if self._trader is None or self._trader.needs != needs:
            self._trader = Trader(caps_gb, needs, SLICE * self.capacity_gb)
        paces = {attempt: self._entries[attempt].seen.pace or Pace() for attempt in needs}
        if all(pace.phase == "training" for pace in paces.values()):
            self._trader.observe({attempt: (pace.batches, pace.busy_s) for attempt, pace in paces.items()})
        return self._trader.caps_gb

    def _hold_to(self, share: float, now_s: float) -> None:
        neighbours, guaranteed = self._neighbours(), self._guaranteed
        claimed_gb = sum(each.claim_gb for each in neighbours)
        spare_gb = max(0.0, self.capacity_gb - self._reserve_gb())
        short = len(neighbours) + bool(guaranteed) > 1 and claimed_gb > spare_gb + _ROUNDING_GB
        going = [each for each in self._entries.values() if self._is_going(each)]
        neighbours_share = share if self._gpu and guaranteed and neighbours else None
        for neighbour in neighbours:
            pace, grant = neighbour.seen.pace, neighbour.grant
            # One that is in the way must run on to the end of its batch, where it can shrink.
            in_the_way = short and neighbour.claim_gb > (grant.cap_gb or 0.0)
            quiet = pace is None or now_s - neighbour.heard_s > QUIET_S or (pace.paused and not share)
            neighbour.change(
                share=share,
                guaranteed=False,
                admitted=grant.admitted or bool(share and not short and not going),
                # A signal stops a processor's work at once, while a GPU works on through all that is queued.
                signalled=(quiet or not self._gpu) and not in_the_way,
                neighbours_share=neighbours_share,
                low_priority=self._low_priority and guaranteed is not None and not in_the_way,
            )
            owes = in_the_way or not (share or neighbour.still)
            neighbour.owing_s = min(neighbour.owing_s, now_s) if owes else NEVER
        for late in (each for each in neighbours if now_s - each.owing_s >= ACKNOWLEDGE_S):
            # A leg that has done no work yet is the lesser loss.
            if newcomers := [each for each in neighbours if not each.grant.admitted and not guaranteed]:
                newcomers[-1].change(evicted="no memory was freed for it in time")
            else:
                late.change(evicted=f"it did not give way within {ACKNOWLEDGE_S:g} s")
        for entry in going:
            entry.change(signalled=False, low_priority=False)
        cleared = not short and not going and all(each.still for each in neighbours)
        for entry in self._planned():
            entry.change(share=1.0, guaranteed=True, admitted=entry.grant.admitted or cleared)
            entry.change(signalled=False, low_priority=False, neighbours_share=neighbours_share)
