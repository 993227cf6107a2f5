"""Hands a model's commands the versions of the models that it comes `after`."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from tacl.config.model import ModelConfig, variable_name
from tacl.store import Store


def fetch_upstream(store: Store, model: ModelConfig, versions: Mapping[str, int], into: Path) -> dict[str, str]:
    """Copy these versions, checking each, and return the TACL_INPUT_ variables that name their folders."""
    shutil.rmtree(into, ignore_errors=True)
    folders = {
        name: store.model(name).copy_version(number, into.absolute() / name) for name, number in versions.items()
    }
    # An update may have been pinned before `after` was edited.
    names = {variable_name(name): name for name in folders if name not in model.upstreams.values()} | model.upstreams
    return {f"TACL_INPUT_{variable}": str(folders[name]) for variable, name in names.items() if name in folders}


def fetch_upstream_of(store: Store, name: str, model: ModelConfig, version: int, into: Path) -> dict[str, str]:
    """The variables for scoring a stored version: it gets the upstream versions that it was trained with.

    Where it has none on record, or `keep` has removed the files, it gets the live version of that upstream.
    """
    own = store.model(name).version(version).upstream if model.after else {}
    versions = {}
    for upstream in model.upstreams.values():
        files = store.model(upstream)
        if upstream in own and files.files.exists(files.version(own[upstream]).folder):
            versions[upstream] = own[upstream]
        elif live := files.live():
            versions[upstream] = live.version
    return fetch_upstream(store, model, versions, into)
