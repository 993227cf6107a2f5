"""Plan a scenario once, with every request known beforehand."""

import time
from collections import defaultdict
from dataclasses import replace
from heapq import heapreplace

from msgspec import structs

from tacl.core.events import Entry
from tacl.errors import TaclError
from tacl.machine import State, apply
from tacl.planner import Observation, Options, PlannedLeg, Planner, observe, warm_up
from tacl_ops.simulator.ledger import LedgerRow, SimulationLedger
from tacl_ops.simulator.scenario import Scenario


def plan_once(scenario: Scenario, budget_s: float, *, whole: bool = False, seed: int = 0) -> SimulationLedger:
    """Plan for `budget_s` seconds of wall time. That includes inserting the requests, which always finishes."""
    if gang := next((request for request in scenario.requests.values() if request.workers > 1), None):
        raise TaclError(
            f'request "{gang.id}" is a gang, which gathers its workers as they come free; use "tacl simulate"'
        )
    if scenario.pools:
        raise TaclError(f'the workers of "{next(iter(scenario.pools))}" are started as work comes; use "tacl simulate"')
    # Each leg gets a worker to itself, and every profile is known.
    profiles = {key: structs.replace(row, load=None) for key, row in scenario.profiles.items()}
    scenario = replace(scenario, profiles=profiles, settings=structs.replace(scenario.settings, profiles_known=True))
    warm_up()
    planner, observation = Planner(seed, Options(legs=not whole, merging=not whole, live=False)), all_known(scenario)
    began_s = time.perf_counter()
    planner.absorb(observation)
    if budget_s:
        planner.improve_until(lambda: (time.perf_counter() - began_s) / budget_s)
    return on_workers(scenario, planner.legs())


def all_known(scenario: Scenario) -> Observation:
    """Every request as the scheduler would see it, but at time 0 and with its slowdown."""
    state = State()
    for event in scenario.opening_events():
        apply(state, Entry("", 0.0, event))
    for request in scenario.requests.values():
        apply(state, Entry("", request.arrival_s, scenario.requested(request)))
    observation = observe(state, None)
    for name, update in observation.updates.items():
        if update:
            slowdown = scenario.requests[name].slowdown
            modes = [
                mode._replace(epoch_s=mode.epoch_s * slowdown, sample_s=mode.sample_s * slowdown)
                for mode in update.modes
            ]
            observation.updates[name] = update._replace(modes=modes)
    return observation._replace(now_s=0.0)


def on_workers(scenario: Scenario, legs: list[PlannedLeg]) -> SimulationLedger:
    """Give each leg, in order of start, the worker of its class that is free first."""
    free: dict[str, list[tuple[float, int, str]]] = defaultdict(list)
    for number, (name, worker) in enumerate(scenario.workers.items()):
        free[worker.hardware.name].append((0.0, number, name))
    ledger, started, lane_free_s = SimulationLedger(), set[str](), dict[tuple[str, str], float]()
    for leg in legs:
        requests = [scenario.requests[name] for name in leg.updates]
        first, (free_s, number, name) = requests[0], free[leg.worker_class][0]
        profile = scenario.profiles[first.profile, leg.worker_class, leg.power_limit_w]
        # A merged update runs at its slowest request's pace. The plan took its first's, so later legs may have to wait.
        epoch_s = profile.epoch_s(sum(each.samples for each in requests)) * max(each.slowdown for each in requests)
        lane = (first.model, "" if first.model else first.id)
        start_s = max(leg.start_s, free_s, lane_free_s.get(lane, 0.0))
        end_s = start_s + leg.epochs * epoch_s + (scenario.settings.handover_s if first.id in started else 0.0)
        started.add(first.id)
        lane_free_s[lane] = end_s
        heapreplace(free[leg.worker_class], (end_s, number, name))
        ledger.append(LedgerRow("+".join(leg.updates), name, leg.power_limit_w, start_s, end_s, leg.epochs))
    return ledger
