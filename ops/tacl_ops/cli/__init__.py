"""The `tacl` command. Each command's module imports what it needs only when it runs."""

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from tacl.errors import TaclError, Unreachable
from tacl_ops.cli.options import Exit

# Panel, then module, then the functions in it that are commands.
COMMANDS = {
    "Start here": {"local": ["demo", "init", "up"], "doctor": ["doctor"]},
    "Look": {"status": ["status", "explain", "history", "workers"], "logs": ["logs"], "accounts": ["report"]},
    "Act": {"requests": ["submit", "cancel", "retry"], "tune": ["tune"], "control": ["pause", "resume", "drain"]},
    "Versions and data": {
        "releases": ["versions", "rollback", "held", "resync"],
        "candidates": ["promote", "reject"],
        "provenance": ["show", "reproduce"],
        "exclusions": ["exclude"],
    },
    "Access": {"tokens": ["token"]},
    "Run one part": {"daemons": ["scheduler", "watch"], "worker": ["worker"]},
    "What if": {"accounts": ["export"], "simulate": ["simulate"], "plan": ["plan"], "replay": ["replay"]},
}


class _BareFlags:
    """Keeps typer's help from showing a flag as if it took a value."""

    def format_help(self, context: Any, formatter: Any) -> None:
        for option in self.get_params(context):  # type: ignore[attr-defined]
            if getattr(option, "is_flag", False):
                option.metavar = " "
        super().format_help(context, formatter)  # type: ignore[misc]


class _Command(_BareFlags, TyperCommand):
    pass


class _Group(_BareFlags, TyperGroup):
    pass


def build(first_word: str = "") -> typer.Typer:
    """If the command line begins with a command, only that one is built, which is quicker."""
    app = typer.Typer(
        help="Keep deployed models up to date: retrained within a stated time, for the least energy.",
        cls=_Group,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    app.callback()(_options)
    every = [
        (panel, module, name) for panel, own in COMMANDS.items() for module, names in own.items() for name in names
    ]
    for panel, module, name in [each for each in every if each[2] == first_word] or every:
        app.command(cls=_Command, rich_help_panel=panel)(getattr(import_module(f"{__name__}.{module}"), name))
    return app


def main() -> None:
    # Looking for cycles while modules load, and again at the exit, took a third of a short command's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    run()


def run() -> None:
    try:
        build("".join(sys.argv[1:2]))(prog_name="tacl")
        sys.stdout.flush()
    except BrokenPipeError:  # As under "| head". Python would complain of it again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(Exit.FAILED)
    except (TaclError, OSError) as error:
        from tacl_ops.operate.text import printable

        print(f"tacl: {printable(str(error), lines=True)}", file=sys.stderr)
        sys.exit(Exit.NOT_RUNNING if isinstance(error, Unreachable) else Exit.FAILED)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tacl {version('tacl-scheduler')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """The options of `tacl` itself."""
