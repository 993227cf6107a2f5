"""Redis cannot fence the store. So whatever a deposed scheduler or a lost worker still does there must be harmless."""

import errno
import os
from itertools import count

import pytest

from driver import CPU, Driver, only
from learning import Project, table
from support import eventually
from tacl.core.domain import Energy
from tacl.core.events import Checkpointed, LegEnded, WorkerLeft
from tacl.core.instructions import Discard, Publish, Replan
from tacl.store.files import UNFINISHED
from tacl_daemon.releases import Releases, cleanup

WRITES = ("put", "point", "remove")


class Freezing:
    """A store's files for a process that stands still before one of its writes, while `meanwhile` happens."""

    def __init__(self, files, writes, meanwhile):
        self._files, self.left, self._meanwhile = files, writes, meanwhile

    @property
    def __class__(self):
        return type(self._files)

    def __getattr__(self, name):
        if name in WRITES:
            self.left -= 1
            if self.left == -1:
                self._meanwhile()
        return getattr(self._files, name)


def at_every_write(store_url, tmp_path, deposed_work, meanwhile):
    """Yield a project for each moment at which the old leader may freeze. Its update "u" has been trained."""
    for writes in count():
        own = Project(tmp_path / str(writes), None, "settle = 0\nkeep = 1", store=f"{store_url}/{writes}")
        own.write("a.csv", table("a"))
        own.train(own.pin(update="u").update)
        deposed = Releases(own.config)
        store = deposed._store.model("m")
        store.files = Freezing(store.files, writes, lambda own=own: meanwhile(own))
        deposed_work(deposed)
        if store.files.left >= 0:
            assert writes
            return
        yield own


def learn_the_rest(own, *names):
    for name in names:
        own.write(f"{name}.csv", table(name))
    assert own.run()[0].status == "published"
    own.releases.maintain("m", set())


def assert_sound(own, rows):
    """Each row is learnt once, and `current` leads to the live version."""
    live, files = own.store.live(), own.store.files
    assert sorted(own.live_rows()) == rows
    if "://" in own.config.store:
        with files.open("current") as pointer:
            assert pointer.read().decode() == live.folder
    else:
        assert os.path.samefile(files.url("current"), files.url(live.folder))


def publish_late(deposed):
    deposed.publish(Publish("u", "m", "attempt", ("u",), Energy(), {}, None))


def sweep_twice(deposed):
    for _ in range(2):
        deposed.maintain("m", set())


@pytest.mark.parametrize("clear", [lambda deposed: deposed.discard(Discard("u", "m")), sweep_twice])
def test_clearing_up_never_takes_the_files_of_a_version(store_url, tmp_path, monkeypatch, clear):
    monkeypatch.setattr(cleanup, "LEFTOVER_S", 0.0)
    answers = []
    for own in at_every_write(store_url, tmp_path, clear, lambda own: answers.append(own.publish("u").status)):
        assert own.live_rows() == {"published": ["a"], "stale": []}[answers[-1]]
    assert set(answers) == {"published", "stale"}


def test_a_late_publish_adds_nothing_and_leaves_current_on_the_live_version(store_url, tmp_path):
    def go_on(own):
        assert own.publish("u").version == 1
        own.releases.discard(Discard("u", "m"))
        learn_the_rest(own, "b")

    for own in at_every_write(store_url, tmp_path, publish_late, go_on):
        assert_sound(own, ["a", "b"])
        assert own.store.last().number == 2


def test_a_late_publish_of_a_discarded_update_is_whole_or_refused(store_url, tmp_path):
    for own in at_every_write(store_url, tmp_path, publish_late, lambda own: own.releases.discard(Discard("u", "m"))):
        assert own.live_rows() in ([], ["a"])
        learn_the_rest(own, "b")
        assert_sound(own, ["a", "b"])


def test_a_request_that_redis_has_again_enters_no_second_version(tmp_path):
    own = Project(tmp_path, None, "settle = 0")
    for update, requests in (("u", ("r1", "r2")), ("v", ("r2",)), ("w", ("r1", "r3"))):
        own.write(f"{update}.csv", table(update))
        own.train(own.pin(update=update).update)
        assert own.releases.publish(Publish(update, "m", "attempt", requests, Energy(), {}, None)).status == "published"
    assert [record.change.requests for record in own.store.records()] == [("r1", "r2"), ("r3",)]
    assert_sound(own, ["u", "v", "w"])


