"""This machine's hardware, shared out among workers."""

import os
import re
import socket
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from tacl.config.worker import MAX_CPU_WORKERS, WorkerConfig
from tacl.core.domain import Hardware
from tacl.errors import TaclError
from tacl_workers.devices import cgroup, cpu, cuda, limits, priority
from tacl_workers.devices.gpu_sensor import AWAKE_OVER_IDLE, GpuSensor
from tacl_workers.devices.meter import Meter
from tacl_workers.devices.nvml import Gpu, find_gpus

log = structlog.get_logger()


class GpuReading(NamedTuple):
    """`used_gb` is None for a GPU that has no memory of its own."""

    utilisation: float | None
    used_gb: float | None
    bytes_by_process: dict[int, int]

    def gb_of(self, pids: Iterable[int]) -> float:
        return sum(self.bytes_by_process.get(pid, 0) for pid in pids) / 1e9


@dataclass
class Slot:
    """One worker's hardware. `meters` has the CPU's energy meter, and then the GPU's if there is one."""

    id: str
    hardware: Hardware
    meters: tuple[Meter, ...]
    energy_source: str
    # Variables that are forced on its trainers, and ones that they get unless the user has set them.
    env: dict[str, str]
    defaults: dict[str, str] = field(default_factory=dict)
    # The cores that its trainers may run on. Empty means any.
    cores: tuple[int, ...] = ()
    gpu: Gpu | None = None
    # Its part of the host: CPU time, counted in cores, and memory.
    worth_cores: float = 1.0
    host_memory_gb: float = 0.0
    # A guess of what a GPU draws above idle merely for holding a process.
    awake_watts: float = 0.0
    _limit_file: Path | None = None

    @property
    def can_lower_priority(self) -> bool:
        """Whether the kernel can be made to run its guaranteed leg first."""
        return self.gpu is None and priority.method() is not None

    def read_gpu(self) -> GpuReading | None:
        if self.gpu is None:
            return None
        used_gb = None if self.gpu.memory_bytes is None else (self.gpu.used_bytes() or 0) / 1e9
        return GpuReading(self.gpu.utilisation(), used_gb, self.gpu.bytes_by_process())

    @property
    def rescue(self) -> tuple[str, ...]:
        """The command that restores the GPU's power limit. A trainer's guard runs it if the agent dies."""
        needed = self.hardware.power_limits_w
        return (sys.executable, "-P", "-m", limits.__name__, str(self._limit_file)) if needed else ()

    def prepare(self, scratch: Path) -> None:
        """Restore a power limit that a crash left, and drop the limits that cannot be set. Claim the device first."""
        if self.gpu is None:
            return
        self._limit_file = scratch / "power-limit.json"
        limits.restore([self.gpu], self._limit_file)
        wanted, usable = self.hardware.power_limits_w, list[float]()
        if not wanted:
            return
        lowest_w, present_w = self.gpu.lowest_limit_w(), self.gpu.limit_w()
        why = "it has no power limit of its own"
        if lowest_w is not None and present_w is not None:
            why = f"it takes limits from {lowest_w:g} W to under its present {present_w:g} W"
            try:
                self.gpu.set_limit_w(present_w)
                usable = [watts for watts in wanted if lowest_w <= watts < present_w]
            except TaclError as error:
                why = f"{error}; that needs root"
        if unusable := [f"{watts:g}" for watts in wanted if watts not in usable]:
            log.warning("power limits left out", worker=self.id, watts=" ".join(unusable), why=why)
        self.hardware = replace(self.hardware, power_limits_w=tuple(usable))

    def set_limit(self, watts: float | None) -> None:
        if watts is not None and watts not in self.hardware.power_limits_w:
            raise TaclError(f'{watts:g} W is not among the "power_limits" of worker {self.id}')
        if self.gpu and self._limit_file:
            if watts is None:
                limits.restore([self.gpu], self._limit_file)
            else:
                limits.change(self.gpu, watts, self._limit_file)


def discover(config: WorkerConfig, cpu_workers: int | None = None) -> list[Slot]:
    host = config.name or _slug(socket.gethostname())
    sensor = cpu.CpuSensor(config.watts_per_core)
    meter, number = Meter(sensor), config.cpu_workers if cpu_workers is None else cpu_workers
    if not 0 <= number <= MAX_CPU_WORKERS:
        raise TaclError(f"{number} CPU workers cannot be had; ask for 0 to {MAX_CPU_WORKERS}")
    return [*_cpu_slots(config, host, number, meter, sensor.source), *_gpu_slots(config, host, meter)]


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")


