"""A Redis URL, read and checked. No message from here repeats a part of it that could be a password."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.credentials import CredentialProvider

from tacl.errors import TaclError

SENTINEL_PORT = 26379
_SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")
_FORMS = "redis://host:6379, rediss://host, unix:///path or redis+sentinel://host1,host2,host3/name"
_LOGIN = ("username", "password", "password_file")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


@dataclass(frozen=True)
class Login(CredentialProvider):
    """Redis credentials. The password's file is read for each new connection, so it can change while tacl runs."""

    username: str | None
    password: str | None = field(repr=False)
    file: Path | None

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        try:
            password = self.file.read_text("utf-8-sig").rstrip("\r\n") if self.file else self.password or ""
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise TaclError(f"cannot read the password_file {self.file}: {why}") from None
        return (self.username, password) if self.username else (password,)


@dataclass(frozen=True)
class Address:
    # For messages.
    shown: str
    socket: str | None
    # The server, or the Sentinels that know the primary by the name `service`.
    hosts: list[tuple[str, int]]
    service: str | None
    db: int
    login: Login | None
    sentinel_login: Login | None
    # The client's TLS options. None: no TLS.
    tls: dict[str, Any] | None
    # A write counts once all replicas that answer have it, and at least this many. With 0, none need to.
    replicas: int | None


def parse(url: str, folder: Path) -> Address:
    """Check a Redis URL. Relative paths in it, such as a certificate's, are resolved against `folder`."""
    try:
        return _parse(url.strip(), folder)
    except ValueError:
        raise TaclError(f'"redis" is not a URL such as {_FORMS}') from None


def _parse(url: str, folder: Path) -> Address:
    parts = urlsplit(url)
    scheme, (who, _, where) = parts.scheme, parts.netloc.rpartition("@")
    is_socket, has_sentinels, has_tls = scheme == "unix", "+" in scheme, scheme.startswith("rediss")
    if scheme not in _SCHEMES:
        raise ValueError
    if "#" in url or (where and "@" in parts.path + parts.query):
        raise TaclError('in "redis", write a password\'s "/", "?", "#" and "@" as %2F, %3F, %23 and %40')
    if is_socket == bool(where):
        raise ValueError
    options = dict(parse_qsl(parts.query.replace("+", "%2B"), strict_parsing=True))
    known = ["db", "replicas", *_LOGIN]
    known += [f"sentinel_{key}" for key in _LOGIN] * has_sentinels + [*_TLS_FILES, "ssl_check_hostname"] * has_tls
    if options.keys() - known:
        raise TaclError(f'"redis" has an unknown option; those of {scheme}:// are {", ".join(known)}')

    path = [] if is_socket else [unquote(step) for step in parts.path.split("/") if step]
    service = path.pop(0) if has_sentinels and path else None
    hosts = [urlsplit(f"//{host}") for host in where.split(",") if host]
    if len(path) > 1 or (has_sentinels and not service) or (len(hosts) > 1 and not has_sentinels):
        raise ValueError
    username, _, password = map(unquote, who.partition(":"))
    own = {"username": username, "password": password or os.environ.get("TACL_REDIS_PASSWORD", "")} | options
    login = _login(own, "", folder)
    return Address(
        shown=f"{scheme}://{where}{parts.path}",
        socket=unquote(parts.path) if is_socket else None,
        hosts=[(host.hostname or "localhost", host.port or (SENTINEL_PORT if service else 6379)) for host in hosts],
        service=service,
        db=_count(path[0] if path else options.get("db", "0")),
        login=login,
        sentinel_login=_login(options, "sentinel_", folder),
        tls=_tls(options, folder) if has_tls else None,
        replicas=_count(options["replicas"]) if "replicas" in options else None,
    )


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError
    return int(text)


def _login(options: Mapping[str, str], prefix: str, folder: Path) -> Login | None:
    username, password, file = (options.get(prefix + key) or None for key in _LOGIN)
    if not (username or password or file):
        return None
    login = Login(username, password, folder / os.path.expanduser(file) if file else None)
    login.get_credentials()
    return login


def _tls(options: Mapping[str, str], folder: Path) -> dict[str, Any]:
    files = {key: str(folder / os.path.expanduser(options[key])) for key in _TLS_FILES if key in options}
    for key, file in files.items():
        if not os.path.isfile(file) or not os.access(file, os.R_OK):
            raise TaclError(f'"redis" names {file} as its {key}, and there is no such file that can be read')
    return {
        **files,
        "ssl_check_hostname": options.get("ssl_check_hostname", "true").lower() not in ("false", "no", "0"),
    }
