"""The command that takes bad data out of a model's training."""

import os
import sys
from contextlib import nullcontext, redirect_stdout
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from tacl.core.units import show_names
from tacl.errors import TaclError, Unreachable
from tacl_ops.cli.candidates import By, Reason
from tacl_ops.cli.options import AsJson, ConfigPath, ModelName, Timeout, Url, connect, duration_s, print_json
from tacl_ops.cli.requests import Wait, print_or_wait
from tacl_ops.operate.text import clock, counted, printable, table

if TYPE_CHECKING:
    from tacl.actions.exclusions import Exclusion, ExclusionChange


def exclude(
    model: ModelName,
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH",
            help='A file, a folder, a glob, or a partition such as "day=2027-01-02". For an input, write INPUT:PATH.',
            show_default="list what is excluded",
        ),
    ] = None,
    reason: Reason = "",
    by: By = None,
    undo: Annotated[int | None, typer.Option(metavar="ID", help="Let that exclusion's data be learnt again.")] = None,
    wait: Wait = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
    config: ConfigPath = None,
    url: Url = None,
) -> None:
    """Keep bad data out of all training, and retrain the model if it has learnt it. The data itself is not touched."""
    from tacl.actions import exclusions
    from tacl.actions.session import DirectSession
    from tacl.client import Client

    session, timeout_s = connect(config, url, by=by), duration_s("--timeout", timeout)
    if paths and undo is not None:
        raise TaclError("give either paths to exclude, or --undo")
    if undo is not None:
        change = session.call(exclusions.undo_exclusion, model=model, exclusion=undo)
    elif paths:
        is_local = isinstance(session, DirectSession)
        whole = tuple(os.path.abspath(path) if is_local and os.path.lexists(path) else path for path in paths)
        change = session.call(exclusions.exclude, model=model, paths=whole, reason=reason)
    else:
        _print_list(session.call(exclusions.list_exclusions, model=model), as_json=as_json)
        return
    if as_json:
        print_json(change)
    else:
        print(printable(_told(change, undone=undo is not None), lines=True))
    if wait or timeout_s is not None:
        if change.request:
            # Standard output keeps to one JSON value.
            with redirect_stdout(sys.stderr) if as_json else nullcontext():
                print_or_wait(Client(config, url=url), change.request, timeout_s, wait=wait, as_json=False)
        elif change.retrains:
            raise Unreachable("tacl is not running, so there is no retraining to wait for yet")


def _told(change: "ExclusionChange", *, undone: bool) -> str:
    own = change.exclusion
    if undone:
        lines = [f"exclusion {own.id} is undone: {_paths(own)} can be learnt again"]
    else:
        files = f" ({counted(change.files, 'file')})" if change.files else ""
        versions = f"version{'s' * (len(own.versions) > 1)} {_runs(own.versions)} learnt it, or built on one that had"
        lines = [f"exclusion {own.id}: {_paths(own)}{files}", versions if own.versions else "no version has learnt it"]
    if change.untraceable_files:
        gone = counted(change.untraceable_files, "file")
        lines.append(f"no longer in the data: {gone}; if those rows were compacted into another file, exclude that too")
    if change.retrains:
        when = "now" if change.request else "when tacl next runs"
        lines.append(f"the model is retrained {when}")
    return "\n".join(lines)


def _print_list(found: "list[Exclusion]", *, as_json: bool) -> None:
    if as_json:
        print_json(found)
    elif not found:
        print("nothing is excluded")
    else:
        rows = [
            (str(each.id), clock(each.at_s), each.by, _runs(each.versions), _paths(each), each.reason) for each in found
        ]
        print(table(("id", "when", "by", "learnt by", "paths", "reason"), rows))


def _paths(exclusion: "Exclusion") -> str:
    return show_names(exclusion.paths, 3)


def _runs(numbers: tuple[int, ...]) -> str:
    """As in "3-7, 9"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"
