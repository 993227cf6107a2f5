"""`tacl demo --fleet`: the status page over the simulator, which runs the real machine and planner on a fast clock."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC
from datetime import time as clock
from itertools import product
from random import Random

import msgspec

from tacl import planner
from tacl.core.domain import CARBON, Reading, Tariff
from tacl.core.events import Entry
from tacl.core.instructions import Instruction
from tacl.core.tariff import from_schedule
from tacl.estimates import predictions
from tacl.machine import State, apply
from tacl.machine.state import Tally
from tacl.views.history.recorder import Recorder
from tacl.views.history.totals import Rates
from tacl.views.live import LiveVersion, StoreView
from tacl.views.scheduler import scheduler_view
from tacl.views.status import HUNG_S, Health, Reports
from tacl_daemon.scheduler.forecasts import forecasts_of
from tacl_daemon.web import Site
from tacl_daemon.web.leader_state import LeaderState
from tacl_ops.simulator import reference
from tacl_ops.simulator.engine import simulate
from tacl_ops.simulator.scenario import RequestRow, Scenario

DAY_S, DAYS, SPEED, RENEW_S = 86_400, 8, 300, 0.5
TASKS = ("defects", "faces", "leaves", "plates", "receipts", "retina", "roofs", "shelves", "signs", "waste")
SITES = ("east", "north", "south", "west", "harbour", "airport", "centre", "coast", "valley")
# Made up: euros by day and by night, and kilograms of carbon, for a kWh.
PRICES, CARBON_KG = [(clock(7), 0.30), (clock(22), 0.22)], 0.35


class _Stopped(Exception):
    """Raised to end the simulation when the user presses Ctrl-C."""


def run(stop: threading.Event, workers: int, say: Callable[[str], None] = print) -> None:
    # A larger fleet takes longer to simulate, so less of it is skipped.
    now_s, skipped_s = time.time(), DAY_S * min(1.0, 150 / workers)
    with closing(Site()) as site, suppress(_Stopped):
        site.open("127.0.0.1:0")
        say(f"A simulated fleet of {workers:,} GPUs of four kinds keeps its models fresh, at {SPEED} times the speed.")
        say(f"Loading the planner (its first start compiles it), and skipping the first {skipped_s / 3600:.0f} hours.")
        planner.warm_up()
        playback = _Playback(site, stop, now_s, lambda: say(f"Open {site.url} and end with Ctrl-C."))
        simulate(scenario(workers, now_s - skipped_s), playback.policy, step=playback.step)
        say(f"That was {DAYS} days.")


def scenario(workers: int, start_s: float, seed: int = 0) -> Scenario:
    """The reference cluster, with models that each have a network and a bound, and get new data a few times a day."""
    day, rng, rows = reference.reference_day(count=0), Random(seed), []
    counts = {name: (workers + n) // len(day.classes) for n, name in enumerate(day.classes)}
    names = [f"{task}-{site}" for site, task in product(SITES, TASKS)]
    for number in range(math.ceil(0.9 * workers)):
        lap, place = divmod(number, len(names))
        model, network = names[place] + f"-{lap + 1}" * bool(lap), rng.choice(reference.NETWORKS)
        runs_s = [
            reference.EPOCHS * row.epoch_s(reference.SAMPLES) for row in day.profiles.values() if row.profile == network
        ]
        bound_s = 1800 * math.ceil(rng.uniform(1.2 * min(runs_s), 1.3 * max(runs_s)) / 1800)
        usual = RequestRow(
            id="any",
            model=model,
            profile=network,
            arrival_s=0,
            samples=reference.SAMPLES,
            epochs=reference.EPOCHS,
            bound_s=bound_s,
        )
        at_s = rng.uniform(0, bound_s + DAY_S / 8)
        while at_s < DAYS * DAY_S:
            rows.append(msgspec.structs.replace(usual, id=f"{rng.getrandbits(64):016x}", arrival_s=start_s + at_s))
            at_s += bound_s + rng.uniform(0, DAY_S / 5)
    tariff = from_schedule(PRICES, UTC, start_s, start_s + (DAYS + 2) * DAY_S)
    return replace(
        day,
        classes={name: msgspec.structs.replace(row, count=counts[name]) for name, row in day.classes.items()},
        requests={row.id: row for row in sorted(rows, key=lambda row: row.arrival_s)},
        tariff=Tariff(tariff.starts_s, tariff.prices, "EUR"),
    )


def _stored(tally: Tally) -> StoreView:
    """The simulator has no store, so each published request stands for a version."""
    if tally.published_s is None:
        return StoreView()
    return StoreView(LiveVersion(tally.outcomes["published"], tally.published_s, {}))


class _Playback:
    """Paces the simulation at SPEED times real time, and serves it on the status page. It skips ahead to `from_s`."""

    def __init__(self, site: Site, stop: threading.Event, from_s: float, on_ready: Callable[[], None]) -> None:
        self.policy = planner.AnnealingPolicy()
        self._site, self._stop, self._from_s, self._on_ready = site, stop, from_s, on_ready
        self._leader: LeaderState | None = None
        self._began_s, self._next_s, self._renew_s = math.inf, 0.0, 0.0

    def step(self, state: State, entry: Entry) -> list[Instruction]:
        if self._leader is None:
            rates = Rates(carbon=Tariff(prices=(CARBON_KG,), unit=CARBON), currency="EUR")
            notice = f"Simulated at {SPEED}× speed, with made-up models and prices"
            self._leader = LeaderState(
                state, Recorder(state), threading.Lock(), self._now_s, rates=rates, notice=notice
            )
        self._next_s = entry.at_s
        if entry.at_s > self._from_s:
            self._wait(self._leader)
        if self._stop.is_set():
            raise _Stopped
        with self._leader.lock:
            if instructions := apply(state, entry):
                self._leader.recorder.note(entry.event, instructions)
        return instructions

    def _now_s(self) -> float:
        return min(self._from_s + SPEED * (time.monotonic() - self._began_s), self._next_s)

    def _wait(self, leader: LeaderState) -> None:
        if self._site.leader is None:
            self._began_s = time.monotonic()
            self._renew(leader)
            self._site.role, self._site.leader = "leading", leader
            self._on_ready()
        while True:
            if time.monotonic() >= self._renew_s:
                self._renew(leader)
            left_s = (self._next_s - self._now_s()) / SPEED
            if left_s <= 0 or self._stop.wait(min(max(left_s, 0.02), RENEW_S)):
                return

    def _renew(self, leader: LeaderState) -> None:
        state, readings = leader.state, {}
        for update in state.updates.values():
            if attempt := update.attempt:
                profile = predictions.profile_of(state, update.profile, attempt.worker_class, attempt.leg.power_limit_w)
                readings[attempt.leg.workers[0]] = Reading(profile.watts if profile else None)
        leader.forecasts, leader.readings = (
            forecasts_of(self.policy.planner, leader.wanted() or state.updates),
            readings,
        )
        view = scheduler_view(state, self._now_s(), leader.forecasts, readings)
        stored = {name: _stored(model.tally) for name, model in view.models.items()}
        leader.reports = Reports(view, Health(hung_after_s=SPEED * HUNG_S), {}, stored)
        self._renew_s = time.monotonic() + RENEW_S
