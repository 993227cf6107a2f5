"""The HTTP API: one route for each row of the table of operations.

It takes a token in a header and never a cookie, so another site cannot make a visitor's browser call it.
"""

import re
import threading
import time
from collections.abc import Callable
from functools import cache
from http import HTTPStatus
from typing import Any

import anyio
import msgspec
import structlog
from anyio import CapacityLimiter, to_thread
from litestar import Response, route
from litestar.exceptions import HTTPException
from litestar.handlers import HTTPRouteHandler
from msgspec.structs import asdict

from tacl.actions.answers import ERRORS, MSGPACK, Problem
from tacl.actions.context import Caller, Waits
from tacl.actions.operations import OPERATIONS, PREFIX, ROLES, Operation, steps_of
from tacl.actions.tokens import Token
from tacl.config import NAME
from tacl.errors import Denied, NotFound, TaclError, Unreachable
from tacl_daemon.web import openapi
from tacl_daemon.web.access import Access, bearer_token
from tacl_daemon.web.backend import Backend, CallContext
from tacl_daemon.web.replies import AnyRequest, address_of, read_body, reply

JSON = "application/json"
READING_THREADS, ACTING_THREADS = 2, 8
# The calls with a `wait_s` that may be open at once, and how many steps all of them together take in a second.
MOST_WAITS, WAIT_STEPS_PER_S = 400, 200
KINDS = {401: "denied", 403: "denied", 404: "not_found", 429: "too_many", 500: "internal", 503: "unavailable"}

log = structlog.get_logger()


class Api:
    """Once `closing` is set, the calls that wait are answered with 503."""

    def __init__(self, backend: Backend, access: Access, closing: threading.Event) -> None:
        self._backend, self._access, self._closing = backend, access, closing
        # Slow reads have threads of their own, so that they hold up no submit and no wait.
        self._reading, self._acting = CapacityLimiter(READING_THREADS), CapacityLimiter(ACTING_THREADS)
        self._waits = 0

    def routes(self) -> list[HTTPRouteHandler]:
        document = cache(lambda: msgspec.json.encode(openapi.document()))

        @route(f"{PREFIX}/openapi.json", http_method="GET")
        async def description(request: AnyRequest) -> Response[bytes]:
            await self._admit(request)
            return reply(await to_thread.run_sync(document, limiter=self._reading), JSON)

        return [description, *map(self._route, OPERATIONS)]

    def _route(self, operation: Operation) -> HTTPRouteHandler:
        parse = _parser_of(operation)

        @route(PREFIX + re.sub(r"\{(\w+)\}", r"{\1:str}", operation.path), http_method=operation.method)
        async def handler(request: AnyRequest) -> Response[bytes]:
            token = await self._admit(request)
            context = CallContext(self._backend, Caller(token.name, token.team))
            try:
                _authorize(operation, token, context, request.path_params.get("model"))
                body = await read_body(request)
                self._access.charge(token.name, body_bytes=len(body))
                arguments = parse(request, body)
                kind = MSGPACK if request.headers.get("accept") == MSGPACK else JSON
                return reply(await self._call(operation, context, arguments, request, kind), kind)
            except (TaclError, OSError) as error:
                # An OSError is the store's, and means "try again later".
                cause = error if isinstance(error, TaclError) else Unreachable()
                kind, status = next((kind, own[1]) for kind, own in ERRORS.items() if isinstance(cause, own[0]))
                return problem_reply(str(error), status, kind=kind)

        return handler

    async def _admit(self, request: AnyRequest) -> Token:
        secret = bearer_token(request.headers.get("authorization", ""))
        token = (await self._access.check_token(secret, address_of(request))).token
        self._access.admit(token)
        return token

    async def _call(
        self, operation: Operation, context: CallContext, arguments: dict[str, Any], request: AnyRequest, kind: str
    ) -> bytes:
        """Run the action's steps on threads, and sleep between them on the event loop."""
        is_wait = bool(arguments.get("wait_s"))
        if is_wait and self._waits >= MOST_WAITS:
            why = f"{MOST_WAITS} calls are waiting already; ask without wait_s, or again later"
            raise HTTPException(why, status_code=HTTPStatus.TOO_MANY_REQUESTS, headers={"Retry-After": "1"})
        if operation.method == "POST" and operation.name != "report_quality":
            named = {key: arguments[key] for key in ("model", "version", "name") if arguments.get(key)}
            named |= {key: arguments[key][:10] for key in ("models", "names", "workers") if arguments.get(key)}
            log.info("API call", action=operation.name, by=context.by, **named)
        is_slow_read = operation.method == "GET" and "wait_s" not in arguments
        threads = self._reading if is_slow_read else self._acting
        encode = msgspec.msgpack.encode if kind == MSGPACK else msgspec.json.encode
        steps = steps_of(operation.function, context, arguments)
        self._waits += is_wait
        try:
            while True:
                step = _Step(steps, context, encode)
                try:
                    result = await to_thread.run_sync(step.run, limiter=threads)
                finally:
                    self._access.charge(context.by, cpu_s=step.cpu_s)
                if isinstance(result, bytes):
                    return result
                await self._sleep(max(result, self._waits / WAIT_STEPS_PER_S if is_wait else 0), request)
        finally:
            self._waits -= is_wait

    async def _sleep(self, pause_s: float, request: AnyRequest) -> None:
        """Raise Unreachable if the client goes away or the server stops."""
        wake_s = time.monotonic() + pause_s
        while (left_s := wake_s - time.monotonic()) > 0 and not self._closing.is_set():
            with anyio.move_on_after(min(left_s, 0.5)):
                await request.receive()  # After the body, the only event is the connection's end.
                raise Unreachable("the client has gone")
        if self._closing.is_set():
            raise Unreachable("this scheduler is stopping; what was submitted goes on, so ask again")


