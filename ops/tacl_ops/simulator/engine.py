"""Drives the scheduler's own state machine through a scenario, in simulated time."""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import Protocol

from msgspec.structs import replace

from tacl.core.domain import NEVER, Leg
from tacl.core.events import Concluded, Entry, Event, Pinned, PoolLimited, Proposal, RentalEnded, Ticked, WorkerJoined
from tacl.core.instructions import Instruction, Pin, Publish, Replan, Send, Settle, StartWorker, StopLeg, StopWorker
from tacl.core.units import show_names
from tacl.errors import TaclError
from tacl.machine import State, apply
from tacl_ops.simulator.cluster import Cluster
from tacl_ops.simulator.ledger import SimulationLedger
from tacl_ops.simulator.scenario import Scenario

# At one instant, a policy is asked again at most this often while its proposals start nothing.
MOST_FAILED_ROUNDS = 20
# With nothing running, a policy may put off its start this often in a row.
IDLE_WAKES = 20_000
# Workers that take neighbours report their utilisation this often.
READING_S = 30.0

Step = Callable[[State, Entry], list[Instruction]]


class Policy(Protocol):
    def propose(self, state: State, changed: set[str] | None) -> Sequence[Proposal]:
        """What to do now. `changed` holds the updates that changed since the last call. None means all."""

    @property
    def wake_s(self) -> float:
        """When the policy next wants to be asked, even if nothing changes."""


def simulate(
    scenario: Scenario,
    policy: Policy,
    on_served: Callable[[], object] = lambda: None,
    *,
    hooked: bool = True,
    step: Step = apply,
) -> SimulationLedger:
    """Run until every request is served. The policy sees no request before it arrives.

    A policy that only ever starts whole updates needs no epoch reports, and runs much faster with `hooked=False`.
    Pass a `step` that wraps the machine's `apply` to watch the run, or to slow it down.
    """
    return _Simulation(scenario, policy, on_served, hooked, step).run()


class _Simulation:
    def __init__(
        self, scenario: Scenario, policy: Policy, on_served: Callable[[], object], hooked: bool, step: Step
    ) -> None:
        self._step = step
        self.scenario, self.policy, self.on_served = scenario, policy, on_served
        self.state = State()
        self.cluster = Cluster(scenario, self._apply, hooked=hooked)
        self._changed: set[str] | None = None
        self._needs_replan = True
        self._entry_ids = map(str, count())
        # A heap of the engines' future events: workers that finish booting, and changes in a pool's availability.
        self._order, self._rentals = count(), dict[str, str]()
        self._engine_events: list[tuple[float, int, WorkerJoined | PoolLimited]] = [
            (row.start_s, next(self._order), PoolLimited(row.worker_class, row.count)) for row in scenario.availability
        ]

    def run(self) -> SimulationLedger:
        state, cluster, scenario = self.state, self.cluster, self.scenario
        for event in scenario.opening_events():
            self._apply(event, 0.0)
        arrivals = list(reversed(scenario.requests.values()))
        wake_s, idle_wakes = NEVER, 0
        while arrivals or state.updates:
            next_s = min(arrivals[-1].arrival_s if arrivals else NEVER, wake_s)
            next_s = min(next_s, self._engine_events[0][0]) if self._engine_events else next_s
            loads_s = (state.now_s // READING_S + 1) * READING_S if cluster.has_loads else NEVER
            now_s = self._train_until(min(next_s, loads_s))
            idle_wakes = idle_wakes + 1 if not arrivals and not state.attempts else 0
            if now_s == NEVER or idle_wakes > IDLE_WAKES:
                raise self._stuck()
            while self._engine_events and self._engine_events[0][0] <= now_s:
                self._apply_engine_event(heappop(self._engine_events)[2], now_s)
            while arrivals and arrivals[-1].arrival_s <= now_s:
                self._apply(scenario.requested(arrivals.pop()), now_s)
            if state.now_s < now_s:
                self._apply(Ticked(), now_s)
            for load in cluster.loads() if now_s == loads_s else ():
                self._apply(load, now_s)
            self._ask_policy()
            wake_s = self.policy.wake_s if self.policy.wake_s > now_s else NEVER
        for worker in list(state.rentals):
            cluster.shut_down(worker, state.now_s)
        return cluster.ledger

    def _apply_engine_event(self, event: WorkerJoined | PoolLimited, now_s: float) -> None:
        self._apply(event, now_s)
        if isinstance(event, PoolLimited):
            for worker, rental in list(self.state.rentals.items()):
                if rental.pool == event.pool and int(worker.rpartition("-")[2]) > (event.workers or 0):
                    self._apply(RentalEnded(worker, rental.id, preempted=True), now_s)

    def _train_until(self, limit_s: float) -> float:
        """Apply the workers' reports until `limit_s` or until one calls for a new plan, and return that time."""
        self._needs_replan = False
        while (now_s := self.cluster.advance(limit_s)) is not None:
            if self._needs_replan:
                return now_s
        return limit_s

    def _ask_policy(self) -> None:
        failed_rounds = 0
        while failed_rounds < MOST_FAILED_ROUNDS:
            changed, self._changed = self._changed, set()
            running = len(self.state.attempts), len(self.state.rentals)
            proposals = self.policy.propose(self.state, changed)
            if not proposals:
                return
            for proposal in proposals:
                self._apply(proposal, self.state.now_s)
            failed_rounds += (len(self.state.attempts), len(self.state.rentals)) == running

    def _apply(self, event: Event, at_s: float) -> None:
        if instructions := self._step(self.state, Entry(next(self._entry_ids), at_s, event)):
            self._carry_out(instructions)

    def _carry_out(self, instructions: list[Instruction]) -> None:
        state = self.state
        for instruction in instructions:
            match instruction:
                case Replan(update):
                    self._needs_replan = True
                    if update is None:
                        self._changed = None
                    elif self._changed is not None:
                        self._changed.add(update)
                case Send(worker, _, Leg() as leg):
                    requests = [request.id for request in state.updates[leg.update].requests]
                    self.cluster.take(worker, leg, requests, state.now_s)
                case Send(worker, _, StopLeg() as order):
                    self.cluster.stop(worker, order, state.now_s)
                case StartWorker(pool, worker, rental):
                    self.cluster.boot(worker, state.now_s)
                    self._rentals[worker] = rental
                    joined = WorkerJoined(replace(self.scenario.workers[worker], session=rental, rental=rental))
                    heappush(
                        self._engine_events, (state.now_s + self.scenario.pools[pool].boot_s, next(self._order), joined)
                    )
                case StopWorker(worker, rental):
                    if self._rentals.get(worker) == rental:
                        self.cluster.shut_down(worker, state.now_s)
                        del self._rentals[worker]
                case Pin():
                    self._apply(Pinned(instruction.update), state.now_s)
                case Publish():
                    version = state.models[instruction.model].tally.outcomes.get("published", 0) + 1
                    self._apply(Concluded(instruction.update, "published", version), state.now_s)
                case Settle():
                    self.on_served()

    def _stuck(self) -> TaclError:
        waiting = list(self.state.updates)
        names = show_names(waiting, 5)
        refused = ", ".join(f"{why} ({times:,})" for why, times in self.state.refusals.items())
        return TaclError(
            f"the policy never starts {names}, although every worker is free at {self.state.now_s:,.0f} s"
            + (f"; its proposals were refused for: {refused}" if refused else "")
        )
