"""One run: a pool that the seed lays out, people who use it, faults for a while, and then calm until all is learnt."""

import sys
from collections import Counter
from contextlib import suppress
from functools import partial

from faults import chains, stdlib, trainer
from faults.candidates import GATES, Candidates
from faults.cluster import Cluster
from faults.kernel import START_S, Process, kernel
from faults.memory_redis import Redis
from faults.memory_s3 import S3
from faults.planner import RandomPlanner
from faults.promises import COMMAND, PASSWORD, Promises, require
from faults.storm import Storm
from tacl import config as configs
from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.bus.messages import message
from tacl.client import Client
from tacl.core.domain import TRIAL_PREFIX, Trial
from tacl.core.events import Cancelled, ProfileGiven, Requested, RolledBack
from tacl.errors import TaclError, Unreachable
from tacl.planner import Planner
from tacl.store import Store
from tacl.store.archive import Archive
from tacl.store.ledger import Ledger
from tacl.store.recording import differences
from tacl_daemon import scheduler, watcher

STORM_S, PATIENCE_S = 20.0, 300.0
# One seed in this many has the real planner.
REAL_PLANNER_EVERY = 4
# One of those in this many has a pool.
POOL_EVERY = 2

_HEAD = f"""
redis = "unix://:{PASSWORD}@{{folder}}/no-socket"
store = "s3://simulated"
scheduler = {{{{ listen = "", worker_timeout = "6s", handover = "1s" }}}}
"""
_MODEL = f"""
[models.{{name}}]
command = "{COMMAND}"
data = "{{name}}"
train_on = "{{train_on}}"
{{within}}
workers = {{workers}}
device = "any"
settle = 0
poll = "3s"
checkpoint_every = "1s"
retries = {{retries}}
keep = {{keep}}
gate = {{{{ metric = "score", at_least = 1{{gate}} }}}}
{{epochs}}
"""


class Service:
    """A process that is started again whenever it ends."""

    def __init__(self, name, main):
        self.name, self._main = name, main

    def start(self, after_s):
        process = self.process = Process(self.name, kernel.random.choice([0.0, 0.0, -600.0, 3.0, 7200.0]))
        stop = self.stop = stdlib.Event()

        def life():
            with suppress(Unreachable):
                self._main(stop)
            self.crash(1.0)

        kernel.spawn(process, life, after_s)

    def crash(self, down_s):
        kernel.kill(self.process)
        self.start(down_s)


