"""Keeps the secrets in a command's environment out of what tacl stores and shows of the command and its output."""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any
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
# What stands for a secret in a command or a parameter.
HIDDEN = "***"
# Matches a name that introduces a value: an option, an assignment, or a key in a header or in JSON.
_NAME = re.compile(r"""(?<![\w.-])(?:-[\w.-]+\s+|[\w.-]+["']?(?:=|:\s*))""")
# Matches the value after such a name, unless it is a shell variable or the next option.
_VALUE = re.compile(r"""(?!"?\$|--)(?:Bearer |Basic )?(?:"[^"]*"?|'[^']*'?|[^\s"']+)""")
_LOGIN = re.compile(r"""(?:\bBearer\s+|(?:^|\s)(?:-u|--user)[\s=]*["']?[^\s:]+:)([^\s"']+)""")
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{20,}")


class Mask:
    """Hides the secrets of an environment in text. In a trainer's output, each byte of a secret becomes a star."""

    def __init__(self, env: Mapping[str, str]) -> None:
        spellings = {os.fsencode(each) for secret in _secrets_in(env) for each in _spellings(secret)}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def read(self, file: IO[bytes], start: int, stop: int) -> bytes:
        """Read the bytes from `start` to `stop` with secrets masked, including any that either end cuts through."""
        margin = len(self._secrets[0]) if self._secrets else 0
        first = file.seek(max(start - margin, 0))
        data = file.read(stop + margin - first)
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data[max(start, 0) - first : stop - first]

    def hide(self, text: str) -> str:
        data = os.fsencode(text)
        return os.fsdecode(self.read(io.BytesIO(data), 0, len(data)))

    def command(self, text: str) -> str:
        """Hide the environment's secrets, values with names such as --token, logins, and words that look like keys."""
        for secret in self._secrets:
            text = text.replace(os.fsdecode(secret), HIDDEN)
        spans = [*_named_secrets(text)]
        spans += [
            found.span(found.lastindex or 0) for each in (_LOGIN, _PASSWORD_IN_VALUE) for found in each.finditer(text)
        ]
        spans += [word.span() for word in _LONG_WORD.finditer(text) if len(re.findall(r"\d[A-Za-z]", word[0])) > 1]
        parts, shown_from = [], 0
        for start, end in sorted(spans):
            parts += [text[shown_from:start], HIDDEN] if start >= shown_from else []
            shown_from = max(shown_from, end)
        return "".join(parts) + text[shown_from:]

    def params(self, value: Any, *, is_secret: bool = False) -> Any:
        """Hide secrets in a JSON value, as `command` does. All text under a key with a secret's name is hidden."""
        if isinstance(value, dict):
            return {key: self.params(each, is_secret=is_secret or _names_a_secret(key)) for key, each in value.items()}
        if isinstance(value, list):
            return [self.params(each, is_secret=is_secret) for each in value]
        if isinstance(value, str):
            return HIDDEN if is_secret else self.command(value)
        return value


def unmasked(stored: Any, today: Any, name: str, restored: list[str]) -> Any:
    """Stored parameters, with today's values in place of the hidden ones, whose names are added to `restored`.

    Raises KeyError with the name of a hidden parameter that `today` lacks.
    """
    if isinstance(stored, dict):
        own = today if isinstance(today, dict) else {}
        return {key: unmasked(value, own.get(key), f"{name}.{key}", restored) for key, value in stored.items()}
    if HIDDEN not in str(stored):
        return stored
    if today is None:
        raise KeyError(name)
    restored.append(name)
    return today


def _named_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Where the values with a secret's name start and end."""
    end = 0
    for name in _NAME.finditer(text):
        if name.start() >= end and _names_a_secret(name[0]) and (value := _VALUE.match(text, name.end())):
            yield value.start(), (end := value.end())


def _names_a_secret(name: str) -> bool:
    name = re.sub(r"\W+", "_", name).strip("_")
    return bool(_SECRET_NAME.search(name)) and not _NAMES_A_PLACE.search(name)


def without_url(text: str, url: str) -> str:
    """The text with stars for each word of the URL after its scheme, since a token may be in any part of it."""
    rest = url.partition("://")[2] or url
    words = {word for each in (rest, unquote(rest)) for word in re.split(r"[/:@?&=#,]", each)}
    return Mask({f"SECRET_{number}": word for number, word in enumerate(words)}).hide(text)


def _secrets_in(env: Mapping[str, str]) -> Iterator[str]:
    for name, value in env.items():
        if _names_a_secret(name):
            yield value
            yield from value.splitlines()
        for found in _PASSWORD_IN_VALUE.finditer(value):
            yield from (password := found[1] or found[2], unquote(password))


def _spellings(secret: str) -> set[str]:
    """The forms in which a secret may be printed: as it is, and escaped for JSON, a Python string or a URL."""
    if len(secret := secret.strip()) < SHORTEST_SECRET or secret.lower() in ("true", "false", "none"):
        return set()
    return {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(os.fsencode(secret), safe="")}
