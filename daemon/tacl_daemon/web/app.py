"""The routes, as a Litestar application. It takes and describes msgspec's structs, which all of tacl's views are."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from typing import Any

import structlog
from anyio import CapacityLimiter, to_thread
from litestar import Litestar, Request, Response, route
from litestar.connection import ASGIConnection
from litestar.exceptions import HTTPException
from litestar.handlers import BaseRouteHandler, HTTPRouteHandler

from tacl.views import charts
from tacl_daemon import web
from tacl_daemon.web.pages import KEYS, LONGEST_VALUE, PAGES, Pages
from tacl_daemon.web.site import ROLES, Site

AnyRequest = Request[Any, Any, Any]

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
STATIC = {
    "/page.css": (files(web) / "static/page.css", "text/css"),
    "/page.js": (files(web) / "static/page.js", "text/javascript"),
    "/icon.svg": (files(web) / "static/icon.svg", "image/svg+xml"),
    "/charts.css": (files(charts) / "charts.css", "text/css"),
}
PROMETHEUS_TEXT = "text/plain; version=0.0.4"

log = structlog.get_logger()
_reading = partial(route, http_method=["GET", "HEAD"], include_in_schema=False)


def application(site: Site) -> Litestar:
    def is_ours(connection: ASGIConnection[Any, Any, Any, Any], _: BaseRouteHandler) -> None:
        if not site.is_called(connection.headers.get("host", "")):
            why = 'this scheduler does not answer to that name; add it to "hosts" under [scheduler]'
            raise HTTPException(why, status_code=HTTPStatus.MISDIRECTED_REQUEST)

    pages = Pages()
    return Litestar(
        [
            *_probes(site),
            # Prometheus reaches an open address by whatever name its network gives it.
            _metrics(site, [is_ours] if site.is_loopback else []),
            *(_page(site, pages, path, [is_ours]) for path in PAGES),
            *(_static(path, [is_ours]) for path in STATIC),
        ],
        exception_handlers={HTTPException: _refusal, Exception: _failure},
        openapi_config=None,
        logging_config=None,
    )


def _probes(site: Site) -> list[HTTPRouteHandler]:
    @_reading("/healthz")
    async def alive() -> Response[bytes]:
        return _text(ROLES[site.role])

    @_reading("/readyz")
    async def ready() -> Response[bytes]:
        well = site.role in ("leading", "standby")
        return _text(ROLES[site.role], HTTPStatus.OK if well else HTTPStatus.SERVICE_UNAVAILABLE)

    return [alive, ready]


def _metrics(site: Site, guards: list[Callable[..., None]]) -> HTTPRouteHandler:
    # A thread of its own, so that no page holds up a scrape.
    one_at_a_time = CapacityLimiter(1)

    @_reading("/metrics", guards=guards)
    async def metrics() -> Response[bytes]:
        return _reply(await to_thread.run_sync(site.metrics, limiter=one_at_a_time), PROMETHEUS_TEXT)

    return metrics


def _page(site: Site, pages: Pages, path: str, guards: list[Callable[..., None]]) -> HTTPRouteHandler:
    @_reading(path, guards=guards)
    async def page(request: AnyRequest) -> Response[bytes]:
        asked = {key: request.query_params[key][:LONGEST_VALUE] for key in KEYS if request.query_params.get(key)}
        status, body = await to_thread.run_sync(pages.answer, path, asked, site.scene, site.role)
        return _reply(body, "text/html", status)

    return page


def _static(path: str, guards: list[Callable[..., None]]) -> HTTPRouteHandler:
    file, kind = STATIC[path]
    body = file.read_bytes()

    @_reading(path, guards=guards)
    async def static() -> Response[bytes]:
        return _reply(body, kind)

    return static


def _refusal(request: AnyRequest, error: HTTPException) -> Response[bytes]:
    return _text(error.detail, error.status_code)


def _failure(request: AnyRequest, error: Exception) -> Response[bytes]:
    log.error("internal error in the HTTP server", path=request.scope["path"][:200], exc_info=error)
    return _text("internal error; the scheduler's log says more", HTTPStatus.INTERNAL_SERVER_ERROR)


def _text(text: str, status: int = HTTPStatus.OK) -> Response[bytes]:
    return _reply(f"{text}\n".encode(), "text/plain", status)


def _reply(body: bytes, kind: str, status: int = HTTPStatus.OK) -> Response[bytes]:
    return Response(body, media_type=kind, status_code=int(status), headers=HEADERS)
