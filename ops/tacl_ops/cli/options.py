"""Options and habits that several commands share."""

from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Annotated

import typer

from tacl.errors import TaclError


class Exit(IntEnum):
    """Exit codes. 2 is a wrong command line, and 130 is Ctrl-C."""

    FAILED = 1
    NOT_RUNNING = 3
    NEEDS_ATTENTION = 4
    TIMED_OUT = 5


def model_names(context: typer.Context, incomplete: str) -> list[str]:
    """For the shell's completion."""
    from tacl.config import load

    try:
        return [name for name in load(context.params.get("config")).models if name.startswith(incomplete)]
    except TaclError:
        return []


ConfigPath = Annotated[
    Path | None,
    typer.Option("--config", "-c", envvar="TACL_CONFIG", help="The config file.", show_default="./tacl.toml"),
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


def period_s(since: str | None, until: str | None, now_s: float) -> tuple[float, float]:
    """From --since and --until. A date is its local midnight."""
    from_s = 0.0 if since is None else _moment_s("--since", since, now_s)
    to_s = now_s if until is None else min(_moment_s("--until", until, now_s), now_s)
    if from_s >= to_s:
        raise TaclError(f"--since {since} is not before {'now' if to_s == now_s else f'--until {until}'}")
    return from_s, to_s


def _moment_s(option: str, text: str, now_s: float) -> float:
    from datetime import datetime

    from tacl.core.units import Seconds

    with suppress(ValueError, OverflowError, OSError):
        return max(datetime.fromisoformat(text.strip()).timestamp(), 0.0)
    with suppress(ValueError):
        if text.strip()[-1:].isalpha():
            return max(now_s - Seconds(text), 0.0)
    raise TaclError(f'{option}: {text!r} is neither a time back such as "7d" nor a date such as "2025-03-01 14:00"')


def print_json(value: object) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value)).decode())
