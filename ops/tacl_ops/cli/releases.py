"""Commands on a model's history. They work on the store itself, whether or not tacl is running."""

from typing import TYPE_CHECKING, Annotated

import typer

from tacl.errors import TaclError
from tacl_ops.cli.options import AsJson, ConfigPath, ModelName, SomeModels, Url, connect, print_json
from tacl_ops.operate.text import clock, printable, table

if TYPE_CHECKING:
    from tacl.store.records import Decision, Record, Trained, VersionState

RESTARTS = {"asked": "from scratch", "exclusion": "retrained because of an exclusion"}


def versions(
    model: ModelName,
    last: Annotated[int, typer.Option(min=1, help="How many of the latest entries to show.")] = 30,
    as_json: AsJson = False,
    config: ConfigPath = None,
    url: Url = None,
) -> None:
    """Show a model's versions and candidates, with its promotions, rejections, rollbacks and holds."""
    from tacl.actions.versions import versions

    found = connect(config, url).call(versions, model=model, last=last)
    records, head = found.records, found.records[-1] if found.records else None
    if as_json:
        print_json(records)
    elif head is None:
        print(f'model "{model}" has no version yet')
    else:
        columns = ("version", "when", "parent", "new data", "energy", "notes")
        print(table(columns, [_describe(record, head.state, found.states) for record in records]))
        if waiting := head.state.waiting:
            version = waiting[-1]
            print(
                f'\n"tacl promote {model} {version}" makes it live, and "tacl reject {model} {version}" turns it down'
            )
        elif head.state.rejected:
            print(f'\nthe last rejected model is kept; "tacl promote {model} {head.state.rejected[-1]}" makes it live')


def rollback(
    model: ModelName,
    version: Annotated[int | None, typer.Argument(show_default="the live version's parent")] = None,
    config: ConfigPath = None,
    url: Url = None,
) -> None:
    """Make an earlier version live again. The data learnt since is held."""
    from tacl.actions import exclusions, versions

    session = connect(config, url)
    record = session.call(versions.rollback, model=model, version=version)
    print(f'version {record.state.live} of "{model}" is live')
    if getattr(record.change, "undone", ()):
        print(f'any data that the undone versions had learnt is held until you decide: see "tacl held {model}"')
    for each in session.call(exclusions.list_exclusions, model=model):
        if record.state.live in each.versions:
            print(printable(f"warning: {exclusions.learnt_warning(record.state.live, each.paths)}"))


