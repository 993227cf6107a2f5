"""`tacl token`."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from tacl.errors import TaclError
from tacl_ops.cli.options import AsJson, ConfigPath, duration_s, print_json


class TokenAction(StrEnum):
    create = "create"
    list = "list"
    revoke = "revoke"


def token(
    action: Annotated[TokenAction, typer.Argument(metavar="create|list|revoke")],
    name: Annotated[str | None, typer.Argument(help="The token's name. It is recorded as who acted.")] = None,
    role: Annotated[str, typer.Option(help="viewer, submitter, maintainer or operator.")] = "viewer",
    team: Annotated[str | None, typer.Option(help="Confine it to this team's models.", show_default="all")] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help='Let it end after such as "90d".', show_default="never")
    ] = None,
    config: ConfigPath = None,
    as_json: AsJson = False,
) -> None:
    """Create, list or revoke tokens for the HTTP API and the status page."""
    from tacl.actions import tokens
    from tacl.actions.context import Context
    from tacl.actions.operations import ROLES
    from tacl.config import load
    from tacl_ops.operate.text import clock, table

    context = Context(load(config))
    if action == TokenAction.list:
        found = tokens.listed(context.config)
        rows = [
            (
                *(each.name, each.role, each.team or "(all)", clock(each.created_s), each.created_by),
                "never" if each.expires_s is None else clock(each.expires_s),
            )
            for each in found
        ]
        if as_json:
            print_json(found)
        else:
            print(table(("Name", "Role", "Team", "Created", "By", "Expires"), rows) if rows else "there is no token")
    elif name is None:
        raise TaclError(f'{action} needs a name, as in "tacl token create airflow"')
    elif action == TokenAction.revoke:
        tokens.revoke(context.config, name)
        print(f'the token "{name}" is revoked')
    else:
        known_role = next((each for each in ROLES if each == role.lower()), None)
        if known_role is None:
            raise TaclError(f"--role is {role!r}; it must be one of {', '.join(ROLES)}")
        secret = tokens.create(context.config, name, known_role, team, duration_s("--expires", expires), context.by)
        if as_json:
            print_json({"name": name, "token": secret})
        else:
            print(secret)
        if sys.stdout.isatty():
            print("tacl keeps only its hash, so copy it now. Clients read it from TACL_TOKEN.", file=sys.stderr)