def _cpu_slots(config: WorkerConfig, host: str, number: int, meter: Meter, source: str) -> list[Slot]:
    allowed = cpu.allowed_cores()
    cores = sorted(set(config.cores or allowed))
    if missing := [core for core in cores if core not in allowed]:
        raise TaclError(f"worker.cores: this process cannot use core {missing[0]}; it may use {allowed}")
    if not number:
        return []
    # Every worker gets the same number of cores, so they are one class. With less than one each, all share all.
    each = len(cores) // number
    worth = min(each or len(cores) / number, cgroup.quota_cores() / number)
    name = config.cpu_class or f"cpu-{_slug(cpu.chip_name())}-{round(worth, 2):g}c"
    hardware = Hardware(name, "cpu", round((config.memory or cpu.memory_bytes()) / number / 1e9, 2))
    defaults = {"OMP_NUM_THREADS": str(max(1, int(worth)))} if worth < (os.cpu_count() or 1) else {}
    shares = [tuple(cores[slot * each : (slot + 1) * each] or cores) for slot in range(number)]
    env = {"CUDA_VISIBLE_DEVICES": ""}
    memory_gb = (config.memory or cpu.memory_bytes()) / number / 1e9
    return [
        Slot(f"{host}-cpu{n}", hardware, (meter,), source, env, defaults, share, None, worth, memory_gb)
        for n, share in enumerate(shares)
    ]


def _gpu_slots(config: WorkerConfig, host: str, cpu_meter: Meter) -> list[Slot]:
    gpus = _chosen_gpus(config)
    sensors = {gpu.board: GpuSensor(gpu.board, sliced=gpu.board is not gpu) for gpu in gpus}
    meters = {board: Meter(sensor) for board, sensor in sensors.items()}
    slots, host_cores = [], min(len(cpu.allowed_cores()), cgroup.quota_cores())
    for gpu in gpus:
        memory_gb = round((gpu.memory_bytes or cpu.memory_bytes()) / 1e9, 2)
        hardware = Hardware(
            config.gpu_class or _slug(gpu.name), "gpu", memory_gb, tuple(sorted({*config.power_limits}))
        )
        both, env = (cpu_meter, meters[gpu.board]), {"CUDA_VISIBLE_DEVICES": gpu.uuid}
        sensor, part = sensors[gpu.board], gpu.share / sum(each.share for each in gpus)
        slot = Slot(f"{host}-{gpu.uuid}", replace(hardware, sliced=gpu.board is not gpu), both, sensor.source, env)
        slot.gpu, slot.awake_watts = gpu, round(AWAKE_OVER_IDLE * sensor.idle_w * gpu.share, 1)
        slot.worth_cores, slot.host_memory_gb = round(part * host_cores, 2), round(part * cpu.memory_bytes() / 1e9, 2)
        slots.append(slot)
    return slots


def _chosen_gpus(config: WorkerConfig) -> list[Gpu]:
    visible, wanted = os.environ.get("CUDA_VISIBLE_DEVICES"), config.gpus
    if wanted is None and visible is not None:
        wanted = tuple(name.strip() for name in visible.split(",") if name.strip())
    if wanted == ():
        return []
    gpus, problems = find_gpus()
    for problem in problems:
        log.warning("a GPU cannot be used", why=problem)
    if wanted is None:
        return gpus
    numbered = config.gpus is None and any(str(name).isdecimal() for name in wanted)
    if numbered and len({gpu.board.name for gpu in gpus}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        wanted = cuda.visible_uuids()
    chosen: dict[Gpu, None] = {}
    for name in map(str, wanted):
        found = [
            gpu
            for gpu in gpus
            if name == str(gpu.index)
            or (len(name) > 4 and any(each.uuid.startswith(name) for each in (gpu, gpu.board)))
        ]
        if not found and config.gpus is not None:
            here = ", ".join(f"{gpu.index}: {gpu.uuid}" for gpu in gpus) or "none"
            raise TaclError(f"worker.gpus: this machine has no GPU {name!r}; it has {here}")
        chosen |= dict.fromkeys(found)
    return list(chosen)
