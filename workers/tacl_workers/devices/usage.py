"""What one leg takes of its worker: energy, load and memory."""

import time
from collections.abc import Callable

from tacl.core.domain import Energy
from tacl_workers.devices.slots import GpuReading, Slot

# NVML counts whole percents, so a leg that holds memory and never shows any use keeps the GPU less busy than this.
LEAST_GPU_LOAD = 0.01


class Usage:
    """It meters from now until `close`."""

    def __init__(self, slot: Slot, cpu_s: Callable[[], float]) -> None:
        self._gpu, self._worth_cores = slot.gpu, slot.worth_cores
        # Its part of the GPU's energy. The weights of a worker's legs add up to 1.
        self.weight = 1.0
        self._worked_s, self._counted_s = 0.0, time.monotonic()
        self._gpu_utilisation: float | None = None
        # Its peak on the GPU: as NVML counts it by process, as its hook says, and as the whole GPU shows while alone.
        self._own_gb = self._said_gb = self._alone_gb = 0.0
        self._had_company = False
        # Since it first worked on the GPU: the seconds that passed, and those in which the GPU was busy.
        self._watched_s = self._busy_s = 0.0
        self._noted_s = self._counted_s
        self._accounts = [
            (meter, meter.open(work)) for meter, work in zip(slot.meters, (cpu_s, self._gpu_s), strict=False)
        ]

    @property
    def energy(self) -> Energy:
        return sum((account.energy for _, account in self._accounts), Energy())

    @property
    def watts(self) -> float | None:
        known = [account.watts for _, account in self._accounts if account.watts is not None]
        return sum(known) if known else None

    @property
    def utilisation(self) -> float | None:
        """Its part in how busy the worker has lately been."""
        if self._gpu:
            return self._gpu_utilisation and self._gpu_utilisation * self.weight
        cores = self._accounts[0][1].work_per_s
        return cores and cores / self._worth_cores

    def note(self, gpu: GpuReading, now_s: float, *, own_gb: float, said_gb: float, legs_gb: float | None) -> None:
        """Take a reading while its trainer runs. `legs_gb` is what all legs hold together, or None in company."""
        self._gpu_utilisation, self._had_company = gpu.utilisation, self._had_company or legs_gb is None
        self._own_gb, self._said_gb = max(self._own_gb, own_gb), max(self._said_gb, said_gb)
        if not (own_gb or self._had_company):
            self._alone_gb = max(self._alone_gb, legs_gb or 0.0)
        took_s, self._noted_s = now_s - self._noted_s, now_s
        # Until the leg holds memory, any use that NVML shows is left over from the leg before it.
        if self._watched_s or (gpu.utilisation and (gpu.used_gb is None or self._own_gb or self._alone_gb)):
            self._watched_s, self._busy_s = self._watched_s + took_s, self._busy_s + took_s * (gpu.utilisation or 0.0)

    def close(self) -> None:
        for meter, account in self._accounts:
            meter.close(account)

    def peak_memory_gb(self, host_gb: float | None) -> float | None:
        """Of the kind of memory that the worker is sized by."""
        if self._gpu is None or self._gpu.memory_bytes is None:
            return host_gb
        if not self._had_company:
            return max(self._own_gb, self._alone_gb) or None
        return max(self._own_gb, self._said_gb, self._alone_gb) if self._own_gb or self._said_gb else None

    def load(self, cores: float | None) -> float | None:
        """The share of the worker that it kept busy. A GPU's use cannot be told apart in company."""
        if self._gpu is None:
            return None if cores is None else min(1.0, cores / self._worth_cores)
        if self._had_company or self._gpu_utilisation is None:
            return None
        if self._watched_s:
            return min(1.0, max(LEAST_GPU_LOAD, self._busy_s / self._watched_s))
        # NVML's figure lags by up to a second, so that of a short leg may show only now.
        return max(LEAST_GPU_LOAD, self._gpu.utilisation() or 0.0) if self._own_gb or self._alone_gb else None

    def _gpu_s(self) -> float:
        assert self._gpu is not None
        then_s, self._counted_s = self._counted_s, time.monotonic()
        self._worked_s += (self._counted_s - then_s) * self.weight * self._gpu.share
        return self._worked_s
