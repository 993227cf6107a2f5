import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from learning import Project, table
from support import eventually
from tacl.bus.messages import NewerFormat
from tacl.core.domain import Checkpoint
from tacl.errors import TaclError
from tacl.serving import Follower
from tacl.store import Store
from tacl.store.history import Overtaken
from tacl.store.records import Moved, Version, safe


def add_version(store, folder, text):
    last = store.last()
    number = last.state.last_version + 1 if last else 1
    (out := folder / f"out{number}").mkdir()
    for name in ("one", "two"):
        (out / name).write_text(text)
    store.save_output(f"u{number}", "a", out)
    parent, key = last and last.state.live, store.output_key(f"u{number}", "a")
    store.commit(last, Version(version=number, folder=key, update=f"u{number}", parent=parent))
    store.update_links()


def test_only_the_first_writer_makes_a_record(store_url):
    one, other = Store(store_url).model("m"), Store(store_url).model("m")
    first = one.commit(None, Moved())
    with pytest.raises(Overtaken):
        other.commit(None, Moved())
    assert list(other.records()) == [first]


def test_racing_writers_lose_nothing(tmp_path):
    def write(name):
        store = Store(str(tmp_path)).model("m")
        while True:
            try:
                return store.commit(store.last(), Moved(mended=(str(name),)))
            except Overtaken:
                continue

    with ThreadPoolExecutor(6) as pool:
        made = sorted(pool.map(write, range(40)), key=lambda record: record.number)
    assert list(Store(str(tmp_path)).model("m").records()) == made


def test_finding_a_version_reads_few_of_many_records(tmp_path, monkeypatch):
    store, last = Store(str(tmp_path)).model("m"), None
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for number in range(1, 501):
        last = store.commit(last, Version(version=number, folder="x", update="u", parent=number - 1))
    fresh = Store(str(tmp_path)).model("m")
    monkeypatch.setattr(fresh, "files", files := Mock(wraps=fresh.files))
    assert (fresh.live().version, fresh.version(123).version) == (500, 123)
    assert files.exists.call_count + files.has_file.call_count + files.open.call_count < 45


def test_checkpoints_logs_and_plain_bytes_come_back(store_url, tmp_path):
    whole, update = Store(store_url), "../Nightly run/é"
    store = whole.model("m")
    (tmp_path / "saved/deep").mkdir(parents=True)
    for epoch in (8, 9, 10, 11):
        (tmp_path / "saved/deep/state [0]").write_text(str(epoch))
        store.save_checkpoint(update, "A", epoch, tmp_path / "saved")
    fetched = store.fetch_checkpoint(update, Checkpoint("A", 9), tmp_path / "in")
    assert (fetched / "deep/state [0]").read_text() == "9"
    with pytest.raises(TaclError, match="its checkpoint is gone"):
        store.fetch_checkpoint(update, Checkpoint("A", 8), tmp_path / "gone")
    for text in (b"one", b"one\ntwo \xff"):
        (tmp_path / "log").write_bytes(text)
        store.save_log(update, "a", tmp_path / "log")
    assert [log.text for log in store.logs(update)] == [log.text for log in store.logs()] == ["one\ntwo \ufffd"]
    for key in ("log/2", "log/1", "log/10"):
        whole.put(key, key.encode())
    whole.delete("log/1")
    assert (whole.list("log"), whole.get("log/2"), whole.list("none")) == (["log/10", "log/2"], b"log/2", [])


def test_a_file_may_be_empty_and_removing_one_leaves_those_whose_names_start_alike(store_url):
    files, keys = Store(store_url).model("m").files, ("a/1", "a/10", "a/1.json", "a/2/x", "a/2/y/z", "a/2-/x", "a/20/x")
    for key in keys:
        files.put(key, [b""])
    for key in ("a/1", "a/2", "a/none", "none/none"):
        files.remove(key)
    assert list(filter(files.has_file, keys)) == ["a/10", "a/1.json", "a/2-/x", "a/20/x"]
    with files.open("a/10") as file:
        assert file.read() == b""
    with pytest.raises(FileNotFoundError), files.open("a/1"):
        pass


def test_finding_that_a_bucket_has_no_new_record_takes_two_requests(bucket, monkeypatch):
    store = Store(bucket[1]).model("m")
    record = store.commit(None, Version(version=1, folder="x", update="u", parent=None))
    assert store.last() == record
    monkeypatch.setattr(store.files._system, "_call_s3", call := Mock(wraps=store.files._system._call_s3))
    assert store.last() == record
    assert [each.args[0] for each in call.call_args_list] == ["get_object", "head_object"]


