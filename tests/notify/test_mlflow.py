"""The real scheduler, and a real MLflow registry in SQLite."""

import sqlite3
from contextlib import closing

import psutil
import pytest

from daemons import Pool
from support import eventually
from tacl import config
from tacl.core.provenance import LegNote, Provenance, Recipe
from tacl.store import Store
from tacl.store.records import Candidate, CandidateRejection, Promotion, Version
from tacl_daemon import registry
from tacl_daemon.registry.entries import entry_of
from tacl_daemon.scheduler import live_versions
from targets import in_mlflow

RECIPE = Recipe(id="r", command="python train.py", params={"rate": 0.1, "a/../b": [1]}, commit="abc123")
PROVENANCE = Provenance(legs=(LegNote(recipe=RECIPE, workers=("w",), hardware="cpu"),))


def test_mlflow_catches_up_follows_the_live_version_and_registers_nothing_twice(tmp_path, real_redis, monkeypatch):
    pytest.importorskip("alembic")
    for module, name in [(registry, "POLL_S"), (registry, "LONGEST_PAUSE_S"), (registry, "RECHECK_S")]:
        monkeypatch.setattr(module, name, 0.2)
    monkeypatch.setattr(live_versions, "AGAIN_S", 0.0)
    pool, database = Pool(tmp_path, real_redis.url), tmp_path / "registry/mlflow.db"
    pool.write("a", '[mlflow]\nprefix = "shop-"')
    pool.config, store = config.load(pool.path), pool.store.model("a")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)

    def aliases():
        return dict(in_mlflow(database, "SELECT alias, version FROM registered_model_aliases WHERE name = 'shop-a'"))

    def commit(kind, number, **facts):
        store.save_model(tmp_path / "out", folder := f"outputs/u{number}/x")
        facts |= {"folder": folder, "checksums": store.checksums_key(folder), "update": f"u{number}"}
        store.commit(store.last(), kind(version=number, **facts))

    with pool.scheduler(), pool.workers():
        # MLflow cannot be reached, and updates go on.
        assert [pool.train("a").version, pool.train("a").version] == [1, 2]
        commit(Version, 3, parent=2, metrics={"ndcg@10": 0.5}, provenance=PROVENANCE, upstream={"embed": 4})
        store.files.remove(store.version(1).folder)
        eventually(lambda: "MLflow is behind for a" in str(pool.client.status().problems))
        pool.write("a", '[mlflow]\nprefix = "shop-"\nurl = "sqlite:///registry/mlflow.db"')
        eventually(lambda: aliases() == {"live": 3})
        eventually(lambda: not pool.client.status().problems)
        [client] = [each for each in psutil.Process().children() if "tacl_daemon.registry" in str(each.cmdline())]
        assert client.environ()["MLFLOW_DISABLE_TELEMETRY"] == "true"
        # As if a scheduler had died before it could note how far it had got.
        with closing(sqlite3.connect(database)) as connection, connection:
            connection.execute("DELETE FROM registered_model_tags")
        store.roll_back()
        eventually(lambda: aliases() == {"live": 2})
        commit(Candidate, 4, parent=2, canary=True)
        eventually(lambda: aliases() == {"live": 2, "candidate": 4, "canary": 4})
        store.commit(store.last(), Promotion(version=4, by="ci"))
        commit(Candidate, 5, parent=4)
        store.commit(store.last(), CandidateRejection(version=5, by="ci", undone=(5,)))
        eventually(lambda: store.last().id in str(in_mlflow(database, "SELECT value FROM registered_model_tags")))
        assert aliases() == {"live": 4, "canary": 4}

    assert not client.is_running()
    versions = in_mlflow(database, "SELECT version, source FROM model_versions ORDER BY version")
    assert [number for number, _ in versions] == [1, 2, 3, 4, 5]
    assert in_mlflow(database, "SELECT status FROM runs") == [("FINISHED",)] * 5
    assert (tmp_path / versions[2][1] / "model").read_text() == "weights"
    assert (1,) in in_mlflow(database, "SELECT version FROM model_version_tags WHERE key = 'tacl_files'")
    tags = dict(in_mlflow(database, "SELECT key, value FROM model_version_tags WHERE version = 3"))
    lineage = {"tacl_parent": "2", "tacl_upstream_embed": "4", "mlflow.source.git.commit": "abc123"}
    assert lineage.items() <= tags.items()
    decisions = "SELECT version, key FROM model_version_tags WHERE value = 'ci' ORDER BY version"
    assert in_mlflow(database, decisions) == [(4, "tacl_promoted_by"), (5, "tacl_rejected_by")]
    own = "JOIN model_versions ON run_id = run_uuid WHERE version = 3"
    assert in_mlflow(database, f"SELECT key, value FROM metrics {own}") == [("ndcg_10", 0.5)]
    assert dict(in_mlflow(database, f"SELECT key, value FROM params {own}")) == {"rate": "0.1", "a/_/b": "[1]"}


def test_names_that_mlflow_would_refuse_are_changed_and_stay_apart(tmp_path):
    names = ["p@5", "p_5", "", "/top/", "x" * 300, "x" * 301, "val/loss"]
    version = Version(version=1, folder="f", update="u", parent=None, metrics=dict.fromkeys(names, 1.0))
    entry = entry_of(Store(str(tmp_path)).model("a"), version, None)
    assert list(entry.metrics) == ["p_5", "p_5_1", "_", "_/top/_", "x" * 240, "x" * 240 + "_5", "val/loss"]
