"""Decides what each of a worker's legs may use, from observations of them. It has no I/O, clock or randomness."""

from collections.abc import Sequence

from msgspec.structs import replace

from tacl.core.domain import NEVER, Amount, Leg, Value
from tacl_workers.sharing.memory import MARGIN, SLICE, MemoryBalancer, Need, divide
from tacl_workers.sharing.probe import Probe
from tacl_workers.sharing.routing import is_unthrottled

# How long an opportunistic leg may take to pause or to free memory, before it is preempted.
ACKNOWLEDGE_S = 10.0
# A hook that has not reported for this long cannot throttle its trainer, so signals do that instead.
QUIET_S = 1.0
# A guaranteed trainer with no batch after this long, or a whole epoch without `tacl.share`, has no batch times.
UNPACED_S = 60.0
_ROUNDING_GB = 1e-6


class HookReport(Value, frozen=True):
    """What `tacl.share` or `tacl.pace` in a trainer reports to its worker."""

    # The number of this report.
    beat: int = 0
    # The `serial` of the last grant whose memory cap the trainer has applied.
    serial: int = 0
    paused: bool = False
    # Running totals for this phase. `busy_s` leaves out the time in which the trainer was throttled.
    phase: str = "training"
    batches: int = 0
    busy_s: Amount = 0.0
    # The memory that it needs without spilling; and the least that it can run in, or None if it cannot be capped.
    peak_gb: Amount = 0.0
    floor_gb: Amount | None = None


class LegObservation(Value, frozen=True):
    """One leg as the worker sees it now."""

    leg: Leg
    # Whether it has a process now, has run its last process, or is being killed.
    running: bool = False
    work_done: bool = False
    being_killed: bool = False
    epochs_done: int = 0
    power_limit_w: float | None = None
    # Its use of the worker's main kind of memory (a GPU's, if it has one), and of the host's.
    used_gb: float = 0.0
    host_gb: float = 0.0
    # The hook's latest report, while the trainer runs; and whether the hook has ever reported.
    pace: HookReport | None = None
    hooked: bool = False


class Grant(Value, frozen=True):
    """What a leg may use: a `share` of the time, and `cap_gb` of memory. `serial` rises whenever the cap changes."""

    share: float = 1.0
    cap_gb: float | None = None
    serial: int = 0
    # A guaranteed or packed leg also spills to keep under its cap, but is never refused memory beyond it.
    guaranteed: bool = False
    # Its trainer may be started.
    admitted: bool = False
    # It is throttled with SIGSTOP and SIGCONT, since no hook throttles it.
    signalled: bool = False
    # It runs at the lowest priority.
    low_priority: bool = False
    # The opportunistic legs' share, on a GPU that has both kinds of leg. The guaranteed leg's hook then announces its
    # gaps, and their hooks wait for those.
    neighbours_share: float | None = None
    # Why it must end now. Empty if it may go on.
    preempted: str = ""


class _LegRecord:
    """What the coordinator knows of one leg."""

    def __init__(self, seen: LegObservation, now_s: float) -> None:
        self.seen, self.grant = seen, Grant()
        self.peak_gb, self.hooked, self.paced = 0.0, False, False
        self.running_s = self.late_since_s = NEVER
        self.heard_s = self.batch_s = now_s
        # By serial, the memory caps that the trainer may still be using: it applies a new one only after a batch.
        self.caps_gb: dict[int, float] = {}

    def update(self, seen: LegObservation, now_s: float) -> None:
        before, pace, self.seen = self.seen.pace or HookReport(), seen.pace, seen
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
        # A trainer that cannot be capped applies no cap, so only the latest one, the room kept for it, counts.
        self.caps_gb = self.caps_gb if self.floor_gb is not None else {}
        self.caps_gb[self.grant.serial] = NEVER if cap_gb is None else cap_gb

    @property
    def floor_gb(self) -> float | None:
        return self.seen.pace.floor_gb if self.seen.pace else None

    @property
    def need(self) -> Need:
        want_gb = 0.0 if self.seen.work_done else MARGIN * max(self.seen.leg.memory_gb, self.peak_gb)
        return Need(want_gb if self.floor_gb is None else min(self.floor_gb, want_gb), want_gb)

    @property
    def claim_gb(self) -> float:
        """The most memory that it may be using now: the largest cap that it may not have given up yet."""
        return max(self.caps_gb.values(), default=0.0)

    @property
    def is_stopped(self) -> bool:
        return not self.seen.running or (self.grant.signalled and not self.grant.share)


