"""All the routes, as a Litestar application."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from typing import Any

import structlog
from anyio import CapacityLimiter, to_thread
from litestar import Litestar, Response, Router, route
from litestar.connection import ASGIConnection
from litestar.exceptions import HTTPException
from litestar.handlers import BaseRouteHandler, HTTPRouteHandler

from tacl.views import charts
from tacl_daemon import web
from tacl_daemon.web.access import Access
from tacl_daemon.web.api import Api, problem_reply
from tacl_daemon.web.login import COOKIE, PageLogin
from tacl_daemon.web.pages import KEYS, LONGEST_VALUE, PAGES, Pages
from tacl_daemon.web.replies import AnyRequest, reply, text_reply
from tacl_daemon.web.site import ROLES, Site

STATIC = {
    "/page.css": (files(web) / "static/page.css", "text/css"),
    "/page.js": (files(web) / "static/page.js", "text/javascript"),
    "/icon.svg": (files(web) / "static/icon.svg", "image/svg+xml"),
    "/charts.css": (files(charts) / "charts.css", "text/css"),
}
PROMETHEUS_TEXT = "text/plain; version=0.0.4"

log = structlog.get_logger()
_reading = partial(route, http_method=["GET", "HEAD"])


def application(site: Site) -> Litestar:
    def check_host(connection: ASGIConnection[Any, Any, Any, Any], _: BaseRouteHandler) -> None:
        if not site.answers_to(connection.headers.get("host", "")):
            why = 'this scheduler does not answer to that name; add it to "hosts" under [scheduler]'
            raise HTTPException(why, status_code=HTTPStatus.MISDIRECTED_REQUEST)

    access = Access(site.backend.config if site.backend else None)
    pages, login = Pages(has_login=not site.is_private), PageLogin(site, access)
    for_browsers = [*(_page(site, pages, login, path) for path in PAGES), *map(_static, STATIC), *login.routes()]
    return Litestar(
        [
            *_probes(site),
            # Prometheus and the API's clients may use any name for the address, since they bring a token.
            _metrics(site, login, [check_host] if site.is_loopback else []),
            *(Api(site.backend, access, site.closing).routes() if site.backend else ()),
            Router("/", route_handlers=for_browsers, guards=[check_host]),
        ],
        exception_handlers={HTTPException: _refusal, Exception: _failure},
        openapi_config=None,
        logging_config=None,
    )


def _probes(site: Site) -> list[HTTPRouteHandler]:
    @_reading("/healthz")
    async def alive() -> Response[bytes]:
        return text_reply(ROLES[site.role])

    @_reading("/readyz")
    async def ready() -> Response[bytes]:
        is_ready = site.role in ("leading", "standby")
        return text_reply(ROLES[site.role], HTTPStatus.OK if is_ready else HTTPStatus.SERVICE_UNAVAILABLE)

    return [alive, ready]


def _metrics(site: Site, login: PageLogin, guards: list[Callable[..., None]]) -> HTTPRouteHandler:
    # A thread of its own, so that no page holds up a scrape.
    one_at_a_time = CapacityLimiter(1)

    @_reading("/metrics", guards=guards)
    async def metrics(request: AnyRequest) -> Response[bytes]:
        if login.is_needed(request):
            await login.require(request)
        return reply(await to_thread.run_sync(site.metrics, limiter=one_at_a_time), PROMETHEUS_TEXT)

    return metrics


def _page(site: Site, pages: Pages, login: PageLogin, path: str) -> HTTPRouteHandler:
    @_reading(path)
    async def page(request: AnyRequest) -> Response[bytes]:
        if login.is_needed(request):
            try:
                await login.require(request)
            except HTTPException as error:
                target = f"{path}?{request.scope['query_string'].decode(errors='replace')}"
                is_new = error.status_code == HTTPStatus.UNAUTHORIZED and COOKIE not in request.cookies
                why = "your login has ended" if error.status_code == HTTPStatus.UNAUTHORIZED else error.detail
                return login.form(error.status_code, target, "" if is_new else why)
        asked = {key: request.query_params[key][:LONGEST_VALUE] for key in KEYS if request.query_params.get(key)}
        status, body = await to_thread.run_sync(pages.answer, path, asked, site.leader, site.role)
        return reply(body, "text/html", status)

    return page


def _static(path: str) -> HTTPRouteHandler:
    file, kind = STATIC[path]
    body = file.read_bytes()

    @_reading(path)
    async def static() -> Response[bytes]:
        return reply(body, kind)

    return static


def _refusal(request: AnyRequest, error: HTTPException) -> Response[bytes]:
    return _error_reply(request, error.detail, error.status_code, error.headers)


def _failure(request: AnyRequest, error: Exception) -> Response[bytes]:
    log.error("internal error in the HTTP server", path=request.scope["path"][:200], exc_info=error)
    return _error_reply(request, "internal error; the scheduler's log says more", HTTPStatus.INTERNAL_SERVER_ERROR)


def _error_reply(request: AnyRequest, why: str, status: int, headers: dict[str, str] | None = None) -> Response[bytes]:
    return (problem_reply if request.scope["path"].startswith("/api/") else text_reply)(why, status, headers)
