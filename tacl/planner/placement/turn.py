"""One round of placement at one instant: the starts that it has made, and the workers that it has spoken for."""

from collections.abc import Iterable, Iterator
from itertools import islice

from tacl.core.domain import NEVER, LegKind
from tacl.core.events import Proposal, StartProposed
from tacl.estimates.modes import Mode, Needs
from tacl.planner.changes import Job, Seat
from tacl.planner.placement.board import Bank, Board, Station, Tenant
from tacl.planner.placement.wants import Prospect, Schedule, Want
from tacl.planner.terms import PATIENCE_S

# No choice looks at more of a class's workers than this.
MOST_STATIONS = 64
# An update has slack while the time to its bound is this many times its run, and this share of the whole bound.
SLACK_RUNS, SLACK_SHARE = 2.0, 0.25


def latest(stations: dict[str, Station]) -> Iterator[Station]:
    return islice(reversed(stations.values()), MOST_STATIONS)


def opportunistic_until_s(job: Job, mode: Mode, bank: Bank) -> float:
    """Until when a planned leg gives way to others: with no bound, or with slack on a worker that takes neighbours."""
    if not job.may_yield:
        return 0.0
    arrival_s, due_s = job.bounds[0].arrival_s, job.due_s
    if due_s == NEVER:
        return arrival_s + PATIENCE_S
    if not (bank.example.neighbours and job.movable and mode.tried) or mode.power_limit_w is not None:
        return 0.0
    run_s = mode.run_s(job.epochs - job.epochs_done, resumed=True)
    return min(due_s - SLACK_RUNS * run_s, due_s - SLACK_SHARE * (due_s - arrival_s))


class Turn:
    def __init__(self, board: Board, schedule: Schedule, now_s: float) -> None:
        self.board, self.schedule, self.now_s = board, schedule, now_s
        self.proposals: list[Proposal] = []
        # By worker: when the update that it is kept for will start.
        self.reserved: dict[str, float] = {}
        # The same for the workers that a gang will get. They may be borrowed until then.
        self.lendable: dict[str, float] = {}
        self.wake_s = NEVER

    def wake_at(self, at_s: float) -> None:
        self.wake_s = min(self.wake_s, max(at_s, self.now_s + 1e-3))

    def prospect(self, tenant: Tenant) -> Prospect:
        return tenant.prospect or self.schedule.prospect(tenant.name)

    def is_opportunistic(self, job: Job, mode: Mode) -> bool:
        return opportunistic_until_s(job, mode, self.board.banks[mode.worker_class]) > self.now_s + 1.0

    def may_use(self, station: Station, want: Want, mode: Mode, takes_s: float) -> bool:
        """The worker is not wanted by another before the leg's end, and stays long enough for it to save something."""
        if self.now_s + takes_s > self.reserved.get(station.info.id, NEVER):
            return False
        return station.info.until_s is None or self.now_s + want.least_stay_s(mode) <= station.info.until_s

    def vacant(self, want: Want) -> Station | None:
        """A worker of its class with no planned leg."""
        bank, job = self.board.banks[want.mode.worker_class], want.job

        def usable(stations: Iterable[Station]) -> Iterator[Station]:
            return (each for each in stations if self.may_use(each, want, want.mode, want.takes_s))

        # Where it runs or last ran, its process or its files are still at hand.
        homes = bank.lent.get(job.seat.workers[0]) if job.seat else None, bank.idle.get(job.last_worker or "")
        if bank.leaving and not homes[0]:
            # The worker that leaves first of those that stay to its end; and if none does, the one that leaves last.
            ends_s = {each: each.info.until_s or NEVER for each in usable(bank.idle.values())}
            end_s = self.now_s + want.takes_s * (1 + want.mode.scatter)
            if ends_s:
                return min(ends_s, key=lambda each: (0, ends_s[each]) if ends_s[each] >= end_s else (1, -ends_s[each]))
        # Of the borrowed legs, the one that began last loses the least.
        options = filter(None, homes), bank.idle.values(), reversed(bank.lent.values())
        return next((station for each in options for station in usable(each)), None)

    def start(self, want: Want, stations: list[Station], mode: Mode | None = None, *, displace: bool = False) -> None:
        """Start a planned leg. The legs that are there are packed with it, or with `displace` make way for it."""
        job, mode = want.job, mode or want.mode
        needs = want.needs_in(mode)
        # One that takes a packed leg's place is not packed itself, so that the other can stay as its neighbour.
        packed = needs.packs and stations[0].info.most_legs > 1 and not displace
        evict = [name for station in stations for name in self._make_way(station, want, needs, displace=displace)]
        kind: LegKind = "opportunistic" if self.is_opportunistic(job, mode) else "guaranteed"
        names, until_epoch = tuple(each.info.id for each in stations), self.schedule.begin(want, mode)
        takes_s = want.takes_s if mode == want.mode else job.left_s(mode)
        slack_s = want.latest_start_s + want.takes_s - takes_s - self.now_s
        prospect = Prospect(self.now_s + takes_s, self.now_s + takes_s, slack_s, movable=False)
        seat = Seat(names, kind, packed, mode.power_limit_w, needs, self.now_s, self.now_s)
        self.board.seat(Tenant(want.name, job, seat, prospect), self.now_s)
        terms = mode.power_limit_w, until_epoch, want.merge, kind, packed, tuple(evict)
        self.proposals.append(StartProposed(want.name, names, *terms))

    def _make_way(self, station: Station, want: Want, needs: Needs, *, displace: bool) -> list[str]:
        """Keep as neighbours the legs that may stay, oldest first. Returns the updates of those that must stop."""
        joins, evict = bool(station.planned) and not displace, []
        places = station.info.neighbours if want.job.may_host and needs.memory_gb is not None and not joins else 0
        free_gb = station.info.hardware.memory_gb - (needs.memory_gb or 0.0)
        for other in station.tenants if displace else list(station.borrowed.values()):
            its_gb, may_stay = other.seat.needs.memory_gb, other.job.may_neighbour and other.seat.kind != "guaranteed"
            if other.name == want.name:
                continue
            if places and may_stay and its_gb is not None and its_gb <= free_gb:
                places, free_gb = places - 1, free_gb - its_gb
                seat = other.seat._replace(kind="borrowed", packed=False)
                self.board.seat(Tenant(other.name, other.job, seat), self.now_s)
            else:
                evict.append(other.name)
                self.board.unseat(other.name, self.now_s)
        return evict

    def lend(self, name: str, job: Job, mode: Mode, stations: list[Station]) -> None:
        """Start a borrowed leg."""
        names = tuple(sorted(each.info.id for each in stations))
        seat = Seat(names, "borrowed", False, None, mode.needs, self.now_s, self.now_s)
        self.board.seat(Tenant(name, job, seat), self.now_s)
        self.proposals.append(StartProposed(name, names, None, job.epochs, kind="borrowed"))

    def pause(self, tenant: Tenant) -> None:
        """End a planned leg with the epoch under way."""
        if not tenant.pausing:
            tenant.pausing = True
            self.proposals.append(self.schedule.pause(tenant.name))
            for station in self.board.stations_of(tenant):
                self.board.refile(station)
