"""The HTTP API's client. Results come as MessagePack, which keeps the infinite numbers that JSON cannot."""

import os
import re
import ssl
import time
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib import request
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from tacl.actions.answers import ERRORS, MSGPACK, Problem
from tacl.actions.operations import PREFIX, operation_of
from tacl.actions.session import ActionSession
from tacl.errors import Denied, Refused, TaclError, Unreachable

# How long an answer may take, beyond the wait that the call asks for.
ANSWER_S = 120.0
# A call that is refused for its rate is sent again for this long.
RATE_PATIENCE_S = 30.0


class RemoteSession(ActionSession):
    """Safe to share between threads. The token is `token`, else TACL_TOKEN, else in the file TACL_TOKEN_FILE."""

    def __init__(self, url: str, token: str | None = None) -> None:
        if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url, re.IGNORECASE) or not url.isascii():
            raise TaclError('the URL must look like "https://tacl.example.org" or "http://host:9465", with no password')
        self._url, self._token = url.rstrip("/").removesuffix(PREFIX), token
        # It has no handler for redirects, which would hand the token to another address.
        self._opener = request.OpenerDirector()
        is_encrypted = urlsplit(url).scheme == "https"
        self._opener.add_handler(request.ProxyHandler())
        self._opener.add_handler(request.HTTPHandler())
        if is_encrypted:
            self._opener.add_handler(request.HTTPSHandler(context=ssl.create_default_context()))

    def _call(self, action: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        operation = operation_of(action)
        given = {name: value for name, value in arguments.items() if value is not None}
        try:
            path = operation.path.format_map({name: quote(str(given.pop(name)), safe="") for name in operation.in_path})
            body = msgspec.json.encode(given) if operation.method == "POST" else None
            query = "" if body else f"?{urlencode(msgspec.to_builtins(given), doseq=True)}"
        except (TypeError, ValueError, RecursionError) as error:
            raise TaclError(f"the arguments cannot be sent as JSON: {error}") from None
        give_up_s = time.monotonic() + RATE_PATIENCE_S
        while True:
            status, answer = self._send(f"{PREFIX}{path}{query}", body, ANSWER_S + given.get("wait_s", 0))
            if status != HTTPStatus.TOO_MANY_REQUESTS or time.monotonic() > give_up_s:
                break
            time.sleep(1)
        try:
            if status == HTTPStatus.OK:
                return msgspec.msgpack.decode(answer, type=operation.result_type)
            problem = msgspec.json.decode(answer, type=Problem)
        except msgspec.DecodeError as error:
            if status == HTTPStatus.OK:
                raise TaclError(f"{self._url} is not the API of this release of tacl: {error}") from None
            kind = Unreachable if status >= HTTPStatus.INTERNAL_SERVER_ERROR else TaclError
            raise kind(f"{self._url} answered with HTTP status {status}, and not as tacl's API does") from None
        raise ERRORS.get(problem.kind, ERRORS["invalid"])[0](problem.error)

    def _send(self, path: str, body: bytes | None, timeout_s: float) -> tuple[int, bytes]:
        headers = {
            "Authorization": f"Bearer {self._read_token()}",
            "Accept": MSGPACK,
            "Content-Type": "application/json",
        }
        try:
            with self._opener.open(request.Request(self._url + path, body, headers), timeout=timeout_s) as answer:
                return answer.status, answer.read()
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            kind = Refused if isinstance(reason, ssl.SSLCertVerificationError) else Unreachable
            raise kind(f"cannot reach tacl at {self._url}: {reason}") from None

    def _read_token(self) -> str:
        """The file is read for each call, so that a long-running client follows a token that is replaced."""
        token = self._token or os.environ.get("TACL_TOKEN", "")
        if not token and (file := os.environ.get("TACL_TOKEN_FILE")):
            try:
                token = Path(file).read_text("utf-8-sig", errors="replace")
            except OSError as error:
                raise Denied(f"TACL_TOKEN_FILE: {error}") from None
        if not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise Denied(
                f"{self._url} needs a token in TACL_TOKEN, or alone in the file TACL_TOKEN_FILE; "
                '"tacl token create" makes one'
            )
        return token
