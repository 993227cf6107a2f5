"""The way from a process to a service, on which a call may be slow, refused, unanswered, late or doubled."""

from faults.kernel import Process, kernel

TIMEOUT_S = 5.0
# A late call lands after its caller has given up, and a doubled one both now and later.
MISHAPS = ["slow call", "slow reply", "refused call", "lost reply", "late call", "doubled call"]


class Service:
    """`noise` is the share of calls that go wrong. `failure` is what its client library then raises."""

    name, failure, latency_s = "", OSError, 0.002

    def __init__(self, note):
        self.note, self.noise, self.down_until_s, self.restarts = note, 0.0, 0.0, 0

    def call(self, work, *, writes=False):
        """`work` takes the calling process. It is atomic, unless it waits."""
        process, restarts = kernel.process, self.restarts
        mishap = None
        if self.noise and kernel.random.random() < self.noise:
            mishap = kernel.random.choice(MISHAPS)
            self.note(mishap, process.name, self.name)
        if writes:
            _step(process, f"{self.name} write")
        self._travel(process, restarts, slow=mishap == "slow call")
        if mishap in ("late call", "doubled call"):
            self._deliver_late(process, work)
        if mishap in ("refused call", "late call"):
            raise self.failure("no answer")
        result = work(process)
        if mishap == "lost reply":
            raise self.failure("no answer")
        self._travel(process, self.restarts, slow=mishap == "slow reply", back=True)
        return result

    def _travel(self, process, restarts, *, slow, back=False):
        _step(process, self.name)
        if slow or not back or process.dead or process.frozen_until_s > kernel.now_s:
            kernel.sleep(kernel.random.random() * (TIMEOUT_S if slow else self.latency_s))
        if process.cut_until_s.get(self.name, 0.0) > kernel.now_s:
            kernel.sleep(kernel.random.choice([0.1, TIMEOUT_S]))
            raise self.failure("out of reach")
        if not back and (self.down_until_s > kernel.now_s or restarts != self.restarts):
            raise self.failure("connection refused")

    def _deliver_late(self, process, work):
        restarts = self.restarts

        def deliver():
            try:
                if restarts == self.restarts:
                    work(process)
            except (self.failure, OSError):
                return  # Nobody hears the answer.

        kernel.spawn(Process("network"), deliver, kernel.random.random() * TIMEOUT_S)


def _step(process, kind):
    if process.trap and process.trap[0] == kind:
        process.trap[1] -= 1
        if process.trap[1] < 0:
            spring, process.trap = process.trap[2], None
            spring()
