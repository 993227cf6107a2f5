"""Checks that a namespace belongs to this project. Two in one would train, and cancel, each other's requests."""

import os
from contextlib import closing, nullcontext, suppress

from msgspec import Struct

from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.bus.messages import NewerFormat, Undecodable
from tacl.config import Config
from tacl.errors import TaclError


class _Leader(Struct):
    """The field of the scheduler's status that identifies its store."""

    store: str | None = None


def require_own_pool(config: Config, bus: Bus | None = None) -> None:
    """Refuse to join a scheduler that has another store."""
    with nullcontext(bus) if bus else closing(Bus.of(config)) as bus, suppress(Undecodable, NewerFormat):
        view = Log(bus.connection).has_leader() and bus.views(["scheduler"], _Leader).get("scheduler")
        if view and view.store and os.path.realpath(view.store) != os.path.realpath(config.store):
            raise TaclError(
                f'a scheduler with the store {view.store} leads in the namespace "{config.namespace}" of this Redis, '
                f'and {config.path} has the store {config.store}; give each project its own "namespace", '
                'or each part of one pool the same "store"'
            )
