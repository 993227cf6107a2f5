"""Shows the coordinator a worker's legs, and holds them to what it grants."""

from collections.abc import Sequence
from pathlib import Path

import structlog
from msgspec.structs import replace

from tacl.core.events import Loaded
from tacl.core.instructions import StopLeg
from tacl_workers.devices.cpu import IdleGauge
from tacl_workers.devices.slots import GpuReading, Slot
from tacl_workers.leg.machine import Broke
from tacl_workers.sharing.coordinator import Coordinator, Grant, Seen
from tacl_workers.sharing.load import Gauge
from tacl_workers.sharing.place import Place, utilisation
from tacl_workers.sharing.seats import is_planned
from tacl_workers.sharing.signals import GapSignals

# With this much of a GPU's memory in use, CUDA's libraries fail with errors that do not name memory.
FULL = 0.98
# Even a leg with next to no load is charged for keeping its GPU awake.
LEAST_LOAD = 0.01

log = structlog.get_logger()


class Enforcer:
    """`scratch` holds the folders of the worker's legs."""

    def __init__(self, slot: Slot, neighbours: int, scratch: Path) -> None:
        self._slot, self._neighbours, self._on_gpu = slot, neighbours, slot.hardware.device == "gpu"
        self._coordinator = Coordinator(
            slot.hardware.memory_gb, neighbours=neighbours, gpu=self._on_gpu, low_priority=slot.can_lower_priority
        )
        self._gauge, self._idle, self._signals = Gauge(slot.id), IdleGauge(slot.cores), GapSignals(scratch)
        self._grants: dict[str, Grant] = {}
        self._seen: list[Seen] = []
        # The GPU's memory that is in use, and the part of that which the driver and other programs hold.
        self._used_gb = self._foreign_gb = 0.0
        # By attempt, the share of the time that each neighbour gets.
        self.shares: dict[str, float] = {}

    def coordinate(self, places: Sequence[Place], now_s: float) -> list[StopLeg | Broke]:
        """`places` are those with a leg. Return the events that end the legs which must go."""
        self._seen = self._observe(places, self._slot.read_gpu() if places else None, now_s)
        self._grants = self._coordinator.decide(self._seen, now_s, self._signals.gap_share)
        grants = [self._grants[seen.leg.attempt] for seen in self._seen]
        self._hold(places, grants)
        self._divide(places, grants)
        endings: list[StopLeg | Broke] = []
        for seen, grant in zip(self._seen, grants, strict=True):
            if grant.evicted and not seen.dying:
                log.info("leg must give way", model=seen.leg.model, worker=self._slot.id, why=grant.evicted)
                endings.append(StopLeg(seen.leg.attempt))
        return endings or [*self._over_host_memory()]

    def load(self, places: Sequence[Place], now_s: float) -> Loaded | None:
        """Take a reading after `coordinate`, and return the report that is due. Only neighbours are placed by it."""
        if not self._neighbours:
            return None
        coordinator, legs = self._coordinator, self._seen
        used_gb = self._used_gb or sum(seen.used_gb for seen in legs)
        free_gb = max(0.0, min(self._slot.hardware.memory_gb - used_gb, coordinator.unwanted_gb))
        planned = sum(is_planned(seen.leg) for seen in legs)
        settled = planned <= 1 and all(seen.running and not seen.dying for seen in legs)
        attempts = tuple(seen.leg.attempt for seen in legs) if settled else ()
        self._gauge.note(now_s, attempts, utilisation(places), free_gb, paced=coordinator.paced)
        measuring = planned and coordinator.paced and not coordinator.measured
        return self._gauge.report(now_s) if 0 < len(attempts) <= self._neighbours and not measuring else None

    def _observe(self, places: Sequence[Place], gpu: GpuReading | None, now_s: float) -> list[Seen]:
        if gpu and gpu.used_gb is not None:
            unused = not any(grant.admitted for grant in self._grants.values())
            self._used_gb, self._foreign_gb = gpu.used_gb, gpu.used_gb if unused else min(gpu.used_gb, self._foreign_gb)
            self._coordinator.capacity_gb = self._slot.hardware.memory_gb - self._foreign_gb
        legs, legs_gb = [_see(place) for place in places], self._used_gb - self._foreign_gb
        in_company = sum(self._grants.get(seen.leg.attempt, Grant()).admitted and not seen.through for seen in legs) > 1
        for number, (place, seen) in enumerate(zip(places, legs, strict=True)):
            assert place.run and place.usage
            if not seen.running:
                continue
            place.run.had_company |= in_company
            if gpu is None:
                continue
            place.run.gpu_was_full |= in_company and self._used_gb > FULL * self._slot.hardware.memory_gb
            own_gb, said_gb = gpu.gb_of(place.run.pids), seen.pace.peak_gb if seen.pace else 0.0
            place.usage.note(gpu, now_s, own_gb=own_gb, said_gb=said_gb, legs_gb=None if in_company else legs_gb)
            if gpu.used_gb is not None:
                # In a container NVML may not tell processes apart. With nothing to go by, all may be this leg's.
                unknown = not own_gb and (not in_company or not (said_gb or seen.leg.memory_gb))
                legs[number] = replace(seen, used_gb=legs_gb if unknown else own_gb)
        return legs

    def _hold(self, places: Sequence[Place], grants: Sequence[Grant]) -> None:
        runs = [(place.run, grant) for place, grant in zip(places, grants, strict=True) if place.run]
        guaranteed = [run for run, grant in runs if grant.guaranteed and not grant.evicted]
        neighbours = [(run, grant) for run, grant in runs if not grant.guaranteed and not grant.evicted]
        # At the lowest priority, it is the kernel that keeps neighbours to the gaps.
        if guaranteed and neighbours and not self._slot.can_lower_priority:
            held = [run for run, grant in neighbours if grant.signalled]
            self._signals.follow(guaranteed[0], held, neighbours[0][1].share, watch=not self._on_gpu)
        else:
            self._signals.stop()
        for run, grant in runs:
            run.obey(grant, in_gaps=self._signals.gap_share > 0)

    def _divide(self, places: Sequence[Place], grants: Sequence[Grant]) -> None:
        """Work out each leg's part of the GPU's energy, and how much the other legs slow it."""
        legs = list(zip(places, self._seen, grants, strict=True))
        packed_load = sum(seen.leg.load for seen in self._seen if seen.leg.packed and seen.running)
        packing = all(seen.leg.packed for seen in self._seen)
        weights = [max(LEAST_LOAD, seen.leg.load) if packing else grant.share for _, seen, grant in legs]
        # A leg that has no process does no work, unless none has one.
        working = [weight * seen.running for weight, seen in zip(weights, self._seen, strict=True)]
        weights = working if any(working) else weights if any(weights) else [1.0] * len(legs)
        total, shares = sum(weights), {}
        for (place, seen, grant), weight in zip(legs, weights, strict=True):
            assert place.usage
            place.usage.weight, share = weight / total, grant.share
            if grant.low_priority:  # It computes only in the time that the guaranteed leg and other programs leave.
                share = min(share, (place.usage.utilisation or 0.0) + self._idle.share())
            if self._neighbours and not grant.guaranteed:
                shares[seen.leg.attempt] = share
            place.share = grant.admitted * share / (max(1.0, packed_load) if seen.leg.packed else 1.0)
        self.shares = shares

    def _over_host_memory(self) -> list[Broke]:
        """If legs in company outgrow the worker's part of the host, end the largest neighbour or else largest leg."""
        running, limit_gb = [seen for seen in self._seen if seen.running], self._slot.host_memory_gb
        if len(running) < 2 or any(seen.dying for seen in running) or sum(seen.host_gb for seen in running) <= limit_gb:
            return []
        largest = max(running, key=lambda seen: (not is_planned(seen.leg), seen.host_gb))
        why = f"it took {largest.host_gb:.3g} GB, and the worker's {len(running)} legs have {limit_gb:.3g} GB together"
        return [Broke(largest.leg.attempt, f"out of memory on {self._slot.hardware.name}: {why}", "out_of_memory")]


def _see(place: Place) -> Seen:
    run, state = place.run, place.state.run
    assert run and state
    return replace(
        run.observe(),
        leg=state.leg,
        dying=state.verdict is not None,
        epochs_done=state.epoch - state.leg.first_epoch,
        power_limit_w=state.power_limit_w,
    )
