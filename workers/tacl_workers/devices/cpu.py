"""The CPU: its name, the cores and memory that this process may use, and its energy."""

import os
import platform
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil

from tacl.core.domain import Energy
from tacl_workers.devices import cgroup

POWERCAP = Path("/sys/class/powercap")
# The machine counts as idle over a window this long, if it kept no more than this many cores busy.
IDLE_WINDOW_S, IDLE_CORES = 1.0, 0.2


def chip_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    text = Path("/proc/cpuinfo").read_text()
    facts = dict(re.findall(r"^(model name|cpu family|model|CPU part)\s*: (.*)$", text, re.MULTILINE))
    name = facts.get("model name") or f"{platform.machine()} {facts.get('CPU part', '')}"
    name = re.sub(r"\((R|TM)\)|@.*|\d+-Core|\b(CPU|Processor)\b| with .*", "", name, flags=re.IGNORECASE)
    # Virtual machines often hide the model behind a name such as "Intel Xeon Processor".
    return name if re.search(r"\d", name) else f"{name} {facts.get('cpu family', '')} {facts.get('model', '')}"


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def memory_bytes() -> int:
    return int(min(psutil.virtual_memory().total, cgroup.memory_limit_bytes()))


def machine_busy_s() -> float:
    times = psutil.cpu_times()
    return float(sum(getattr(times, kind, 0.0) for kind in ("user", "nice", "system", "irq", "softirq")))


class IdleGauge:
    """How idle some cores have been over the last second or so."""

    def __init__(self, cores: tuple[int, ...]) -> None:
        self._cores, self._share = cores, 1.0
        self._mark: tuple[float, float] | None = None

    def share(self) -> float:
        now_s = time.monotonic()
        if self._mark is None or now_s - self._mark[0] >= IDLE_WINDOW_S:
            times = psutil.cpu_times(percpu=True)
            idle_s = fmean([each.idle for core, each in enumerate(times) if core in self._cores] or [now_s])
            if self._mark:
                self._share = min(1.0, max(0.0, (idle_s - self._mark[1]) / (now_s - self._mark[0])))
            self._mark = now_s, idle_s
        return self._share


class _Zone:
    """One of RAPL's counters of microjoules, which wrap."""

    def __init__(self, folder: Path) -> None:
        self._file, self._range_uj = folder / "energy_uj", int((folder / "max_energy_range_uj").read_text())
        self._last_uj = int(self._file.read_text())

    def take_j(self) -> float:
        before_uj, self._last_uj = self._last_uj, int(self._file.read_text())
        return (self._last_uj - before_uj) % (self._range_uj + 1) / 1e6


class CpuSensor:
    """The legs' CPU energy: what RAPL reads above idle, times their share of the machine's CPU seconds.

    Without RAPL, and until the machine has been seen idle once, the energy is estimated from their CPU seconds.
    """

    def __init__(self, watts_per_core: float) -> None:
        self._watts_per_core = watts_per_core
        self._zones: list[_Zone] = []
        with suppress(OSError, ValueError):
            # "core" and "uncore" are parts of a package, and "psys" holds them all.
            folders = sorted(POWERCAP.glob("intel-rapl:*"))
            self._zones = [_Zone(f) for f in folders if (f / "name").read_text().startswith(("package", "dram"))]
        self._idle_w: float | None = None
        self._read_s, self._busy_s = time.monotonic(), machine_busy_s()

    @property
    def source(self) -> str:
        return "RAPL" if self._zones else f"estimated at {self._watts_per_core:g} W a core"

    def take(self, work: float, legs: int) -> Energy:
        estimate = Energy(estimated_j=work * self._watts_per_core)
        if not self._zones:
            return estimate
        try:
            joules = sum(zone.take_j() for zone in self._zones)
        except (OSError, ValueError):
            self._zones = []
            return estimate
        now_s, busy_total_s = time.monotonic(), machine_busy_s()
        took_s, busy_s = now_s - self._read_s, busy_total_s - self._busy_s
        self._read_s, self._busy_s = now_s, busy_total_s
        if not joules:  # Some virtual machines show counters that never move.
            return estimate
        if not legs and took_s >= IDLE_WINDOW_S and busy_s <= IDLE_CORES * took_s:
            self._idle_w = joules / took_s if self._idle_w is None else min(self._idle_w, joules / took_s)
        if self._idle_w is None or not work:
            return estimate
        return Energy(measured_j=max(0.0, joules - self._idle_w * took_s) * work / max(work, busy_s))
