"""Runs Uvicorn on a thread of the scheduler's process."""

import asyncio
import socket
import threading
from collections.abc import Callable

import uvicorn
from litestar import Litestar
from uvicorn.protocols.http.h11_impl import H11Protocol

from tacl.errors import TaclError

MOST_CONNECTIONS, CONNECTION_S, STOP_S = 512, 10.0, 1


class _ExpiringConnection(H11Protocol):
    """A connection that closes after a while. Uvicorn would let clients that send nothing use up all connections."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # A response that is under way is finished first.
        self._expiry = self.loop.call_later(CONNECTION_S, self.shutdown)

    def connection_lost(self, exc: Exception | None) -> None:
        self._expiry.cancel()
        super().connection_lost(exc)


def serve(
    app: Litestar, listener: socket.socket, certificate: str | None, private_key: str | None
) -> Callable[[], None]:
    """Return a function that stops the server, and closes the socket."""
    config = uvicorn.Config(
        app,
        loop="asyncio",
        http=_ExpiringConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=MOST_CONNECTIONS,
        timeout_graceful_shutdown=STOP_S,
        ssl_certfile=certificate,
        ssl_keyfile=private_key,
    )
    try:
        config.load()
    except OSError as error:
        listener.close()
        raise TaclError(f"scheduler.certificate: cannot use {certificate} with its private key: {error}") from None
    server = uvicorn.Server(config)
    # Without this, a kept connection waits 40 ms for each response's body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()

    def stop() -> None:
        server.should_exit = True
        thread.join(2 * STOP_S)
        listener.close()

    return stop
