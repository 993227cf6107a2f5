"""The API's tokens. The store keeps a file for each, with its hash and never the token itself.

No operation offers these over HTTP, so a token that leaks cannot be used to make another.
"""

import hashlib
import re
import secrets
import time

from msgspec import Struct

from tacl.actions.operations import Role
from tacl.config import NAME, NAME_RULE, Config
from tacl.errors import NotFound, TaclError
from tacl.store import RESERVED, records
from tacl.store.files import Bucket, Folder, files_at

# A token holds its name, so that checking it takes one read. 192 random bits need no slow hash.
_TOKEN = re.compile(rf"tacl_({NAME.pattern})_[0-9a-f]{{48}}")


class Token(Struct, frozen=True):
    """What is known of a token, other than its secret."""

    name: str
    role: Role
    team: str | None
    created_s: float
    created_by: str
    expires_s: float | None = None


class StoredToken(Struct, frozen=True):
    token: Token
    sha256: str

    def matches(self, secret: str) -> bool:
        return secrets.compare_digest(self.sha256, _hash(secret))


def create(config: Config, name: str, role: Role, team: str | None, lifetime_s: float | None, by: str) -> str:
    """Return the new token. It cannot be found out again."""
    if not NAME.fullmatch(name):
        raise TaclError(f"{name!r} cannot be a token's name; {NAME_RULE}")
    if team is not None and role == "operator":
        raise TaclError(
            "an operator acts on the whole pool, so that role takes no team; a team's highest is maintainer"
        )
    teams = sorted({model.team for model in config.models.values() if model.team})
    if team is not None and team not in teams:
        raise TaclError(f"no model has the team {team!r}; the teams are: {', '.join(teams) or 'none'}")
    secret, now_s = f"tacl_{name}_{secrets.token_hex(24)}", time.time()
    token = Token(name, role, team, now_s, by, None if lifetime_s is None else now_s + lifetime_s)
    try:
        _files(config).put(_key(name), [records.encode(StoredToken(token, _hash(secret)))], exclusive=True)
    except FileExistsError:
        raise TaclError(f'there is a token "{name}" already; "tacl token revoke {name}" frees the name') from None
    return secret


def listed(config: Config) -> list[Token]:
    names = (file.removesuffix(".json") for file in _files(config).list("tokens") if file.endswith(".json"))
    return [stored.token for name in sorted(names) if (stored := read(config, name))]


def revoke(config: Config, name: str) -> None:
    if not (NAME.fullmatch(name) and _files(config).exists(_key(name))):
        raise NotFound(f'there is no token {name!r}; "tacl token list" shows them')
    _files(config).remove(_key(name))


def name_in(secret: str) -> str | None:
    """None if the text does not have a token's form."""
    found = _TOKEN.fullmatch(secret)
    return found[1] if found else None


def read(config: Config, name: str) -> StoredToken | None:
    files = _files(config)
    try:
        with files.open(_key(name)) as file:
            return records.decode(file.read(), StoredToken, files.url(_key(name)))
    except FileNotFoundError:
        return None


def folder_is_gone(config: Config) -> bool:
    """Whether a local store has no folder of tokens, as when it is not mounted. Revoking never removes that folder."""
    return isinstance(files := _files(config), Folder) and not files.exists("tokens")


def _files(config: Config) -> Folder | Bucket:
    return files_at(f"{config.store.rstrip('/')}/{RESERVED}")


def _key(name: str) -> str:
    return f"tokens/{name.lower()}.json"


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
