#!/usr/bin/env python3
"""Write the benchmark scenarios, one folder each. docs/measurements.md says what each one is for."""

from __future__ import annotations

import argparse
import csv
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scenario import rows

# The public data sets that some scenarios are made from.
DATA = Path(os.environ.get("TACL_BENCH_DATA", "data"))
DAY_S = 86_400
Table = list[Sequence[object]]

# Measured seconds per epoch and watts on CIFAR-100; columns follow REFERENCE_CLASSES.
REFERENCE_CLASSES = {"rtx2060m": 6, "rtx2060": 6, "rtx3060": 12, "rtx3090": 24}
REFERENCE = {
    "vgg16": ([74.5, 39.5, 36.5, 20.09], [43, 143, 131, 338]),
    "mobilenet": ([62.1, 31.1, 21.6, 16.06], [41, 140, 133, 343]),
    "shufflenet": ([139.6, 86.2, 50.8, 43.5], [39, 125, 132, 301]),
    "attention56": ([232.7, 129.5, 100.3, 83.9], [47, 156, 146, 262]),
}
MIXES = {"low": [0.4, 0.3, 0.2, 0.1], "mid": [0.25] * 4, "high": [0.1, 0.2, 0.3, 0.4]}
SAMPLES = 50_000
DATACENTRE_CLASSES = {"a40": 48, "v100": 32, "p100": 16, "rtx6000": 24}
# Measured on an H100: watts alone, and the share of it that each keeps busy. Memory in GB and the odds are assumed.
H100 = {
    "mlp": (139, 0.275, 2, 0.3),
    "lstm": (144, 0.24, 3, 0.25),
    "resnet18": (140, 0.25, 3, 0.2),
    "distilbert": (211, 0.3, 6, 0.15),
    "resnet50": (395, 1.0, 12, 0.1),
}
H100_IDLE_W, H100_AWAKE_W = 73, 44
HEADERS = {
    "workers": "class,count,memory_gb,idle_watts,awake_watts,boot_s,hourly_price",
    "profiles": "profile,class,power_limit_w,seconds_per_sample,seconds_per_epoch,watts,memory_gb,load",
    "availability": "class,start_s,count",
    "requests": "id,model,profile,arrival_s,samples,epochs,bound_s,weight,slowdown",
    "tariff": "start_s,price",
}
SETTINGS = {"handover_s": 30, "energy_price": 1.0, "miss_cost": 100.0, "late_cost_per_hour": 10.0}


def write(folder: Path, tables: dict[str, Table], **settings: object) -> None:
    """A table has as many columns as its rows. The table "settings" holds pairs for scenario.toml."""
    tables = dict(tables)
    settings = dict(tables.pop("settings", [])) | settings
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "scenario.toml").write_text("".join(f"{k} = {v}\n" for k, v in (SETTINGS | settings).items()))
    for name, table in tables.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([HEADERS[name].split(",")[: len(table[0])], *table])


def reference_cluster(each: int, fixed_share: float = 0.0) -> dict[str, Table]:
    return {
        "workers": [(name, each, gb, 0) for name, gb in REFERENCE_CLASSES.items()],
        "profiles": [
            (profile, name, "", f"{s * (1 - fixed_share) / SAMPLES:.9g}", f"{s * fixed_share:.9g}", w, 4)
            for profile, (seconds, watts) in REFERENCE.items()
            for name, s, w in zip(REFERENCE_CLASSES, seconds, watts, strict=False)
        ],
    }


def reference(
    rng: Generator, mix: str, count: int, each: int = 25, span_s: float = DAY_S, noise: float = 0.0
) -> dict[str, Table]:
    """Bounds lie between the fastest and the slowest class's run time; with noise, from 1.4 x the fastest."""
    requests: Table = []
    for n, arrival in enumerate(np.sort(rng.uniform(0, span_s, count)), 1):
        profile = str(rng.choice(list(REFERENCE), p=MIXES[mix]))
        seconds = REFERENCE[profile][0]
        bound = 200 * rng.uniform(min(seconds) * (1.4 if noise else 1), max(seconds))
        slowdown = np.clip(rng.lognormal(0, noise), 0.75, 1.3)
        requests.append(
            (f"r{n}", "", profile, round(arrival), SAMPLES, 200, int(np.ceil(bound)), 1, round(slowdown, 3))
        )
    return reference_cluster(each) | {"requests": requests}


def streams(rng: Generator, models: int = 60) -> dict[str, Table]:
    """Deployed models that get new data in bursts, with a fixed cost per epoch that merging saves."""
    requests: Table = []
    for m in range(1, models + 1):
        profile, bound = str(rng.choice(list(REFERENCE))), int(rng.choice([2, 4, 8])) * 3600
        for burst in rng.uniform(0, DAY_S, 4):
            for gap in np.cumsum(rng.exponential(900, rng.integers(1, 8))):
                requests.append(
                    (f"m{m}", profile, round(burst + gap), int(rng.integers(2_000, 12_000)), 20, bound, 1, 1)
                )
    requests.sort(key=lambda r: r[2])
    return reference_cluster(6, fixed_share=0.15) | {"requests": [(f"r{n}", *r) for n, r in enumerate(requests, 1)]}


