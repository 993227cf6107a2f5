"""Whether a Redis can be trusted with the log."""

import redis
import structlog

from tacl.bus.connection import Connection
from tacl.errors import TaclError, Unreachable

OLDEST_VERSION = (6, 2)


def require(connection: Connection) -> None:
    """Raise if Redis could lose writes, and warn if that cannot be checked. Every daemon calls this at its start."""
    if not check(connection):
        structlog.get_logger().warning(
            "Redis hides its settings", redis=connection.address, needs="appendonly yes, maxmemory-policy noeviction"
        )


def warn(connection: Connection) -> None:
    """Log an error if a restart or a failover has made Redis unsafe. A running daemon goes on all the same."""
    try:
        check(connection)
    except Unreachable:
        raise
    except TaclError as error:
        structlog.get_logger().error("Redis is no longer safe", error=str(error))


def check(connection: Connection) -> bool:
    """Refuse a Redis that can lose acknowledged writes. False if it hides its settings, as managed ones may."""
    with connection.talking() as client:
        client.ping()
        try:
            info = client.info()
        except redis.ResponseError:
            connection.reset()
            return False
    if "sentinel" in (info.get("redis_mode"), info.get("server_mode")):
        raise TaclError(f"{connection.address} is a Sentinel; write redis+sentinel://host1,host2,host3/name")
    if info.get("role") == "slave" and connection.has_sentinels:
        connection.reset()
        raise Unreachable(f"cannot use Redis at {connection.address}: a failover is under way")
    if info.get("role") == "slave":
        raise TaclError(f"Redis at {connection.address} is a read-only replica; name its primary, or its Sentinels")
    if (version := info.get("redis_version")) and tuple(map(int, str(version).split(".")[:2])) < OLDEST_VERSION:
        raise TaclError(f"Redis at {connection.address} is version {version}; upgrade it to 7 or later")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        raise TaclError(
            f"Redis at {connection.address} may evict tacl's log (maxmemory-policy is {policy}); "
            'set "maxmemory-policy noeviction"'
        )
    # Managed services such as ElastiCache have replicas in place of an append-only file.
    if info.get("aof_enabled") == 0 and not info.get("connected_slaves") and not connection.replicates_by_itself:
        raise TaclError(
            f'Redis at {connection.address} would lose requests in a crash; set "appendonly yes" '
            "(on a running server: redis-cli config set appendonly yes, then config rewrite), or give it a replica"
        )
    return "aof_enabled" in info and "maxmemory_policy" in info