def test_what_a_lost_worker_saves_late_is_never_used_and_is_cleared_away(store_url, tmp_path, monkeypatch):
    own, machine = Project(tmp_path, None, "settle = 0", store=store_url), Driver(CPU, CPU)
    (late := tmp_path / "late").mkdir()
    (late / "rows").write_text("late")
    own.write("a.csv", table("a"))
    machine.request("u")
    own.pin(update="u")
    lost = machine.start("u")
    machine.feed(WorkerLeft(lost.workers[0], "s", lost=True))

    def wake_up():
        own.store.save_checkpoint("u", lost.attempt, 5, late)
        own.store.save_output("u", lost.attempt, late)
        assert machine.feed(Checkpointed(lost.attempt, 5)) == []
        # Its energy still counts, and nothing is decided on it.
        assert machine.feed(LegEnded(lost.attempt, "finished", 10, 1.0, Energy())) in ([], [Replan("u")])

    wake_up()
    leg = machine.start("u")
    assert leg.resume is None
    own.train("u", leg.attempt)
    [publish] = only(Publish, machine.run(leg))
    wake_up()
    assert own.releases.publish(publish).version == 1
    own.releases.discard(Discard("u", "m"))
    wake_up()
    monkeypatch.setattr(cleanup, "LEFTOVER_S", 0.0)
    sweep_twice(own.releases)
    assert_sound(own, ["a"])
    assert sorted(own.store.files.list("outputs/u")) == [leg.attempt, f"{leg.attempt}.json"]
    assert own.store.files.list("updates") == {}


def test_an_upload_that_is_tried_again_deletes_nothing_of_its_own(bucket, tmp_path, monkeypatch):
    """A deletion that timed out may land after the version has gone live."""
    own = Project(tmp_path, None, "settle = 0", store=bucket[1])
    own.write("a.csv", table("a"))
    own.train(own.pin(update="u").update)
    monkeypatch.setattr(own.store.files._system, "rm_file", pytest.fail)
    own.train("u")


def told(own, *schedulers):
    for each in schedulers:
        each.maintain("m", set())
    return (own.folder / "told").read_text().split() if (own.folder / "told").exists() else []


def settled(own):
    return own.store.read("announced.json", int) == own.store.last().state.live_since


def test_a_scheduler_that_leads_again_announces_nothing_that_is_past(tmp_path):
    own = Project(tmp_path, None, 'settle = 0\non_publish = "echo $TACL_VERSION >> told"')
    first, second = own.releases, Releases(own.config)
    for name, own.releases in zip("abcd", (first, second, second, first), strict=True):
        learn_the_rest(own, name)
        eventually(lambda: told(own, own.releases) and settled(own))
    assert told(own) == ["1", "2", "3", "4"]


def test_a_deposed_schedulers_late_announcement_is_followed_by_the_live_versions(tmp_path):
    command = "if mkdir first; then while [ ! -e woken ]; do sleep 0.02; done; fi; echo $TACL_VERSION >> told"
    own = Project(tmp_path, None, f'settle = 0\non_publish = "{command}"')
    learn_the_rest(own, "a")
    eventually((tmp_path / "first").exists)
    deposed, own.releases = own.releases, Releases(own.config)
    try:
        for name in "bc":
            learn_the_rest(own, name)
        eventually(lambda: told(own, own.releases) and settled(own))
        (tmp_path / "woken").touch()
        eventually(lambda: told(own) == ["1", "2", "3", "1", "3"])
    finally:
        deposed.close()


def test_a_disk_that_fills_at_any_write_leaves_nothing_half_done(tmp_path, monkeypatch):
    real, failed = os.fsync, set()
    for room in count():
        own, writes = Project(tmp_path / str(room), None, "settle = 0"), count()
        learn_the_rest(own, "a")
        own.write("b.csv", table("b"))

        def fsync(descriptor, writes=writes, room=room):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(descriptor)

        with monkeypatch.context() as full:
            full.setattr(os, "fsync", fsync)
            try:
                answer = own.run()[0]
            except OSError:
                answer = None  # The worker fails its leg; a trained model waits for room.
        assert own.live_rows() in (["a"], ["a", "b"]) and not list(own.folder.rglob(f"{UNFINISHED}*"))
        if answer and answer.status == "failed":
            failed.add(answer.reason)
        learn_the_rest(own, "c")
        assert_sound(own, ["a", "b", "c"])
        if next(writes) <= room:
            break
    assert failed and all("is full" in reason for reason in failed)


@pytest.mark.parametrize("name", ["..", "../../../out", "/out", "a/../../../../out", "..\\out", "\0", ".", "é" * 300])
def test_no_id_from_the_log_leads_out_of_the_store(tmp_path, name):
    own = Project(tmp_path / "deep/down", None, "settle = 0")
    own.write("a.csv", table("a"))
    (source := tmp_path / "source").mkdir()
    (source / "file").write_text("x")
    before = set(tmp_path.rglob("*"))
    own.train(own.pin(update=name).update, name)
    own.store.save_checkpoint(name, name, 1, source)
    own.store.save_log(name, name, source / "file")
    own.store.files.put(own.store.batch_key(name), [b""])
    assert own.publish(name, name).version == 1
    own.releases.discard(Discard(name, "m"))
    after, store = set(tmp_path.rglob("*")), own.folder / "models"
    assert before <= after and all(path.is_relative_to(store) for path in after - before)
    assert own.live_rows() == ["a"]
