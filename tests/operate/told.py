"""The hand-fed machine, with a chronicle looking on."""

from driver import Driver
from tacl.views.explain import explain, story_of
from tacl.views.history.chronicle import Chronicle


class Told(Driver):
    chronicle = None

    def feed(self, event, after_s=0.0):
        self.chronicle = self.chronicle or Chronicle(self.state)
        self.chronicle.note(event, todo := super().feed(event, after_s))
        return todo

    def explain(self, name, forecast=None):
        past = self.chronicle.so_far(self.now_s)
        return explain(self.state, *story_of(name, past.legs, past.requests), self.now_s, forecast)
