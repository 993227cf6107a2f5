"""The watchers' lease. Each model has one watcher at a time, since watchers need not all have the same models."""

from collections.abc import Iterable
from pathlib import Path

from tacl.bus import Bus
from tacl.bus.messages import new_id
from tacl.bus.scripts import FLEETING, PREAMBLE

# ARGV: token, lease in ms, then the models. A model is free once its holder's own key has expired.
_HOLD = f"""{PREAMBLE}{FLEETING}
redis.call('SET', ns .. 'watcher:' .. ARGV[1], 1, 'PX', ARGV[2])
local held = {{}}
for i = 3, #ARGV do
  local holder = redis.call('HGET', ns .. 'watching', ARGV[i])
  if holder == ARGV[1] then
    held[#held + 1] = ARGV[i]
  elseif not holder or redis.call('EXISTS', ns .. 'watcher:' .. holder) == 0 then
    redis.call('HSET', ns .. 'watching', ARGV[i], ARGV[1])
    held[#held + 1] = ARGV[i]
  end
end
return held
"""

# ARGV: token, then the models.
_RELEASE = f"""{PREAMBLE}
for i = 2, #ARGV do
  if redis.call('HGET', ns .. 'watching', ARGV[i]) == ARGV[1] then redis.call('HDEL', ns .. 'watching', ARGV[i]) end
end
"""


class WatcherBus(Bus):
    """A watcher's bus. Its requests for a model are refused while another watcher holds the lease on that model."""

    def __init__(self, url: str, namespace: str = "tacl", folder: Path = Path()) -> None:
        super().__init__(url, namespace, folder)
        self._token = new_id()

    def hold(self, models: Iterable[str], lease_s: float) -> set[str]:
        """Renew the lease, take those of the models that are free, and return those that it now has."""
        held = self.connection.run(_HOLD, [self._key("log")], [self._token, round(lease_s * 1000), *models])
        return {name.decode() for name in held}

    def release(self, models: Iterable[str]) -> None:
        self.connection.run(_RELEASE, [self._key("log")], [self._token, *models])
