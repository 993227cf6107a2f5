"""The `tacl` command. Each command's module imports what it needs only when it runs."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from tacl.errors import TaclError

# Panel, then module, then the functions in it that are commands.
COMMANDS = {
    "Start here": {"local": ["demo", "init", "up"]},
    "Models": {"requests": ["status", "submit"], "logs": ["logs"], "releases": ["versions", "rollback", "held"]},
    "Spend less": {"tune": ["tune"]},
    "Run one part": {"daemons": ["scheduler", "watch"], "worker": ["worker"]},
    "What if": {"simulate": ["simulate"], "plan": ["plan"], "replay": ["replay"]},
}


def build() -> typer.Typer:
    app = typer.Typer(
        help="Keep deployed models up to date: retrained within a stated time, for the least energy.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for panel, modules in COMMANDS.items():
        for module, names in modules.items():
            for name in names if find_spec(f"{__name__}.{module}") else ():
                if command := getattr(import_module(f"{__name__}.{module}"), name, None):
                    app.command(rich_help_panel=panel)(command)
    return app


def main() -> None:
    try:
        build()(prog_name="tacl")
    except (TaclError, OSError) as error:
        sys.exit(f"tacl: {error}")
