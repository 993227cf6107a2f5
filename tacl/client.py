"""For pipelines and servers: ask for an update, wait for it, look at the pool, report a model's quality."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tacl.actions import requests
from tacl.actions.context import ONE_WAIT_S, Context
from tacl.actions.session import DirectSession, connect
from tacl.bus import Bus
from tacl.core.domain import Outcome
from tacl.errors import Refused, Unreachable

if TYPE_CHECKING:
    from tacl.views.status import Status


class Client:
    """Give it a tacl.toml, a scheduler's `url`, or just a Redis URL. By default: TACL_URL, TACL_CONFIG, ./tacl.toml.

    With a `url` it goes through the HTTP API. The token is `token`, else TACL_TOKEN, else in the file TACL_TOKEN_FILE.
    """

    def __init__(
        self,
        config: str | Path | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        redis: str | None = None,
        namespace: str = "tacl",
    ) -> None:
        self._session = DirectSession(Context(None, Bus(redis, namespace))) if redis else connect(config, url, token)
        if isinstance(self._session, DirectSession):
            _ = self._session.context.bus  # So that a wrong Redis URL raises here, and not at the first call.

    def submit(
        self,
        model: str,
        *,
        key: str | None = None,
        within: str | float | None = None,
        params: dict[str, Any] | None = None,
        from_scratch: bool = False,
    ) -> str:
        """Ask for the model to learn all its unlearnt data, and return the request's id once Redis has it.

        A repeat with the same `key`, up to a week after the request ended, is the same request, and must have the
        same `params`. If that request failed, was rejected or was cancelled, the repeat asks again.

        With `from_scratch`, the trainer starts from nothing, and gets again all that the model has learnt.
        """
        params = requests.plain_params(params)
        return self._session.call(
            requests.submit, model=model, key=key, within=within, params=params, from_scratch=from_scratch
        ).request

    def wait(self, request: str, timeout_s: float | None = None) -> Outcome:
        """Return how the request ended, or raise TimeoutError, or Lost. It waits through an outage."""
        give_up_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while True:
            wait_s = min(max(give_up_s - time.monotonic(), 0), ONE_WAIT_S)
            try:
                if outcome := self._session.call(requests.wait, request=request, wait_s=wait_s).outcome:
                    return outcome
            except Unreachable as error:
                if isinstance(error, Refused) or time.monotonic() >= give_up_s:
                    raise
                time.sleep(requests.LONGEST_POLL_S)
                continue
            if time.monotonic() >= give_up_s:
                raise TimeoutError(f"request {request} has not ended after {timeout_s} s")

    def cancel(self, *requests: str) -> None:
        """Cancel requests by id. One that is being published already is not stopped; `wait` says how each ended."""
        from tacl.actions import control

        self._session.call(control.cancel, names=requests, confirm=False)

    def pause(self, model: str) -> None:
        """Start no leg of the model until `resume`. Its requests gather, and their bounds run on."""
        from tacl.actions import control

        self._session.call(control.pause, models=[model], confirm=False)

    def resume(self, model: str) -> None:
        from tacl.actions import control

        self._session.call(control.resume, models=[model], confirm=False)

    def drain(self, *workers: str, undo: bool = False) -> None:
        """Let these workers end their legs, and give them no other, also after a restart."""
        from tacl.actions import control

        self._session.call(control.drain, workers=workers, undo=undo, confirm=False)

    def has_scheduler(self) -> bool:
        return self._session.call(requests.scheduler).is_running

    def status(self) -> "Status":
        from tacl.actions.status import status

        return self._session.call(status, require_redis=True)

    def report(self, model: str, metrics: dict[str, float], *, version: int | None = None) -> None:
        """Tell the model's quality trigger what a server has seen of a version."""
        metrics, version = requests.plain_metrics(metrics), None if version is None else int(version)
        self._session.call(requests.report_quality, model=model, metrics=metrics, version=version)

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
