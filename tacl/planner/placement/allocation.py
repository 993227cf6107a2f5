"""Which legs are on which workers, including the starts that have only been proposed.

A leg is planned (guaranteed or opportunistic) or borrowed. A borrowed leg uses capacity that the plan leaves over.
"""

from dataclasses import dataclass, field

from tacl.core.domain import WorkerInfo
from tacl.estimates.modes import packed_speed
from tacl.planner.observation import ClassInfo, Placement, PoolInfo, UpdateInfo
from tacl.planner.placement.next_legs import LegTimes

# One planned leg often follows another at once, so no borrowed leg starts for this long after one ends.
BORROW_DELAY_S = 0.5


@dataclass(slots=True, eq=False)
class PlacedLeg:
    """A leg on its workers. `leg_times` holds its expected times until the scheduler confirms the start."""

    name: str
    update: UpdateInfo
    placement: Placement
    leg_times: LegTimes | None = None
    pausing: bool = False

    @property
    def speed(self) -> float:
        """The speed that the leg's planned times assume."""
        return self.update.running.speed if self.update.running else 1.0


@dataclass(slots=True, eq=False)
class WorkerState:
    """A worker and the legs on it, by update id."""

    info: WorkerInfo
    class_state: "ClassState"
    planned: dict[str, PlacedLeg] = field(default_factory=dict)
    borrowed: dict[str, PlacedLeg] = field(default_factory=dict)
    # The summed load of its planned legs.
    load: float = 0.0
    # No borrowed leg starts on it before then.
    borrowable_s: float = 0.0

    @property
    def speed(self) -> float:
        return packed_speed(self.load)

    @property
    def legs(self) -> list[PlacedLeg]:
        return [*self.planned.values(), *self.borrowed.values()]


@dataclass(slots=True, eq=False)
class ClassState:
    """A class's workers, with ordered sets of them by the kind of leg that they could take."""

    name: str
    example: WorkerInfo
    pool: PoolInfo | None
    workers: dict[str, WorkerState] = field(default_factory=dict)
    sites: dict[str, int] = field(default_factory=dict)
    # Workers with no leg; with only borrowed legs; and with packed legs that another leg could join.
    idle: dict[str, WorkerState] = field(default_factory=dict)
    borrowed_only: dict[str, WorkerState] = field(default_factory=dict)
    packing: dict[str, WorkerState] = field(default_factory=dict)
    # The workers in `packing` whose load is under 1.
    unfilled: dict[str, WorkerState] = field(default_factory=dict)
    # Workers whose planned legs could all be preempted, and workers that report room for a neighbour.
    preemptible: dict[str, WorkerState] = field(default_factory=dict)
    hosts: dict[str, WorkerState] = field(default_factory=dict)
    # `leaving`: some workers have an end time. `shared`: the class has seen a leg that packs, or a gang.
    leaving: bool = False
    shared: bool = False
    # Some of its workers were started from a pool.
    has_rentals: bool = False
    # Rises whenever the class gains room, so that a waiting shard can tell when to try again.
    openings: int = 0

    @property
    def vacant(self) -> int:
        """How many workers have no planned leg."""
        return len(self.idle) + len(self.borrowed_only)

    @property
    def can_open(self) -> bool:
        """Whether a further worker could be taken into use."""
        return self.vacant > 0 or (self.pool is not None and len(self.workers) < self.pool.capacity)


class Allocation:
    def __init__(self) -> None:
        self.classes: dict[str, ClassState] = {}
        self.workers: dict[str, WorkerState] = {}
        self.legs: dict[str, PlacedLeg] = {}

    def rebuild(self, classes: dict[str, ClassInfo]) -> None:
        """Start afresh with these classes' workers, and no legs on them."""
        old_classes, old_workers = self.classes, self.workers
        self.classes, self.workers, self.legs = {}, {}, {}
        for name, class_info in classes.items():
            class_state = self.classes[name] = ClassState(name, class_info.example, class_info.pool)
            class_state.shared = name in old_classes and old_classes[name].shared
            for info in class_info.members:
                worker = WorkerState(
                    info, class_state, borrowable_s=old_workers[info.id].borrowable_s if info.id in old_workers else 0.0
                )
                self.workers[info.id] = class_state.workers[info.id] = class_state.idle[info.id] = worker
                class_state.sites[info.site] = class_state.sites.get(info.site, 0) + 1
                class_state.has_rentals |= bool(info.rental)
                class_state.leaving |= info.until_s is not None

    def place(self, placed: PlacedLeg, now_s: float) -> None:
        """Put a leg on its workers, in place of any earlier leg of its update."""
        before = self.legs.get(placed.name)
        if before and (before.placement.workers, before.placement.kind) == (
            placed.placement.workers,
            placed.placement.kind,
        ):
            placed.pausing = before.pausing
        else:
            self.remove_leg(placed.name, now_s)
        self.legs[placed.name] = placed
        for worker in self.workers_of(placed):
            (worker.borrowed if placed.placement.kind == "borrowed" else worker.planned)[placed.name] = placed
            self.reindex(worker)

    def remove_leg(self, name: str, now_s: float) -> None:
        for worker in self.workers_of(self.legs.pop(name)) if name in self.legs else ():
            if worker.planned.pop(name, None):
                worker.borrowable_s = max(worker.borrowable_s, now_s + BORROW_DELAY_S)
            worker.borrowed.pop(name, None)
            worker.class_state.openings += 1
            self.reindex(worker)

    def workers_of(self, placed: PlacedLeg) -> list[WorkerState]:
        return [self.workers[name] for name in placed.placement.workers if name in self.workers]

    def remove_worker(self, worker: WorkerState) -> None:
        """Forget an idle worker that is being stopped."""
        name = worker.info.id
        del self.workers[name], worker.class_state.workers[name], worker.class_state.idle[name]

    def reindex(self, worker: WorkerState) -> None:
        """Update the class's sets after a change to the worker's legs, without reordering them."""
        class_state, name, planned = worker.class_state, worker.info.id, list(worker.planned.values())
        worker.load = sum(each.placement.needs.load if each.placement.packed else 1.0 for each in planned)
        packing = 0 < len(planned) < worker.info.most_legs
        packing = packing and all(
            each.placement.packed and not (each.pausing or each.placement.switching) for each in planned
        )
        preemptible = all(
            each.update.preemptible and (each.placement.kind != "guaranteed" or not each.update.movable)
            for each in planned
        )
        first = next(iter(planned or worker.borrowed.values()), None)
        hosts = first is not None and first.placement.spare is not None and len(planned) <= 1
        for index, belongs in (
            (class_state.idle, first is None),
            (class_state.borrowed_only, first is not None and not planned),
            (class_state.packing, packing),
            (class_state.unfilled, packing and worker.load < 1),
            (class_state.preemptible, bool(planned) and preemptible),
            (class_state.hosts, hosts and len(worker.borrowed) < worker.info.neighbours),
        ):
            if not belongs:
                index.pop(name, None)
            elif name not in index:
                index[name] = worker
                class_state.openings += 1
