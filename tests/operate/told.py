"""The hand-fed machine, with a recorder looking on."""

import threading

from msgspec.structs import replace

from driver import Driver
from tacl.core.domain import ModelPolicy
from tacl.core.events import Concluded, Configured, Pinned, ProfileGiven, Requested, StartProposed, WorkerJoined
from tacl.views.explain import explain, records_of_update
from tacl.views.history.recorder import Recorder
from tacl.views.live import LiveVersion, StoreView
from tacl.views.scheduler import scheduler_view
from tacl.views.status import Health, Reports, assess
from tacl_daemon.web.leader_state import LeaderState


class Told(Driver):
    recorder = None

    def __init__(self, *hardware, **policy):
        self.data, self.stored, self.health, self.readings = {}, {"m": StoreView()}, Health(), {}
        super().__init__(*hardware, **policy)

    def feed(self, event, after_s=0.0):
        self.recorder = self.recorder or Recorder(self.state)
        self.recorder.note(event, todo := super().feed(event, after_s))
        return todo

    def explain(self, name, forecast=None):
        past = self.recorder.so_far(self.now_s)
        return explain(self.state, *records_of_update(name, past.legs, past.requests), self.now_s, forecast)

    def configure(self, names, within_s=100.0):
        """Each of these models has a live version."""
        self.feed(Configured({name: ModelPolicy(within_s=within_s, epochs=10, retries=0) for name in names}))
        self.stored = {name: StoreView(LiveVersion(1, self.now_s, {})) for name in names}

    def ask(self, model, name=None, **fields):
        self.feed(Requested(name := name or f"r-{model}", model, 100, batch=f"batch-{name}", **fields))
        return name

    def train(self, model, on="cpu", name=None):
        self.run(self.start(name := self.ask(model, name), on))
        self.feed(Concluded(name, "published", 1))

    def pack(self, worker, *updates):
        """Start these updates together on that worker."""
        hardware = self.state.workers[worker].info.hardware.name
        self.feed(WorkerJoined(replace(self.state.workers[worker].info, most_legs=32)))
        for name in updates:
            self.feed(ProfileGiven(self.state.updates[name].profile, hardware, None, 0.0, 60.0, 50.0, load=0.25))
            self.feed(StartProposed(name, (worker,), None, 10, packed=True))
            self.feed(Pinned(name))

    def reports(self, forecasts=None):
        view = scheduler_view(self.state, self.now_s, forecasts or {}, self.readings)
        return Reports(view, self.health, self.data, self.stored)

    def status(self, forecasts=None):
        return assess(self.reports(forecasts), self.now_s)

    def show(self, site, config=None):
        """Let the site show how things stand."""
        if site.leader is None:
            site.leader = LeaderState(self.state, self.recorder, threading.Lock(), lambda: self.now_s, config)
        site.leader.readings, site.leader.reports = self.readings, self.reports()
