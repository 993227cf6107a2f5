"""What makes a ledger of legs physically possible, and what it then cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from scenario import Leg, Mode, Request, Scenario, Uptime

SLACK_S = 0.01


class Impossible(Exception):
    """The ledger describes something that cannot have happened."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Impossible(otherwise)


def mode_of(scenario: Scenario, profile: str, leg: Leg) -> Mode:
    name, _, number = leg.worker.rpartition("-")
    known = name in scenario.classes and number in {str(n + 1) for n in range(scenario.classes[name].count)}
    require(known, f"no worker {leg.worker}")
    for mode in scenario.modes(profile):
        if (mode.worker_class, mode.power_limit_w) == (name, leg.power_limit_w):
            return mode
    raise Impossible(f"{leg.requests} cannot run on {leg.worker} at limit {leg.power_limit_w}")


def run_worker(scenario: Scenario, legs: list[Leg]) -> tuple[dict[Leg, float], float, float]:
    """One worker's legs, in order of start: the seconds of work that each got, and kWh above idle and their cost."""
    worker = legs[0].worker
    modes = {leg: mode_of(scenario, scenario.requests[leg.requests.split("+")[0]].profile, leg) for leg in legs}
    kind, work_s, kwh, cost = scenario.class_of(worker), dict.fromkeys(legs, 0.0), 0.0, 0.0
    waiting, running = legs[::-1], []
    for start_s, end_s in pairwise(sorted({time_s for leg in legs for time_s in (leg.start_s, leg.end_s)})):
        while waiting and waiting[-1].start_s <= start_s:
            running.append(waiting.pop())
        if not (running := [leg for leg in running if leg.end_s > start_s]):
            continue
        together = [modes[leg] for leg in running]
        speed = 1 / max(1.0, sum(mode.load or 0 for mode in together))
        if len(running) > 1 and end_s - start_s > SLACK_S:
            what = f"{worker} runs {running[0].requests} and {running[-1].requests} at once, at {start_s}"
            require(all(mode.load for mode in together), what)
            require(len({mode.power_limit_w for mode in together}) == 1, f"{what}, under different power limits")
            require(sum(mode.memory_gb for mode in together) <= kind.memory_gb, f"{what}, without the memory")
        for leg in running:
            work_s[leg] += speed * (end_s - start_s)
        awake_kw = kind.awake_watts / 1000
        kw = awake_kw + speed * sum(scenario.extra_kw(mode) - awake_kw for mode in together)
        kwh += kw * (end_s - start_s) / 3600
        cost += kw * scenario.priced_hours(start_s, end_s)
    return work_s, kwh, cost


def run_uptime(
    scenario: Scenario, on_worker: dict[str, list[Leg]], uptime: Sequence[Uptime]
) -> tuple[float, float, float]:
    """For workers that are started and stopped: their idle kWh, its cost, and their rent."""
    spans: dict[str, list[Uptime]] = defaultdict(list)
    for span in sorted(uptime, key=lambda span: span.start_s):
        spans[span.worker].append(span)
    kwh = cost = rent = 0.0
    for worker in on_worker.keys() | spans.keys():
        kind, own = scenario.class_of(worker), spans[worker]
        if kind.boot_s is None:
            continue
        for a, b in pairwise(own):
            require(b.start_s >= a.end_s - SLACK_S, f"{worker} is started twice at {b.start_s}")
        for leg in on_worker.get(worker, []):
            up = any(s.start_s + kind.boot_s - SLACK_S <= leg.start_s and leg.end_s <= s.end_s + SLACK_S for s in own)
            require(up, f"{worker} is not up for {leg.requests} at {leg.start_s}")
        stretches = scenario.available(worker)
        for span in own:
            had = any(a - SLACK_S <= span.start_s <= span.end_s <= b + SLACK_S for a, b in stretches)
            require(had, f"{worker} cannot be had from {span.start_s} to {span.end_s}")
            hours = (span.end_s - span.start_s) / 3600
            kwh += kind.idle_watts / 1000 * hours
            cost += kind.idle_watts / 1000 * scenario.priced_hours(span.start_s, span.end_s)
            rent += kind.hourly_price * hours
    return kwh, cost, rent


