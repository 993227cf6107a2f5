"""Shows the coordinator a worker's legs, and holds them to what it grants."""

from collections.abc import Sequence

import structlog
from msgspec.structs import replace

from tacl.core.events import Loaded
from tacl_workers.devices.slots import Slot
from tacl_workers.sharing.coordinator import Coordinator, Grant, Seen
from tacl_workers.sharing.load import Gauge
from tacl_workers.sharing.place import Place, utilisation

log = structlog.get_logger()


class Lender:
    def __init__(self, slot: Slot, neighbours: int) -> None:
        self._slot, self._neighbours = slot, neighbours
        self._coordinator, self._gauge = Coordinator(slot.hardware.memory_gb, yielding=slot.can_yield), Gauge(slot.id)
        self._grants: dict[str, Grant] = {}
        self._seen: list[Seen] = []
        # What the driver and other programs hold of a GPU.
        self._foreign_gb = 0.0

    @property
    def shares(self) -> dict[str, float]:
        return {attempt: grant.share for attempt, grant in self._grants.items() if not grant.guaranteed}

    def coordinate(self, places: Sequence[Place], now_s: float) -> list[str]:
        """`places` are those with a leg. Return the attempts that must end."""
        if not any(grant.admitted for grant in self._grants.values()):
            self._foreign_gb = self._slot.used_gb() or 0.0
            self._coordinator.capacity_gb = self._slot.hardware.memory_gb - self._foreign_gb
        self._seen = [self._see(place, crowded=len(places) > 1) for place in places]
        self._grants = self._coordinator.decide(self._seen, now_s)
        grants = [self._grants[seen.leg.attempt] for seen in self._seen]
        # A leg that has no process does no work, unless none has one.
        idle = not any(seen.running and grant.share for seen, grant in zip(self._seen, grants, strict=True))
        weights = [grant.share * (seen.running or idle) for seen, grant in zip(self._seen, grants, strict=True)]
        # A neighbour at the lowest priority computes only in the time that the guaranteed leg leaves.
        taken = utilisation([place for place, grant in zip(places, grants, strict=True) if grant.guaranteed]) or 0.0
        evicted = []
        for place, seen, grant, weight in zip(places, self._seen, grants, weights, strict=True):
            assert place.run and place.usage
            place.run.obey(grant)
            place.usage.weight = weight / (sum(weights) or 1.0)
            place.share = grant.admitted * grant.share * (1 - taken if grant.yielding else 1.0)
            if grant.evicted and not seen.dying:
                log.info("leg must give way", model=seen.leg.model, worker=self._slot.id, why=grant.evicted)
                evicted.append(seen.leg.attempt)
        return evicted

    def load(self, places: Sequence[Place], now_s: float) -> Loaded | None:
        """Take a reading after `coordinate`, and return the report that is due."""
        coordinator, legs = self._coordinator, self._seen
        used_gb = self._slot.used_gb() or sum(seen.used_gb for seen in legs)
        free_gb = max(0.0, min(self._slot.hardware.memory_gb - used_gb, coordinator.unwanted_gb))
        settled = all(seen.running and not seen.dying for seen in legs)
        attempts = tuple(seen.leg.attempt for seen in legs) if settled else ()
        self._gauge.note(now_s, attempts, utilisation(places), free_gb, paced=coordinator.paced)
        measuring = any(seen.leg.guaranteed for seen in legs) and coordinator.paced and not coordinator.measured
        return self._gauge.report(now_s) if 0 < len(attempts) <= self._neighbours and not measuring else None

    def _see(self, place: Place, *, crowded: bool) -> Seen:
        run, state = place.run, place.state.run
        assert run and state and place.usage
        seen = replace(
            run.observe(),
            leg=state.leg,
            dying=state.verdict is not None,
            epochs_done=state.epoch - state.leg.first_epoch,
            power_limit_w=state.power_limit_w,
        )
        if (all_gb := self._slot.used_gb()) is None:
            return seen
        own_gb, said_gb = self._slot.used_gb(run.pids), seen.pace.peak_gb if seen.pace else 0.0
        if crowded or place.usage.own_peak_gb is not None:
            place.usage.own_peak_gb = max(place.usage.own_peak_gb or 0.0, own_gb or 0.0, said_gb)
        # In a container NVML may not tell processes apart. With nothing else to go by, all that is used may be its own.
        unknown = seen.running and not own_gb and (not crowded or not (said_gb or seen.leg.memory_gb))
        return replace(seen, used_gb=max(0.0, all_gb - self._foreign_gb) if unknown else own_gb or 0.0)
