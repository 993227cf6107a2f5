"""The HTTP server, and who may ask it what."""

import errno
import ipaddress
import socket
import socketserver
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, Literal
from urllib.parse import urlsplit

import structlog
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from tacl.errors import TaclError
from tacl_daemon.web.pages import Pages, Reply
from tacl_daemon.web.scene import Scene

LOOPBACK, USUAL_PORT = "127.0.0.1", 9465
MOST_CONNECTIONS, PATIENCE_S = 64, 10.0
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
Role = Literal["starting", "leading", "standby", "cut off"]
ROLES: dict[Role, str] = {
    "starting": "starting: the planner is being loaded",
    "leading": "leading",
    "standby": "standby: another scheduler leads",
    "cut off": "not leading: Redis does not answer",
}

log = structlog.get_logger()


class Site:
    """Its owner keeps `role` true, and sets `scene` while it leads."""

    def __init__(self, registry: CollectorRegistry | None = None, hosts: tuple[str, ...] = ()) -> None:
        self.role: Role = "starting"
        self.scene: Scene | None = None
        self.url: str | None = None
        self._pages = Pages()
        self._registry = registry or CollectorRegistry()
        self._hosts = {name.lower() for name in hosts}
        self._server: _Server | None = None

    def open(self, listen: str | None) -> None:
        """With no address given, a second scheduler on the machine takes any free port. With "", nothing is served."""
        if listen == "":
            return
        host, _, port = (listen or f"{LOOPBACK}:{USUAL_PORT}").rpartition(":")
        try:
            self._server = _Server(host.strip("[]"), int(port), self)
        except OSError as error:
            if listen is not None or error.errno != errno.EADDRINUSE:
                raise TaclError(f"scheduler.listen: cannot serve on {host}:{port}: {error}") from None
            log.warning("the usual port is taken", port=USUAL_PORT)
            self._server = _Server(host, 0, self)
        self._hosts.add(host.lower())
        if self._server.ip.is_unspecified:
            self._hosts.add(host := socket.gethostname().lower())
        self.url = f"http://{host}:{self._server.server_address[1]}/"
        threading.Thread(target=self._server.serve_forever, args=(0.2,), name="http", daemon=True).start()

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def answer(self, target: str, host: str, accept: str) -> Reply:
        path, _, query = target.partition("?")
        if path in ("/healthz", "/readyz"):
            well = path == "/healthz" or self.role in ("leading", "standby")
            return _text(ROLES[self.role], HTTPStatus.OK if well else HTTPStatus.SERVICE_UNAVAILABLE)
        # Prometheus reaches an open address by whatever name its network gives it.
        scraped = path == "/metrics" and self._server is not None and not self._server.ip.is_loopback
        if not scraped and not self._is_ours(host):
            why = 'this scheduler does not answer to that name; add it to "hosts" under [scheduler]'
            return _text(why, HTTPStatus.MISDIRECTED_REQUEST)
        if path == "/metrics":
            encode, kind = choose_encoder(accept)
            return Reply(encode(self._registry), kind=kind)
        return self._pages.answer(path, query, self.scene, ROLES[self.role])

    def _is_ours(self, host: str) -> bool:
        """A stranger's web page can point a name of its own at this address, and so read it through a browser here.

        It cannot do that with an IP address, or with a name that has no domain.
        """
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return "." not in name or name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _text(text: str, status: int) -> Reply:
    return Reply(f"{text}\n".encode(), status)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = MOST_CONNECTIONS

    def __init__(self, host: str, port: int, site: Site) -> None:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self.address_family, self.ip, self.site = found[0], ipaddress.ip_address(found[4][0]), site
        self._room = threading.Semaphore(MOST_CONNECTIONS)
        super().__init__((str(self.ip), port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._room.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # Else the client went away.
            log.exception("internal error in the HTTP server")


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    server_version, sys_version, timeout = "tacl", "", PATIENCE_S

    def do_GET(self) -> None:
        try:
            reply = self.server.site.answer(self.path, self.headers.get("Host", ""), self.headers.get("Accept", ""))
        except Exception:
            log.exception("internal error in the HTTP server", path=self.path[:200])
            reply = _text("internal error; the scheduler's log says more", HTTPStatus.INTERNAL_SERVER_ERROR)
        self.send_response(reply.status)
        for name, value in (HEADERS | {"Content-Type": reply.kind, "Content-Length": str(len(reply.body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: Any) -> None:
        """A page asks every few seconds, which is not news."""
