"""Whether a Redis can be trusted with the log."""

import redis

from tacl.bus.connection import Connection
from tacl.errors import TaclError


def check(connection: Connection) -> bool:
    """Refuse a Redis that can lose acknowledged writes. False if it hides its settings, as managed ones may."""
    with connection.talking() as client:
        client.ping()
        try:
            info = client.info()
        except redis.ResponseError:
            connection.reset()
            return False
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        raise TaclError(
            f"Redis at {connection.address} may evict tacl's log (maxmemory-policy is {policy}); "
            'set "maxmemory-policy noeviction"'
        )
    if info.get("aof_enabled") == 0:
        raise TaclError(
            f'Redis at {connection.address} would lose requests in a crash; set "appendonly yes" '
            "(on a running server: redis-cli config set appendonly yes, then config rewrite)"
        )
    return "aof_enabled" in info and "maxmemory_policy" in info
