"""Finds the primary by asking a majority of the Sentinels, since any one of them may have missed a failover."""

import time
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tacl.bus.address import Address

TIMEOUT_S = 0.5
# A Sentinel that did not answer is passed over for this long, while a majority does.
SKIPPED_S = 10.0


class Sentinels:
    """The object that redis-py's SentinelConnectionPool asks for the primary's address."""

    def __init__(self, address: Address) -> None:
        self._service = address.service
        options: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": TIMEOUT_S,
            "socket_connect_timeout": TIMEOUT_S,
            "retry": Retry(NoBackoff(), 0),
            "credential_provider": address.sentinel_login,
            **({"ssl": True, **address.tls} if address.tls else {}),
        }
        self._clients: dict[str, Any] = {
            f"{host}:{port}": redis.Redis(host, port, **options) for host, port in address.hosts
        }
        self._failed_s: dict[str, float] = {}

    def discover_master(self, _service: str = "") -> tuple[str, int]:
        """The primary of the latest failover that any of them knows. One that is being replaced does not count."""
        views = self._views()
        epoch = max(view["config-epoch"] for view in views)
        current = [view for view in views if view["config-epoch"] == epoch]
        # The Sentinel that leads a failover names the old primary until the very end.
        leaving = {(view["ip"], view["port"]) for view in current if "failover_in_progress" in view["flags"]}
        for view in current:
            if not view["is_sdown"] and (primary := (view["ip"], view["port"])) not in leaving:
                return primary
        raise redis.ConnectionError("a failover is under way" if leaving else "the Sentinels say the primary is down")

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def _views(self) -> list[dict[str, Any]]:
        views: list[dict[str, Any]] = []
        errors, now_s = list[str](), time.monotonic()
        for name in sorted(self._clients, key=lambda name: self._failed_s.get(name, 0.0)):
            if 2 * len(views) > len(self._clients) and now_s < self._failed_s.get(name, -SKIPPED_S) + SKIPPED_S:
                continue
            try:
                views.append(self._clients[name].sentinel_master(self._service))
                self._failed_s.pop(name, None)
            except redis.RedisError as error:
                self._failed_s[name] = now_s
                login = isinstance(error, redis.AuthenticationError)
                why = "it refused the login; see sentinel_password" if login else error
                errors.append(f"{name}: {why}")
        if not views:
            raise redis.ConnectionError(f'no Sentinel names a primary "{self._service}": ' + "; ".join(errors))
        return views
