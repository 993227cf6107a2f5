"""The watcher as it really runs: on threads, with notifications and the real clock."""

import os
import sys
import threading

import pytest

from learning import table
from support import eventually
from tacl.bus import Bus
from tacl.config import load
from tacl.errors import Unreachable
from tacl.views.data import DataView
from tacl_daemon import watcher
from tacl_daemon.watcher import job_pool
from tacl_daemon.watcher.model import ModelWatch
from tacl_daemon.watcher.offers import Offer

MODEL = '[models.{0}]\ndata = "data/{0}"\ntrain_on = "new"\n'


@pytest.fixture
def start(tmp_path):
    stop, threads = threading.Event(), []

    def run(url, *models):
        for name in models:
            (tmp_path / "data" / name).mkdir(parents=True)
        (tmp_path / "tacl.toml").write_text(f'redis = "{url}"\n' + "".join(map(MODEL.format, models)))
        threads.append(threading.Thread(target=watcher.run, args=(load(tmp_path / "tacl.toml"), stop)))
        threads[-1].start()
        return Bus(url)

    yield run
    stop.set()
    for thread in threads:
        thread.join()


def view(bus, name):
    return bus.views([f"watcher:{name}"], DataView).get(f"watcher:{name}", DataView(name, 0))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who has a file open")
def test_a_stalled_copy_fires_nothing_until_it_is_whole(start, tmp_path, fake_redis_url):
    bus = start(fake_redis_url, "m")
    with open(tmp_path / "data/m/big.bin", "wb", buffering=0) as file:
        file.write(b"half")
        os.utime(file.name, (5, 5))
        (tmp_path / "data/m/next.csv.part").write_text(table("a"))
        eventually(lambda: view(bus, "m").unfinished == {"big.bin": "a program has it open for writing"})
        (tmp_path / "data/m/next.csv.part").rename(tmp_path / "data/m/next.csv")
        assert eventually(lambda: view(bus, "m").requested).files == 1
        file.write(b" and the rest")
    eventually(lambda: view(bus, "m").requested.bytes == len("a,1\nhalf and the rest"))


def test_it_outlives_redis_a_damaged_model_and_a_bad_edit(start, tmp_path, real_redis):
    (tmp_path / "models/broken/records").mkdir(parents=True)
    (tmp_path / "models/broken/records/0000000001.json").write_text("{")
    bus, config = start(real_redis.url, "m", "broken"), tmp_path / "tacl.toml"
    assert "damaged" in eventually(lambda: view(bus, "broken").alerts)[0]
    eventually(lambda: view(bus, "m").waits_for == "new data")
    good = config.read_text()
    config.write_text(good + "nonsense")
    real_redis.kill()
    (tmp_path / "data/m/a.csv").write_text(table("a"))
    eventually(lambda: list(tmp_path.glob("models/m/batches/*.jsonl")))
    real_redis.start()
    bus = Bus(real_redis.url)
    assert len(eventually(lambda: bus.offers("m", Offer))) == 1
    config.write_text(good + MODEL.format("added"))
    (tmp_path / "data/added/deep/er").mkdir(parents=True)
    (tmp_path / "data/added/deep/er/a.csv").write_text(table("a"))
    eventually(lambda: bus.offers("added", Offer))


def test_an_unreachable_redis_at_the_start_is_one_error(tmp_path):
    (tmp_path / "tacl.toml").write_text(f'redis = "unix://{tmp_path}/none"\n')
    with pytest.raises(Unreachable, match="none"):
        watcher.run(load(tmp_path / "tacl.toml"), threading.Event())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells when a file is closed")
def test_notifications_alone_find_other_users_files_and_new_folders(start, tmp_path, fake_redis_url, monkeypatch):
    monkeypatch.setattr("tacl.sources.files.changes.CHECK_S", 1e6)
    monkeypatch.setattr("tacl.sources.files.reader.BLIND_SETTLE_S", 1e6)
    monkeypatch.setattr("tacl.sources.files.reader.has_writer", lambda descriptor: None)
    (tmp_path / "elsewhere/deep").mkdir(parents=True)
    (tmp_path / "elsewhere/deep/a.bin").write_text("a")
    os.utime(tmp_path / "elsewhere/deep/a.bin", (5, 5))
    bus = start(fake_redis_url, "m")
    eventually(lambda: view(bus, "m").scanned_s)
    with open(tmp_path / "data/m/b.bin", "wb", buffering=0) as file:
        file.write(b"half")
        (tmp_path / "elsewhere").rename(tmp_path / "data/m/moved")
        assert eventually(lambda: view(bus, "m").requested).bytes == 1
    eventually(lambda: view(bus, "m").requested.files == 2)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts in /proc")
def test_threads_and_descriptors_do_not_grow_with_the_models(start, tmp_path, real_redis):
    def used():
        return threading.active_count() + len(os.listdir("/proc/self/fd"))

    before, names = used(), [f"m{number}" for number in range(150)]
    bus = start(real_redis.url, *names)
    eventually(lambda: all(view(bus, name).scanned_s for name in names))
    for name in names:
        (tmp_path / f"data/{name}/a.csv").write_text(table("a"))
    eventually(lambda: all(bus.offers(name, Offer) for name in names))
    assert used() < before + 40


def test_sources_that_hang_hold_up_no_other(start, tmp_path, fake_redis_url, monkeypatch):
    monkeypatch.setattr(job_pool, "STALL_S", 0.1)
    step, over = ModelWatch.step, threading.Event()
    monkeypatch.setattr(ModelWatch, "step", lambda self, *args: (self.name == "z" or over.wait()) and step(self, *args))
    bus = start(fake_redis_url, *"abcdef", "z")
    try:
        (tmp_path / "data/z/a.csv").write_text(table("a"))
        eventually(lambda: bus.offers("z", Offer))
    finally:
        over.set()
