"""For pipelines and servers: ask for an update, wait for it, look at the pool, report a model's quality."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tacl import config as configs
from tacl.bus import Bus, keys
from tacl.bus.log import Log
from tacl.bus.messages import Quality, message, new_id
from tacl.bus.own_pool import require_own_pool
from tacl.core.domain import Outcome
from tacl.core.events import Cancelled, Drained, Paused, Requested
from tacl.core.units import Seconds
from tacl.errors import Lost, Refused, TaclError, Unreachable

if TYPE_CHECKING:
    from tacl.views.status import Status

MAX_KEY_LENGTH = 200
MAX_METRICS = 100
LONGEST_POLL_S = 0.5
# How often a waiting client asks whether Redis still has its request, and how long a failover may take.
DOUBT_S, FAILOVER_S = 1.0, 45.0


class Client:
    """Give it a tacl.toml (by default the one in TACL_CONFIG, or else ./tacl.toml), or just a Redis URL."""

    def __init__(self, config: str | Path | None = None, *, redis: str | None = None, namespace: str = "tacl") -> None:
        self._config = None if redis else configs.load(config)
        self._bus = Bus.of(self._config) if self._config else Bus(redis or "", namespace)
        self._has_submitted = False

    def submit(
        self,
        model: str,
        *,
        key: str | None = None,
        within: str | float | None = None,
        params: dict[str, Any] | None = None,
    ) -> str:
        """Ask for the model to learn all its unlearnt data, and return the request's id once Redis has it.

        A repeat with the same `key`, up to a week after the request ended, is the same request, and must have the
        same `params`. If that request failed, was rejected or was cancelled, the repeat asks again.
        """
        self._check(model)
        if key is not None and not (0 < len(key) <= MAX_KEY_LENGTH and key.isprintable()):
            raise TaclError(f"a key must be 1 to {MAX_KEY_LENGTH} printable characters, not {key[:250]!r}")
        try:
            within_s = None if within is None else float(Seconds(within))
        except ValueError as error:
            raise TaclError(f"within: {error}") from None
        try:
            # A trainer gets them as JSON, so they must be that.
            plain = msgspec.json.decode(msgspec.json.encode(params or {}), type=dict[str, Any])
            msgspec.msgpack.encode(plain)
        except (TypeError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
            raise TaclError(f"params must be a JSON object: {error}") from None
        try:
            request = Requested(new_id(), model, cause="submit", within_s=within_s, params=plain)
        except ValueError as error:
            raise TaclError(str(error)) from None
        give_up_s = time.monotonic() + FAILOVER_S
        while True:
            try:
                if self._config and not self._has_submitted:
                    require_own_pool(self._config, self._bus)
                self._has_submitted = True
                if key is not None:
                    return keys.submit(self._bus, key, request)
                self._bus.append(message(request))
                return request.id
            except Unreachable as error:
                # The last try may have landed. Another under the same id is the same request.
                if isinstance(error, Refused) or not self._bus.connection.has_answered or time.monotonic() > give_up_s:
                    raise
            time.sleep(LONGEST_POLL_S)

    def wait(self, request: str, timeout_s: float | None = None) -> Outcome:
        """Return how the request ended, or raise TimeoutError, or Lost. It waits through an outage of Redis."""
        give_up_s, pause_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s), 0.01
        doubt_s = min(time.monotonic() + DOUBT_S, give_up_s)
        while True:
            try:
                if outcome := self._bus.outcomes([request]).get(request):
                    return outcome
                if time.monotonic() >= doubt_s:
                    doubt_s = time.monotonic() + DOUBT_S
                    if not self._bus.knows(request):
                        raise Lost(
                            f"Redis has no request {request}: it has lost data, or the request ended over a week ago "
                            'or was never made; "tacl history" shows what was published, so submit again if need be'
                        )
            except Unreachable as error:
                if isinstance(error, Refused) or time.monotonic() >= give_up_s:
                    raise
            if (left_s := give_up_s - time.monotonic()) <= 0:
                raise TimeoutError(f"request {request} has not ended after {timeout_s} s")
            time.sleep(min(pause_s, left_s))
            pause_s = min(1.2 * pause_s, LONGEST_POLL_S)

    def cancel(self, *requests: str) -> None:
        """A request that is being published already ends so all the same; `wait` tells. Its data stays unlearnt."""
        self._bus.append(*(message(Cancelled(request)) for request in requests))

    def pause(self, model: str) -> None:
        """It starts no leg until `resume`. Its requests gather, and their bounds run on."""
        self._check(model)
        self._bus.append(message(Paused(model)))

    def resume(self, model: str) -> None:
        self._check(model)
        self._bus.append(message(Paused(model, paused=False)))

    def drain(self, *workers: str, undo: bool = False) -> None:
        """They end their legs and are given no other, also after a restart."""
        self._bus.append(*(message(Drained(worker, drained=not undo)) for worker in workers))

    def has_scheduler(self) -> bool:
        return Log(self._bus.connection).has_leader()

    def status(self) -> "Status":
        from tacl.views import status

        return status.gather(self._bus, self._config)

    def report(self, model: str, metrics: dict[str, float], *, version: int | None = None) -> None:
        """Tell the model's quality trigger what a server has seen of a version."""
        self._check(model)
        try:
            numbers = {str(name): float(value) for name, value in metrics.items()}
        except (TypeError, ValueError) as error:
            raise TaclError(f"metrics must be numbers: {error}") from None
        if not 0 < len(numbers) <= MAX_METRICS or not all(map(math.isfinite, numbers.values())):
            raise TaclError(f"a report takes 1 to {MAX_METRICS} finite numbers, not {str(numbers)[:200]}")
        self._bus.report_quality(model, Quality(numbers, None if version is None else int(version)))

    def close(self) -> None:
        self._bus.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, model: str) -> None:
        if self._config:
            self._config.model(model)
        elif not configs.NAME.fullmatch(model):
            raise TaclError(f"{model!r} cannot be a model's name; {configs.NAME_RULE}")
