"""The promises, checked at every write to Redis or the store. It believes nothing that tacl says of itself."""

import json
from collections import Counter, defaultdict
from contextlib import contextmanager

from faults.kernel import Broken
from faults.trainer import PARTS
from tacl.bus.messages import Message, decode
from tacl.core.domain import Energy, Leg, Outcome
from tacl.core.events import Checkpointed, LegEnded, RentalEnded, WorkerJoined, WorkerLeft
from tacl.core.instructions import Leave, Order
from tacl.store import records

PASSWORD, COMMAND = "hunter2", "train-in-secret"


def require(holds, promise, detail):
    if not holds:
        raise Broken(f"{promise}: {detail}")


class Promises:
    """What Redis alone knew is not asked for again once it has lost data. All that the store knows always is."""

    def __init__(self, world):
        self._world = world
        self.written = defaultdict(list)
        self.acknowledged, self.outcomes, self.published = set(), {}, {}
        # By model: the live version, and each version with what it has learnt.
        self.live, self.versions = {}, defaultdict(dict)
        self.leader, self.lost_data = None, False
        # By update: its latest leg, and the furthest checkpoint that the log had while its attempt stood.
        self._legs, self._checkpoints = {}, Counter()
        self._standing, self._left = {}, set()
        self._burnt, self._training = defaultdict(dict), defaultdict(list)

    def backup(self):
        return self.leader, set(self.acknowledged), dict(self.outcomes)

    def redis_lost_data(self, backup):
        self.lost_data = True
        self.leader, self.acknowledged, self.outcomes = backup or (None, set(), {})

    def burnt(self, leg, energy):
        self._burnt[leg.update][leg.attempt, leg.rank] = energy

    @contextmanager
    def training(self, slot, run):
        """A trainer runs. Beside a guaranteed one that is just starting, only packed ones may be computing."""
        leg, others = run.leg, self._training[slot]
        if run._granted.guaranteed:
            unpacked = [other for other in others if not (run.ordered.packed and other.ordered.packed)]
            busy = [other.leg for other in unpacked if other._granted.share or other._granted.guaranteed]
            require(not busy, "a guaranteed leg starts alone", f"{leg} starts beside {busy}")
        self._world.faults["(packed legs in company)"] += any(other.ordered.packed for other in others) and leg.packed
        self._world.faults["(legs beside another)"] += bool(others)
        self._world.faults["(members of gangs)"] += len(leg.workers) > 1
        others.append(run)
        try:
            yield
        finally:
            others.remove(run)

    def said(self, text):
        require(PASSWORD not in text, "safe defaults", f"the password is in the log: {text}")

    def could_not_start(self, leg, error):
        """What a leg needs is in the store, unless that is away, or the leg or its parent is no longer wanted."""
        excused = self.lost_data or any(word in error for word in ("no answer", "out of reach", "base", "outputs"))
        excused &= not any(f'of "{name}" is damaged' in error for name in self._world.config.models[leg.model].after)
        require(excused or leg.attempt not in self._standing, "a crash costs little", f"{leg} cannot start: {error}")

    def on_redis_write(self, process, key, value):
        kind, _, rest = key.partition(":")
        for data in value.values() if isinstance(value, dict) else [value]:
            require(PASSWORD.encode() not in data and COMMAND.encode() not in data, "safe defaults", f"{key} is {data}")
        if kind == "leader":
            self.leader = process
        elif kind in ("queue", "outcome", "decisions") or (kind == "marks" and not value.keys() & {b"format", b"lost"}):
            require(process is self.leader, "fencing", f"{process.name} wrote {key} without the lease")
        if kind == "queue":
            self._on_order(rest.partition(":")[0], decode(value, Order))
        elif kind == "outcome":
            self._on_outcome(decode(value, Outcome))
        elif kind == "log":
            self._on_event(process, decode(value[b"m"], Message).event)

    def _on_order(self, worker, order):
        self._world.trace("order", worker, order)
        if isinstance(order, Leave):
            return
        if not isinstance(order, Leg):
            self._standing.pop(order.attempt, None)
        elif (last := self._legs.get(order.update)) is None or last.attempt != order.attempt:
            kept = self._checkpoints[order.update]
            require(self.lost_data or order.first_epoch >= kept, "a crash costs little", f"{order} after epoch {kept}")
            self._legs[order.update] = order
            self._world.faults["(opportunistic legs)"] += not order.guaranteed
            size = self._world.config.models[order.model].workers
            require(len(set(order.workers)) == size, "a gang is whole", f"{order} should have {size} workers")
            # Any other may lose its worker at any moment. The log may say so already, ahead of the scheduler.
            if order.guaranteed and self._left.isdisjoint(order.workers):
                self._standing[order.attempt] = order
        elif order.guaranteed and not last.guaranteed:
            self._world.faults["(upgrades in place)"] += 1
            self._legs[order.update] = order

    def _on_event(self, process, event):
        self._world.trace("log", process.name, event)
        if isinstance(event, Checkpointed) and (leg := self._standing.get(event.attempt)):
            self._checkpoints[leg.update] = max(self._checkpoints[leg.update], event.epoch)
        elif isinstance(event, LegEnded):
            self._standing.pop(event.attempt, None)
        elif isinstance(event, WorkerLeft | RentalEnded | WorkerJoined):
            worker = event.worker.id if isinstance(event, WorkerJoined) else event.worker
            (self._left.discard if isinstance(event, WorkerJoined) else self._left.add)(worker)
            self._standing = {attempt: leg for attempt, leg in self._standing.items() if worker not in leg.workers}

    def _on_outcome(self, outcome):
        self._world.trace("outcome", outcome)
        request = outcome.request
        require(request not in self.outcomes, "a request ends once", f"{self.outcomes.get(request)}, then {outcome}")
        self.outcomes[request] = outcome
        if outcome.status in ("published", "candidate"):
            require(outcome.version in self.versions[outcome.model], "outcomes are true", f"{outcome} has no version")
            if outcome.status == "published":
                was_live = self._world.candidates.was_live(outcome.model, outcome.version)
                require(was_live, "outcomes are true", f"{outcome} has never been live")
        if (version := self.published.get(request)) and not self.lost_data:
            require(outcome.version == version, "outcomes are true", f"{outcome}, but it is in version {version}")

    def on_store_change(self, process, url, before):
        objects = self._world.s3.objects
        model, _, key = url.removeprefix(self._world.config.store + "/").partition("/")
        self._world.trace("store", process.name, model, key, "removed" * (url not in objects))
        if key.startswith("records/"):
            require(before is None, "records never change", f"{process.name} changed {url}")
            self._on_record(process, model, records.decode(objects[url], records.Record, url))
        if model in self.live and key.startswith(("records/", "outputs/")):
            version, learnt = self.versions[model][self.live[model]]
            require(self._read(model, version.folder) == learnt, "versions are whole", f"live {version} after {url}")
        candidates = self._world.candidates
        for folder in candidates.kept_folders(model) if key.startswith(("records/", "outputs/")) else ():
            require(self._read(model, folder), "versions are whole", f"the candidate in {folder} after {url}")
        if key.startswith("outputs/"):
            self._world.chains.on_output_changed(self._read)
        if key == "current":
            folders = {
                own.folder for own, _ in self.versions[model].values() if candidates.was_live(model, own.version)
            }
            require(objects[url].decode() in folders, "versions are whole", f"current is {objects[url]}")

    def _on_record(self, process, model, record):
        self._world.trace("record", model, record)
        if isinstance(record.change, records.Version):
            self._on_version(model, record.change)
        self._world.candidates.on_record(process, model, record)
        if record.state.live:
            self.live[model] = record.state.live
        self._world.chains.on_record(model, record)

    def _on_version(self, model, version):
        learnt = self._read(model, version.folder)
        require(learnt, "versions are whole", f"{version} lacks files")
        epochs = self._world.config.models[model].epochs or 1
        require(learnt["epochs"] == [*range(1, epochs + 1)], "versions are whole", f"{version} ran {learnt['epochs']}")
        require(
            version.parent == self._world.candidates.head(model), "data is learnt once", f"{version} is not on the head"
        )
        before = self.versions[model][version.parent][1]["rows"] if version.parent else []
        rows, added = learnt["rows"], version.data.amount.rows if version.data else 0
        require(len(set(rows)) == len(rows), "data is learnt once", f"{version} has learnt {rows}")
        require(set(before) <= set(rows) <= set(self.written[model]), "data is learnt once", f"{before}, then {rows}")
        require(len(rows) == len(before) + added, "data is learnt once", f"{version}: {before}, then {rows}")
        for request in () if version.overrides else version.requests:
            require(request not in self.published, "published once", f"{request} is in {version} too")
            self.published[request] = version.version
            ended = self.outcomes.get(request)
            require(self.lost_data or not ended, "a failed update changes nothing", f"{ended}, then {version}")
        latest = self._legs[version.update].attempt
        require(self.lost_data or latest == learnt["attempt"], "fencing", f"{version} is not of attempt {latest}")
        self._check_energy(version, learnt["attempt"])
        self.versions[model][version.version] = version, learnt

    def _check_energy(self, version, attempt):
        burnt = self._burnt[version.update]
        most, least = sum(burnt.values(), Energy()), burnt[attempt, 0]
        excess_j = version.energy.beyond(most).total_j + least.beyond(version.energy).total_j
        require(excess_j < 1e-3, "joules count once", f"{version} burnt {burnt}")

    def _read(self, model, folder):
        world = self._world
        texts = {world.s3.objects.get(f"{world.config.store}/{model}/{folder}/{part}") for part in PARTS}
        return json.loads(texts.pop()) if len(texts) == 1 and None not in texts else None

    def unfinished(self):
        """What is still to happen, now that the faults have stopped."""
        world = self._world
        if waiting := sorted(self.acknowledged - self.outcomes.keys()):
            return f"no outcome for {waiting}"
        for model, rows in self.written.items():
            version, learnt = self.versions[model].get(self.live.get(model), (None, {"rows": []}))
            if missing := sorted(set(rows) - set(learnt["rows"])):
                return f"{model} has not learnt {missing}"
            if version and world.s3.objects.get(f"{world.config.store}/{model}/current") != version.folder.encode():
                return f"current of {model} is not version {version.version}"
            if left := world.candidates.unfinished(model, self.versions[model]):
                return left
        return world.chains.unfinished()
