"""One namespace on one Redis, with errors that name its address and never its password."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import redis
from redis.exceptions import ClusterError, MovedError, NoPermissionError, OutOfMemoryError
from redis.sentinel import SentinelConnectionPool

from tacl.bus.address import Address, parse
from tacl.bus.sentinels import Sentinels
from tacl.errors import Refused, Unreachable

TIMEOUT_S = 5.0
# The socket's time-out is not extended for a blocking read, so those must be shorter.
LONGEST_BLOCK_S = 2.0
# How long a write waits for replicas, how often they are counted, and when a silent one no longer counts.
REPLICATION_S, COUNT_S, SILENT_S = 2.0, 1.0, 3


class Connection:
    """Safe to share between threads. It never retries, since a write that timed out may have landed."""

    def __init__(self, url: str, namespace: str, folder: Path = Path()) -> None:
        where = parse(url, folder.absolute())
        self.address, self._replicas = where.shown, where.replicas
        self._sentinels = Sentinels(where) if where.service else None
        self._client: Any = redis.Redis.from_pool(_pool(where, self._sentinels))
        # One hash tag keeps all of a namespace's keys together.
        self._prefix = f"{{{namespace}}}:"
        self._answering, self._count_s, self._is_volatile = 0, -math.inf, False
        self.has_answered, self.replicates_by_itself = False, where.replicas == 0

    @property
    def has_sentinels(self) -> bool:
        return self._sentinels is not None

    def key(self, *parts: str) -> str:
        return self._prefix + ":".join(parts)

    @contextmanager
    def talking(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.RedisError as error:
            if why := self._refusal(error):
                raise Refused(f"Redis at {self.address} {why}") from None
            if isinstance(error, redis.ConnectionError | redis.TimeoutError | redis.ReadOnlyError):
                self.reset()  # The name may point at a new primary by now.
            raise Unreachable(f"cannot use Redis at {self.address}: {error}") from None
        self.has_answered = True

    def run(
        self, script: str, keys: Sequence[str], args: Sequence[object], *, durable: bool = False, precious: bool = False
    ) -> Any:
        """Run a Lua script. Its full text is sent each time, so a restarted Redis needs no script cache."""
        with self.talking() as client:
            if not (wanted := durable and self._replicas_wanted()):
                if precious and self._replicas is None and (self._sentinels or self._is_volatile):
                    self.has_answered = True
                    raise Unreachable(
                        f"Redis at {self.address} has no replica, so a crash or a failover could lose the request; "
                        'bring one back, or add "replicas=0" to the URL to take that risk'
                    )
                return client.eval(script, len(keys), *keys, *args)
            # WAIT covers the writes of its own connection.
            both = client.pipeline(transaction=False).eval(script, len(keys), *keys, *args)
            reply, copies = both.wait(wanted, round(REPLICATION_S * 1000)).execute(raise_on_error=False)
            for each in (reply, copies):
                if isinstance(each, Exception):
                    raise each
            if copies < wanted:
                self.has_answered = True
                raise redis.ConnectionError(f"a write reached {copies} of the {wanted} replicas that it needs")
            return reply

    def reset(self) -> None:
        self._client.connection_pool.disconnect(inuse_connections=False)
        if self._count_s < math.inf:
            self._count_s = -math.inf

    def close(self) -> None:
        self._client.close()
        if self._sentinels:
            self._sentinels.close()

    def _replicas_wanted(self) -> int:
        """How many replicas must acknowledge a write: all that answer, since any of them may be the next primary."""
        if self._replicas != 0 and time.monotonic() >= self._count_s:
            try:
                info = self._client.info()
            except redis.ResponseError:
                self.reset()
                self._answering, self._count_s = int(self._sentinels is not None), math.inf
            else:
                replicas = [each for each in info.values() if isinstance(each, dict)]
                self._is_volatile = info.get("aof_enabled") == 0
                answering = sum(each.get("state") == "online" and each.get("lag", 0) < SILENT_S for each in replicas)
                # A replica that is missing may have been promoted.
                doubt, pool = answering < max(self._answering, 1), self._client.connection_pool
                if doubt and self._sentinels and self._sentinels.discover_master() != pool.master_address:
                    raise redis.ConnectionError("the Sentinels have chosen another primary")
                self._answering, self._count_s = answering, time.monotonic() + COUNT_S
        return max(self._answering, self._replicas or 0)

    def _refusal(self, error: redis.RedisError) -> str | None:
        said = str(error).partition(" script: ")[0]
        if isinstance(error, redis.AuthenticationError):
            return 'refused the login; check the user and password in "redis", or TACL_REDIS_PASSWORD'
        if isinstance(error, NoPermissionError) or "user executing the script" in said or "ACL failure" in said:
            return f"does not permit what tacl needs ({said}); docs/deployment.md has the ACL to give its user"
        if isinstance(error, OutOfMemoryError):
            return 'is out of memory, and takes no writes; raise its "maxmemory"'
        if isinstance(error, MovedError | ClusterError) and not isinstance(error, redis.exceptions.MasterDownError):
            return "is a node of a Redis Cluster, which tacl cannot use; give it one server, or Sentinels"
        if said.startswith("MISCONF"):
            return f"cannot write to its disk: {said}"
        if said.lower().startswith("unknown command 'wait'"):
            return 'has replicas but no WAIT command; add "?replicas=0" to its URL to go without'
        return None


def _pool(where: Address, sentinels: Sentinels | None) -> redis.ConnectionPool:
    options: dict[str, Any] = {
        "protocol": 2,
        "db": where.db,
        "credential_provider": where.login,
        "socket_timeout": TIMEOUT_S,
        "socket_connect_timeout": TIMEOUT_S,
        # One for each thread that talks.
        "max_connections": 2**31,
        **(where.tls or {}),
    }
    if where.socket:
        return redis.ConnectionPool(redis.UnixDomainSocketConnection, path=where.socket, **options)
    if sentinels:
        return SentinelConnectionPool(where.service, sentinels, ssl=bool(where.tls), **options)  # type: ignore[no-untyped-call]
    [(host, port)] = where.hosts
    return redis.ConnectionPool(redis.SSLConnection if where.tls else redis.Connection, host=host, port=port, **options)
