"""What the scheduler tells its HTTP side, and the address that this listens on."""

import errno
import ipaddress
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

import structlog

from tacl.errors import TaclError
from tacl_daemon.web.leader_state import LeaderState

if TYPE_CHECKING:
    from tacl_daemon.web.backend import Backend

LOOPBACK, USUAL_PORT = "127.0.0.1", 9465
Role = Literal["starting", "leading", "standby", "cut off"]
ROLES: dict[Role, str] = {
    "starting": "starting: the planner is being loaded",
    "leading": "leading",
    "standby": "standby: another scheduler leads",
    "cut off": "not leading: Redis does not answer",
}

log = structlog.get_logger()


class Site:
    """The scheduler keeps `role` up to date, and sets `leader` while it leads.

    `metrics` gives the body of /metrics. `hosts` are the domain names that lead here. With no `backend`, there is no
    API and no token is valid.
    """

    def __init__(
        self, metrics: Callable[[], bytes] = bytes, hosts: tuple[str, ...] = (), backend: "Backend | None" = None
    ) -> None:
        self.role: Role = "starting"
        self.leader: LeaderState | None = None
        self.url: str | None = None
        self.metrics, self.is_loopback = metrics, True
        self.backend, self.closing = backend, threading.Event()
        if backend:
            backend.copy_of_leader = lambda: leader.copy() if (leader := self.leader) else None
        self.proxy_hosts = {name.lower() for name in hosts}
        self._hosts = set(self.proxy_hosts)
        self._stop: Callable[[], None] | None = None

    @property
    def is_private(self) -> bool:
        """Whether only this machine can reach the address. A name in `hosts` means that a proxy leads here."""
        return self.is_loopback and not self.proxy_hosts

    def open(self, listen: str | None, certificate: str | None = None, private_key: str | None = None) -> None:
        """With no address given, a second scheduler on the machine takes any free port. With "", nothing is served."""
        if listen == "":
            return
        # The framework takes a moment to import, which a scheduler without a page is spared.
        from tacl_daemon.web.app import application
        from tacl_daemon.web.server import serve

        host, _, port = (listen or f"{LOOPBACK}:{USUAL_PORT}").rpartition(":")
        try:
            listener = _listen(host, int(port))
        except OSError as error:
            if listen is not None or error.errno != errno.EADDRINUSE:
                raise TaclError(f"scheduler.listen: cannot serve on {host}:{port}: {error}") from None
            log.warning("the usual port is taken", port=USUAL_PORT)
            listener = _listen(host, 0)
        address = ipaddress.ip_address(listener.getsockname()[0])
        self.is_loopback = address.is_loopback
        self._hosts.add(host.lower())
        if address.is_unspecified:
            self._hosts.add(host := socket.gethostname().lower())
        self.url = f"{'https' if certificate else 'http'}://{host}:{listener.getsockname()[1]}/"
        self._stop = serve(application(self), listener, certificate, private_key)

    def close(self) -> None:
        self.closing.set()
        if self._stop:
            self._stop()

    def answers_to(self, host: str) -> bool:
        """Whether a request with this Host header is served. The check stops DNS rebinding.

        In that attack, a stranger's web page points its own domain name at this address, and reads it through a
        visitor's browser. That cannot be done with an IP address, or with a name that has no domain.
        """
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return "." not in name or name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _listen(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
