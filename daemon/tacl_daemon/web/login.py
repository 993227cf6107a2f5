"""The login to the status page: a form that takes a token, and sets a cookie that opens the page and nothing else."""

from functools import cache
from http import HTTPStatus
from urllib.parse import parse_qsl, quote

import jinja2
from litestar import Response, route
from litestar.exceptions import HTTPException
from litestar.handlers import HTTPRouteHandler

from tacl.actions.tokens import StoredToken
from tacl.views import charts
from tacl_daemon.web.access import LOGIN_S, Access, bearer_token, new_cookie
from tacl_daemon.web.pages import PAGES
from tacl_daemon.web.replies import AnyRequest, address_of, read_body, reply, text_reply
from tacl_daemon.web.site import Site

COOKIE, MOST_FORM_BYTES = "tacl_login", 20_000


class PageLogin:
    def __init__(self, site: Site, access: Access) -> None:
        self._site, self._access = site, access

    def is_needed(self, request: AnyRequest) -> bool:
        """Only a request from this machine needs no token. One that a proxy has passed on may be from anywhere."""
        is_forwarded = any(name in request.headers for name in ("forwarded", "x-forwarded-for"))
        return is_forwarded or not self._site.is_private

    async def require(self, request: AnyRequest) -> None:
        """Raise HTTPException unless the request has a token or a cookie that may see the whole pool."""
        if secret := bearer_token(request.headers.get("authorization", "")):
            stored = await self._access.check_token(secret, address_of(request), even_without_store=True)
        else:
            stored = await self._access.check_cookie(request.cookies.get(COOKIE, ""), address_of(request))
        _require_whole_pool(stored)

    def form(self, status: int, target: str, error: str = "") -> Response[bytes]:
        """`target` is the page to go on to."""
        page = _template().render(target=target, error=error)
        return reply(page.encode(errors="replace"), "text/html", status, {"WWW-Authenticate": "Bearer"})

    def routes(self) -> list[HTTPRouteHandler]:
        @route("/login", http_method="POST")
        async def log_in(request: AnyRequest) -> Response[bytes]:
            self._require_own_form(request)
            fields = dict(parse_qsl((await read_body(request, MOST_FORM_BYTES)).decode(errors="replace")))
            path, _, query = fields.get("target", "").partition("?")
            target = f"{path}?{quote(query, safe='=&%+')}".rstrip("?") if path in PAGES else "/"
            try:
                stored = await self._access.check_token(fields.get("token", "").strip(), address_of(request))
                _require_whole_pool(stored)
            except HTTPException as error:
                is_wrong = error.status_code == HTTPStatus.UNAUTHORIZED
                why = "that token is wrong, revoked or expired" if is_wrong else error.detail
                return self.form(error.status_code, target, why)
            return _redirect(request, target, new_cookie(stored), LOGIN_S)

        @route("/logout", http_method="POST")
        async def log_out(request: AnyRequest) -> Response[bytes]:
            self._require_own_form(request)
            return _redirect(request, "/", "", 0)

        return [log_in, log_out]

    def _require_own_form(self, request: AnyRequest) -> None:
        """Refuse a form that another site has made the browser send. Over plain HTTP a browser sends only Origin."""
        headers = request.headers
        if "sec-fetch-site" in headers:
            is_own = headers["sec-fetch-site"] in ("same-origin", "none")
        else:
            origin = headers.get("origin", f"//{headers.get('host')}").lower().partition("//")[2]
            is_own = origin == headers.get("host", "").lower() or origin in self._site.proxy_hosts
        if not is_own:
            raise HTTPException("this form was sent by another site", status_code=HTTPStatus.FORBIDDEN)


def _require_whole_pool(stored: StoredToken) -> None:
    if stored.token.team is not None:
        why = f'this shows all teams, and the token "{stored.token.name}" is for the team "{stored.token.team}"'
        raise HTTPException(why, status_code=HTTPStatus.FORBIDDEN)


def _redirect(request: AnyRequest, target: str, cookie: str, kept_s: int) -> Response[bytes]:
    """The location is relative, and the cookie has no path, so both also work under a proxy's path prefix."""
    schemes = request.scope["scheme"], request.headers.get("x-forwarded-proto"), request.headers.get("origin", "")[:5]
    secure = "; Secure" * ("https" in schemes)
    headers = {
        "Location": f".{target}",
        "Set-Cookie": f"{COOKIE}={cookie}; Max-Age={kept_s}; HttpOnly; SameSite=Lax{secure}",
    }
    return text_reply("", HTTPStatus.SEE_OTHER, headers)


@cache
def _template() -> jinja2.Template:
    return charts.environment(__package__, "templates").get_template("login.html")
