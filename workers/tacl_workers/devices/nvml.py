"""NVIDIA's GPUs. Only this module calls NVML or sees its errors. A figure that a device cannot give is None."""

from collections.abc import Callable
from typing import Any

import pynvml

from tacl.errors import TaclError


def _ask(question: Callable[..., Any], *about: Any) -> Any:
    try:
        return question(*about)
    except pynvml.NVMLError:
        return None


def _thousandths(question: Callable[..., Any], handle: Any) -> float | None:
    answer = _ask(question, handle)
    return None if answer is None else float(answer) / 1000


class Gpu:
    """A whole board, or one of its MIG slices. A slice has no sensor and no power limit of its own."""

    def __init__(self, handle: Any, index: int, board: "Gpu | None" = None) -> None:
        self._handle, self.index, self.board = handle, index, board or self
        self.uuid: str = pynvml.nvmlDeviceGetUUID(handle)
        self.name: str = pynvml.nvmlDeviceGetName(handle)
        # A GPU that shares the host's memory reports none.
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        self.memory_bytes: int | None = memory.total if memory else None
        attributes = _ask(pynvml.nvmlDeviceGetAttributes, handle) if board else None
        # A board has seven parts of compute to give to its slices.
        self.share: float = attributes.computeInstanceSliceCount / 7 if attributes else 1 / 7 if board else 1.0

    def used_bytes(self) -> int | None:
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, self._handle)
        return memory.used if memory else None

    def energy_j(self) -> float | None:
        return _thousandths(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)

    def power_w(self) -> float | None:
        return _thousandths(pynvml.nvmlDeviceGetPowerUsage, self._handle)

    def bytes_by_process(self) -> dict[int, int]:
        """Memory by process id. In a container the ids may be the host's, and then match no trainer."""
        questions = pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetMPSComputeRunningProcesses
        return {each.pid: each.usedGpuMemory or 0 for ask in questions for each in _ask(ask, self._handle) or ()}

    def utilisation(self) -> float | None:
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, self._handle)
        return rates.gpu / 100 if rates else None

    def is_working(self) -> bool:
        return bool(self.utilisation())

    def has_processes(self) -> bool:
        return bool(_ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handle))

    def limit_w(self) -> float | None:
        return _thousandths(pynvml.nvmlDeviceGetPowerManagementLimit, self._handle)

    def lowest_limit_w(self) -> float | None:
        both = _ask(pynvml.nvmlDeviceGetPowerManagementLimitConstraints, self._handle)
        return both[0] / 1000 if both else None

    def set_limit_w(self, watts: float) -> None:
        try:
            pynvml.nvmlDeviceSetPowerManagementLimit(self._handle, round(watts * 1000))
        except pynvml.NVMLError as error:
            raise TaclError(f"cannot set the power limit of {self.uuid} to {watts:g} W: {error}") from None


def find_gpus() -> tuple[list[Gpu], list[str]]:
    """Every board, or in MIG mode its slices; and the errors met. A machine without NVIDIA's library has neither."""
    try:
        pynvml.nvmlInit()
        boards = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return [], [] if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else [f"NVML: {error}"]
    gpus, problems = [], []
    for index in range(boards):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            board, mig = Gpu(handle, index), _ask(pynvml.nvmlDeviceGetMigMode, handle)
            if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
                slices = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place) for place in places)
                gpus += [Gpu(each, index, board) for each in slices if each is not None]
            else:
                gpus.append(board)
        except pynvml.NVMLError as error:
            problems.append(f"GPU {index}: {error}")
    return gpus, problems
