"""Decides what each of a worker's legs may use, from what is seen of them. It has no I/O, clock or randomness."""

from collections.abc import Sequence

from msgspec.structs import replace

from tacl.core.domain import NEVER, Amount, Leg, Value
from tacl_workers.sharing.memory import MARGIN, SLICE, Need, Trader, divide
from tacl_workers.sharing.probe import Probe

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
    used_gb: float = 0.0
    pace: Pace | None = None


class Grant(Value, frozen=True):
    """What a leg may use. `serial` rises whenever the cap changes."""

    share: float = 1.0
    cap_gb: float | None = None
    serial: int = 0
    # A guaranteed leg spills ahead of its cap too, but is never refused memory.
    guaranteed: bool = False
    # Its trainer may be started.
    admitted: bool = False
    # Signals hold it to its share, since no hook does.
    signalled: bool = False
    # It runs at the lowest priority.
    yielding: bool = False
    # Why it must end, if it must.
    evicted: str = ""


class _Tenant:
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
        if pace:
            self.hooked, self.paced = True, self.paced or pace.batches > 0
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
    """`capacity_gb` is what its legs can have together. `yielding`: neighbours can be put at the lowest priority."""

    def __init__(self, capacity_gb: float, *, yielding: bool = False) -> None:
        self.capacity_gb, self._yielding = capacity_gb, yielding
        self._tenants: dict[str, _Tenant] = {}
        self._owner: _Tenant | None = None
        self._probes: dict[str, Probe] = {}
        self._power_limit_w: float | None = None
        self._trader: Trader | None = None
        # The profiles whose last guaranteed leg reported no batch times.
        self._unpaced: set[str] = set()
        # The guaranteed leg has had a baseline.
        self.measured = False

    @property
    def paced(self) -> bool:
        return self._owner is None or self._owner.paced

    @property
    def unwanted_gb(self) -> float:
        """The largest peak that one more leg may have."""
        wanted_gb = self._reserve_gb() + sum(tenant.need.want_gb for tenant in self._neighbours())
        return max(0.0, self.capacity_gb - wanted_gb) / MARGIN

    def decide(self, legs: Sequence[Seen], now_s: float) -> dict[str, Grant]:
        """By attempt. Call it several times a second, and whenever a leg comes, goes or changes."""
        self._take_roll(legs, now_s)
        self._evict_misfits(now_s)
        share = self._probe(now_s)
        self._set_caps()
        self._hold_to(share, now_s)
        return {attempt: tenant.grant for attempt, tenant in self._tenants.items()}

    def _neighbours(self) -> list[_Tenant]:
        """Oldest first."""
        return [each for each in self._tenants.values() if each is not self._owner and not self._is_going(each)]

    @staticmethod
    def _is_going(tenant: _Tenant) -> bool:
        return tenant.seen.dying or bool(tenant.grant.evicted)

    def _take_roll(self, legs: Sequence[Seen], now_s: float) -> None:
        present, before = {seen.leg.attempt: seen for seen in legs}, self._owner
        self._tenants = {attempt: each for attempt, each in self._tenants.items() if attempt in present}
        for attempt, seen in present.items():
            tenant = self._tenants.setdefault(attempt, _Tenant(seen, now_s))
            if seen.pace and not tenant.hooked and not self._yielding:
                # Its start-up has left the GPU alone, so the share has risen untested.
                for probe in self._probes.values():
                    probe.back_off()
            tenant.see(seen, now_s)
        claimants = [each for each in self._tenants.values() if each.seen.leg.guaranteed and not self._is_going(each)]
        claimants.sort(key=lambda each: each is not before)
        self._owner = claimants.pop() if claimants else None
        for replaced in claimants:
            replaced.change(evicted="another guaranteed leg has come")
        if self._owner is not before:
            self._probes, self.measured = {}, False

    def _reserve_gb(self) -> float:
        """What is kept for the guaranteed leg: everything, until its need is known."""
        if (owner := self._owner) is None or owner.seen.through:
            return 0.0
        known = owner.seen.leg.memory_gb or (owner.paced and owner.peak_gb)
        return min(self.capacity_gb, owner.need.want_gb) if known else NEVER

    def _evict_misfits(self, now_s: float) -> None:
        neighbours, owner = self._neighbours(), self._owner
        if owner:
            profile = owner.seen.leg.profile
            if owner.paced:
                self._unpaced.discard(profile)
            elif (owner.seen.epochs_done and not owner.hooked) or now_s - owner.running_s > UNPACED_S:
                self._unpaced.add(profile)
            while neighbours and profile in self._unpaced:
                if not (neighbour := neighbours.pop()).seen.through:
                    neighbour.change(evicted="the guaranteed trainer reports no batch times")
        room_gb = self.capacity_gb - self._reserve_gb()
        for number, neighbour in enumerate(neighbours):
            if neighbour.need.floor_gb <= room_gb + _ROUNDING_GB or neighbour.seen.through or not (owner or number):
                room_gb -= neighbour.need.floor_gb
            else:
                neighbour.change(evicted="there is no memory for it")

    def _probe(self, now_s: float) -> float:
        """Each neighbour's share."""
        if (owner := self._owner) is None:
            return 1.0
        if (pace := owner.seen.pace) is None:
            return 0.0
        if owner.seen.power_limit_w != self._power_limit_w:
            self._probes, self._power_limit_w = {}, owner.seen.power_limit_w
        if pace.phase not in self._probes:
            self._probes[pace.phase] = Probe(yielding=self._yielding)
        probe, takers = self._probes[pace.phase], sum(not each.seen.through for each in self._neighbours())
        if probe.baseline_s and now_s - owner.batch_s > probe.patience_s:
            probe.distrust()
        alone = all(each.still for each in self._tenants.values() if each is not owner)
        probe.observe(pace.batches, pace.busy_s, alone=alone, lend=bool(takers) and not owner.seen.leg.hurried)
        self.measured |= probe.baseline_s is not None
        return probe.share / max(1, takers)

    def _set_caps(self) -> None:
        """A cap falls at once, and rises only into memory that the others are known to have let go."""
        neighbours, owner = self._neighbours(), self._owner
        if len(neighbours) == len(self._tenants) == 1:
            neighbours[0].cap(None)
            return
        spare_gb = max(0.0, self.capacity_gb - self._reserve_gb())
        targets_gb = self._targets_gb({each.seen.leg.attempt: each.need for each in neighbours}, spare_gb)
        others = [each for each in self._tenants.values() if each is not owner]
        for neighbour in neighbours:
            free_gb = spare_gb - sum(each.claim_gb for each in others if each is not neighbour)
            most_gb = max(free_gb, neighbour.grant.cap_gb or 0.0, neighbour.need.floor_gb)
            neighbour.cap(min(targets_gb[neighbour.seen.leg.attempt], most_gb))
        if owner:
            left_gb = self.capacity_gb - sum(min(each.claim_gb, each.need.want_gb) for each in others)
            owner.cap(max(0.0, left_gb) if others else None)

    def _targets_gb(self, needs: dict[str, Need], spare_gb: float) -> dict[str, float]:
        if self._owner and not self.measured:
            return {attempt: need.floor_gb for attempt, need in needs.items()}
        caps_gb = divide(spare_gb, needs, len(needs) + bool(self._owner))
        if self._owner or sum(need.want_gb for need in needs.values()) <= spare_gb:
            self._trader = None
            return caps_gb
        if self._trader is None or self._trader.needs != needs:
            self._trader = Trader(caps_gb, needs, SLICE * self.capacity_gb)
        paces = {attempt: self._tenants[attempt].seen.pace or Pace() for attempt in needs}
        if all(pace.phase == "training" for pace in paces.values()):
            self._trader.observe({attempt: (pace.batches, pace.busy_s) for attempt, pace in paces.items()})
        return self._trader.caps_gb

    def _hold_to(self, share: float, now_s: float) -> None:
        neighbours, owner = self._neighbours(), self._owner
        claimed_gb = sum(each.claim_gb for each in neighbours)
        spare_gb = max(0.0, self.capacity_gb - self._reserve_gb())
        short = len(neighbours) + bool(owner) > 1 and claimed_gb > spare_gb + _ROUNDING_GB
        going = [each for each in self._tenants.values() if self._is_going(each)]
        for neighbour in neighbours:
            pace, grant = neighbour.seen.pace, neighbour.grant
            # One that is in the way must run on to the end of its batch, where it can shrink.
            in_the_way = short and neighbour.claim_gb > (grant.cap_gb or 0.0)
            unhooked = pace is None or now_s - neighbour.heard_s > QUIET_S or (pace.paused and not share)
            neighbour.change(
                share=share,
                guaranteed=False,
                admitted=grant.admitted or bool(share and not short and not going),
                signalled=unhooked and not in_the_way,
                yielding=self._yielding and owner is not None and not in_the_way,
            )
            owes = in_the_way or not (share or neighbour.still)
            neighbour.owing_s = min(neighbour.owing_s, now_s) if owes else NEVER
        for late in (each for each in neighbours if now_s - each.owing_s >= ACKNOWLEDGE_S):
            # A leg that has done no work yet is the lesser loss.
            if newcomers := [each for each in neighbours if not each.grant.admitted and not owner]:
                newcomers[-1].change(evicted="no memory was freed for it in time")
            else:
                late.change(evicted=f"it did not give way within {ACKNOWLEDGE_S:g} s")
        for tenant in going:
            tenant.change(signalled=False, yielding=False)
        if owner:
            cleared = not short and not going and all(each.still for each in neighbours)
            admitted = owner.grant.admitted or cleared
            owner.change(share=1.0, guaranteed=True, admitted=admitted, signalled=False, yielding=False)
