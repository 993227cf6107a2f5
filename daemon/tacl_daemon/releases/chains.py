"""What a model's `after` key means for pinning, publishing and the removal of old versions."""

from collections.abc import Mapping

from tacl.config.model import ModelConfig
from tacl.store import ModelStore, Store
from tacl.store.ledger import Ledger
from tacl.store.upstream import discredited, live_versions, versions_in_use, was_trained_with

# The batch of a request that a model without data makes only because its upstream has changed.
FOR_UPSTREAM = "upstream"


class NoUpstreamYet(Exception):
    """The update cannot be pinned until every model that it comes after has a live version."""


def versions_to_pin(store: Store, model: ModelConfig) -> dict[str, int]:
    versions = live_versions(store, model.upstreams.values())
    if None in versions.values():
        raise NoUpstreamYet
    return {name: version for name, version in versions.items() if version}


def has_changed(upstream: Mapping[str, int | None], store: ModelStore, ledger: Ledger) -> bool:
    """Whether the model has a head, and that head was trained with other upstream versions than these."""
    head = ledger.state.head
    return bool(upstream and head and not was_trained_with(store.version(head, ledger.last), upstream))


def used_discredited_version(store: Store, model: str, update: str) -> bool:
    """Whether an update used an upstream version that has since been rolled back or replaced for excluded data."""
    pinning = store.model(model).pinning(update)
    return bool(pinning and discredited(store, pinning.upstream))


def needed_downstream(store: Store, models: Mapping[str, ModelConfig], upstream: str) -> set[int]:
    """The versions of a model that must keep their files, because a model that comes after it uses them."""
    downstream = (name for name, model in models.items() if model.after and upstream in model.upstreams.values())
    return {version for name in downstream for version in versions_in_use(store.model(name), upstream)}
