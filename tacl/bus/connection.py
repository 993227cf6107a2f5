"""One namespace on one Redis, with errors that name its address and never its password."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis

from tacl.errors import TaclError, Unreachable

TIMEOUT_S = 5.0
# The socket's time-out is not extended for a blocking read, so those must be shorter.
LONGEST_BLOCK_S = 2.0

# Lua that adds the messages from ARGV[3] on to the stream that `log` names, stamped with Redis's time as `at_s`.
APPEND = """
local now = redis.call('TIME')
local at_s = now[1] .. '.' .. string.rep('0', 6 - #tostring(now[2])) .. now[2]
for i = 3, #ARGV do redis.call('XADD', log, '*', 't', at_s, 'm', ARGV[i]) end
"""


class Connection:
    """Safe to share between threads. It never retries, since a write that timed out may have landed."""

    def __init__(self, url: str, namespace: str) -> None:
        try:
            parts = urlsplit(url)
            self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            self._client: Any = redis.Redis.from_url(
                url, protocol=2, socket_timeout=TIMEOUT_S, socket_connect_timeout=TIMEOUT_S
            )
        except ValueError:
            raise TaclError('"redis" is not a URL such as redis://host:6379, rediss://host or unix:///path') from None
        # One hash tag keeps all of a namespace's keys together.
        self._prefix = f"{{{namespace}}}:"

    def key(self, *parts: str) -> str:
        return self._prefix + ":".join(parts)

    @contextmanager
    def talking(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.AuthenticationError:
            raise TaclError(f'Redis at {self.address} refused the login; check the password in "redis"') from None
        except redis.RedisError as error:
            if isinstance(error, redis.ReadOnlyError):
                self.reset()  # The name may point at the new primary by now.
            raise Unreachable(f"cannot use Redis at {self.address}: {error}") from None

    def run(self, script: str, keys: Sequence[str], args: Sequence[object]) -> Any:
        """Scripts are short, so each is sent whole, and a restarted Redis has none to miss."""
        with self.talking() as client:
            return client.eval(script, len(keys), *keys, *args)

    def reset(self) -> None:
        self._client.connection_pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        self._client.close()
