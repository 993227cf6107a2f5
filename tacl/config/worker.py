"""The `[worker]` table: what this machine offers. Changing it needs a restart of the worker."""

import re
from typing import Annotated

from msgspec import Meta

from tacl.config.section import Positive, Section
from tacl.core.domain import Neighbours, PackedLegs
from tacl.core.units import Bytes, Seconds

MAX_CPU_WORKERS = 1024
Index = Annotated[int, Meta(ge=0, le=10**6)]


class WorkerConfig(Section, frozen=True, kw_only=True):
    # The start of its workers' names. None: the host's name.
    name: str | None = None
    # Where legs keep their files while they run. None: in .tacl, beside tacl.toml.
    scratch: str | None = None
    # How long a hooked trainer gets to reach a checkpoint when the worker is stopped.
    grace: Seconds = Seconds("20s")

    cpu_workers: Annotated[int, Meta(ge=0, le=MAX_CPU_WORKERS)] = 1
    # The cores and the memory that the CPU workers share out. None: all that this process may use.
    cores: Annotated[tuple[Index, ...], Meta(min_length=1)] | None = None
    memory: Bytes | None = None
    # What a busy core adds to the machine's draw. It is used only where no sensor can be read.
    watts_per_core: Positive = 5.0

    # UUIDs, or indices as nvidia-smi shows them. None: those in CUDA_VISIBLE_DEVICES, or else all.
    gpus: tuple[str | Index, ...] | None = None
    # The limits, in watts, that tacl may set on its GPUs.
    power_limits: tuple[Positive, ...] = ()

    # How many packed legs each worker may run at once. 1 turns packing off.
    most_legs: PackedLegs = 32
    # Run the legs of each GPU under NVIDIA's Multi-Process Service.
    mps: bool = False
    # How many neighbours may run in the gaps of each worker's guaranteed leg.
    neighbours: Neighbours = 0
    # The host, or host:port, at which other machines reach this one for a gang. None: its gangs stay on this machine.
    address: str | None = None

    # The names that profiles are kept by, and that a model's `classes` match. None: made from the chip's name.
    cpu_class: str | None = None
    gpu_class: str | None = None

    def __post_init__(self) -> None:
        if self.address is not None and not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:[1-5]?\d{4})?", self.address):
            raise ValueError(f'address = {self.address!r} is not a host, or a host and a port like "10.0.0.5:29500"')
        if re.fullmatch(r"(0(\.0){0,3}|\[[0:]+\])(:\d+)?", self.address or ""):
            raise ValueError(
                f"address = {self.address!r} means every interface; write the one that other machines reach"
            )
        if self.memory == 0:
            raise ValueError('"memory" must be more than 0; leave it out for all there is')
        for key in ("name", "cpu_class", "gpu_class"):
            if (value := getattr(self, key)) is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", value):
                raise ValueError(f"{key} = {value!r} cannot be a name; use up to 100 letters, digits, '_', '-' and '.'")
