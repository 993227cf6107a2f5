"""Puts an update's output through the gate, and commits it: as the live version, a candidate or a rejection."""

import math
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tacl.bus.messages import new_id
from tacl.config.code import recipe_id
from tacl.config.model import Gate, ModelConfig
from tacl.core import recipes
from tacl.core.domain import REMEMBER_S
from tacl.core.events import Concluded
from tacl.core.instructions import Publish
from tacl.core.provenance import Recipe
from tacl.errors import TaclError
from tacl.store import ModelStore, files, provenance, records, renames
from tacl.store.checksums import Checksums, by_path, difference_in_sizes
from tacl.store.history import Overtaken
from tacl.store.ledger import Ledger
from tacl.store.records import Candidate, Rejection, Version
from tacl.system import remote


def publish(publish: Publish, model: ModelConfig, store: ModelStore, ledger: Ledger) -> Concluded:
    """Commit the update's result, unless it has one already or its parent or data has changed ("stale").

    Raises Overtaken if another writer made a record first. Call it again then.
    """
    if result := ledger.result_of(publish.update):
        store.update_links()
        return conclusion(publish.update, result)
    # A Redis that has lost data may have a published request again, in an update of another name.
    earlier = {request: ledger.version_with(request, time.time() - REMEMBER_S) for request in publish.requests}
    if earlier and all(earlier.values()):
        return conclusion(publish.update, store.version(max(filter(None, earlier.values()))))
    pinning, state = store.pinning(publish.update), ledger.state
    if pinning is None or pinning.parent != state.head or pinning.after > ledger.number:
        return Concluded(publish.update, "stale")
    # If Redis loses an update's end, the update comes back after its clean-up has begun.
    if any(listing and not store.files.exists(listing.key) for listing in (pinning.new, pinning.old)):
        return Concluded(publish.update, "stale")
    since = [store.record(number).change for number in range(pinning.after + 1, ledger.number + 1)]
    pinned = store.pieces(pinning.new.key) if pinning.new else ()
    if any(_outdates(change, pinning) for change in since) or renames.became_repeats(pinned, since):
        return Concluded(publish.update, "stale")
    folder = store.output_key(publish.update, publish.attempt)
    checksums = store.read(store.checksums_key(folder), Checksums)
    stats = store.files.stats(folder, by_path(checksums))
    if damage := difference_in_sizes(checksums, stats):
        if store.last() != ledger.last:
            ledger.refresh()
            raise Overtaken  # A clean-up may just have abandoned the update, and removed its files.
        if stats:
            raise TaclError(f"the new model in {store.files.url(folder)} is not whole: {damage}")
        raise TaclError(f'{store.files.url(folder)} is missing; the worker and the scheduler must share one "store"')
    data = None
    if pinning.new:
        data = store.write_pieces(f"data/{new_id()}.jsonl", renames.followed(store.pieces(pinning.new.key), since))
    own, live = (score if math.isfinite(score) else None for score in publish.scores or (math.nan, math.nan))
    made = provenance.collect(store, pinning, publish.attempt)
    facts: dict[str, Any] = {
        "update": publish.update,
        "parent": pinning.parent,
        "data": data,
        "joined": pinning.joined,
        "extents": pinning.extents,
        "requests": tuple(request for request, version in earlier.items() if version is None),
        # JSON has no NaN.
        "metrics": {name: value for name, value in publish.metrics.items() if math.isfinite(value)},
        "scores": None if own is None else (own, live),
        "energy": publish.energy,
        "recipe_digest": _recipe_digest(model, pinning, made.recipe),
        "provenance": made,
        "restart": pinning.restart,
        "upstream": pinning.upstream,
    }
    facts |= {"folder": folder, "checksums": store.checksums_key(folder) if checksums else None}
    gate, version = model.gate, state.last_version + 1
    if reason := gate and why_gate_fails(gate, publish):
        result = Rejection(reason=reason, **facts)
    elif gate and gate.makes_candidates:
        result = Candidate(version=version, canary=gate.canary is not None, **facts)
    else:
        result = Version(version=version, **facts)
    try:
        ledger.commit(result, keep=model.keep)
    except Overtaken:
        if data:
            store.files.remove(data.key)
        raise
    store.update_links()
    return conclusion(publish.update, result)


