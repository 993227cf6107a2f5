"""How an error travels over HTTP, so that a remote caller catches the same exception as a direct one."""

from http import HTTPStatus

from msgspec import Struct

from tacl.errors import Denied, Lost, NotFound, Refused, TaclError, Unreachable

MSGPACK = "application/msgpack"
# By kind, the exception and its HTTP status. A subclass comes before its base.
ERRORS: dict[str, tuple[type[TaclError], HTTPStatus]] = {
    "denied": (Denied, HTTPStatus.FORBIDDEN),
    "not_found": (NotFound, HTTPStatus.NOT_FOUND),
    "lost": (Lost, HTTPStatus.NOT_FOUND),
    "refused": (Refused, HTTPStatus.SERVICE_UNAVAILABLE),
    "unavailable": (Unreachable, HTTPStatus.SERVICE_UNAVAILABLE),
    "too_many": (Unreachable, HTTPStatus.TOO_MANY_REQUESTS),
    "invalid": (TaclError, HTTPStatus.BAD_REQUEST),
}


class Problem(Struct):
    """The body of every answer but 200. `error` is a sentence for a person, and `kind` a fixed word for a program."""

    error: str
    kind: str