class Coordinator:
    """A worker runs several packed legs, or else at most one guaranteed leg and `neighbours` opportunistic ones.

    `capacity_gb` is the memory for all its legs. With `low_priority`, the kernel can run the guaranteed leg first.
    """

    def __init__(self, capacity_gb: float, *, neighbours: int, gpu: bool, low_priority: bool = False) -> None:
        self.capacity_gb, self._most_opportunistic = capacity_gb, neighbours
        self._gpu, self._low_priority = gpu, low_priority
        # In the order in which the legs came, or last changed their kind.
        self._entries: dict[str, _LegRecord] = {}
        # A packed leg with no other beside it counts as the guaranteed one.
        self._guaranteed: _LegRecord | None = None
        self._probes: dict[str, Probe] = {}
        self._power_limit_w: float | None = None
        self._balancer: MemoryBalancer | None = None
        # The profiles whose last guaranteed leg reported no batch times.
        self._unpaced: set[str] = set()
        # Whether the guaranteed leg's batch time has been measured while it ran alone.
        self.measured = False

    @property
    def paced(self) -> bool:
        return self._guaranteed is None or self._guaranteed.paced

    @property
    def spare_peak_gb(self) -> float:
        """The largest peak of memory that one more leg may have."""
        wanted_gb = self._reserve_gb() + sum(entry.need.want_gb for entry in self._opportunistic())
        return max(0.0, self.capacity_gb - wanted_gb) / MARGIN

    def decide(self, legs: Sequence[LegObservation], now_s: float, gap_share: float = 0.0) -> dict[str, Grant]:
        """Each leg's grant, by attempt. Call it several times a second, and whenever a leg starts, ends or changes.

        `gap_share` is the share of the time in which the guaranteed leg is idle, or 0 if that is not known.
        """
        self._record(legs, now_s)
        self._preempt_displaced()
        self._preempt_unfit(now_s)
        share = self._probe(now_s, gap_share)
        self._set_caps()
        self._set_shares(share, now_s)
        return {attempt: entry.grant for attempt, entry in self._entries.items()}

    def _opportunistic(self) -> list[_LegRecord]:
        """The opportunistic legs that are not ending, oldest first."""
        return [
            each for each in self._entries.values() if not is_unthrottled(each.seen.leg) and not self._is_ending(each)
        ]

    def _unthrottled(self) -> list[_LegRecord]:
        return [each for each in self._entries.values() if is_unthrottled(each.seen.leg) and not self._is_ending(each)]

    @staticmethod
    def _is_ending(entry: _LegRecord) -> bool:
        return entry.seen.being_killed or bool(entry.grant.preempted)

    def _record(self, legs: Sequence[LegObservation], now_s: float) -> None:
        present = {seen.leg.attempt: seen for seen in legs}
        self._entries = {attempt: each for attempt, each in self._entries.items() if attempt in present}
        for attempt, seen in present.items():
            entry = self._entries.get(attempt) or self._entries.setdefault(attempt, _LegRecord(seen, now_s))
            if is_unthrottled(seen.leg) and (
                not is_unthrottled(entry.seen.leg) or seen.leg.packed != entry.seen.leg.packed
            ):
                self._entries[attempt] = self._entries.pop(attempt)
            if seen.pace and not entry.hooked and not self._low_priority:
                # The leg has not used the GPU while it started up, so its share has risen without being tested.
                for probe in self._probes.values():
                    probe.back_off()
            entry.update(seen, now_s)

    def _preempt_displaced(self) -> None:
        """Of legs that cannot run together, keep the newest. With `neighbours`, unthrottled legs are kept first."""
        staying = [each for each in reversed(self._entries.values()) if not self._is_ending(each)]
        if self._most_opportunistic:
            staying.sort(key=lambda each: not is_unthrottled(each.seen.leg))
        kept, packed = 0, True
        for entry in staying:
            leg = entry.seen.leg
            is_opportunistic = (
                not is_unthrottled(leg) and kept <= self._most_opportunistic and not (packed and kept > 1)
            )
            if not kept or (packed and leg.packed) or is_opportunistic:
                kept, packed = kept + 1, packed and leg.packed
            else:
                entry.change(preempted="another leg has taken its place")
        unthrottled, before = self._unthrottled(), self._guaranteed
        self._guaranteed = unthrottled[0] if len(unthrottled) == 1 else None
        if self._guaranteed is not before:
            self._probes, self.measured = {}, False

    def _reserve_gb(self) -> float:
        """The memory kept for the guaranteed leg: all of it, until the leg's need is known."""
        if (guaranteed := self._guaranteed) is None or guaranteed.seen.work_done:
            return 0.0
        known = guaranteed.seen.leg.memory_gb or (guaranteed.paced and guaranteed.peak_gb)
        return min(self.capacity_gb, guaranteed.need.want_gb) if known else NEVER

    def _preempt_unfit(self, now_s: float) -> None:
        """Preempt opportunistic legs that have no memory, or whose effect on the guaranteed leg cannot be measured."""
        opportunistic, guaranteed = self._opportunistic(), self._guaranteed
        if guaranteed:
            profile = guaranteed.seen.leg.profile
            if guaranteed.paced:
                self._unpaced.discard(profile)
            elif (guaranteed.seen.epochs_done and not guaranteed.hooked) or now_s - guaranteed.running_s > UNPACED_S:
                self._unpaced.add(profile)
            while opportunistic and profile in self._unpaced:
                if not (entry := opportunistic.pop()).seen.work_done:
                    entry.change(preempted="the guaranteed trainer reports no batch times")
        room_gb = self.capacity_gb - self._reserve_gb()
        for number, entry in enumerate(opportunistic):
            if entry.need.floor_gb <= room_gb + _ROUNDING_GB or entry.seen.work_done or not (guaranteed or number):
                room_gb -= entry.need.floor_gb
            else:
                entry.change(preempted="there is no memory for it")

    def _probe(self, now_s: float, gap_share: float) -> float:
        """The share of the time in which the opportunistic legs may compute. They all use the same windows."""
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
        alone = all(each.is_stopped for each in self._entries.values() if each is not guaranteed)
        wanted = any(not each.seen.work_done for each in self._opportunistic()) and not guaranteed.seen.leg.hurried
        probe.observe(pace.batches, pace.busy_s, alone=alone, wanted=wanted, gap_share=gap_share)
        self.measured |= probe.baseline_s is not None
        return probe.share

    def _set_caps(self) -> None:
        """Set the memory caps. A cap falls at once, but rises only into memory that other legs have freed."""
        opportunistic, guaranteed = self._opportunistic(), self._guaranteed
        if len(self._entries) == 1 or len(self._unthrottled()) > 1:
            for entry in (*opportunistic, *self._unthrottled()):
                entry.cap(None)
            return
        spare_gb = max(0.0, self.capacity_gb - self._reserve_gb())
        targets_gb = self._targets_gb({each.seen.leg.attempt: each.need for each in opportunistic}, spare_gb)
        others = [each for each in self._entries.values() if each is not guaranteed]
        for entry in opportunistic:
            free_gb = spare_gb - sum(each.claim_gb for each in others if each is not entry)
            most_gb = max(free_gb, entry.grant.cap_gb or 0.0, entry.need.floor_gb)
            entry.cap(min(targets_gb[entry.seen.leg.attempt], most_gb))
        if guaranteed:
            left_gb = self.capacity_gb - sum(min(each.claim_gb, each.need.want_gb) for each in others)
            guaranteed.cap(max(0.0, left_gb) if others else None)

    def _targets_gb(self, needs: dict[str, Need], spare_gb: float) -> dict[str, float]:
        """The caps that the opportunistic legs should end up with, by attempt."""
        if self._guaranteed and not self.measured:
            return {attempt: need.floor_gb for attempt, need in needs.items()}
        caps_gb = divide(spare_gb, needs, len(needs) + bool(self._guaranteed))
        if self._guaranteed or sum(need.want_gb for need in needs.values()) <= spare_gb:
            self._balancer = None
            return caps_gb
        if self._balancer is None or self._balancer.needs != needs:
            self._balancer = MemoryBalancer(caps_gb, needs, SLICE * self.capacity_gb)
        paces = {attempt: self._entries[attempt].seen.pace or HookReport() for attempt in needs}
        if all(pace.phase == "training" for pace in paces.values()):
            self._balancer.observe({attempt: (pace.batches, pace.busy_s) for attempt, pace in paces.items()})
        return self._balancer.caps_gb

    def _set_shares(self, share: float, now_s: float) -> None:
        """Throttle the opportunistic legs to the share, admit legs that have room, and preempt any that obeys late."""
        opportunistic, guaranteed = self._opportunistic(), self._guaranteed
        claimed_gb = sum(each.claim_gb for each in opportunistic)
        spare_gb = max(0.0, self.capacity_gb - self._reserve_gb())
        short = len(opportunistic) + bool(guaranteed) > 1 and claimed_gb > spare_gb + _ROUNDING_GB
        ending = [each for each in self._entries.values() if self._is_ending(each)]
        neighbours_share = share if self._gpu and guaranteed and opportunistic else None
        for entry in opportunistic:
            pace, grant = entry.seen.pace, entry.grant
            # A leg that is over its cap must run on to the end of its batch, where it can free memory.
            is_over_cap = short and entry.claim_gb > (grant.cap_gb or 0.0)
            quiet = pace is None or now_s - entry.heard_s > QUIET_S or (pace.paused and not share)
            entry.change(
                share=share,
                guaranteed=False,
                admitted=grant.admitted or bool(share and not short and not ending),
                # A signal stops a CPU's work at once, while a GPU finishes all that is queued, so there the hook is
                # better.
                signalled=(quiet or not self._gpu) and not is_over_cap,
                neighbours_share=neighbours_share,
                low_priority=self._low_priority and guaranteed is not None and not is_over_cap,
            )
            is_late = is_over_cap or not (share or entry.is_stopped)
            entry.late_since_s = min(entry.late_since_s, now_s) if is_late else NEVER
        for late in (each for each in opportunistic if now_s - each.late_since_s >= ACKNOWLEDGE_S):
            # Preempting a leg that has not started yet loses no work.
            if newcomers := [each for each in opportunistic if not each.grant.admitted and not guaranteed]:
                newcomers[-1].change(preempted="no memory was freed for it in time")
            else:
                late.change(preempted=f"it did not give way within {ACKNOWLEDGE_S:g} s")
        for entry in ending:
            entry.change(signalled=False, low_priority=False)
        cleared = not short and not ending and all(each.is_stopped for each in opportunistic)
        for entry in self._unthrottled():
            entry.change(share=1.0, guaranteed=True, admitted=entry.grant.admitted or cleared)
            entry.change(signalled=False, low_priority=False, neighbours_share=neighbours_share)
