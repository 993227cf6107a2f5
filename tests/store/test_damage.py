"""A store that loses or changes what it had, and services that answer an exclusive write in their own way."""

import os
import shutil
import subprocess
from unittest.mock import DEFAULT, Mock

import pytest
from typer.testing import CliRunner

from learning import Project, table
from project import TACL
from tacl.bus import Bus
from tacl.errors import TaclError
from tacl.serving import Follower
from tacl.store import Store, files
from tacl.store.files import StoreLost
from tacl.store.model import Damaged
from tacl.store.records import Moved, Pinning
from tacl_daemon.releases import Releases, integrity
from tacl_ops import cli


def learn(own, *names):
    for name in names:
        own.write(f"{name}.csv", table(name))
        answer = own.run()[0]
    return answer


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda store, folder: store.files.remove(folder), "its files are gone"),
        (lambda store, folder: store.files.put(f"{folder}/rows", [b"a"]), "'rows' has 1 bytes, and had 3"),
        (lambda store, folder: store.files.put(f"{folder}/rows", [b"a x"]), "'rows' has changed"),
        (lambda store, folder: store.files.remove(f"{folder}.json"), "its checksums are gone"),
    ],
)
def test_a_damaged_version_is_not_served_trained_on_or_gone_back_to(store_url, tmp_path, monkeypatch, harm, said):
    monkeypatch.setattr(integrity, "REMOTE_S", 0)
    own = Project(tmp_path, None, "settle = 0", store=store_url)
    learn(own, "a")
    with Follower(store_url, "m", lambda folder: (folder / "rows").read_text(), every_s=600) as follower:
        learn(own, "b")
        own.store.pin(Pinning("begun", 2, 2))
        harm(own.store, own.store.live().folder)
        for use in (
            follower.refresh,
            lambda: own.releases.maintain("m", set()),
            lambda: own.store.fetch_base("begun", tmp_path / "in"),
        ):
            with pytest.raises(Damaged, match=said):
                use()
        assert follower.get() == (1, "a")
    assert said in learn(own, "c").reason
    own.store.roll_back()
    with pytest.raises(TaclError, match=r"damaged|gone"):
        own.store.roll_back(2)
    assert (own.run()[0].version, own.live_rows()) == (3, ["a", "c"])


def test_a_new_model_that_lost_a_file_in_the_store_is_not_published(tmp_path):
    own = Project(tmp_path, None, "settle = 0")
    own.write("a.csv", table("a", "b"))
    own.train(own.pin(update="u").update)
    (tmp_path / "models/m/outputs/u/attempt/rows").write_text("a")
    assert "is not whole" in own.publish("u").reason and own.store.live() is None


def test_an_update_whose_clean_up_has_begun_starts_again(tmp_path):
    own = Project(tmp_path, None, "settle = 0")
    own.write("a.csv", table("a"))
    own.train(own.pin(update="u").update)
    own.store.files.remove(own.store.pinning("u").new.key)
    assert own.publish("u").status == "stale" and own.store.live() is None


@pytest.mark.parametrize("loss", ["unmounted", "an old backup", "another history"])
@pytest.mark.parametrize("restarted", [False, True])
def test_a_lost_history_stops_its_model_until_it_is_back_or_given_up(tmp_path, fake_redis_url, loss, restarted):
    own, store = Project(tmp_path, None, "settle = 0"), tmp_path / "models"
    own.releases = Releases(own.config, bus := Bus(fake_redis_url))
    learn(own, "a")
    shutil.copytree(store, tmp_path / "other", symlinks=True)
    learn(own, "b")
    if loss == "unmounted":
        shutil.rmtree(tmp_path / "other/m")
    elif loss == "another history":
        (other := Store(str(tmp_path / "other")).model("m")).commit(other.last(), Moved())

    def swap():
        store.rename(tmp_path / "away")
        (tmp_path / "other").rename(store)
        (tmp_path / "away").rename(tmp_path / "other")

    swap()
    before = sorted(store.rglob("*"))
    if restarted:
        own.releases = Releases(own.config, bus)
    for work in (own.pin, lambda: own.publish("u"), lambda: own.releases.maintain("m", set())):
        with pytest.raises(StoreLost, match="tacl resync m"):
            work()
    assert sorted(store.rglob("*")) == before
    swap()
    assert learn(own, "c").version == 3
    swap()
    words, env = ["resync", "-c", str(own.config.path)], {"TACL_REDIS": fake_redis_url}
    assert CliRunner().invoke(cli.build(), words, env=env).exit_code == 0
    assert (own.run()[0].version, own.live_rows()) == (1 if loss == "unmounted" else 2, ["a", "b", "c"])


def test_a_worker_writes_nothing_where_its_store_was_mounted(tmp_path):
    store = Store(str(tmp_path / "models")).model("m")
    store.pin(Pinning("u", 0, None))
    shutil.rmtree(tmp_path / "models/m")
    with pytest.raises(StoreLost):
        store.save_log("u", "attempt", __file__)
    assert not list((tmp_path / "models").iterdir())


def test_a_repeated_pin_finds_the_first(store_url):
    store = Store(store_url).model("m")
    assert store.pin(first := Pinning("u", 0, None)) == store.pin(Pinning("u", 5, 1)) == first


def test_a_write_that_meets_another_under_way_is_tried_again(bucket, monkeypatch):
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    answer = {"Error": {"Code": "ConditionalRequestConflict"}, "ResponseMetadata": {"HTTPStatusCode": 409}}
    own = files.Bucket(bucket[1])
    own.put("key", [b"first"], exclusive=True)
    conflict = translate_boto_error(ClientError(answer, "PutObject"))
    monkeypatch.setattr(own._system, "pipe_file", Mock(wraps=own._system.pipe_file, side_effect=[conflict, DEFAULT]))
    with pytest.raises(FileExistsError):
        own.put("key", [b"second"], exclusive=True)


def test_a_service_that_ignores_the_condition_gets_no_record(bucket, monkeypatch):
    store = Store(bucket[1]).model("m")
    write = store.files._system.pipe_file
    monkeypatch.setattr(store.files._system, "pipe_file", lambda url, data, mode: write(url, data))
    with pytest.raises(TaclError, match="heeds If-None-Match"):
        store.commit(None, Moved())
    assert store.last() is None


def test_a_private_version_is_not_damaged_to_a_user_who_may_not_read_it(tmp_path):
    own = Project(tmp_path, None, "settle = 0")
    learn(own, "a", "b")
    (tmp_path / "models/m/versions/1").chmod(0)
    capabilities = "-dac_override,-dac_read_search"
    as_user = [] if os.geteuid() else ["setpriv", "--bounding-set", capabilities, "--inh-caps", capabilities]
    done = subprocess.run([*as_user, *TACL, "rollback", "m"], cwd=tmp_path, capture_output=True, text=True)
    (tmp_path / "models/m/versions/1").chmod(0o700)
    assert own.store.live().version == 1, done.stderr