class World:
    def __init__(self, seed, folder, *, verbose=False):
        kernel.reset(seed)
        draw, self.folder, self._verbose = kernel.random, folder, verbose
        self.faults, self.mishap_rate, self.epoch_s = Counter(), 0.0, draw.choice([0.2, 1.0, 3.0])
        self.planner = Planner if seed % REAL_PLANNER_EVERY == REAL_PLANNER_EVERY - 1 else RandomPlanner
        self.promises, self.candidates = Promises(self), Candidates(self)
        self.chains = chains.ChainPromises(self, self.promises)
        self.redis = Redis(self.note, self.promises.on_redis_write)
        self.s3 = S3(self.note, self.promises.on_store_change)
        text = _HEAD.format(folder=folder)
        # A pool that packs or shares is short of workers. One with a gang has enough of one class.
        self.kind, self.crews = draw.choice(["plain", "packing", "packing", "sharing", "sharing", "gangs", "both"]), {}
        gangs, shares = self.kind in ("gangs", "both"), self.kind in ("sharing", "both")
        for name in draw.choice(["a", "a", "a", "ab"] if self.kind == "plain" else ["ab", "abc"]):
            (folder / name).mkdir()
            train_on, epochs = draw.choice(["new", "new", "all"]), draw.choice(["", "epochs = 3", "epochs = 6"])
            terms = {"within": draw.choice(['within = "20s"', 'within = "20s"', 'within = "5m"', ""])}
            terms["gate"] = draw.choice(GATES)
            terms["keep"] = chains.keep(seed)
            terms["workers"] = 2 if gangs and (name == "a" or draw.random() < 0.3) else 1
            epochs = "epochs = 6" if shares and draw.random() < 0.7 else epochs
            text += _MODEL.format(name=name, train_on=train_on, retries=draw.randint(0, 2), epochs=epochs, **terms)
            text += chains.model_keys(seed, name)
        text += chains.team_tables(seed, workers=1 + gangs) if self.planner is Planner else ""
        rents = self.planner is Planner and seed // REAL_PLANNER_EVERY % POOL_EVERY == 0
        self.cluster = Cluster(self) if rents else None
        (folder / "tacl.toml").write_text(text + (self.cluster.table if rents else ""))
        self.config = configs.load(folder / "tacl.toml")
        self.schedulers = [Service(f"scheduler{n}", partial(scheduler.run, self.config)) for n in range(2)]
        watch = partial(watcher.run, self.config)
        self.watchers = [Service(f"watcher{n}", watch) for n in range(draw.choice([1, 1, 2]))]
        pool = [
            draw.choice(trainer.HARDWARE)
            for _ in range(1 if self.kind in ("packing", "sharing") else draw.randint(1, 3))
        ]
        pool = [pool[0], *pool][:3] if gangs else pool
        pool = pool[: draw.choice([0, 0, 1])] if rents else pool
        neighbours = draw.choice([1, 1, 2]) * shares
        self.workers = [
            Service(f"worker{n}", partial(trainer.serve, self, f"worker{n}", hardware, neighbours))
            for n, hardware in enumerate(pool)
        ]
        self._torn = {}

    def run(self):
        kernel.run(kernel.spawn(Process("people"), self._main))

    def trace(self, *words):
        if self._verbose:
            print(f"{kernel.now_s - START_S:8.3f}", *words)

    def note(self, fault, *words):
        self.faults[fault] += 1
        self.trace("FAULT", fault, *words)

    def mishap(self, what):
        if happens := kernel.random.random() < self.mishap_rate:
            self.note(what)
        return happens

    def logged(self, level, event, facts):
        self.trace("said", kernel.process.name, event, facts)
        self.promises.said(f"{event} {facts}")
        if level == "exception" or facts.get("exc_info"):
            require(False, "no internal error", f"{event}: {sys.exception()!r}")

    def _main(self):
        draw = kernel.random
        for service in (*self.schedulers, *self.watchers, *self.workers):
            service.start(draw.random())
        deeds = [self._write] * draw.randint(3, 7) + [self._submit] * draw.randint(0, 2)
        deeds += [self._cancel, self._roll_back, self._release][: draw.randint(0, 3)]
        deeds += [self._tune] * (draw.random() < (0.2 if self.kind == "plain" else 0.6))
        deeds += [self._write] * (6 if self.kind == "packing" else 0)
        people = [stdlib.Thread(deed, (self._any_model(),), after_s=draw.random() * STORM_S) for deed in deeds]
        people += [stdlib.Thread(self._know, (name,)) for name in self.config.models if self.kind == "packing"]
        # Every upstream gets data, or the models after it would rightly wait for ever.
        upstreams = sorted({name for model in self.config.models.values() for name in model.after})
        people += [stdlib.Thread(self._write, (name,), after_s=draw.random() * STORM_S / 2) for name in upstreams * 2]
        people += [stdlib.Thread(self._replace_and_roll_back, (name,)) for name in upstreams[:1]]
        people += self.candidates.people(STORM_S)
        for person in people:
            person.start()
        Storm(self).rage(STORM_S)
        for person in people:
            person.join()
        for path, rest in self._torn.items():
            _append(path, rest)
        self._await_the_end()
        kernel.sleep(0.1)
        kernel.sleep(self.redis.down_until_s - kernel.now_s)
        self._replay()

    def _await_the_end(self):
        # A model's bound starts only once its upstream is trained, so the bounds along a chain add up.
        links = sum(bool(model.after) for model in self.config.models.values())
        give_up_s, ledgers = kernel.now_s + PATIENCE_S * (1 + links), {}
        while missing := self.promises.unfinished():
            require(kernel.now_s < give_up_s, "nothing is lost", missing)
            for name in self.config.models:
                self._release(name, ledgers)
                self.candidates.settle(name)
            kernel.sleep(3.0)
        while left := self.cluster and self.cluster.leftovers():
            require(kernel.now_s < give_up_s + PATIENCE_S, "nothing rented outlives its use", left)
            kernel.sleep(3.0)

    def _replay(self):
        """The log, as Redis and the archive have it, gives the decisions that were taken."""
        latest = Log(Bus.of(self.config).connection).latest_segment()
        for segment in (*Archive(self.config).segments(), latest):
            for difference in differences(segment):
                require(False, "the log replays", difference)

    # What people do.

    def _any_model(self):
        return kernel.random.choice(list(self.config.models))

    def _write(self, model):
        """A new file, or more rows in an old one. The last may be cut short until the next write."""
        draw, written = kernel.random, self.promises.written[model]
        path = self.folder / model / f"{draw.randint(0, 3)}.csv"
        rows = [f"{model}{len(written) + n},row,end\n" for n in range(draw.randint(1, 2))]
        text = self._torn.pop(path, "" if path.exists() else "name,kind,last\n") + "".join(rows)
        written += rows
        if draw.random() < 0.2:
            text, self._torn[path] = text[:-7], text[-7:]
        self.trace("write", model, path.name, repr(text))
        _append(path, text)

    def _submit(self, model):
        client, key = Client(redis=self.config.redis), f"k{kernel.random.randint(0, 2)}"
        self._until_acknowledged(lambda: client.submit(model, key=key))

    def _know(self, model):
        """The model has run before, so it is packed from its first update on."""
        with suppress(Unreachable):
            for each in trainer.HARDWARE:
                known = ProfileGiven(model, each.name, None, 0.0, self.epoch_s, 10.0, 1.0, load=trainer.LOADS[model])
                Bus.of(self.config).append(message(known))

    def _tune(self, model):
        trial = Requested(f"{TRIAL_PREFIX}{model}", model, cause="tune", trial=Trial("search"))
        self._until_acknowledged(lambda: Bus.of(self.config).append(message(trial)) and trial.id)

    def _until_acknowledged(self, ask):
        while True:
            with suppress(Unreachable):
                restarts, request = self.redis.restarts, ask()
                if restarts == self.redis.restarts:
                    self.promises.acknowledged.add(request)
                return
            kernel.sleep(1.0)

    def _cancel(self, model):
        with suppress(Unreachable):
            bus = Bus.of(self.config)
            if open_requests := sorted(self.redis.get(bus.connection.key("open").encode()) or ()):
                self.note("cancel")
                bus.append(message(Cancelled(kernel.random.choice(open_requests).decode())))

    def _roll_back(self, model):
        with suppress(TaclError, OSError):
            Store(self.config.store).model(model).roll_back(kernel.random.choice([None, None, 1, 2, 3]))
            self.note("rollback")
            Bus.of(self.config).append(message(RolledBack(model)))

    def _replace_and_roll_back(self, model):
        """An upstream gets further versions, and then goes back while the models after it may be training."""
        for _ in range(kernel.random.choice([0, 2, 4])):
            before, give_up_s = self.promises.live.get(model), kernel.now_s + STORM_S / 2
            self._write(model)
            while self.promises.live.get(model) == before and kernel.now_s < give_up_s:
                kernel.sleep(1.0)
        kernel.sleep(8 * kernel.random.random())
        self._roll_back(model)

    def _release(self, model, ledgers=None):
        ledgers = {} if ledgers is None else ledgers
        with suppress(OSError):
            if model not in ledgers:
                ledgers[model] = Ledger(Store(self.config.store).model(model))
            ledgers[model].decide("release", None)


def _append(path, text):
    with path.open("a") as file:
        file.write(text)
