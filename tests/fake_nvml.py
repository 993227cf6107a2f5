"""Stands in for `pynvml`. Its boards live in the JSON file that FAKE_NVML names, so they outlive a process.

The figures are what nvidia-smi shows on real machines, in captures by utkuozdemir/nvidia_gpu_exporter (MIT).
On a board that is `simulated`, the draw, the use and the memory come from the trainers that run on `fake_gpu`.
"""

import json
import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_NO_PERMISSION, NVML_ERROR_NOT_FOUND = 3, 4, 6
NVML_ERROR_LIBRARY_NOT_FOUND, NVML_ERROR_GPU_IS_LOST = 12, 15
NVML_DEVICE_MIG_ENABLE = 1

# Name, MiB, watts, the lowest power limit and the present one; and for each MIG slice its name, MiB and compute parts.
MACHINES = {
    "2080": ("NVIDIA GeForce RTX 2080 SUPER", 8192, 37.62, 105, 250, None),
    "4080": ("NVIDIA GeForce RTX 4080 SUPER", 16376, 25.92, 150, 320, None),
    "l40s": ("NVIDIA L40S", 46068, 119.88, 100, 350, None),
    "h100": ("NVIDIA H100 80GB HBM3", 81559, 69.85, 200, 700, None),
    "h100-mig": (
        *("NVIDIA H100 80GB HBM3", 81559, 69.85, 200, 700),
        [("3g.40gb", 40448, 3), ("2g.20gb", 20096, 2), ("1g.10gb", 9984, 1), ("1g.10gb", 9984, 1)],
    ),
    "h200-mig": (
        *("NVIDIA H200", 143771, 69.85, 200, 700),
        [("1c.3g.71gb", 71424, 1), ("2c.3g.71gb", 71424, 2), ("2g.35gb", 33280, 2), *[("1g.18gb", 16384, 1)] * 2],
    ),
}


def board(machine, uuid, **changes):
    """A fact that is None is one that the device does not support."""
    name, mib, watts, lowest_w, limit_w, slices = MACHINES[machine]
    facts = {"name": name, "uuid": f"GPU-{uuid}", "mib": mib, "used_mib": 0, "processes": [], "root": True}
    facts |= {"watts": watts, "joules": 1e6, "lowest_w": lowest_w, "limit_w": limit_w, "use": None if slices else 0}
    facts["slices"] = slices and [
        {"name": f"{name} MIG {kind}", "uuid": f"MIG-{uuid}-{n}", "mib": mib, "used_mib": 0, "parts": parts}
        for n, (kind, mib, parts) in enumerate(slices)
    ]
    return facts | changes


def boards():
    return json.loads(Path(os.environ["FAKE_NVML"]).read_text())


def plug(*plugged):
    draft = Path(f"{os.environ['FAKE_NVML']}.{os.getpid()}")
    draft.write_text(json.dumps(plugged))
    draft.replace(os.environ["FAKE_NVML"])


def change(index=0, **facts):
    plug(*(each | facts if number == index else each for number, each in enumerate(boards())))


def simulated_log():
    return _log_of(os.environ["FAKE_NVML"])


@cache
def _log_of(file):
    from fake_gpu import Log

    return Log(f"{file}.log")


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


def _fact(handle, name):
    index, place = handle
    facts = boards()[index]
    if facts.get("lost"):
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    if facts.get("simulated") and name in ("watts", "joules", "use", "used_mib", "processes"):
        facts |= simulated_log().facts()
        for process in facts["processes"] if facts.get("hides_processes") else ():
            process["pid"] += 10**7  # As in a container, where NVML gives the host's ids.
    if (value := (facts if place is None else facts["slices"][place]).get(name)) is None:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return value


def nvmlInit():
    if not boards():
        raise NVMLError(NVML_ERROR_LIBRARY_NOT_FOUND)


def nvmlDeviceGetCount():
    return len(boards())


def nvmlDeviceGetHandleByIndex(index):
    return index, None


def nvmlDeviceGetUUID(handle):
    return _fact(handle, "uuid")


def nvmlDeviceGetName(handle):
    return _fact(handle, "name")


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=_fact(handle, "mib") << 20, used=_fact(handle, "used_mib") << 20)


def nvmlDeviceGetMigMode(handle):
    return [NVML_DEVICE_MIG_ENABLE] * 2 if _fact(handle, "slices") else [0, 0]


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, place):
    if place >= len(_fact(handle, "slices")):
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return handle[0], place


def nvmlDeviceGetAttributes(handle):
    return SimpleNamespace(computeInstanceSliceCount=_fact(handle, "parts"))


def nvmlDeviceGetTotalEnergyConsumption(handle):
    return round(1000 * _fact(handle, "joules"))


def nvmlDeviceGetPowerUsage(handle):
    return round(1000 * _fact(handle, "watts"))


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=_fact(handle, "use"))


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(**each) for each in _fact(handle, "processes")]


def nvmlDeviceGetMPSComputeRunningProcesses(handle):
    return [SimpleNamespace(**each) for each in _fact(handle, "mps_processes")]


def nvmlDeviceGetPowerManagementLimit(handle):
    return round(1000 * _fact(handle, "limit_w"))


def nvmlDeviceGetPowerManagementLimitConstraints(handle):
    return [1000 * _fact(handle, "lowest_w"), 700_000]


def nvmlDeviceSetPowerManagementLimit(handle, milliwatts):
    if not _fact(handle, "root"):
        raise NVMLError(NVML_ERROR_NO_PERMISSION)
    change(handle[0], limit_w=milliwatts / 1000, times_set=boards()[handle[0]].get("times_set", 0) + 1)