@given(st.lists(st.text(max_size=300), min_size=2, max_size=2, unique=True))
def test_any_id_is_a_file_name_of_its_own(names):
    one, other = map(safe, names)
    assert one.lower() != other.lower()
    assert one.isascii() and 0 < len(one) < 100 and not set(one) & set("/\\.\0 ")


def test_a_name_cannot_leave_the_store(tmp_path):
    store = Store(str(tmp_path / "store"))
    for attempt in (lambda: store.model(".."), lambda: store.model("_tacl"), lambda: store.put("a/../../x", b"")):
        with pytest.raises(TaclError, match="cannot be a name"):
            attempt()
    assert list(tmp_path.iterdir()) == []


def test_a_newer_format_is_refused_untouched(tmp_path):
    (record := tmp_path / "m/records/0000000001.json").parent.mkdir(parents=True)
    record.write_text('{"format": 99, "body": "unheard of"}')
    with pytest.raises(NewerFormat, match="upgrade tacl"):
        Store(str(tmp_path)).model("m").roll_back()
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [record]


def test_a_server_sees_one_whole_version_at_every_moment(tmp_path):
    store, done, seen = Store(str(tmp_path / "store")).model("m"), threading.Event(), set()
    add_version(store, tmp_path, "0")

    def serve():
        while not done.is_set():
            folder = (tmp_path / "store/m/current").resolve()
            seen.add(((folder / "one").read_text(), (folder / "two").read_text()))

    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(serve)
        for number in range(1, 8):
            add_version(store, tmp_path, str(number))
        eventually(lambda: ("7", "7") in seen or server.done())
        done.set()
        server.result()
    assert all(one == two for one, two in seen)


def test_a_follower_loads_each_version_and_keeps_the_last_good_one(store_url, tmp_path):
    store = Store(store_url).model("m")
    with Follower(store_url, "m", lambda folder: int((folder / "one").read_text()), every_s=0.02) as follower:
        with pytest.raises(TaclError, match="has no version yet"):
            follower.get()
        add_version(store, tmp_path, "10")
        assert follower.get(wait_s=90) == (1, 10)
        add_version(store, tmp_path, "not a number")
        with pytest.raises(ValueError):
            follower.refresh()
        assert follower.get() == (1, 10)
        add_version(store, tmp_path, "30")
        eventually(lambda: follower.get() == (3, 30))
        store.roll_back(1)
        eventually(lambda: follower.get() == (1, 10))


def test_data_and_store_on_s3(bucket, tmp_path, fake_redis_url):
    system, url = bucket
    system.pipe(f"{url}/first/rows", b"start")
    settings = f'keep = 2\nstart_from = "{url}/first"'
    own = Project(tmp_path, fake_redis_url, settings, data=f"{url}/data/**/*", store=f"{url}/data/models")
    system.pipe(f"{url}/data/day=1/a.csv", table("a", "b").rstrip().encode())
    system.pipe(f"{url}/data/cat.png", b"pixels")
    assert own.learn() == ["a", "b"]
    assert own.given["cat.png"] == b"pixels"
    system.pipe(f"{url}/data/day=1/a.csv", table("a", "b", "c").encode())
    system.pipe(f"{url}/data/b.csv", table("d").encode())
    system.mv(f"{url}/data/cat.png", f"{url}/data/moved.png")
    (request,) = own.look()
    update = own.pin(request, update="for-urls").update
    own.configure(settings + '\ndata_as = "urls"')
    data = own.fetch(update, tmp_path / "in")["data"].paths
    assert data == [f"{url}/data/b.csv", str(tmp_path / "in/data/day=1/a.csv")]
    own.configure(settings)
    own.run(request)
    own.releases.maintain("m", set())
    assert own.live_rows() == ["start", "a", "b", "d", "c"]
    assert system.cat(f"{url}/data/models/m/current").decode() == own.store.live().folder
    own.store.roll_back()
    own.restart()
    assert (own.look(), own.view().held.rows) == ([], 2)
    for row in "ef":
        system.pipe(f"{url}/data/{row}.csv", table(row).encode())
        assert own.learn() == [row]
    own.releases.maintain("m", set())
    # Version 1 outlasts `keep`, since an update from scratch starts from it.
    kept = [number for number in range(1, 6) if own.store.files.exists(own.store.version(number).folder)]
    assert kept == [1, 4, 5]
    own.close()


def test_a_missing_bucket_is_named_and_watched_for(bucket, tmp_path, fake_redis_url):
    system, url = bucket
    own = Project(tmp_path, fake_redis_url, data=f"{url}-later/data")
    assert own.look() == []
    assert "later" in own.view().alerts[0]
    system.mkdir(f"{url}-later")
    system.pipe(f"{url}-later/data/a.csv", table("a").encode())
    assert (own.learn(), own.view().alerts) == (["a"], ())
    own.close()
