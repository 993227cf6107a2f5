"""Calling an action, either in this process or through a scheduler's HTTP API."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, overload

from tacl.actions.context import Caller, Context, Waits
from tacl.actions.operations import steps_of
from tacl.config import load
from tacl.errors import TaclError

T = TypeVar("T")


class ActionSession:
    @overload
    def call(self, action: Callable[..., Waits[T]], /, **arguments: Any) -> T: ...

    @overload
    def call(self, action: Callable[..., T], /, **arguments: Any) -> T: ...

    def call(self, action: Callable[..., Any], /, **arguments: Any) -> Any:
        """Return the action's result. Leave out the arguments that come from the context."""
        return self._call(action, arguments)

    def _call(self, action: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        """Close the connections that are open."""


class DirectSession(ActionSession):
    """Works on Redis and the store themselves."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def _call(self, action: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        steps = steps_of(action, self.context, arguments)
        try:
            while True:
                time.sleep(next(steps))
        except StopIteration as end:
            return end.value

    def close(self) -> None:
        self.context.close()


def connect(
    config: str | Path | None = None, url: str | None = None, token: str | None = None, *, by: str | None = None
) -> ActionSession:
    """Use the first there is of `url`, `config`, TACL_URL, TACL_CONFIG and ./tacl.toml.

    `by` names who acts, in place of this machine's user.
    """
    if url := url or (None if config else os.environ.get("TACL_URL")):
        from tacl.actions.remote import RemoteSession

        if by:
            raise TaclError("through the API the token's name is recorded as who acted, so leave out --by")
        return RemoteSession(url, token)
    return DirectSession(Context(load(config), caller=Caller(by) if by else None))
