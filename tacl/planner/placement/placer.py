"""Gives the plan's next legs their workers. The annealer has chosen their classes, power limits, epochs and merges."""

from collections import defaultdict
from heapq import heappop, heappush

from tacl.core.domain import NEVER
from tacl.core.events import GuaranteeProposed
from tacl.planner.changes import Changes, Job
from tacl.planner.placement import lending, preemption, renting
from tacl.planner.placement.board import Bank, Board, Tenant
from tacl.planner.placement.dispatch import Dispatch
from tacl.planner.placement.gathering import Arrivals, Gathering
from tacl.planner.placement.turn import Turn, opportunistic_until_s
from tacl.planner.placement.wants import Want

# No turn looks for a leg to stop, or for a worker to borrow, for more of the queue than this.
MOST_PREEMPTING, MOST_BORROWING = 64, 16


class Outcome:
    """What became of one cell's legs in its last turn."""

    def __init__(self) -> None:
        # The classes for which some still wait, each with the count of its openings so far.
        self.waits_for: dict[str, int] = {}
        # By pool class, how many idle or starting workers they need.
        self.needs: dict[str, int] = {}
        # By update, until when it waits for company or for a spot worker.
        self.held: dict[str, float] = {}


class Placer:
    def __init__(self) -> None:
        self.board, self._trials = Board(), lending.Trials()
        self._arrivals = defaultdict[str, Arrivals](Arrivals)
        self._known: set[str] = set()
        self._reserved: dict[str, tuple[str, ...]] = {}
        # A heap of the times at which opportunistic legs should become guaranteed.
        self._reviews: list[tuple[float, str]] = []

    def absorb(self, changes: Changes) -> Changes:
        """Take in the news, and return it without the trials."""
        jobs = changes.jobs
        if changes.setting:
            pausing = {name for name, tenant in self.board.tenants.items() if tenant.pausing}
            self.board.rebuild(changes.setting.groups)
            jobs, self._reviews = dict.fromkeys(self._known) | jobs, []
        for name, job in sorted(jobs.items(), key=lambda item: item[1].bounds[0].arrival_s if item[1] else 0.0):
            self._trials.note(name, job)
            if job and job.seat:
                self.board.seat(
                    Tenant(name, job, job.seat, pausing=bool(changes.setting) and name in pausing), changes.now_s
                )
                if job.seat.kind == "opportunistic":
                    heappush(self._reviews, (self._review_s(job), name))
            else:
                self.board.unseat(name, changes.now_s)
            if job is None or not job.waiting:
                self._reserved.pop(name, None)
            if job is None:
                self._known.discard(name)
            else:
                self._note_demand(name, job)
        return changes._replace(jobs={name: job for name, job in changes.jobs.items() if not job or job.search is None})

    def _note_demand(self, name: str, job: Job) -> None:
        for mode in job.modes:
            bank = self.board.banks[mode.worker_class]
            bank.shared |= mode.needs.packs or job.width > 1
            if name not in self._known and (mode.needs.packs or bank.supply):
                self._arrivals[bank.name].note(job.bounds[0].arrival_s, job.model or name)
        self._known.add(name)

    def _review_s(self, job: Job) -> float:
        running = job.running
        return opportunistic_until_s(job, running.mode, self.board.banks[running.mode.worker_class]) if running else 0.0

    @property
    def queued_classes(self) -> list[str]:
        """The classes on which a leg may get a worker before its planned start, or needs one arranged ahead of it."""
        banks = self.board.banks.values()
        if any(bank.stoppable or bank.hosts for bank in banks):
            return list(self.board.banks)
        return [bank.name for bank in banks if bank.shared or bank.supply or bank.leaving]

    def open_s(self, now_s: float) -> list[float]:
        """For each class, the earliest that it can have a worker for a new leg."""
        return [renting.open_s(self.board, bank, now_s) for bank in self.board.banks.values()]

    def has_news_for(self, outcome: Outcome) -> bool:
        """Whether a class that some of its legs wait for has gained room that is still there."""
        for name, openings in outcome.waits_for.items():
            bank = self.board.banks[name]
            if bank.openings != openings and (bank.vacant or bank.packing or bank.hosts or bank.stoppable):
                return True
        return False

    def place(self, turn: Turn, wants: list[Want], price: float, cells: int) -> Outcome:
        """Start what can and should start of one cell's legs."""
        outcome, by_class = Outcome(), defaultdict[str, list[Want]](list)
        for want in wants:
            by_class[want.mode.worker_class].append(want)
        queued: list[Want] = []
        for name, own in by_class.items():
            bank = self.board.banks[name]
            dispatch = Dispatch(turn, bank, Gathering(turn, bank, self._arrivals[name], price, cells), self._reserved)
            queued += dispatch.run(own)
            outcome.held |= dispatch.held
            outcome.needs[name] = dispatch.workers_needed
        queued.sort(key=lambda want: (not want.late, want.start_s))
        others = [want for want in queued[:MOST_PREEMPTING] if not preemption.preempt(turn, want)]
        for want in others[:MOST_BORROWING]:
            lending.lend_to_update(turn, want)
        waiting = {want.mode.worker_class for want in wants if want.name in outcome.held} | {
            mode.worker_class for want in queued for mode in (want.job.modes if want.late else [want.mode])
        }
        outcome.waits_for = {name: self.board.banks[name].openings for name in sorted(waiting)}
        return outcome

    def finish(self, turn: Turn, outcomes: list[Outcome], price: float) -> None:
        """After every cell's turn: what concerns the workers as a whole."""
        self._guarantee(turn)
        self._trials.place(turn)
        for bank in self.board.banks.values():
            if bank.unfilled:
                Gathering(turn, bank, self._arrivals[bank.name], price, len(outcomes)).pause_stragglers()
            if bank.supply:
                needed = sum(outcome.needs.get(bank.name, 0) for outcome in outcomes)
                renting.adjust(turn, bank, needed + self._trial_workers(bank))
            elif bank.has_rentals:
                renting.return_drained(turn, bank)

    def _trial_workers(self, bank: Bank) -> int:
        """Trials start a pool's workers only where no standing worker could run them."""
        banks = self.board.banks
        own = (job for job in self._trials.waiting() if job.modes and job.modes[0].worker_class == bank.name)
        return sum(job.width for job in own if all(banks[mode.worker_class].supply for mode in job.modes))

    def _guarantee(self, turn: Turn) -> None:
        while self._reviews and self._reviews[0][0] <= turn.now_s + 1.0:
            tenant = self.board.tenants.get(heappop(self._reviews)[1])
            if tenant and tenant.seat.kind == "opportunistic" and self._review_s(tenant.job) <= turn.now_s + 1.0:
                tenant.seat = tenant.seat._replace(kind="guaranteed")
                self.board.seat(tenant, turn.now_s)
                turn.proposals.append(GuaranteeProposed(tenant.name))
        if len(self._reviews) > 4 * len(self.board.tenants) + 100:
            self._reviews = sorted({each for each in self._reviews if each[1] in self.board.tenants})
        turn.wake_at(self._reviews[0][0] if self._reviews else NEVER)
