"""How long the default settings take to get over a death."""

import random
import time
from collections import defaultdict
from contextlib import closing, suppress

from chaos.pool import Pool
from support import eventually
from tacl.bus import Bus
from tacl.bus.messages import message
from tacl.client import Client
from tacl.core.events import Ticked
from tacl.errors import Unreachable


def measure(program, folder, rounds):
    times_s = defaultdict(list)

    def timed(what, fault, is_over):
        time.sleep(random.uniform(2, 4))
        began_s = time.monotonic()
        fault()
        eventually(lambda: is_over() or time.sleep(0.05))
        times_s[what].append(time.monotonic() - began_s)

    def writes():
        with suppress(Unreachable):
            return bus.append(message(Ticked()))

    def take_over(what, command, *events):
        """Kill the busy one for good, and wait until another says one of these."""
        victim = pool.busiest(command)
        others = [each for each in pool.daemons[command] if each is not victim]

        def claims():
            return sum(line.get("models", 1) > 0 for each in others for line in each.said(*events))

        before = claims()
        pool.abandoned.add(victim)
        timed(what, victim.kill, lambda: claims() > before)
        ready = "waiting for the lease", "watching", "worker ready"
        before = len(victim.said(*ready))
        pool.abandoned.clear()
        eventually(lambda: len(victim.said(*ready)) > before or time.sleep(0.2))

    with closing(Pool(program, folder, leases="", pause_s=3600, down_after_ms=5000)) as pool:
        pool.await_start()
        bus = Bus(pool.redis.url)
        Client(folder / "tacl.toml").submit("asked")
        eventually(lambda: pool.busiest("worker").trainers())
        for _ in range(rounds):
            take_over("a standby scheduler leads", "scheduler", "leading")
            take_over("a standby watcher watches", "watch", "watching")
            take_over("a dead worker's update runs on another", "worker", "leg started")
            primary, _ = pool.redis.settled()
            timed("a write is taken after the primary's death", primary.kill, writes)
            primary.start()
            pool.redis.settled()
    return times_s
