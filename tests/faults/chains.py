"""Chains and teams in the simulation. Some worlds train "b" after "a", and "c" after both."""

import json
from pathlib import Path

from faults.kernel import Broken
from tacl.store import records

# One seed in this many has a chain, if it has several models. One of the real planner's seeds in that many has a team.
CHAIN_EVERY, TEAM_EVERY = 3, 5


def model_keys(seed, name):
    upstream = "abc"[: "abc".index(name)] if seed % CHAIN_EVERY == 1 else ""
    return f"after = {json.dumps(list(upstream))}\n"


def keep(seed):
    """In every other chain, versions expire while the models after them still use them."""
    return 1 if seed % (2 * CHAIN_EVERY) == 4 else 3


def team_tables(seed, workers):
    return f'[defaults]\nteam = "t"\n[teams.t]\nworkers = {workers}\n' if seed % TEAM_EVERY == 2 else ""


def given_upstream(env, read):
    """By upstream model, the attempt that made the files which the trainer is given."""
    return {name.removeprefix("TACL_INPUT_").lower(): read(Path(folder))["attempt"] for name, folder in env.items()}


def require(holds, detail):
    if not holds:
        raise Broken(f"chains follow their upstream: {detail}")


class ChainPromises:
    """`promises` has the live versions, and what each version's trainer says that it had."""

    def __init__(self, world, promises):
        self._world, self._promises = world, promises
        self._latest, self._was_live, self._brought_back = {}, set(), set()

    def on_record(self, model, record):
        self._was_live.add((model, record.state.live))
        change = record.change
        if record.state.live_since == record.number:
            is_new = type(change) is records.Version and change.overrides is None
            (self._brought_back.discard if is_new else self._brought_back.add)(model)
        if not isinstance(change, records.Trained):
            return
        self._latest[model] = change.upstream
        require(tuple(change.upstream) == self._world.config.models[model].after, f"{change} lacks an upstream")
        require(change.upstream.items() <= self._was_live, f"{change} had a version that was never live")
        if isinstance(change, records.Version):
            versions = self._promises.versions
            made_by = {name: versions[name][number][1]["attempt"] for name, number in change.upstream.items()}
            given = versions[model][change.version][1]["upstream"]
            require(given == made_by, f"{change} says that it had {made_by}, and its trainer had {given}")
            self._world.faults["(versions with an upstream)"] += bool(given)

    def on_output_changed(self, read):
        """`keep` leaves the upstream versions of a live version, unless a rollback or a promotion made that live."""
        versions = self._promises.versions
        for model, live in self._promises.live.items():
            for name, number in versions[model][live][0].upstream.items() if model not in self._brought_back else ():
                upstream, learnt = versions[name][number]
                require(read(name, upstream.folder) == learnt, f"{model} {live} has lost {name} {number}")

    def unfinished(self):
        live, versions = self._promises.live, self._promises.versions
        for model, version in live.items():
            wanted = {name: live[name] for name in self._world.config.models[model].after}
            # An update with these versions may have been rejected, or rolled back by a person.
            if wanted not in (versions[model][version][0].upstream, self._latest[model]):
                return f"{model} has not been trained with {wanted}"
        return None
