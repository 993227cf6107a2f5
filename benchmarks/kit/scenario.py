"""A scenario folder, as docs/simulator.md describes it, read into plain records."""

from __future__ import annotations

import csv
import tomllib
from bisect import bisect_right
from dataclasses import astuple, dataclass, fields
from math import inf
from pathlib import Path


@dataclass(frozen=True)
class WorkerClass:
    name: str
    count: int
    memory_gb: float
    idle_watts: float
    awake_watts: float = 0.0
    boot_s: float | None = None  # None: always up
    hourly_price: float = 0.0


@dataclass(frozen=True)
class Mode:
    """One way to run a profile: on one class of worker, at one power limit."""

    worker_class: str
    power_limit_w: float | None
    seconds_per_sample: float
    seconds_per_epoch: float
    watts: float
    memory_gb: float
    load: float | None = None  # None: it needs the worker to itself

    def epoch_s(self, samples: float) -> float:
        return self.seconds_per_sample * samples + self.seconds_per_epoch


@dataclass(frozen=True)
class Request:
    id: str
    model: str
    profile: str
    arrival_s: float
    samples: float
    epochs: int
    bound_s: float
    weight: float
    slowdown: float

    @property
    def deadline_s(self) -> float:
        return self.arrival_s + self.bound_s


@dataclass(frozen=True)
class Leg:
    requests: str
    worker: str
    power_limit_w: float | None
    start_s: float
    end_s: float
    epochs: int


@dataclass(frozen=True)
class Uptime:
    worker: str
    start_s: float
    end_s: float


@dataclass
class Scenario:
    classes: dict[str, WorkerClass]
    profiles: dict[str, list[Mode]]
    requests: dict[str, Request]
    tariff_starts: list[float]
    tariff_prices: list[float]
    handover_s: float
    miss_cost: float
    late_cost_per_hour: float
    availability: dict[str, list[tuple[float, int]]]

    def class_of(self, worker: str) -> WorkerClass:
        return self.classes[worker.rpartition("-")[0]]

    def available(self, worker: str) -> list[tuple[float, float]]:
        """The stretches of time in which the worker can be had."""
        name, _, number = worker.rpartition("-")
        stretches: list[tuple[float, float]] = []
        for start_s, count in self.availability.get(name, [(0.0, self.classes[name].count)]):
            had = bool(stretches) and stretches[-1][1] == inf
            if count >= int(number) and not had:
                stretches.append((start_s, inf))
            elif count < int(number) and had:
                stretches[-1] = stretches[-1][0], start_s
        return stretches

    def modes(self, profile: str) -> list[Mode]:
        """The profile's modes that fit in their workers' memory."""
        return [m for m in self.profiles[profile] if m.memory_gb <= self.classes[m.worker_class].memory_gb]

    def extra_kw(self, mode: Mode) -> float:
        """Power above what the worker draws anyway."""
        return (mode.watts - self.classes[mode.worker_class].idle_watts) / 1000

    def priced_hours(self, start_s: float, end_s: float) -> float:
        """The cost of drawing 1 kW from start to end. The last price holds for ever."""
        total, step = 0.0, bisect_right(self.tariff_starts, start_s) - 1
        while start_s < end_s:
            last = step + 1 == len(self.tariff_starts)
            stop = end_s if last else min(end_s, self.tariff_starts[step + 1])
            total += self.tariff_prices[step] * (stop - start_s) / 3600
            start_s, step = stop, step + 1
        return total


def rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _optional(text: str | None) -> float | None:
    return float(text) if text else None


def load(folder: Path) -> Scenario:
    settings = tomllib.loads((folder / "scenario.toml").read_text())
    classes = {
        r["class"]: WorkerClass(
            r["class"],
            int(r["count"]),
            float(r["memory_gb"]),
            float(r["idle_watts"]),
            float(r.get("awake_watts") or 0),
            _optional(r.get("boot_s")),
            float(r.get("hourly_price") or 0),
        )
        for r in rows(folder / "workers.csv")
    }
    profiles: dict[str, list[Mode]] = {}
    for r in rows(folder / "profiles.csv"):
        numbers = (float(r[k]) for k in ("seconds_per_sample", "seconds_per_epoch", "watts", "memory_gb"))
        mode = Mode(r["class"], _optional(r["power_limit_w"]), *numbers, _optional(r.get("load")))
        profiles.setdefault(r["profile"], []).append(mode)
    requests = {
        r["id"]: Request(
            r["id"],
            r["model"],
            r["profile"],
            float(r["arrival_s"]),
            float(r["samples"]),
            int(r["epochs"]),
            float(r["bound_s"]),
            float(r["weight"]),
            float(r["slowdown"]),
        )
        for r in rows(folder / "requests.csv")
    }
    starts, prices = [0.0], [float(settings["energy_price"])]
    if (folder / "tariff.csv").exists():
        tariff = rows(folder / "tariff.csv")
        starts, prices = [float(r["start_s"]) for r in tariff], [float(r["price"]) for r in tariff]
    availability: dict[str, list[tuple[float, int]]] = {}
    if (folder / "availability.csv").exists():
        for r in rows(folder / "availability.csv"):
            availability.setdefault(r["class"], []).append((float(r["start_s"]), int(r["count"])))
    return Scenario(
        classes,
        profiles,
        requests,
        starts,
        prices,
        settings["handover_s"],
        settings["miss_cost"],
        settings["late_cost_per_hour"],
        availability,
    )


def read_legs(path: Path) -> list[Leg]:
    return [
        Leg(
            r["requests"],
            r["worker"],
            _optional(r["power_limit_w"]),
            float(r["start_s"]),
            float(r["end_s"]),
            int(r["epochs"]),
        )
        for r in rows(path)
    ]


def read_uptime(path: Path) -> list[Uptime]:
    return [Uptime(r["worker"], float(r["start_s"]), float(r["end_s"])) for r in rows(path)] if path.exists() else []


def write_legs(path: Path, legs: list[Leg]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([[f.name for f in fields(Leg)], *map(astuple, legs)])
