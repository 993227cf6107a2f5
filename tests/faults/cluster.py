"""A cluster for a pool, under the shipped reconciler. Its calls are slow, refused or unanswered, and it preempts."""

from contextlib import suppress

from faults import stdlib, trainer
from faults.kernel import Process, kernel
from faults.promises import require
from tacl.errors import TaclError, Unreachable
from tacl_daemon.engines.command import Commands
from tacl_daemon.engines.engine import Engine, EngineJob

TABLE = """
[pools.p]
engine = "command"
start = "start"
stop = "stop"
max = 3
device = "{device}"
spot = {spot}
hourly_price = 1
boot = "2s"
start_timeout = "10s"
leave_after = "12s"
"""


class Cluster:
    """`jobs` are by rental. Half of the clusters can list them, and the others are used through the command engine."""

    def __init__(self, world):
        draw, self._world = kernel.random, world
        self._hardware, self._kind = draw.choice(trainer.HARDWARE), draw.choice([_Listing, _Commands])
        self.table = TABLE.format(device=self._hardware.device, spot=draw.choice(["true", "false"]))
        self.jobs, self._stops, self._started, self._living = {}, {}, set(), set()
        self._process = Process("cluster")

    def engine(self, name, config):
        engine = self._kind(name, config)
        engine.cluster = self
        return engine

    def leftovers(self):
        return f"{[*self.jobs, *self._living]} are left" if self.jobs or self._living else None

    def call(self, work):
        world, draw = self._world, kernel.random
        kernel.sleep(draw.random() * (5.0 if world.mishap("slow engine") else 0.1))
        if world.mishap("engine refuses"):
            raise TaclError("refused")
        result = work()
        kernel.sleep(draw.random() * (5.0 if world.mishap("slow engine") else 0.1))
        if world.mishap("engine does not answer"):
            raise TaclError("no answer")
        return result

    def start(self, identity):
        world, rental = self._world, identity.rental
        require(world.promises.lost_data or rental not in self._started, "a rental starts once", rental)
        world.faults["(pools' workers)"] += 1
        self._started.add(rental)
        if rental not in self.jobs:
            self.jobs[rental], self._stops[rental] = EngineJob(rental, rental, identity.worker), stdlib.Event()
            if not world.mishap("start stays pending"):
                kernel.spawn(self._process, lambda: self._run(identity), 3 * kernel.random.random())
        return self.jobs[rental]

    def stop(self, rental):
        if rental in self._living:
            self._set(rental, state="ending")
        else:
            self.jobs.pop(rental, None)
        if rental in self._stops:
            self._stops[rental].set()

    def _set(self, rental, **changes):
        if rental in self.jobs:
            self.jobs[rental] = self.jobs[rental]._replace(**changes)

    def _run(self, identity):
        world, rental, process = self._world, identity.rental, Process(identity.worker)
        if (stop := self._stops[rental]).is_set():
            return
        over = stdlib.Event()

        def life():
            with suppress(Unreachable):
                trainer.serve(world, identity.worker, self._hardware, 0, stop, identity)
            over.set()

        self._living.add(rental)
        self._set(rental, state="running")
        kernel.spawn(process, life)
        while not over.wait(2.0) and not world.mishap("preemption without notice"):
            if not stop.is_set() and world.mishap("preemption"):
                self._set(rental, state="preempting", preempted=True)
                if self._kind is _Commands:
                    stop.set()
        kernel.kill(process)
        self._living.remove(rental)
        if self.jobs[rental].state == "ending":
            del self.jobs[rental]
        self._set(rental, state="ended", preempted=True)


class _Listing(Engine):
    def jobs(self):
        return self.cluster.call(lambda: list(self.cluster.jobs.values()))

    def start(self, identity):
        return self.cluster.call(lambda: self.cluster.start(identity))

    def stop(self, job):
        self.cluster.call(lambda: self.cluster.stop(job.rental))

    def check(self):
        return iter(())


class _Commands(Commands):
    def _call(self, key, command, identity):
        cluster = self.cluster
        cluster.call(lambda: cluster.start(identity) if key == "start" else cluster.stop(identity.rental))
