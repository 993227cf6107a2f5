"""The faults. Those of Redis come one after another, and those of tacl's processes beside them."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import psutil

from chaos import audit
from chaos.pool import Pool
from chaos.users import MODELS, Users
from support import eventually
from tacl.errors import TaclError

# Once the faults are over, everything must be learnt within this long.
CALM_S = 180


@dataclass
class Verdict:
    faults: Counter
    facts: dict
    problems: list


class Storm:
    def __init__(self, pool, seed):
        self._pool, self._draw, self.done = pool, random.Random(seed), Counter()
        self.process_faults = {"kill a trainer": self._kill_trainer}
        for command, name in (("scheduler", "scheduler"), ("watch", "watcher"), ("worker", "worker")):
            self.process_faults[f"kill a {name}"] = lambda command=command: self._victim(command).kill()
            self.process_faults[f"freeze a {name}"] = partial(self._freeze, command)
        self.redis_faults = {
            "restart the primary": self._restart_primary,
            "freeze the primary": self._freeze_primary,
            "lose the primary": self._lose_primary,
            "order a failover": self._order_failover,
            "restart the replica or a Sentinel": self._restart_other,
        }

    def rage(self, number):
        """That many faults. Redis's take longer, so each of their kinds gets a sixteenth."""
        of_redis = min(max(number * 5 // 16, 5), number // 2)
        lanes = [(self.process_faults, number - of_redis, 2.5), (self.redis_faults, of_redis, 2.0)]
        with ThreadPoolExecutor() as threads:
            for lane in [threads.submit(self._lane, *lane) for lane in lanes]:
                lane.result()
        self._pool.redis.settled()

    def _lane(self, faults, number, pause_s):
        kinds = [list(faults)[n % len(faults)] for n in range(number)]
        self._draw.shuffle(kinds)
        for kind in kinds:
            servers = self._pool.redis.settled() if faults is self.redis_faults else ()
            time.sleep(pause_s * self._draw.uniform(0.5, 1.5))
            with (self._pool.folder / "faults.log").open("a") as log:
                print(time.strftime("%H:%M:%S", time.gmtime()), kind, file=log)
            faults[kind](*servers)
            self.done[kind] += 1

    def _victim(self, command):
        def awake():
            return [each for each in self._pool.daemons[command] if not each.is_frozen and each.process.poll() is None]

        daemons, busiest = eventually(awake), self._pool.busiest(command)
        return busiest if busiest in daemons and self._draw.random() < 0.8 else self._draw.choice(daemons)

    def _freeze(self, command):
        self._victim(command).freeze(self._draw.uniform(1, 9))

    def _kill_trainer(self):
        def hit():
            for trainer in self._pool.busiest("worker").trainers():
                with suppress(psutil.NoSuchProcess):
                    trainer.kill()
                    return True
            return time.sleep(0.2)

        eventually(hit, CALM_S)

    def _restart_primary(self, primary, _replica):
        primary.kill()
        primary.start()

    def _freeze_primary(self, primary, _replica):
        primary.freeze()
        time.sleep(self._draw.uniform(0.5, 7))
        primary.thaw()

    def _lose_primary(self, primary, replica):
        primary.kill()
        eventually(lambda: time.sleep(0.2) or replica.info().get("role") == "master")
        time.sleep(self._draw.uniform(0, 3))
        primary.start()

    def _order_failover(self, _primary, replica):
        self._pool.redis.fail_over()
        eventually(lambda: time.sleep(0.2) or replica.info().get("role") == "master")

    def _restart_other(self, _primary, replica):
        server = self._draw.choice([replica, self._draw.choice(self._pool.redis.sentinels)])
        server.kill()
        time.sleep(self._draw.uniform(0, 3))
        server.start()


def run(program, folder, faults, seed):
    with closing(Pool(program, folder)) as pool:
        pool.await_start()
        with closing(Users(folder, seed)) as users:
            storm = Storm(pool, seed)
            storm.rage(faults)
            users.stop_writing()
            problems = list(_unpublished(users))
            with suppress(AssertionError):  # The audit says what is missing.
                eventually(lambda: time.sleep(0.5) or audit.is_all_learnt(folder, users), CALM_S)
    problems += [*audit.faults_in_store(folder, users.written, users.acknowledged)]
    problems += [*audit.faults_in_output(pool.everyone)]
    problems += [f"a server read {version} when it was not whole" for version in users.bad_reads]
    facts = {
        "rows": sum(map(len, users.written.values())),
        "submitted requests": len(users.acknowledged),
        "submits that raised": users.unanswered,
        "versions": sum(len(audit.versions(folder, model)) for model in MODELS),
        "reads of current": users.reads,
        "terms of leadership": sum(len(daemon.said("leading")) for daemon in pool.everyone),
        "failed attempts": sum(len(daemon.said("attempt failed")) for daemon in pool.everyone),
    }
    return Verdict(storm.done, facts, problems)


def _unpublished(users):
    give_up_s = time.monotonic() + CALM_S
    for request in users.acknowledged:
        try:
            if (outcome := users.client.wait(request, max(give_up_s - time.monotonic(), 0))).status != "published":
                yield f"request {request} is {outcome.status}: {outcome.reason}"
        except (TimeoutError, TaclError) as error:
            yield str(error)