def datacentre(
    rng: Generator, stretch: tuple[float, float], trace: str = "cluster09", count: int = 300
) -> dict[str, Table]:
    """Measured power-limit curves under recorded arrivals and durations. Bounds are `stretch` x the fastest run.

    The pool has a fifth more workers than the recording's busiest moment.
    """
    curves: dict[tuple[str, int], Table] = {}
    for name in DATACENTRE_CLASSES:
        for r in rows(DATA / "zeus" / f"summary_power_{name}.csv"):
            if (r["dataset"], r["optimizer"]) != ("cifar100", "adam"):
                per_sample = float(f"{float(r['time_per_epoch']) / SAMPLES:.5g}")  # counting each data set as SAMPLES
                row = (name, r["power_limit"], per_sample, 0, round(float(r["average_power"]), 1), 8)
                curves.setdefault((r["dataset"], int(r["batch_size"])), []).append(row)
    # Per data set, the largest batch size that was measured on every class.
    profiles = {
        data: curve for (data, _), curve in sorted(curves.items()) if {c[0] for c in curve} == set(DATACENTRE_CLASSES)
    }
    jobs = [
        r
        for r in rows(DATA / "arrivals" / f"{trace}.csv")
        if r["num_gpu"] == "1" and 1800 <= int(r["duration"]) <= 21_600
    ]
    jobs.sort(key=lambda r: int(r["submission_time"]))
    jobs = jobs[rng.integers(len(jobs) - count) :][:count]
    spans = [(int(job["submission_time"]), int(job["duration"])) for job in jobs]
    busiest = max(sum(start <= now < start + takes for start, takes in spans) for now, _ in spans)
    each = int(np.ceil(1.2 * busiest / len(DATACENTRE_CLASSES)))
    requests: Table = []
    for n, job in enumerate(jobs, 1):
        profile = str(rng.choice(list(profiles)))
        duration, epochs = int(job["duration"]), int(rng.choice([10, 30, 100]))
        samples = round(duration / epochs / min(c[2] for c in profiles[profile]))
        arrival = int(job["submission_time"]) - int(jobs[0]["submission_time"])
        requests.append((f"r{n}", "", profile, arrival, samples, epochs, round(duration * rng.uniform(*stretch)), 1, 1))
    return {
        "workers": [(name, each, gb, 0) for name, gb in DATACENTRE_CLASSES.items()],
        "profiles": [(profile, *row) for profile, curve in profiles.items() for row in curve],
        "requests": requests,
    }


def grid(rng: Generator, file: str, column: str, scale: float) -> Table:
    """Sixty days of hourly figures, from a midnight between March and July."""
    hours = rows(DATA / "grid" / file)[24 * rng.integers(60, 200) :][: 24 * 60]
    return [(3600 * n, round(float(r[column]) * scale, 5)) for n, r in enumerate(hours)]


def carbon(rng: Generator) -> dict[str, Table]:
    tariff = grid(rng, "US-CAL-CISO_2023_hourly.csv", "Carbon Intensity gCO₂eq/kWh (direct)", 1e-3)
    return datacentre(rng, (6, 14)) | {"tariff": tariff}


def cold(rng: Generator) -> dict[str, Table]:
    return reference(rng, "mid", 300) | {"settings": [("profiles_known", "false")]}


def cold_models(rng: Generator, models: int = 40) -> dict[str, Table]:
    """Each model is new to the scheduler and unlike the others, and is updated about twice a day for a week."""
    profiles: Table = []
    requests: Table = []
    for m in range(1, models + 1):
        seconds, watts = REFERENCE[str(rng.choice(list(REFERENCE)))]
        own_s = np.array(seconds) * rng.uniform(0.3, 1.5) * rng.lognormal(0, 0.12, 4)
        own_w = np.array(watts) * rng.lognormal(0, 0.08, 4)
        own = zip(REFERENCE_CLASSES, own_s, own_w, strict=True)
        profiles += [(f"p{m}", c, "", f"{s / SAMPLES:.6g}", 0, round(w), 4) for c, s, w in own]
        bound = round(100 * rng.uniform(1.5 * own_s.min(), 1.1 * own_s.max()))
        for arrival in np.cumsum(rng.uniform(8, 16, 14)) * 3600 - 8 * 3600:
            requests.append((f"p{m}", round(arrival), round(SAMPLES * rng.uniform(0.7, 1)), 100, bound, 1, 1))
    requests.sort(key=lambda r: r[1])
    numbered: Table = [(f"r{n}", "", *r) for n, r in enumerate(requests, 1)]
    return reference_cluster(6) | {
        "profiles": profiles,
        "requests": numbered,
        "settings": [("profiles_known", "false")],
    }


