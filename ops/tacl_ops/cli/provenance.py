"""Commands that say how a version was made, and that make it again."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tacl.core.units import show_names
from tacl_ops.cli.options import AsJson, ConfigPath, Exit, ModelName, Url, connect, print_json
from tacl_ops.operate.text import clock, counted, paint, printable, table

if TYPE_CHECKING:
    from tacl.actions.provenance import RecipeDetails, VersionDetails

SHOWN_NAMES = 8


def show(
    model: ModelName,
    version: Annotated[int | None, typer.Argument(show_default="the live version")] = None,
    files: Annotated[bool, typer.Option("--files", help="List its whole training set, as --json does.")] = False,
    as_json: AsJson = False,
    config: ConfigPath = None,
    url: Url = None,
) -> None:
    """Show how a version was made: its command, parameters, code, data, upstream versions and hardware."""
    from tacl.actions import provenance
    from tacl.actions.session import DirectSession

    session = connect(config, url)
    details = session.call(provenance.show, model=model, version=version, all_files=files or as_json)
    if details.recipe and isinstance(session, DirectSession):
        details.recipe.command = provenance.command_of(session.context.config, model, details.version)
    if as_json:
        print_json(details)
        return
    print(paint(f"{model}, version {details.version}{' (live)' * details.live}", bold=True))
    for label, text in _lines(details):
        print(f"  {label:<13} {printable(text)}")
    for warning in details.warnings:
        print(paint(f"warning: {warning}", "yellow"))
    if files and details.files:
        rows = [
            (str(each.version), each.source, f"{each.first_row}-{each.last_row}", each.fingerprint[:16], each.path)
            for each in details.files
        ]
        print("\n" + table(("given to", "source", "rows", "fingerprint", "file"), rows))


def reproduce(
    model: ModelName,
    version: int,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Keep the result in this new folder.")] = None,
    anyway: Annotated[bool, typer.Option("--anyway", help="Use today's command and code if they differ.")] = False,
    as_json: AsJson = False,
    config: ConfigPath = None,
) -> None:
    """Train a version again here, with its own parameters and data. Exit with 1 unless every byte is the same."""
    from tacl.config import load
    from tacl_ops.operate.reproduce import reproduce

    result = reproduce(load(config), model, version, anyway=anyway, out=out)
    if as_json:
        print_json(result)
    else:
        for note in result.notes:
            print(printable(f"note: {note}"))
        if result.same:
            print(f'version {version} of "{model}" is reproduced byte for byte ({counted(len(result.files), "file")})')
        else:
            print(table(("result", "file"), [(verdict, path) for path, verdict in result.files.items()]))
            print(f'version {version} of "{model}" came out differently; look at its seeds, packages and hardware')
    if not result.same:
        raise typer.Exit(Exit.FAILED)


def _lines(details: "VersionDetails") -> Iterator[tuple[str, str]]:
    yield "made", f"{clock(details.at_s)}, by update {details.update}"
    yield "started from", details.start
    if details.upstream:
        yield "upstream", ", ".join(f"{name} version {number}" for name, number in details.upstream.items())
    yield from _recipe_lines(details.recipe) if details.recipe else [("recipe", "not recorded")]
    for source in details.sources:
        paths = list(dict.fromkeys(each.path for each in details.files if each.source == source.name))[:3]
        some = ", ".join(paths) + ", …" * (source.given.files > len(paths)) if source.table_version is None else ""
        since = f", from {clock(source.since_s)} on" if source.since_s is not None else ""
        yield source.name, f"{source.summary}{since}{': ' + some if paths and some else ''}"
    if details.excluded:
        yield "excluded", _some(details.excluded)
    for leg in details.legs:
        epoch = f", from epoch {leg.first_epoch + 1}" if len(details.legs) > 1 else ""
        yield "ran on", f"{leg.hardware} ({_some(list(leg.workers))}){epoch}"
    if details.metrics:
        yield "metrics", _some([f"{name} {value:.4g}" for name, value in details.metrics.items()])
    yield "energy", str(details.energy) if details.energy.total_j else "unknown"
    if details.outputs:
        yield "files", _some([f"{name} {digest[:12]}" for name, digest in details.outputs.items()])


def _recipe_lines(recipe: "RecipeDetails") -> Iterator[tuple[str, str]]:
    yield "command", recipe.command or "not sent through the API"
    yield "params", json.dumps(recipe.params, ensure_ascii=False)
    if recipe.epochs:
        yield "epochs", str(recipe.epochs)
    if recipe.env:
        yield "env", f"{_some(list(recipe.env))} (values are not recorded)"
    fingerprint = recipe.id.partition(".")[2]
    yield "code", f"{fingerprint}: {_some(list(recipe.code))}" if fingerprint else 'no file found; set "code"'
    if recipe.commit:
        yield "git commit", recipe.commit + ", with uncommitted changes" * recipe.uncommitted


def _some(names: list[str]) -> str:
    return show_names(names, SHOWN_NAMES)
