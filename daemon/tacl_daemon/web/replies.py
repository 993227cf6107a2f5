"""What all routes share: the headers of a reply, and reading a request's body within limits."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from anyio import move_on_after
from litestar import Request, Response
from litestar.exceptions import HTTPException

AnyRequest = Request[Any, Any, Any]

MOST_BODY_BYTES, BODY_S = 1_000_000, 10.0
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With "no-referrer", a browser would not name the login form's origin.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def reply(
    body: bytes, kind: str, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None
) -> Response[bytes]:
    return Response(body, media_type=kind, status_code=int(status), headers={**HEADERS, **(headers or {})})


def text_reply(text: str, status: int = HTTPStatus.OK, headers: Mapping[str, str] | None = None) -> Response[bytes]:
    return reply(f"{text}\n".encode(errors="replace"), "text/plain", status, headers)


def address_of(request: AnyRequest) -> str:
    return request.client.host if request.client else ""


async def read_body(request: AnyRequest, most_bytes: int = MOST_BODY_BYTES) -> bytes:
    """Raise HTTPException as soon as the body is known to be too large or too slow."""
    too_large = HTTPException(
        f"the body is over the limit of {most_bytes:,} bytes", status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    )
    if (request.content_length or 0) > most_bytes:
        raise too_large
    body = bytearray()
    with move_on_after(BODY_S):
        while (event := await request.receive())["type"] == "http.request":
            body += event["body"]
            if len(body) > most_bytes:
                raise too_large
            if not event.get("more_body"):
                return bytes(body)
    raise HTTPException(f"the body did not come within {BODY_S:g}s", status_code=HTTPStatus.REQUEST_TIMEOUT)
