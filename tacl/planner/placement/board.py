"""The planner's picture of who is on which worker. It includes the starts that have only been proposed."""

from dataclasses import dataclass, field

from tacl.core.domain import WorkerInfo
from tacl.estimates.modes import packed_speed
from tacl.planner.changes import Group, Job, Seat, Supply
from tacl.planner.placement.wants import Prospect

# After a planned leg the next often comes at once, so the worker is not lent for this long.
CALM_S = 0.5


@dataclass(slots=True, eq=False)
class Tenant:
    """A leg on its workers. Until the scheduler confirms it, its `prospect` is the one that it was started with."""

    name: str
    job: Job
    seat: Seat
    prospect: Prospect | None = None
    pausing: bool = False

    @property
    def speed(self) -> float:
        """The speed that its prospect assumes."""
        return self.job.running.speed if self.job.running else 1.0


@dataclass(slots=True, eq=False)
class Station:
    """A worker."""

    info: WorkerInfo
    bank: "Bank"
    planned: dict[str, Tenant] = field(default_factory=dict)
    borrowed: dict[str, Tenant] = field(default_factory=dict)
    # The summed load of its planned legs.
    load: float = 0.0
    # No borrowed leg starts on it before then.
    lendable_s: float = 0.0

    @property
    def speed(self) -> float:
        return packed_speed(self.load)

    @property
    def tenants(self) -> list[Tenant]:
        return [*self.planned.values(), *self.borrowed.values()]


@dataclass(slots=True, eq=False)
class Bank:
    """A class's workers, in ordered sets by what they could take."""

    name: str
    example: WorkerInfo
    supply: Supply | None
    stations: dict[str, Station] = field(default_factory=dict)
    sites: dict[str, int] = field(default_factory=dict)
    # With no leg; with only borrowed ones; and with packed ones that another could join.
    idle: dict[str, Station] = field(default_factory=dict)
    lent: dict[str, Station] = field(default_factory=dict)
    packing: dict[str, Station] = field(default_factory=dict)
    # Those of `packing` whose load is under 1.
    unfilled: dict[str, Station] = field(default_factory=dict)
    # Those whose planned legs could all be stopped at once, and those whose reading shows room for a neighbour.
    stoppable: dict[str, Station] = field(default_factory=dict)
    hosts: dict[str, Station] = field(default_factory=dict)
    # Some of its workers will leave; and it has had a leg that packs or has several workers.
    leaving: bool = False
    shared: bool = False
    # Some of its workers were started from a pool.
    has_rentals: bool = False
    # Counts the times that it has gained room.
    openings: int = 0

    @property
    def vacant(self) -> int:
        """How many workers have no planned leg."""
        return len(self.idle) + len(self.lent)

    @property
    def can_open(self) -> bool:
        """A further worker could be taken into use."""
        return self.vacant > 0 or (self.supply is not None and len(self.stations) < self.supply.capacity)


class Board:
    def __init__(self) -> None:
        self.banks: dict[str, Bank] = {}
        self.stations: dict[str, Station] = {}
        self.tenants: dict[str, Tenant] = {}

    def rebuild(self, groups: dict[str, Group]) -> None:
        """Take these workers, with no legs on them."""
        banks, stations = self.banks, self.stations
        self.banks, self.stations, self.tenants = {}, {}, {}
        for name, group in groups.items():
            bank = self.banks[name] = Bank(name, group.example, group.supply)
            bank.shared = name in banks and banks[name].shared
            for info in group.members:
                station = Station(info, bank, lendable_s=stations[info.id].lendable_s if info.id in stations else 0.0)
                self.stations[info.id] = bank.stations[info.id] = bank.idle[info.id] = station
                bank.sites[info.site] = bank.sites.get(info.site, 0) + 1
                bank.has_rentals |= bool(info.rental)
                bank.leaving |= info.until_s is not None

    def seat(self, tenant: Tenant, now_s: float) -> None:
        """Put it on its workers, in place of any earlier leg of its update."""
        before = self.tenants.get(tenant.name)
        if before and (before.seat.workers, before.seat.kind) == (tenant.seat.workers, tenant.seat.kind):
            tenant.pausing = before.pausing
        else:
            self.unseat(tenant.name, now_s)
        self.tenants[tenant.name] = tenant
        for station in self.stations_of(tenant):
            (station.borrowed if tenant.seat.kind == "borrowed" else station.planned)[tenant.name] = tenant
            self.refile(station)

    def unseat(self, name: str, now_s: float) -> None:
        for station in self.stations_of(self.tenants.pop(name)) if name in self.tenants else ():
            if station.planned.pop(name, None):
                station.lendable_s = max(station.lendable_s, now_s + CALM_S)
            station.borrowed.pop(name, None)
            station.bank.openings += 1
            self.refile(station)

    def stations_of(self, tenant: Tenant) -> list[Station]:
        return [self.stations[name] for name in tenant.seat.workers if name in self.stations]

    def remove(self, station: Station) -> None:
        """An idle worker is stopped."""
        name = station.info.id
        del self.stations[name], station.bank.stations[name], station.bank.idle[name]

    def refile(self, station: Station) -> None:
        """Call this after any change to the worker's legs. It keeps its place in the sets that it stays in."""
        bank, name, planned = station.bank, station.info.id, list(station.planned.values())
        station.load = sum(each.seat.needs.load if each.seat.packed else 1.0 for each in planned)
        packing = 0 < len(planned) < station.info.most_legs
        packing = packing and all(each.seat.packed and not (each.pausing or each.seat.switching) for each in planned)
        stoppable = all(
            each.job.may_yield and (each.seat.kind != "guaranteed" or not each.job.movable) for each in planned
        )
        first = next(iter(planned or station.borrowed.values()), None)
        hosts = first is not None and first.seat.spare is not None and len(planned) <= 1
        for group, belongs in (
            (bank.idle, first is None),
            (bank.lent, first is not None and not planned),
            (bank.packing, packing),
            (bank.unfilled, packing and station.load < 1),
            (bank.stoppable, bool(planned) and stoppable),
            (bank.hosts, hosts and len(station.borrowed) < station.info.neighbours),
        ):
            if not belongs:
                group.pop(name, None)
            elif name not in group:
                group[name] = station
                bank.openings += 1
