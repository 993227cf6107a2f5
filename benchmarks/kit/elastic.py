"""What a schedule is held against where workers are shared, started and stopped, or taken away."""

from __future__ import annotations

from bisect import bisect_right
from math import inf

from scenario import Leg, Request, Scenario, Uptime

Schedule = tuple[list[Leg], list[Uptime]]
LINGER_S = 600  # Kubernetes' cluster autoscaler removes a node after ten idle minutes.


def peers(scenario: Scenario) -> dict[str, Schedule]:
    """The usual ways to run this scenario; none if its workers are plain."""
    if scenario.availability:
        return {"greedy": on_spot(scenario, uniform=False), "uniform_progress": on_spot(scenario, uniform=True)}
    if any(mode.load for modes in scenario.profiles.values() for mode in modes):
        return {"one_per_gpu": at_once(scenario, pack=False), "fractions": at_once(scenario, pack=True)}
    return {}


def at_once(scenario: Scenario, pack: bool) -> Schedule:
    """First come, first served on one class, under an autoscaler if its workers can be stopped.

    With `pack`, every job declares its exact share of a GPU and goes to the fullest one with room.
    """
    (kind,) = scenario.classes.values()
    held: list[list[tuple[float, float]]] = [[] for _ in range(kind.count)]  # (end, share) of each job
    spans: list[list[list[float]]] = [[] for _ in range(kind.count)]
    ledger, now = [], 0.0
    for request in sorted(scenario.requests.values(), key=lambda r: r.arrival_s):
        (mode,) = scenario.modes(request.profile)
        share = (mode.load or 1.0) if pack else 1.0
        now = max(now, request.arrival_s)
        while True:
            held = [[job for job in jobs if job[0] > now] for jobs in held]
            used = [sum(share for _, share in jobs) for jobs in held]
            if room := [n for n in range(kind.count) if used[n] + share <= 1 + 1e-9]:
                break
            now = min(end for jobs in held for end, _ in jobs)
        up = [bool(own) and own[-1][1] > now for own in spans]
        n = max(room, key=lambda n: (used[n], up[n], -n))
        if not up[n]:
            spans[n].append([now, now])
        start = max(now, spans[n][-1][0] + (kind.boot_s or 0))
        end = start + request.epochs * mode.epoch_s(request.samples) * request.slowdown
        held[n].append((end, share))
        spans[n][-1][1] = max(spans[n][-1][1], end + LINGER_S)
        ledger.append(Leg(request.id, f"{kind.name}-{n + 1}", None, start, end, request.epochs))
    return ledger, [Uptime(f"{kind.name}-{n + 1}", *span) for n, own in enumerate(spans) for span in own]


def on_spot(scenario: Scenario, uniform: bool) -> Schedule:
    """One job at a time on a spot worker while there is one, and on demand where the deadline leaves no choice.

    With `uniform`, this is Uniform Progress (Wu et al., "Can't Be Late", NSDI 2024): it also goes on demand whenever it
    is behind an even pace, and stays until it is two changeovers ahead.
    """
    stretches = scenario.available("spot-1")
    ledger: list[Leg] = []
    uptime: list[Uptime] = []
    boot_s = scenario.classes["spot"].boot_s or 0.0
    changeover_s = boot_s + scenario.handover_s

    def spot_until(now: float) -> float:
        at = bisect_right(stretches, (now, inf)) - 1
        return stretches[at][1] if at >= 0 else 0.0

    for request in scenario.requests.values():
        epoch_s = scenario.modes(request.profile)[0].epoch_s(request.samples)
        now, done, pace = request.arrival_s, 0, request.epochs / request.bound_s

        def slack_s(at: float, epochs_done: int, request: Request = request, epoch_s: float = epoch_s) -> float:
            return request.deadline_s - at - (request.epochs - epochs_done) * epoch_s - 2 * changeover_s - epoch_s

        while done < request.epochs:
            first_s = now + boot_s + (scenario.handover_s if done else 0)
            if slack_s(now, done) > 0 and spot_until(now) > now:
                worker, epochs = (
                    "spot-1",
                    min(request.epochs - done, int(max(0, min(spot_until(now), 1e12) - first_s) // epoch_s)),
                )
                stop = first_s + epochs * epoch_s if done + epochs == request.epochs else spot_until(now)
            elif slack_s(now, done) <= 0 or (uniform and done < pace * (now - request.arrival_s)):
                worker, epochs = "ondemand-1", 0
                while done + epochs < request.epochs:
                    epochs += 1
                    stop = first_s + epochs * epoch_s
                    ahead = done + epochs >= pace * (stop + 2 * changeover_s - request.arrival_s)
                    if uniform and ahead and slack_s(stop, done + epochs) > 0:
                        break
            else:
                now += 60
                continue
            if epochs:
                ledger.append(Leg(request.id, worker, None, now + boot_s, first_s + epochs * epoch_s, epochs))
            uptime.append(Uptime(worker, now, stop))
            now, done = stop, done + epochs
    return ledger, uptime


def floor(scenario: Scenario) -> float:
    """A bill that no schedule meeting every bound can go below: perfect packing, free starts, and the future known."""
    price, total = min(scenario.tariff_prices), 0.0
    stretches = {name: scenario.available(f"{name}-1") for name in scenario.classes}
    for request in scenario.requests.values():
        offers = []
        for mode in scenario.modes(request.profile):
            kind = scenario.classes[mode.worker_class]
            awake_kw, idle_kw = kind.awake_watts / 1000, kind.idle_watts / 1000
            shared = price * awake_kw + (0 if kind.boot_s is None else price * idle_kw + kind.hourly_price)
            hourly = price * (scenario.extra_kw(mode) - awake_kw) + (mode.load or 1) * shared
            takes_s = request.epochs * mode.epoch_s(request.samples) * request.slowdown
            had_s = sum(max(0, min(b, request.deadline_s) - max(a, request.arrival_s)) for a, b in stretches[kind.name])
            offers.append((hourly * takes_s / 3600, had_s / takes_s))
        left = 1.0
        for bill, most in sorted(offers):
            total += bill * min(left, most)
            left -= min(left, most)
    return total
