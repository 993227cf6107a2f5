"""What a leg keeps on disk and in its checkpoints."""

import json

import pytest

from tacl.store.model import CheckpointMissing
from tacl_workers.leg import data
from tacl_workers.leg.trainer import KEPT_PARAMS, LegFolder


def test_a_checkpoint_has_no_secret_and_the_next_leg_gets_it_all_the_same(tmp_path):
    first, second = LegFolder(tmp_path / "first"), LegFolder(tmp_path / "second")
    first.make()
    second.make()
    params = {"rate": 0.1, "hub": {"token": "hunter2"}, "urls": ["postgres://me:hunter2@db/x"]}
    first.write_inputs({}, params, None)
    (first.checkpoint / "weights").touch()
    checkpoint = first.take_checkpoint(1)
    assert "hunter2" not in (checkpoint / KEPT_PARAMS).read_text()
    second.write_inputs({}, params | {"rate": 0.5}, checkpoint)
    assert json.loads(second.params.read_text()) == params
    with pytest.raises(CheckpointMissing, match=r"params\.hub\.token"):
        second.write_inputs({}, params | {"hub": {}}, checkpoint)


def test_a_cached_file_is_used_until_the_machine_restarts(tmp_path, monkeypatch):
    def fetch(text):
        data.Cache(tmp_path / "cache").keep("key", tmp_path / text, lambda path: path.write_text(text))
        return (tmp_path / text).read_text()

    assert [fetch("first"), fetch("second")] == ["first", "first"]
    monkeypatch.setattr(data, "_boot_id", lambda: "another boot")
    assert fetch("third") == "third"
