"""Safeguards of tacl, each with a way to take it out. The simulation is worth something only if it then fails."""

from unittest.mock import patch

from tacl import machine
from tacl.bus import leader
from tacl.core.events import Requested
from tacl.machine import reports, requests
from tacl.store.files import Bucket
from tacl.store.history import History
from tacl.store.ledger import Ledger
from tacl_daemon.releases import chains
from tacl_daemon.watcher.upstream import UpstreamWatch

_put, _count_energy = Bucket.put, reports._count_energy


def _lease():
    check = "redis.call('GET', KEYS[3]) ~= ARGV[1]"
    scripts = {name: text for name, text in vars(leader).items() if isinstance(text, str) and check in text}
    return patch.multiple(leader, **{name: text.replace(check, "false") for name, text in scripts.items()})


def _admit_again(state, event):
    if event.model in state.models:
        return requests._admit(state, event, state.now_s)
    return requests.on_requested(state, event)


def _count_again(state, update, attempt, total, rank):
    attempt.energy = type(total)()
    return _count_energy(state, update, attempt, total, rank)


SAFEGUARDS = {
    # Fencing.
    "lease": _lease,
    "exclusive-records": lambda: patch.object(Bucket, "put", lambda self, key, data, **_: _put(self, key, data)),
    # A rollback may not go to a candidate that nobody has approved.
    "never-live": lambda: patch.object(History, "was_live", lambda *_: True),
    # De-duplication.
    "known-requests": lambda: patch.dict(machine._HANDLERS, {Requested: _admit_again}),
    "published-requests": lambda: patch.object(Ledger, "version_with", lambda *_: None),
    "learnt-data": lambda: patch.object(Ledger, "taken", lambda *_, **__: []),
    "counted-joules": lambda: patch.object(reports, "_count_energy", _count_again),
    # Chains.
    "upstream-changes": lambda: patch.object(UpstreamWatch, "cause", lambda *_: ""),
    "spared-versions": lambda: patch.object(chains, "needed_downstream", lambda *_: set()),
}
