"""The verdict. It reads the trained models, the records and the data, and none of tacl's counters."""

from collections import Counter

from chaos.users import MODELS, read_whole
from tacl.store import Store
from tacl.store.records import Version


def is_all_learnt(folder, users):
    lives = {model: read_whole(folder / "models" / model / "current") or () for model in users.written}
    return all(set(rows) <= set(lives[model]) for model, rows in users.written.items())


def versions(folder, model):
    changes = (record.change for record in Store(str(folder / "models")).model(model).records())
    return [change for change in changes if isinstance(change, Version)]


def faults_in_store(folder, written, acknowledged):
    for model in MODELS:
        history = versions(folder, model)
        yield from (f"{model}: {fault}" for fault in _faults_in_history(folder, model, history))
        live = Counter(read_whole(folder / "models" / model / "current") or ())
        if lost := Counter(written.get(model, ())) - live:
            yield f"{model}: {lost.total()} rows were never learnt, such as {next(iter(lost))}"
        if extra := live - Counter(written.get(model, ())):
            yield f"{model}: {extra.total()} rows are doubled or torn, such as {next(iter(extra))}"
        published = Counter(request for version in history for request in version.requests)
        yield from (f"{model}: request {name} is in {n} versions" for name, n in published.items() if n > 1)
        if model == "asked":
            yield from (
                f"request {name} was acknowledged, and is in no version" for name in {*acknowledged} - {*published}
            )


def faults_in_output(daemons):
    """A daemon may give up only at its start, for want of Redis."""
    for daemon in daemons:
        for line in daemon.log.read_text().splitlines():
            excused = line.startswith(("{", "tacl: cannot use Redis"))
            if "Traceback" in line or "secret" in line or not excused:
                yield f"{daemon.name}: {line[:2000]}"


def _faults_in_history(folder, model, history):
    """Each version is its parent and exactly the rows that its record names."""
    store, before = Store(str(folder / "models")).model(model), Counter()
    for number, version in enumerate(history, 1):
        if (version.version, version.parent) != (number, number - 1 or None):
            yield f"version {version.version}, of parent {version.parent}, comes in place {number}"
        if (rows := read_whole(folder / "models" / model / version.folder)) is None:
            yield f"version {number} is not whole"
            return
        named = Counter()
        for piece in store.pieces(version.data.key) if version.data else ():
            file = folder / "data" / ("files" if model == "files" else "") / piece.path
            named.update(file.read_bytes()[piece.start : piece.end].decode().splitlines())
        del named["name,value"]
        if Counter(rows) != before + named:
            yield f"version {number} has not learnt what its record says"
        before = Counter(rows)
