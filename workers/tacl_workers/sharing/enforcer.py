"""Passes observations of a worker's legs to the coordinator, and applies its grants to their processes."""

from collections.abc import Sequence
from pathlib import Path

import structlog
from msgspec.structs import replace

from tacl.core.events import Loaded
from tacl.core.instructions import StopLeg
from tacl_workers.devices.cpu import IdleGauge
from tacl_workers.devices.slots import GpuReading, Slot
from tacl_workers.leg.machine import LegFailed
from tacl_workers.sharing.coordinator import Coordinator, Grant, LegObservation
from tacl_workers.sharing.executor import Executor, utilisation
from tacl_workers.sharing.load import LoadReporter
from tacl_workers.sharing.routing import is_unthrottled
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
        self._load_reporter, self._idle, self._signals = (
            LoadReporter(slot.id),
            IdleGauge(slot.cores),
            GapSignals(scratch),
        )
        self._grants: dict[str, Grant] = {}
        self._observations: list[LegObservation] = []
        # The GPU's memory that is in use, and the part of that which the driver and other programs hold.
        self._used_gb = self._foreign_gb = 0.0
        # By attempt, the share of the time that each opportunistic leg gets.
        self.shares: dict[str, float] = {}

    def coordinate(self, executors: Sequence[Executor], now_s: float) -> list[StopLeg | LegFailed]:
        """Observe, decide and apply once, for the executors that have a leg. Return events for legs that must end."""
        self._observations = self._observe(executors, self._slot.read_gpu() if executors else None, now_s)
        self._grants = self._coordinator.decide(self._observations, now_s, self._signals.gap_share)
        grants = [self._grants[seen.leg.attempt] for seen in self._observations]
        self._apply_grants(executors, grants)
        self._apportion(executors, grants)
        endings: list[StopLeg | LegFailed] = []
        for seen, grant in zip(self._observations, grants, strict=True):
            if grant.preempted and not seen.being_killed:
                log.info("leg preempted", model=seen.leg.model, worker=self._slot.id, why=grant.preempted)
                endings.append(StopLeg(seen.leg.attempt))
        return endings or [*self._over_host_memory()]

    def load(self, executors: Sequence[Executor], now_s: float) -> Loaded | None:
        """The load report that is due, if any. Call it after `coordinate`. Only gap filling uses these reports."""
        if not self._neighbours:
            return None
        coordinator, legs = self._coordinator, self._observations
        used_gb = self._used_gb or sum(seen.used_gb for seen in legs)
        free_gb = max(0.0, min(self._slot.hardware.memory_gb - used_gb, coordinator.spare_peak_gb))
        unthrottled = sum(is_unthrottled(seen.leg) for seen in legs)
        settled = unthrottled <= 1 and all(seen.running and not seen.being_killed for seen in legs)
        attempts = tuple(seen.leg.attempt for seen in legs) if settled else ()
        self._load_reporter.note(now_s, attempts, utilisation(executors), free_gb, paced=coordinator.paced)
        measuring = unthrottled and coordinator.paced and not coordinator.measured
        return self._load_reporter.report(now_s) if 0 < len(attempts) <= self._neighbours and not measuring else None

    def _observe(self, executors: Sequence[Executor], gpu: GpuReading | None, now_s: float) -> list[LegObservation]:
        if gpu and gpu.used_gb is not None:
            unused = not any(grant.admitted for grant in self._grants.values())
            self._used_gb, self._foreign_gb = gpu.used_gb, gpu.used_gb if unused else min(gpu.used_gb, self._foreign_gb)
            self._coordinator.capacity_gb = self._slot.hardware.memory_gb - self._foreign_gb
        legs, all_legs_gb = [_observation(executor) for executor in executors], self._used_gb - self._foreign_gb
        is_shared = (
            sum(self._grants.get(seen.leg.attempt, Grant()).admitted and not seen.work_done for seen in legs) > 1
        )
        for number, (executor, seen) in enumerate(zip(executors, legs, strict=True)):
            assert executor.run and executor.usage
            if not seen.running:
                continue
            executor.run.shared_worker |= is_shared
            if gpu is None:
                continue
            executor.run.gpu_was_full |= is_shared and self._used_gb > FULL * self._slot.hardware.memory_gb
            own_gb, reported_gb = gpu.gb_of(executor.run.pids), seen.pace.peak_gb if seen.pace else 0.0
            executor.usage.note(
                gpu, now_s, own_gb=own_gb, reported_gb=reported_gb, all_legs_gb=None if is_shared else all_legs_gb
            )
            if gpu.used_gb is not None:
                # In a container NVML may not tell processes apart. With no other figure, this leg may hold all that is
                # used.
                unknown = not own_gb and (not is_shared or not (reported_gb or seen.leg.memory_gb))
                legs[number] = replace(seen, used_gb=all_legs_gb if unknown else own_gb)
        return legs

    def _apply_grants(self, executors: Sequence[Executor], grants: Sequence[Grant]) -> None:
        runs = [(executor.run, grant) for executor, grant in zip(executors, grants, strict=True) if executor.run]
        guaranteed = [run for run, grant in runs if grant.guaranteed and not grant.preempted]
        opportunistic = [(run, grant) for run, grant in runs if not grant.guaranteed and not grant.preempted]
        # Where priorities work, the kernel keeps opportunistic legs to the gaps, and no signals are needed.
        if guaranteed and opportunistic and not self._slot.can_lower_priority:
            held = [run for run, grant in opportunistic if grant.signalled]
            self._signals.follow(guaranteed[0], held, opportunistic[0][1].share, watch=not self._on_gpu)
        else:
            self._signals.stop()
        for run, grant in runs:
            run.apply_grant(grant, in_gaps=self._signals.gap_share > 0)

    def _apportion(self, executors: Sequence[Executor], grants: Sequence[Grant]) -> None:
        """Work out each leg's share of the GPU's energy, and how much the other legs slow it."""
        legs = list(zip(executors, self._observations, grants, strict=True))
        packed_load = sum(seen.leg.load for seen in self._observations if seen.leg.packed and seen.running)
        packing = all(seen.leg.packed for seen in self._observations)
        weights = [max(LEAST_LOAD, seen.leg.load) if packing else grant.share for _, seen, grant in legs]
        # A leg with no process gets no energy, unless no leg has a process.
        working = [weight * seen.running for weight, seen in zip(weights, self._observations, strict=True)]
        weights = working if any(working) else weights if any(weights) else [1.0] * len(legs)
        total, shares = sum(weights), {}
        for (executor, seen, grant), weight in zip(legs, weights, strict=True):
            assert executor.usage
            executor.usage.weight, share = weight / total, grant.share
            if grant.low_priority:  # It computes only in the time that the guaranteed leg and other programs leave.
                share = min(share, (executor.usage.utilisation or 0.0) + self._idle.share())
            if self._neighbours and not grant.guaranteed:
                shares[seen.leg.attempt] = share
            executor.share = grant.admitted * share / (max(1.0, packed_load) if seen.leg.packed else 1.0)
        self.shares = shares

    def _over_host_memory(self) -> list[LegFailed]:
        """If several legs together exceed the worker's host memory, fail the largest, opportunistic ones first."""
        running, limit_gb = [seen for seen in self._observations if seen.running], self._slot.host_memory_gb
        if (
            len(running) < 2
            or any(seen.being_killed for seen in running)
            or sum(seen.host_gb for seen in running) <= limit_gb
        ):
            return []
        largest = max(running, key=lambda seen: (not is_unthrottled(seen.leg), seen.host_gb))
        why = f"it took {largest.host_gb:.3g} GB, and the worker's {len(running)} legs have {limit_gb:.3g} GB together"
        return [LegFailed(largest.leg.attempt, f"out of memory on {self._slot.hardware.name}: {why}", "out_of_memory")]


def _observation(executor: Executor) -> LegObservation:
    run, state = executor.run, executor.state.run
    assert run and state
    return replace(
        run.observe(),
        leg=state.leg,
        being_killed=state.kill_reason is not None,
        epochs_done=state.epoch - state.leg.first_epoch,
        power_limit_w=state.power_limit_w,
    )