def small_models(
    rng: Generator, boot_s: object = "", hourly_price: float = 0, gpus: int = 8, count: int = 500
) -> dict[str, Table]:
    """A day of short updates on H100s, a third of them in the burst after a nightly export."""
    requests: Table = []
    burst = rng.uniform(0, DAY_S - 1800)
    arrivals = np.r_[rng.uniform(0, DAY_S, count - count // 3), burst + rng.uniform(0, 1800, count // 3)]
    for n, arrival in enumerate(np.sort(arrivals), 1):
        profile = str(rng.choice(list(H100), p=[odds for *_, odds in H100.values()]))
        takes = float(np.clip(rng.lognormal(np.log(240), 0.7), 40, 1500))
        bound = 2 * takes + rng.choice([900, 3600, 4 * 3600], p=[0.15, 0.35, 0.5])
        requests.append((f"r{n}", "", profile, round(arrival), round(takes / 20 / 1e-4), 20, round(bound), 1, 1))
    return {
        "workers": [("h100", gpus, 80, H100_IDLE_W, H100_AWAKE_W, boot_s, hourly_price)],
        "profiles": [(name, "h100", "", 1e-4, 0, watts, gb, load) for name, (watts, load, gb, _) in H100.items()],
        "requests": requests,
        "settings": [("handover_s", 10), ("energy_price", 0.0 if hourly_price else 1.0)],
    }


def spot(rng: Generator) -> dict[str, Table]:
    """Nine zones' recorded spot markets, end to end, and one 48-hour job at a time with 60 hours to finish."""
    recorded, zone_s = rows(DATA / "spot" / "aws_v100.csv"), 20_158 * 195
    zones = list(rng.permutation(sorted({r["zone"] for r in recorded})))
    market = sorted((zones.index(r["zone"]) * zone_s + int(r["start_s"]), int(r["available"])) for r in recorded)
    arrivals = range(int(rng.integers(61 * 3600)), len(zones) * zone_s - 61 * 3600, 61 * 3600)
    return {
        "workers": [("spot", 1, 16, 0, 0, 600, 0.918), ("ondemand", 1, 16, 0, 0, 600, 3.06)],
        "profiles": [("job", name, "", 0, 300, 250, 8) for name in ("spot", "ondemand")],
        "availability": [("spot", *step) for step in market],
        "requests": [(f"r{n}", "", "job", at, 0, 576, 60 * 3600, 1, 1) for n, at in enumerate(arrivals, 1)],
        "settings": [("handover_s", 120), ("energy_price", 0.0), ("miss_cost", 10_000.0)],
    }


def tardiness(folder: Path, jobs: int, machines: int, instance: int) -> None:
    """An OR-Library weighted tardiness instance: the scenario's cost is the published objective."""
    numbers = np.array((DATA / "tardiness" / f"wt{jobs}.txt").read_text().split(), int).reshape(125, 3, jobs)
    requests: Table = [
        (f"r{n}", "", "job", 0, p, 1, d // machines, w, 1) for n, (p, w, d) in enumerate(numbers[instance - 1].T, 1)
    ]
    tables: dict[str, Table] = {
        "workers": [("machine", machines, 1, 0)],
        "profiles": [("job", "machine", "", 1, 0, 1, 0)],
        "requests": requests,
    }
    write(folder, tables, handover_s=0, energy_price=0.0, miss_cost=0.0, late_cost_per_hour=3600.0)


SCENARIOS: dict[str, Callable[[Generator], dict[str, Table]]] = {
    **{
        f"reference-{mix}-{n}": partial(reference, mix=mix, count=n) for mix in MIXES for n in (100, 200, 300, 400, 500)
    },
    "overload": partial(reference, mix="high", count=700),
    "noisy": partial(reference, mix="mid", count=400, noise=0.1),
    "streams": streams,
    "capped": partial(datacentre, stretch=(1.5, 4)),
    "carbon": carbon,
    "cold": cold,
    "cold-models": cold_models,
    "packed": small_models,
    "asleep": partial(small_models, boot_s=120),
    "rented": partial(small_models, boot_s=180, hourly_price=3.0, gpus=32),
    "spot": spot,
    "fleet": partial(reference, mix="mid", count=40_000, each=2_500),
    "batch-60": partial(reference, mix="high", count=60, each=5, span_s=21_600),
    "batch-300": partial(reference, mix="high", count=300, span_s=21_600),
    "batch-3000": partial(reference, mix="high", count=3_000, each=250, span_s=21_600),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "names", nargs="*", help="default: all but the wtJOBS-MACHINESm-INSTANCE ones, such as wt40-2m-6"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.names or SCENARIOS:
        if name.startswith("wt"):
            tardiness(args.out / name, *map(int, name[2:].replace("m", "").split("-")))
        else:
            write(args.out / name, SCENARIOS[name](np.random.default_rng(args.seed)))
