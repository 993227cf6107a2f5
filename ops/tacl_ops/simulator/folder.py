"""Reads and checks a scenario's folder, or writes one."""

import csv
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import msgspec

from tacl.config.section import read
from tacl.config.tariff import Price
from tacl.core.domain import Tariff
from tacl.errors import TaclError
from tacl.machine.requests import MAX_OPEN_REQUESTS
from tacl.tables import read_table
from tacl_ops.simulator.scenario import (
    MAX_WORKERS,
    AvailabilityRow,
    ClassRow,
    PairRow,
    ProfileRow,
    RequestRow,
    Scenario,
    ScenarioSettings,
    Time,
)

R = TypeVar("R", bound=msgspec.Struct)
K = TypeVar("K", bound=Hashable)


class PriceRow(msgspec.Struct, frozen=True):
    """A row of tariff.csv."""

    start_s: Time
    price: Price


def read_scenario(folder: Path) -> Scenario:
    if not folder.is_dir():
        raise TaclError(f'{folder} is not a folder; "tacl simulate --example {folder}" writes one to start from')
    there = {path.name.casefold(): path for path in sorted(folder.iterdir())}

    def file(name: str) -> Path:
        return there.get(name, folder / name)

    settings = read(file("scenario.toml"), ScenarioSettings, if_missing="an empty one gives the default settings")
    classes = _keyed(file("workers.csv"), ClassRow, "class", lambda row: row.name)
    if sum(row.count for row in classes.values()) > MAX_WORKERS:
        raise TaclError(f"{file('workers.csv')} is over the limit of {MAX_WORKERS:,} workers")
    profiles = _keyed(
        file("profiles.csv"),
        ProfileRow,
        "profile, class and power limit",
        lambda row: (row.profile, row.worker_class, row.power_limit_w),
        lambda row: _profile_problem(row, classes),
    )
    rows_by_profile: dict[str, list[ProfileRow]] = {}
    for row in profiles.values():
        rows_by_profile.setdefault(row.profile, []).append(row)
    path = file("requests.csv")
    requests = _keyed(
        path, RequestRow, "id", lambda row: row.id, lambda row: _request_problem(row, rows_by_profile, classes)
    )
    if len(requests) > MAX_OPEN_REQUESTS:
        raise TaclError(f"{path} is over the limit of {MAX_OPEN_REQUESTS:,} requests")
    requests = dict(sorted(requests.items(), key=lambda item: item[1].arrival_s))
    tariff, pairs = _tariff(file("tariff.csv"), settings), _pairs(file("pairs.csv"), profiles)
    availability = _availability(file("availability.csv"), classes)
    return Scenario(folder.resolve().name, settings, classes, profiles, requests, tariff, pairs, availability)


def write_scenario(scenario: Scenario, folder: Path) -> None:
    """Write into a new or empty folder."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise TaclError(f"{folder} is not empty; name a new folder")
    settings = msgspec.structs.asdict(scenario.settings)
    lines = (f"{key} = {msgspec.json.encode(value).decode()}\n" for key, value in settings.items())
    (folder / "scenario.toml").write_text("".join(lines))
    write_rows(folder / "workers.csv", ClassRow, scenario.classes.values())
    write_rows(folder / "profiles.csv", ProfileRow, scenario.profiles.values())
    write_rows(folder / "requests.csv", RequestRow, scenario.requests.values())
    if scenario.pairs:
        write_rows(folder / "pairs.csv", PairRow, scenario.pairs.values())
    if scenario.availability:
        write_rows(folder / "availability.csv", AvailabilityRow, scenario.availability)
    if scenario.tariff != Tariff(prices=(scenario.settings.energy_price,)):
        write_rows(folder / "tariff.csv", PriceRow, map(PriceRow, scenario.tariff.starts_s, scenario.tariff.prices))


def write_rows(path: Path, kind: type[R], rows: Iterable[R], columns: int | None = None) -> None:
    """Write a CSV file with all the rows' columns, or only the first `columns`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(kind.__struct_encode_fields__[:columns])
        writer.writerows(msgspec.structs.astuple(row)[:columns] for row in rows)


