"""Keeps the secrets in a command's environment out of what tacl stores and shows of its output."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import IO
from urllib.parse import quote, unquote

# Shorter values would mask ordinary words and numbers.
SHORTEST_SECRET = 4
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|SECRET|PRIVATE)KEY|AUTHORIZATION"
    r"|(?<![A-Z])(KEYS?|PASS|PAT|AUTH|COOKIE|WEBHOOK|DSN)|(?<=_)PWD)(?![A-Z])",
    re.IGNORECASE,
)
_NAMES_A_PLACE = re.compile(r"_(FILE|PATH|DIR|SOCK)$", re.IGNORECASE)
_PASSWORD_IN_VALUE = re.compile(r"://[^/\s:@]*:([^/\s]+)@|\b(?:password|pwd|token|sig)=([^;&\s]+)", re.IGNORECASE)


class Mask:
    """Each byte of a secret becomes a star."""

    def __init__(self, env: Mapping[str, str]) -> None:
        spellings = {os.fsencode(each) for secret in _secrets_in(env) for each in _spellings(secret)}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def read(self, file: IO[bytes], start: int, stop: int) -> bytes:
        """That part of the file. A secret that either end cuts through is masked too."""
        margin = len(self._secrets[0]) if self._secrets else 0
        first = file.seek(max(start - margin, 0))
        data = file.read(stop + margin - first)
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data[max(start, 0) - first : stop - first]


def _secrets_in(env: Mapping[str, str]) -> Iterator[str]:
    for name, value in env.items():
        if _SECRET_NAME.search(name) and not _NAMES_A_PLACE.search(name):
            yield value
            yield from value.splitlines()
        for found in _PASSWORD_IN_VALUE.finditer(value):
            yield from (password := found[1] or found[2], unquote(password))


def _spellings(secret: str) -> set[str]:
    """As it stands, and as programs print it in JSON, in a Python string and in a URL."""
    if len(secret := secret.strip()) < SHORTEST_SECRET or secret.lower() in ("true", "false", "none"):
        return set()
    return {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(os.fsencode(secret), safe="")}
