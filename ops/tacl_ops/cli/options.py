"""Options and helpers that several commands share."""

from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tacl.errors import TaclError

if TYPE_CHECKING:
    from tacl.actions.session import ActionSession


class Exit(IntEnum):
    """Exit codes. 2 is a wrong command line, and 130 is Ctrl-C."""

    FAILED = 1
    NOT_RUNNING = 3
    NEEDS_ATTENTION = 4
    TIMED_OUT = 5


def model_names(context: typer.Context, incomplete: str) -> list[str]:
    """The names in tacl.toml that start with what is typed, for the shell's completion."""
    from tacl.config import load

    try:
        return [name for name in load(context.params.get("config")).models if name.startswith(incomplete)]
    except TaclError:
        return []


ConfigPath = Annotated[
    Path | None,
    typer.Option("--config", "-c", help="The config file.", show_default="$TACL_CONFIG, or ./tacl.toml"),
]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="Go through this scheduler's API, with the token in $TACL_TOKEN or $TACL_TOKEN_FILE.",
        show_default="$TACL_URL",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model's name in tacl.toml.", autocompletion=model_names)
]
SomeModels = Annotated[
    list[str] | None,
    typer.Argument(metavar="MODEL", help="Only these models.", show_default="all", autocompletion=model_names),
]
Since = Annotated[
    str | None, typer.Option(metavar="WHEN", help='A time back such as "7d", or a date such as 2025-03-01.')
]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="The same, for the end.", show_default="now")]
Timeout = Annotated[str | None, typer.Option(metavar="DURATION", help="Give up waiting after this, with exit code 5.")]


def duration_s(option: str, text: str | None) -> float | None:
    from tacl.core.units import Seconds

    try:
        return None if text is None else float(Seconds(text))
    except ValueError as error:
        raise TaclError(f"{option}: {error}") from None


def with_time_zone(moment: str | None) -> str | None:
    """A date with this machine's time zone added, since the scheduler's may differ. Other text stays as it is."""
    from datetime import datetime

    with suppress(ValueError, OverflowError, OSError):
        return moment and datetime.fromisoformat(moment.strip()).astimezone().isoformat()
    return moment


def connect(config: Path | None, url: str | None, *, by: str | None = None) -> "ActionSession":
    from tacl.actions import session

    return session.connect(config, url, by=by)


def print_json(value: object) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value)).decode())
