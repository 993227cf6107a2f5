"""Feeds events to the scheduler's machine by hand, with or without the planner."""

from tacl.core.domain import Energy, Hardware, Leg, ModelPolicy, WorkerInfo
from tacl.core.events import Configured, Entry, EpochDone, LegEnded, Pinned, Requested, StartProposed, WorkerJoined
from tacl.core.instructions import Pin, Replan, Send, StopLeg
from tacl.machine import State, apply
from tacl.planner import AnnealingPolicy

CPU = Hardware("cpu", "cpu", 16.0)


def only(kind, instructions):
    return [each for each in instructions if isinstance(each, kind)]


def legs(instructions):
    return [each.order for each in only(Send, instructions) if isinstance(each.order, Leg)]


def stops(instructions):
    return [(each.worker, each.order.attempt) for each in only(Send, instructions) if isinstance(each.order, StopLeg)]


class Driver:
    def __init__(self, *hardware, **policy):
        self.state, self.now_s, self.entries = State(), 1000.0, 0
        self.feed(Configured({"m": ModelPolicy(**({"within_s": 100.0, "epochs": 10} | policy))}))
        for number, each in enumerate(hardware or [CPU], 1):
            self.feed(WorkerJoined(WorkerInfo(f"w{number}", "s", each)))

    def feed(self, event, after_s=0.0):
        self.now_s += after_s
        self.entries += 1
        return apply(self.state, Entry(f"e{self.entries}", self.now_s, event))

    def request(self, name, samples=100, **fields):
        return self.feed(Requested(name, "m", samples, batch=f"batch-{name}", **fields))

    def start(self, update, on="cpu", until=10, merge=()):
        """On the class's first idle worker."""
        todo = self.feed(StartProposed(update, (next(iter(self.state.classes[on].idle)),), None, until, merge))
        [leg] = legs(todo + self.feed(Pinned(update)))
        return leg

    def run(self, leg, epoch_s=1.0, watts=10.0, around_s=2.0, **used):
        """Report the whole leg, and return what the machine says to its end."""
        self.now_s += around_s
        for epoch in range(leg.first_epoch + 1, leg.until_epoch + 1):
            self.feed(EpochDone(leg.attempt, epoch, epoch_s, Energy()), epoch_s)
        busy_s = around_s + epoch_s * (leg.until_epoch - leg.first_epoch)
        result = "finished" if leg.until_epoch == leg.epochs else "paused"
        return self.feed(LegEnded(leg.attempt, result, leg.until_epoch, busy_s, Energy(watts * busy_s), **used))

    def fail(self, leg, result="failed"):
        return self.feed(LegEnded(leg.attempt, result, 0, 1.0, Energy(), error="exit code 1\nlast words"))


class Planned(Driver):
    """The real planner answers each event, and the store pins at once. `feed` returns all that follows."""

    policy = None

    def feed(self, event, after_s=0.0):
        self.policy = self.policy or AnnealingPolicy()
        todo, events = [], [event]
        for _ in range(50):
            news = []
            for each in events:
                news += super().feed(each, after_s)
                after_s = 0.0
            changed = {each.update for each in only(Replan, news)}
            todo += news
            events = self.policy.propose(self.state, None if None in changed else changed)
            events += [Pinned(each.update) for each in only(Pin, news)]
            if not events:
                return todo
        raise AssertionError(f"the planner does not come to rest: {events}")

    def leg(self, update):
        attempt = self.state.updates[update].attempt
        return attempt and attempt.leg
