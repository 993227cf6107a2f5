"""What one leg takes of its worker: energy, load and memory."""

import time
from collections.abc import Callable

from tacl.core.domain import Energy
from tacl_workers.devices.slots import GpuReading, Slot

# NVML counts whole percents, so a leg that holds memory and never shows any use keeps the GPU less busy than this.
LEAST_GPU_LOAD = 0.01


class Usage:
    """Meters one leg from its creation until `close`."""

    def __init__(self, slot: Slot, cpu_s: Callable[[], float]) -> None:
        self._gpu, self._worth_cores = slot.gpu, slot.worth_cores
        # Its part of the GPU's energy. The weights of a worker's legs add up to 1.
        self.weight = 1.0
        self._worked_s, self._counted_s = 0.0, time.monotonic()
        self._gpu_utilisation: float | None = None
        # Its peak GPU memory: by NVML's count for its processes, by its hook's report, and of the whole GPU while
        # alone.
        self._own_gb = self._reported_gb = self._alone_gb = 0.0
        self._shared_worker = False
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
        """The share of the worker that this leg has lately kept busy."""
        if self._gpu:
            return self._gpu_utilisation and self._gpu_utilisation * self.weight
        cores = self._accounts[0][1].work_per_s
        return cores and cores / self._worth_cores

    def note(
        self, gpu: GpuReading, now_s: float, *, own_gb: float, reported_gb: float, all_legs_gb: float | None
    ) -> None:
        """Take a reading while the trainer runs. `all_legs_gb` is all legs' memory, or None if the GPU is shared."""
        self._gpu_utilisation, self._shared_worker = gpu.utilisation, self._shared_worker or all_legs_gb is None
        self._own_gb, self._reported_gb = max(self._own_gb, own_gb), max(self._reported_gb, reported_gb)
        if not (own_gb or self._shared_worker):
            self._alone_gb = max(self._alone_gb, all_legs_gb or 0.0)
        took_s, self._noted_s = now_s - self._noted_s, now_s
        # Until the leg holds memory, any use that NVML shows is left over from the leg before it.
        if self._watched_s or (gpu.utilisation and (gpu.used_gb is None or self._own_gb or self._alone_gb)):
            self._watched_s, self._busy_s = self._watched_s + took_s, self._busy_s + took_s * (gpu.utilisation or 0.0)

    def close(self) -> None:
        for meter, account in self._accounts:
            meter.close(account)

    def peak_memory_gb(self, host_gb: float | None) -> float | None:
        """The leg's peak of GPU memory; or of host memory, `host_gb`, if the worker has no GPU memory."""
        if self._gpu is None or self._gpu.memory_bytes is None:
            return host_gb
        if not self._shared_worker:
            return max(self._own_gb, self._alone_gb) or None
        return max(self._own_gb, self._reported_gb, self._alone_gb) if self._own_gb or self._reported_gb else None

    def load(self, cores: float | None) -> float | None:
        """The share of the worker that the leg kept busy. None on a shared GPU, where legs cannot be told apart."""
        if self._gpu is None:
            return None if cores is None else min(1.0, cores / self._worth_cores)
        if self._shared_worker or self._gpu_utilisation is None:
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