def held(
    model: ModelName,
    release: Annotated[list[str] | None, typer.Option(metavar="HOLD", help="Have it learnt as new data.")] = None,
    drop: Annotated[list[str] | None, typer.Option(metavar="HOLD", help="Never train on it.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="HOLD", help="Take it as learnt already.")] = None,
    files: Annotated[bool, typer.Option("--files", help="List every file, with its rows.")] = False,
    as_json: AsJson = False,
    config: ConfigPath = None,
    url: Url = None,
) -> None:
    """List the data that is held from training, or decide on it. HOLD is a number from the list, or "all"."""
    from tacl.actions.versions import decide_held, held, held_files

    session = connect(config, url)
    choices: dict[Decision, list[str] | None] = {"release": release, "drop": drop, "ignore": ignore}
    given = {decision: names for decision, names in choices.items() if names}
    if len(given) > 1:
        raise TaclError("give one of --release, --drop and --ignore at a time")
    for decision, names in given.items():
        if wrong := [name for name in names if name != "all" and not name.isdecimal()]:
            raise TaclError(f'--{decision} takes a number from "tacl held {model}", or "all", not {wrong[0]!r}')
        effect = {"release": "counts as new data again", "drop": "is dropped", "ignore": "counts as learnt"}[decision]
        chosen = "all" if "all" in names else list(map(int, names))
        decided = session.call(decide_held, model=model, decision=decision, holds=chosen)
        print("\n".join(f"hold {hold.id} ({hold.amount}) {effect}" for hold in decided) or "nothing is held")
        return
    holds = session.call(held, model=model)
    if as_json:
        print_json(holds)
    elif not holds:
        print("nothing is held")
    elif files:
        pieces = session.call(held_files, model=model)
        rows = [(str(each.hold), each.path, f"{each.first_row}-{each.last_row}") for each in pieces]
        print(table(("hold", "file", "rows"), rows))
    else:
        lines = []
        for hold in holds:
            paths = ", ".join(hold.paths[:3]) + ", …" * (hold.amount.files > 3)
            detail = "joins the next update" if hold.reason == "rejected" else hold.detail.strip().rpartition("\n")[2]
            lines.append((str(hold.id), hold.reason, str(hold.amount), paths, detail))
        print(table(("hold", "why", "data", "files", "notes"), lines))
        print(f'\n"tacl held {model} --release HOLD" has it learnt, and "--drop HOLD" gives it up')


def resync(models: SomeModels = None, config: ConfigPath = None, url: Url = None) -> None:
    """Go on from what the store holds now, after you have restored it or deleted a model's history."""
    from tacl.actions.versions import resync

    for each in connect(config, url).call(resync, models=models or ()):
        name, live = each.model, each.live_version
        print(f'"{name}" goes on from version {live}' if live else f'"{name}" begins a new history')


def _data_of(change: "Trained") -> str:
    """The data that an update added, and the size and table version of each source that it was given whole."""
    parts = [str(change.data.amount)] if change.data else []
    for source, extent in change.extents.items():
        name = "" if source == "data" else f"{source}: "
        parts += [f"{name}{extent.rows:,} rows in all"] * bool(extent.digest)
        parts += [f"{name}table version {extent.version}"] * (extent.version is not None)
    return "; ".join(parts) or "none"


def _by(who: str | None, reason: str) -> str:
    return f"by {who}: {reason}" if reason else f"by {who}"


def _describe(record: "Record", now: "VersionState", states: dict[int, str]) -> tuple[str, ...]:
    from tacl.sources.patterns import shown
    from tacl.store import records

    change, when = record.change, clock(record.at_s)
    match change:
        case records.Version() | records.Rejection():
            notes = [f"{name} {value:.4g}" for name, value in list(change.metrics.items())[:4]]
            if isinstance(change, records.Rejection):
                label = records.rejection_label(record.number)
                name, notes = "rejected", [change.reason, *[f"kept as {label}"] * now.keeps(label)]
            else:
                state = states.get(change.version)
                name = f"{change.version} ({state})" if state else str(change.version)
                notes += [f"failed the gate, and promoted {_by(change.by, change.reason)}"] * bool(change.overrides)
                notes += [RESTARTS[change.restart.cause]] if change.restart else []
                notes += ["its files have expired"] * (change.version < now.oldest_kept)
            energy = str(change.energy) if change.energy.total_j else "unknown"
            data = _data_of(change)
            return name, when, str(change.base or "-"), data, energy, ", ".join(notes)
        case records.Rollback():
            name, note = "rollback", f"to version {change.version}" + f", by {change.by}" * bool(change.by)
        case records.Promotion():
            name, note = "promoted", f"version {change.version}, {_by(change.by, change.reason)}"
        case records.CandidateRejection():
            later = f" and the {len(change.withdrawn)} trained from it" * bool(change.withdrawn)
            name, note = "rejected", f"version {change.version}{later}, {_by(change.by, change.reason)}"
        case records.Held():
            name, note = "held", f"{change.data.amount}, {change.reason} (hold {record.number})"
        case records.Adopted():
            name, note = "ignored", f"{change.data.amount}, taken as learnt"
        case records.Decided():
            name, note = (
                change.decision,
                f"hold {', '.join(map(str, change.holds))}" + f", by {change.by}" * bool(change.by),
            )
        case records.Repeated():
            name, note = (
                "files",
                f"{change.path} {'repeats rows of another' if change.repeats else 'is learnt for itself'}",
            )
        case records.Shrunk():
            name, note = ("held", f"{change.detail} (hold {record.number})") if change.lost else ("files", "are back")
        case records.Excluded():
            name, note = "excluded", f"{shown(change.paths[0])}{', …' * (len(change.paths) > 1)}, by {change.by}"
        case records.Readmitted():
            name, note = "readmitted", f"the data of exclusion {change.exclusion}, by {change.by}"
        case records.Moved():
            name, note = "files", "renamed or replaced"
        case records.Abandoned():
            name, note = "discarded", f"the unpublished output of update {change.folder}"
    return name, when, "", "", "", note