def conclusion(update: str, result: records.Result) -> Concluded:
    """The event that tells the scheduler of an update's stored result."""
    if isinstance(result, records.Abandoned):
        return Concluded(update, "stale")
    if isinstance(result, Candidate):
        decider = "its canary's reports" if result.canary else "approval"
        return Concluded(update, "candidate", result.version, f"it waits for {decider}")
    if isinstance(result, Version):
        return Concluded(update, "published", result.version)
    return Concluded(update, "rejected", reason=result.reason)


def why_gate_fails(gate: Gate, candidate: Publish) -> str | None:
    """Why the update's model fails the gate, or None if it passes. A missing metric or score fails."""
    if gate.metric is not None:
        value = candidate.metrics.get(gate.metric)
        if value is None:
            there = ", ".join(candidate.metrics) or "none"
            return f'the gate needs "{gate.metric}" in the trainer\'s metrics.json, which has: {there}'
        if not math.isfinite(value):
            return f"{gate.metric} is {value}"
        if gate.at_least is not None and value < gate.at_least:
            return f"{gate.metric} is {value:.6g}, and must be at least {gate.at_least:g}"
        if gate.at_most is not None and value > gate.at_most:
            return f"{gate.metric} is {value:.6g}, and must be at most {gate.at_most:g}"
    if gate.command is None:
        return None
    if candidate.scores is None:
        return 'the worker did not run the gate\'s command; its tacl.toml needs the same "gate"'
    own, live = candidate.scores
    worse_by = live - own if gate.better == "higher" else own - live
    if not math.isfinite(own):
        return f"the gate scores the candidate at {own}"
    if not math.isfinite(live) or worse_by <= gate.tolerance or math.isclose(worse_by, gate.tolerance):
        return None
    return (
        f"the gate scores the candidate at {own:.6g} and the live version at {live:.6g}; "
        f"{gate.better} is better, and the tolerance is {gate.tolerance:g}"
    )


def import_first(store: ModelStore, model: ModelConfig) -> None:
    """Make `start_from` version 1, if there is none yet, so that it can be served, compared with and gone back to."""
    if model.start_from is None or ((last := store.last()) and last.state.last_version):
        return
    folder = store.output_key("start_from", new_id())
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(remote.local_path(model.start_from) or scratch)
        if source == Path(scratch):
            with suppress(FileNotFoundError):
                files.download(model.start_from, source)
        if not source.is_file() and not (source.is_dir() and any(source.iterdir())):
            raise TaclError(f"start_from = {remote.shown(model.start_from)!r}: there is no model there")
        if not any(file.stat().st_size for file in files.files_in(source).values()):
            raise TaclError(f"start_from = {remote.shown(model.start_from)!r}: the model there is empty")
        store.save_model(source, folder)
    update, checksums = records.IMPORTED_PREFIX + new_id(), store.checksums_key(folder)
    while not ((last := store.last()) and last.state.last_version):
        with suppress(Overtaken):
            store.commit(last, Version(version=1, folder=folder, checksums=checksums, update=update, parent=None))
    store.update_links()


def _recipe_digest(model: ModelConfig, pinning: records.Pinning, ran: Recipe | None) -> str | None:
    """The digest of the settings that were really used, which an edit may have made a mixture.

    A request fixes the epochs, the pinning fixes `train_on`, and the first leg fixes the command and the parameters.
    """
    if ran is None or pinning.recipe_digest is None or recipes.difference(ran.id, recipe_id(model, {})):
        return pinning.recipe_digest
    return model.recipe_digest(epochs=ran.epochs, train_on=pinning.train_on)


def _outdates(change: records.AnyChange, pinning: records.Pinning) -> bool:
    """Whether a record made after the pinning may have changed what is new."""
    if isinstance(change, records.Decided):
        return not set(change.holds).isdisjoint(pinning.joined)
    return isinstance(
        change, records.Trained | records.Rollback | records.CandidateRejection | records.Excluded | records.Readmitted
    )
