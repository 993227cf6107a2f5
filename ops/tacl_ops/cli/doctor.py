"""`tacl doctor`."""

from typing import Annotated

import typer

from tacl_ops.cli.options import AsJson, ConfigPath, Exit, print_json


def doctor(
    notify: Annotated[bool, typer.Option("--notify", help="Send each [notify] target a test message.")] = False,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Check the config, Redis, the store, this machine's devices, each pool and each model, and say what to mend."""
    from tacl_ops.operate.doctor import checks_text, examine

    checks = list(examine(config, notify=notify))
    if as_json:
        print_json(checks)
    else:
        print(checks_text(checks))
    if any(check.result == "failed" for check in checks):
        raise typer.Exit(Exit.FAILED)