def check_update(scenario: Scenario, members: list[Request], legs: list[Leg], work_s: dict[Leg, float]) -> None:
    """One update serves one request, or several merged requests of one model."""
    name, first = legs[0].requests, members[0]
    same_model = bool(first.model) and all((r.model, r.profile) == (first.model, first.profile) for r in members)
    require(len(members) == 1 or same_model, f"{name} merges requests of different models")
    require(legs[0].start_s >= max(r.arrival_s for r in members) - SLACK_S, f"{name} starts before it arrives")
    require(sum(leg.epochs for leg in legs) == max(r.epochs for r in members), f"{name} ran the wrong number of epochs")
    samples, slowdown = sum(r.samples for r in members), max(r.slowdown for r in members)
    for before, leg in zip([None, *legs], legs, strict=False):
        require(leg.epochs > 0, f"{name} has an empty leg")
        needs = leg.epochs * mode_of(scenario, first.profile, leg).epoch_s(samples) * slowdown
        if before:
            require(leg.start_s >= before.end_s - SLACK_S, f"{name} runs in two places at {leg.start_s}")
            if leg.worker != before.worker or leg.start_s > before.end_s + SLACK_S:
                needs += scenario.handover_s
        spare = work_s[leg] - needs
        require(spare >= -min(SLACK_S, needs / 100), f"{name} is too quick on {leg.worker} at {leg.start_s}")
        require(spare <= scenario.handover_s + SLACK_S, f"{name} is too slow on {leg.worker} at {leg.start_s}")


def measure(scenario: Scenario, ledger: list[Leg], uptime: Sequence[Uptime] = ()) -> dict[str, float]:
    """Raise Impossible, or return the ledger's figures."""
    updates: dict[str, list[Leg]] = defaultdict(list)
    on_worker: dict[str, list[Leg]] = defaultdict(list)
    for leg in sorted(ledger, key=lambda leg: leg.start_s):
        updates[leg.requests].append(leg)
        on_worker[leg.worker].append(leg)
    served = [id_ for name in updates for id_ in name.split("+")]
    require(sorted(served) == sorted(scenario.requests), "not every request is served exactly once")

    work_s: dict[Leg, float] = {}
    kwh = energy_cost = penalty = latency = worst = 0.0
    for legs in on_worker.values():
        own_work_s, own_kwh, own_cost = run_worker(scenario, legs)
        work_s |= own_work_s
        kwh, energy_cost = kwh + own_kwh, energy_cost + own_cost
    idle_kwh, idle_cost, rent = run_uptime(scenario, on_worker, uptime)
    kwh, energy_cost = kwh + idle_kwh, energy_cost + idle_cost
    late = 0
    newest: dict[str, tuple[float, float]] = {}  # model -> its last update's (newest arrival, end)
    for name, legs in updates.items():
        members = [scenario.requests[id_] for id_ in name.split("+")]
        check_update(scenario, members, legs, work_s)
        end, model = legs[-1].end_s, members[0].model
        if model in newest:
            arrival, previous_end = newest[model]
            require(legs[0].start_s >= previous_end - SLACK_S, f"{name} starts before {model}'s last update ends")
            require(min(r.arrival_s for r in members) >= arrival, f"{name} is out of order for {model}")
        if model:
            newest[model] = max(r.arrival_s for r in members), end
        for request in members:
            latency += end - request.arrival_s
            if (over := end - request.deadline_s) > SLACK_S:
                late, worst = late + 1, max(worst, over)
                penalty += request.weight * (scenario.miss_cost + scenario.late_cost_per_hour * over / 3600)
    count = len(scenario.requests)
    return {
        "late_share": late / count,
        "worst_late_h": worst / 3600,
        "mean_latency_s": latency / count,
        "wh_per_request": 1000 * kwh / count,
        "on_time_per_kwh": (count - late) / kwh if kwh else 0.0,
        "energy_cost": energy_cost,
        "rent": rent,
        "bill": energy_cost + rent,
        "cost": energy_cost + rent + penalty,
        "legs_per_update": len(ledger) / len(updates),
    }
