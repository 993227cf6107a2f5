"""The faults. Each run draws a few kinds and has only those, since some faults hide what others would show."""

from faults import stdlib
from faults.kernel import kernel

LONGEST_S = 15.0


class Storm:
    def __init__(self, world):
        self._world, self._draw = world, kernel.random
        self._services = [*world.schedulers, *world.watchers, *world.workers]

    def rage(self, for_s):
        """Return when no new fault will come. The last ones may linger."""
        world, draw = self._world, self._draw
        world.redis.noise, world.s3.noise = draw.choice([0, 0, 0.005, 0.03]), draw.choice([0, 0, 0.002, 0.01])
        world.mishap_rate = draw.choice([0, 0, 0.05, 0.25])
        kinds = [self._crash, self._pause, self._pause, self._partition, self._stop, self._skew]
        kinds += [self._restart_redis, self._lose_tail, self._restore_backup, self._wipe]
        kinds = draw.sample(kinds, draw.randint(1, 5))
        for _ in range(draw.randint(2, 9)):
            stdlib.Thread(draw.choice(kinds), after_s=draw.random() * for_s).start()
        self._until_s = kernel.now_s + for_s
        kernel.sleep(for_s)
        world.redis.noise = world.s3.noise = world.mishap_rate = 0.0
        for service in self._services:
            service.process.trap = None

    def _strike(self, fault, act):
        """Hit a process now, or in the middle of its dealings with Redis or the store."""
        world, draw = self._world, self._draw
        leaders = [each for each in world.schedulers if each.process is world.promises.leader]
        service = draw.choice(draw.choice([leaders or world.schedulers, self._services]))

        def spring():
            world.note(fault, service.name)
            act(service, draw.choice([1.0, LONGEST_S, LONGEST_S]) * draw.random() ** 0.5)

        if draw.random() < 0.2:
            spring()
        else:
            kind, most = draw.choice([("redis", 60), ("store", 60), ("store write", 8), ("store write", 8)])
            service.process.trap = [kind, draw.randint(0, most), spring]

    def _crash(self):
        self._strike("crash", lambda service, down_s: service.crash(down_s))

    def _stop(self):
        self._strike("clean stop", lambda service, _: service.stop.set())

    def _pause(self):
        def freeze(service, for_s):
            service.process.frozen_until_s = kernel.now_s + for_s

        self._strike("pause", freeze)

    def _partition(self):
        def cut(service, for_s):
            service.process.cut_until_s[self._draw.choice(["redis", "store"])] = kernel.now_s + for_s

        self._strike("partition", cut)

    def _skew(self):
        target = self._draw.choice([self._world.redis, self._draw.choice(self._services).process])
        # A watcher whose clock leaps ten minutes takes a line that has no end yet for one that never will.
        target.skew_s += (step_s := self._draw.choice([-30.0, -2.0, 5.0, 60.0]))
        self._world.note("clock step", target.name, step_s)

    def _restart_redis(self):
        self._world.note("Redis restart")
        self._world.redis.restart(self._draw.random() * LONGEST_S / 2)

    def _go_back(self, fault, by_s, *, wipe=False):
        world = self._world
        backup, known = (({}, {}), None) if wipe else (world.redis.backup(), world.promises.backup())
        kernel.sleep(min(by_s * self._draw.random(), self._until_s - kernel.now_s))
        world.note(fault)
        world.redis.restart(self._draw.choice([0.0, 3.0]) * self._draw.random(), backup)
        world.promises.redis_lost_data(known)

    def _lose_tail(self):
        self._go_back("Redis loses its tail", 2.0)

    def _restore_backup(self):
        self._go_back("Redis from an old backup", 20.0)

    def _wipe(self):
        self._go_back("Redis wiped", 0.0, wipe=True)
