"""Brings a registered model in MLflow up to date with a model's records in the store.

How far it has got is a tag in MLflow, so an emptied or restored registry is filled again. Any step may be repeated.
"""

import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from tacl.config.mlflow import CANARY_ALIAS, CANDIDATE_ALIAS, MlflowConfig
from tacl.store import ModelStore
from tacl.store.model import Damaged
from tacl.store.records import CandidateRejection, Promotion, Record, Version
from tacl_daemon.registry.entries import CANDIDATE_TAG, UPDATE_TAG, VERSION_TAG, decision_tags, entry_of

# On the registered model: the number and the id of the last record that it reflects.
RECORD_TAG = "tacl_record"
# One call handles no more records than this, so that a long history does not keep other models waiting.
MOST_RECORDS = 20


class Registry:
    def __init__(self, settings: MlflowConfig) -> None:
        self._settings = settings
        # Uploads through the server look for its address in this global setting.
        mlflow.set_tracking_uri(settings.tracking_uri())
        self._client: Any = mlflow.MlflowClient()

    def check(self) -> None:
        """Raise unless the registry answers and accepts our login."""
        self._client.search_registered_models(max_results=1)

    def sync(self, store: ModelStore, team: str | None) -> bool:
        """Return whether MLflow is now up to date. If not, call it again."""
        if (last := store.last()) is None or not last.state.last_version:
            return True
        registered = self._registered_model(name := self._settings.prefix + store.name)
        done = _records_done(registered.tags.get(RECORD_TAG, ""), store, last)
        records = list(islice(store.records(after=done), MOST_RECORDS))
        for record in records:
            self._apply(name, store, record, team)
        last = max([last, *records], key=lambda record: record.number)
        # Aliases move only at the end, or they would pass through old versions while a backlog is worked off.
        if is_complete := done + len(records) == last.number:
            self._move_aliases(registered, store, last, team)
        if records:
            self._client.set_registered_model_tag(name, RECORD_TAG, f"{records[-1].number} {records[-1].id}")
        return is_complete

    def _apply(self, name: str, store: ModelStore, record: Record, team: str | None) -> None:
        if isinstance(change := record.change, Version):
            self._register(name, store, change, team)
        elif isinstance(change, Promotion | CandidateRejection):
            number = self._register(name, store, store.version(change.version), team)
            for key, value in decision_tags(change).items():
                self._client.set_model_version_tag(name, number, key, value)

    def _move_aliases(self, registered: Any, store: ModelStore, last: Record, team: str | None) -> None:
        name, state = registered.name, last.state
        wanted = {self._settings.alias: state.live, CANDIDATE_ALIAS: max(state.waiting, default=None)}
        if state.has_canary_link:
            wanted[CANARY_ALIAS] = state.canary or state.live
        for alias, version in wanted.items():
            present = registered.aliases.get(alias)
            if version and (number := self._register(name, store, store.version(version, last), team)) != str(present):
                self._client.set_registered_model_alias(name, alias, number)
            # An alias of the same name on any other version is a person's own.
            elif not version and present and CANDIDATE_TAG in self._client.get_model_version(name, present).tags:
                self._client.delete_registered_model_alias(name, alias)

    def _registered_model(self, name: str) -> Any:
        try:
            return self._client.get_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        return self._client.create_registered_model(name)

    def _register(self, name: str, store: ModelStore, version: Version, team: str | None) -> str:
        """Return MLflow's number for the version, which is registered unless it is there."""
        for found in self._client.search_model_versions(
            f"name = '{name}' and tags.{VERSION_TAG} = '{version.version}'"
        ):
            # A store that was restored from a backup uses a number twice. A script of the user's may set no update.
            if found.tags.get(UPDATE_TAG, version.update) == version.update:
                return str(found.version)
        entry, run = entry_of(store, version, team), self._run(name, version)
        self._client.log_batch(
            run.run_id,
            [Metric(key, value, run.start_time, 0) for key, value in entry.metrics.items()],
            [Param(key, value) for key, value in entry.params.items()],
            [RunTag(key, value) for key, value in entry.tags.items()],
        )
        tags, source = dict(entry.tags), store.files.url(version.folder)
        if self._settings.upload:
            source = f"{run.artifact_uri}/model"
            if not self._upload(run.run_id, store, version):
                tags["tacl_files"] = "missing"
        self._client.set_terminated(run.run_id)
        return str(self._client.create_model_version(name, source, run.run_id, tags=tags).version)

    def _run(self, name: str, version: Version) -> Any:
        """The version's run, which a try that was cut short may have made."""
        experiment = self._client.get_experiment_by_name(self._settings.experiment)
        experiment_id = (
            experiment.experiment_id if experiment else self._client.create_experiment(self._settings.experiment)
        )
        key = f"{name}/{version.version}/{version.folder}"
        runs = self._client.search_runs([experiment_id], f"tags.tacl_key = '{key}'", max_results=1)
        run_name = f"{name} {version.version}"
        return (runs[0] if runs else self._client.create_run(experiment_id, None, {"tacl_key": key}, run_name)).info

    def _upload(self, run_id: str, store: ModelStore, version: Version) -> bool:
        """False if the files have expired or are damaged, which must not keep later versions out."""
        with tempfile.TemporaryDirectory() as scratch:
            try:
                folder = store.fetch_version(version, Path(scratch))
            except Damaged:
                return False
            if not folder.is_dir() or not any(folder.iterdir()):
                return False
            self._client.log_artifacts(run_id, str(folder), "model")
        return True


def _records_done(tag: str, store: ModelStore, last: Record) -> int:
    """0 unless the store has the record that the tag names."""
    number, _, record_id = tag.partition(" ")
    is_ours = number.isdecimal() and 0 < int(number) <= last.number and store.record(int(number)).id == record_id
    return int(number) if is_ours else 0
