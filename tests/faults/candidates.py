"""Candidates in the simulation: the people and servers who decide on them, and what must hold meanwhile."""

from collections import defaultdict
from contextlib import suppress
from zlib import crc32

from faults import stdlib
from faults.kernel import kernel
from faults.promises import require
from tacl.actions import candidates
from tacl.bus import Bus
from tacl.bus.messages import Quality, encode
from tacl.errors import TaclError
from tacl.store import Store, records
from tacl.store.candidates import Barred

# What a model's gate has besides its metric.
GATES = ["", "", "", ", approve = true", ', canary = { metric = "right", at_least = 1, reports = 2 }']
PROMISE = "only a decision makes a candidate live"


class Candidates:
    """It works out from each record's change alone what is live and what waits, and compares tacl's state."""

    def __init__(self, world):
        self._world = world
        self.waiting, self._live, self._was_live = defaultdict(list), {}, defaultdict(set)
        # By model and label, the folder of every candidate and rejected update; and the labels that tacl says it keeps.
        self._folders, self._kept = defaultdict(dict), defaultdict(set)
        # By model, the versions that servers have reported well of, and that they have found bad.
        self._praised, self._bad = defaultdict(set), defaultdict(set)
        # By model and version, each candidate's upstream versions; and all versions that a rollback has ever undone.
        self._upstream, self._undone = {}, set()

    def head(self, model):
        return self.waiting[model][-1] if self.waiting[model] else self._live.get(model)

    def people(self, storm_s):
        draw, models = kernel.random, self._world.config.models
        deeds = [(self._decide, draw.choice(list(models))) for _ in range(draw.randint(0, 2))]
        for name, model in models.items():
            deeds += [(self._decide, name)] * draw.randint(1, 5) * model.gate.makes_candidates
            deeds += [(self._report, name)] * draw.randint(2, 8) * bool(model.gate.canary)
        return [stdlib.Thread(deed, (name,), after_s=draw.random() ** 0.5 * 1.5 * storm_s) for deed, name in deeds]

    def settle(self, model):
        """The faults are over. Whatever waits is approved, or gets good reports."""
        if self._world.config.models[model].gate.canary:
            self._report(model, bad_share=0)
        elif self.waiting[model]:
            newest = self.waiting[model][-1]
            with suppress(TaclError, OSError):
                try:
                    candidates.promote(self._world.config, model, newest, by="person")
                except Barred:
                    candidates.reject(self._world.config, model, newest, by="person")

    def _decide(self, model):
        config, draw = self._world.config, kernel.random
        with suppress(TaclError, OSError):
            if found := candidates.candidates(config, model):
                chosen = draw.choice(found)
                kernel.sleep(draw.random())  # Others may decide first.
                if draw.random() < 0.2:  # To any version, so also to a candidate, which must be refused.
                    Store(config.store).model(model).roll_back(draw.randint(1, self.head(model) or 1))
                    self._world.note("rollback")
                    return
                decide = candidates.promote if chosen.state == "rejected" or draw.random() < 0.5 else candidates.reject
                decide(config, model, chosen.label, by="person")

    def _report(self, model, bad_share=0.4):
        """A server has loaded what `canary` leads to. A version that it finds bad stays bad."""
        world = self._world
        folder = world.s3.objects.get(f"{world.config.store}/{model}/canary", b"").decode()
        for label in [label for label, own in self._folders[model].items() if own == folder and label.isdecimal()]:
            version = int(label)
            if version not in self._praised[model] and crc32(folder.encode()) % 100 < 100 * bad_share:
                self._bad[model].add(version)
            if is_good := version not in self._bad[model]:
                self._praised[model].add(version)
            connection, report = Bus.of(world.config).connection, encode(Quality({"right": float(is_good)}, version))
            with suppress(TaclError), connection.talking() as redis:
                redis.xadd(connection.key("quality", model), "*", "m", report)

    def on_record(self, process, model, record):
        change, waiting, settings = record.change, self.waiting[model], self._world.config.models[model]
        if isinstance(change, records.Candidate):
            self._folders[model][str(change.version)] = change.folder
            self._upstream[model, change.version] = change.upstream
            waiting.append(change.version)
        elif isinstance(change, records.Rejection):
            self._folders[model][f"r{record.number}"] = change.folder
        elif isinstance(change, records.CandidateRejection):
            require(change.version in waiting, PROMISE, f"{change} of none that waits")
            if self._undone.isdisjoint(self._upstream[model, change.version].items()):
                self._require_decider(process, model, change, self._bad)
            waiting[:] = [each for each in waiting if each < change.version]
        elif isinstance(change, records.Version | records.Promotion | records.Rollback):
            if isinstance(change, records.Rollback):
                require(change.version in self._was_live[model], PROMISE, f"{change} to one that was never live")
                self._undone.update((model, version) for version in change.undone)
            elif isinstance(change, records.Promotion):
                require(change.version in waiting or change.by == "person", PROMISE, f"{change} of a rejected one")
                self._require_decider(process, model, change, self._praised)
            elif settings.gate.makes_candidates or change.overrides:
                require(change.overrides and process.name == "people", PROMISE, f"{process.name} made {change}")
                self._world.faults["(promotions of what failed the gate)"] += 1
            waiting[:] = [each for each in waiting if each > change.version and isinstance(change, records.Promotion)]
            self._live[model] = change.version
            self._was_live[model].add(change.version)
        state = record.state
        agrees = (state.live, state.head) == (self._live.get(model), self.head(model))
        require(agrees and set(state.waiting) <= set(waiting), PROMISE, f"{record}, but {waiting} wait")
        require(len(state.waiting) <= settings.keep + 1, "the store stays bounded", state)
        waiting[:] = state.waiting  # Less those that `keep` has let expire.
        self._kept[model] = {*map(str, state.waiting), *state.rejected}

    def _require_decider(self, process, model, change, reported):
        is_person = process.name == "people" and change.by == "person"
        is_canary = process.name.startswith("watcher") and change.version in reported[model]
        require(is_person or is_canary, PROMISE, f"{process.name} made {change}")
        kind = "promotions" if isinstance(change, records.Promotion) else "rejections"
        self._world.faults[f"({kind} by a {change.by})"] += 1

    def kept_folders(self, model):
        return [self._folders[model][label] for label in self._kept[model]]

    def was_live(self, model, version):
        return version in self._was_live[model]

    def unfinished(self, model, versions):
        """`versions` has each version's record by its number."""
        objects, top = self._world.s3.objects, f"{self._world.config.store}/{model}"
        if self.waiting[model]:
            return f"{self.waiting[model]} of {model} still wait"
        spared = {*self.kept_folders(model), *(versions[number][0].folder for number in self._was_live[model])}
        gone = tuple(f"{top}/{folder}/" for folder in set(self._folders[model].values()) - spared)
        if left := next((url for url in objects if url.startswith(gone)), None):
            return f"{left} is of a candidate that has expired"
        if f"{top}/canary" in objects and objects[f"{top}/canary"] != objects.get(f"{top}/current"):
            return f"canary of {model} is not the live version"
        return None
