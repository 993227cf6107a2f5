"""Keeps deployed models up to date. Importing this needs only the standard library: trainers do it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tacl.hook import epochs, pace, share

if TYPE_CHECKING:
    from tacl.client import Client as Client
    from tacl.serving import Follower as Follower

__all__ = ["epochs", "pace", "share"]

_LAZY = {"Client": "tacl.client", "Follower": "tacl.serving"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tacl' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
