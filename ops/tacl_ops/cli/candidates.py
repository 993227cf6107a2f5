"""Commands that decide on a model's candidates."""

from typing import Annotated

import typer

from tacl_ops.cli.options import AsJson, ConfigPath, ModelName, Url, connect, print_json

Reason = Annotated[str, typer.Option(help="Why, for the record.", show_default=False)]
By = Annotated[str | None, typer.Option(help="Who decides, for the record.", show_default="your user name")]


def promote(
    model: ModelName,
    version: Annotated[str, typer.Argument(help='A candidate from "tacl versions", as 7 or r12.')],
    reason: Reason = "",
    by: By = None,
    as_json: AsJson = False,
    config: ConfigPath = None,
    url: Url = None,
) -> None:
    """Make a candidate live: one that waits, or a rejected one that is still kept."""
    from tacl.actions import candidates

    done = connect(config, url, by=by).call(candidates.promote, model=model, version=version, reason=reason)
    if as_json:
        print_json(done)
        return
    print(f'version {done.version} of "{model}" is live' + ", although it had been rejected" * done.overrode)
    if done.waiting:
        print(f"still waiting: {_listed(done.waiting)}")


def reject(
    model: ModelName,
    version: Annotated[str, typer.Argument(help="A waiting candidate's number.")],
    reason: Reason = "",
    by: By = None,
    as_json: AsJson = False,
    config: ConfigPath = None,
    url: Url = None,
) -> None:
    """Turn down a waiting candidate, and any that were trained from it. Its data joins the next update."""
    from tacl.actions import candidates

    done = connect(config, url, by=by).call(candidates.reject, model=model, version=version, reason=reason)
    if as_json:
        print_json(done)
        return
    live = f"version {done.live} stays live" if done.live else "no version is live"
    print(f'version {done.version} of "{model}" is rejected, and {live}')
    if done.withdrawn:
        print(f"rejected with it, for being trained from it: {_listed(done.withdrawn)}; their data is new again")
    print(f'any data that it added joins the next update; if that data is at fault, see "tacl held {model}"')


def _listed(versions: tuple[int, ...]) -> str:
    return ", ".join(map(str, versions))