def _keyed(
    path: Path, kind: type[R], what: str, key: Callable[[R], K], problem: Callable[[R], str | None] = lambda row: None
) -> dict[K, R]:
    """A table's rows by `key`, which must be unique. `what` names the key in errors, and `problem` checks a row."""
    table, rows, lines = read_table(path), dict[K, R](), dict[K, int]()
    for line, row in table.records(kind):
        if lines.setdefault(key(row), line) != line:
            raise table.error(line, f"the same {what} as on line {lines[key(row)]}; keep one of the two rows")
        if why := problem(row):
            raise table.error(line, why)
        rows[key(row)] = row
    if not rows:
        raise TaclError(f"{path} has no rows under its header")
    return rows


def _profile_problem(row: ProfileRow, classes: dict[str, ClassRow]) -> str | None:
    if (workers := classes.get(row.worker_class)) is None:
        return f'workers.csv has no class "{row.worker_class}"; it has {", ".join(classes)}'
    if row.watts < workers.idle_watts:
        return f"watts: {row.watts:g} is below the {workers.idle_watts:g} idle watts of its class; give the whole draw"
    if row.watts < workers.idle_watts + workers.awake_watts:
        return f"watts: {row.watts:g} is below the idle and awake watts of its class; give the whole draw"
    return None


def _request_problem(
    request: RequestRow, rows_by_profile: dict[str, list[ProfileRow]], classes: dict[str, ClassRow]
) -> str | None:
    name = f'request "{request.id}"'
    if request.profile not in rows_by_profile:
        return f'{name} names profile "{request.profile}", but profiles.csv has only {", ".join(rows_by_profile)}'
    with_workers = [row for row in rows_by_profile[request.profile] if classes[row.worker_class].count]
    if not with_workers:
        return f'{name} fits no worker: every class that can run "{request.profile}" has a count of 0'
    if (most := max(classes[row.worker_class].count for row in with_workers)) < request.workers:
        return f"{name} needs {request.workers} workers, but the largest class that can run it has {most}"
    with_workers = [row for row in with_workers if classes[row.worker_class].count >= request.workers]
    best = min(with_workers, key=lambda row: row.needs_gb(request.samples) - classes[row.worker_class].memory_gb)
    needs_gb, has_gb = best.needs_gb(request.samples), classes[best.worker_class].memory_gb
    if needs_gb > has_gb:
        where = f"it needs {needs_gb:g} GB on {best.worker_class}, which has {has_gb:g}"
        return f"{name} fits no worker: {where}; give it fewer samples or add a larger class"
    return None


def _pairs(path: Path, profiles: Iterable[tuple[str, str, float | None]]) -> dict[tuple[str, str, str], PairRow]:
    known = {(profile, worker_class) for profile, worker_class, _ in profiles}

    def problem(row: PairRow) -> str | None:
        missing = next((name for name in (row.profile, row.neighbour) if (name, row.worker_class) not in known), None)
        return None if missing is None else f'profiles.csv has no "{missing}" on class "{row.worker_class}"'

    what = "class, profile and neighbour"
    key = attrgetter("worker_class", "profile", "neighbour")
    return _keyed(path, PairRow, what, key, problem) if path.exists() else {}


def _availability(path: Path, classes: dict[str, ClassRow]) -> tuple[AvailabilityRow, ...]:
    def problem(row: AvailabilityRow) -> str | None:
        if row.worker_class not in classes:
            return f'workers.csv has no class "{row.worker_class}"; it has {", ".join(classes)}'
        if classes[row.worker_class].boot_s is None:
            return f'the workers of "{row.worker_class}" are always up; give that class a boot_s in workers.csv'
        return None

    key = attrgetter("worker_class", "start_s")
    rows = _keyed(path, AvailabilityRow, "class and start_s", key, problem).values() if path.exists() else ()
    return tuple(sorted(rows, key=attrgetter("start_s")))


def _tariff(path: Path, settings: ScenarioSettings) -> Tariff:
    if not path.exists():
        return Tariff(prices=(settings.energy_price,))
    rows = _keyed(path, PriceRow, "start_s", lambda row: row.start_s)
    starts_s = tuple(sorted(rows))
    if starts_s[0]:
        raise TaclError(f"{path} has no price before start_s = {starts_s[0]:g}; add a row for 0")
    return Tariff(starts_s, tuple(rows[start_s].price for start_s in starts_s))