class _Step:
    """One step of an action. `run` gives the encoded result, or else the seconds until the next step."""

    def __init__(self, steps: Waits[Any], context: CallContext, encode: Callable[[Any], bytes]) -> None:
        self._steps, self._context, self._encode, self.cpu_s = steps, context, encode, 0.0

    def run(self) -> bytes | float:
        began_s = time.thread_time()
        try:
            return next(self._steps)
        except StopIteration as end:
            return self._encode(end.value)
        finally:
            self._context.end_step()
            self.cpu_s = time.thread_time() - began_s


def problem_reply(
    error: str, status: int, headers: dict[str, str] | None = None, *, kind: str | None = None
) -> Response[bytes]:
    problem = Problem(error.encode(errors="replace").decode(), kind or KINDS.get(status, "invalid"))
    return reply(msgspec.json.encode(problem), JSON, status, headers)


def _authorize(operation: Operation, token: Token, context: CallContext, model: str | None) -> None:
    if ROLES.index(token.role) < ROLES.index(operation.role):
        raise Denied(f'the token "{token.name}" has the role {token.role}, and this needs the role {operation.role}')
    if model is not None:
        context.require_access([model])
        if not NAME.fullmatch(model) or not (model in context.config.models or context.config.errors):
            raise NotFound(f'there is no model {model[:100]!r}; "tacl status" lists the models')
    elif token.team is not None and not operation.filters_by_team:
        raise Denied(f'this is about the whole pool, and the token "{token.name}" is for the team "{token.team}"')


def _parser_of(operation: Operation) -> Callable[[AnyRequest, bytes], dict[str, Any]]:
    """A function that gives a request's checked arguments, from its path and from its query or its JSON body."""
    in_path, others = operation.struct_of(in_path=True), operation.struct_of(in_path=False)
    fields = msgspec.inspect.multi_type_info([each.annotation for each in operation.parameters])
    lists = {each.name for each, field in zip(operation.parameters, fields, strict=True) if _is_list(field)}

    def parse(request: AnyRequest, body: bytes) -> dict[str, Any]:
        query = request.query_params
        try:
            if operation.method == "GET":
                given = {key: query.getall(key) if key in lists else query[key] for key in query}
                found = msgspec.convert(given, others, strict=False)
            elif query:
                raise TaclError("give the arguments as a JSON object in the body, not in the query")
            else:
                found = msgspec.json.decode(body.strip() or b"{}", type=others)
            arguments = asdict(msgspec.convert(request.path_params, in_path, strict=False)) | asdict(found)
            msgspec.msgpack.encode(arguments)  # It refuses a whole number of more than 64 bits.
        except RecursionError:
            raise TaclError("the body is nested too deeply") from None
        except (msgspec.MsgspecError, ValueError, OverflowError) as error:
            raise TaclError(f"wrong arguments: {str(error)[:500]}") from None
        return arguments

    return parse


def _is_list(field: msgspec.inspect.Type) -> bool:
    if isinstance(field, msgspec.inspect.Metadata):
        return _is_list(field.type)
    if isinstance(field, msgspec.inspect.UnionType):
        return any(map(_is_list, field.types))
    return isinstance(field, msgspec.inspect.CollectionType)
