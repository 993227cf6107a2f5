"""Every stored format has a sample that tacl wrote. This release opens each whole, and refuses a newer one."""

import gzip
import json
import random
import re
import shutil
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from learning import Project
from tacl.bus import Bus, messages
from tacl.bus.leader import Lease
from tacl.bus.log import Log
from tacl.bus.messages import Heartbeat, Message, NewerFormat, Quality
from tacl.core.domain import Leg, Outcome
from tacl.core.events import EpochDone, LegEnded, StartProposed
from tacl.core.instructions import Discard, Notice, Send
from tacl.errors import TaclError
from tacl.hook import randomness
from tacl.machine import State
from tacl.sources.pieces import Piece
from tacl.store import Store, candidates, records
from tacl.store.archive import Archive
from tacl.store.ledger import Ledger
from tacl.store.recording import Decision, Segment, differences, state_of, unpack
from tacl.views.history.records import Digest
from tacl_daemon.metrics import Metrics
from tacl_daemon.scheduler.logged_state import LoggedState
from tacl_daemon.watcher.offers import Offer
from tacl_ops.operate import replay
from tacl_ops.tuner import journal as searches

SAMPLES = Path(__file__).with_name("samples")
FILES = sorted(file for file in SAMPLES.rglob("*") if file.is_file())
# What each file holds, by its path in a format's folder.
MSGPACK = {
    "redis/entry": Message,
    "redis/decisions": list[Decision],
    "redis/snapshot": State,
    "redis/outcome": Outcome,
    "redis/offer": Offer,
    "redis/heartbeat": Heartbeat,
    "redis/quality": Quality,
}
PACKED = {"recording|store/_tacl/log/.*": Segment, "store/_tacl/history/.*": Digest}
JSON = {
    ".*/records/.*": records.Record,
    ".*/pin.json": records.Pinning,
    ".*/batches/.*json": records.Batch,
    ".*/output.json": str,
    ".*/(announced|expired).json": int,
    "search.json": searches.SearchJournal,
    ".*jsonl": list[str],
}
OTHERS = f"store/[mc]/outputs/.*|{randomness.FILE}"


@pytest.fixture(params=sorted(SAMPLES.iterdir()), ids=lambda folder: folder.name)
def samples(request):
    return request.param


def name_of(file):
    return "/".join(file.relative_to(SAMPLES).parts[1:])


def files_of(kinds):
    found = [(file, kind) for file in FILES for name, kind in kinds.items() if re.fullmatch(name, name_of(file))]
    return pytest.mark.parametrize(("file", "kind"), found, ids=[str(file.relative_to(SAMPLES)) for file, _ in found])


def assert_kept(written, again):
    """A later release may add fields, and may drop none."""
    if isinstance(written, dict):
        for key in written:
            assert_kept(written[key], again[key])
    elif isinstance(written, list):
        for each, other in zip(written, again, strict=True):
            assert_kept(each, other)
    else:
        assert written == again


def read_whole(data, kind):
    body = messages.decode(data, kind)
    assert_kept(msgspec.msgpack.decode(data)[1], msgspec.msgpack.decode(messages.encode(body))[1])
    return body


def newer(data):
    return data[:1] + bytes([messages.FORMAT + 1]) + data[2:]


def newer_json(data):
    return re.sub(rb'"format": ?\d+', b'"format":99', data, count=1)


def test_todays_formats_have_samples_and_each_sample_a_reader():
    assert (SAMPLES / str(messages.FORMAT)).is_dir() and max(records.FORMAT, randomness.FORMAT) <= messages.FORMAT
    patterns = [*MSGPACK, *PACKED, *JSON, OTHERS]
    matches = [[bool(re.fullmatch(pattern, name_of(file))) for pattern in patterns] for file in FILES]
    assert all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))


@files_of(MSGPACK)
def test_what_redis_keeps(file, kind):
    if kind is State and messages.format_of(file.read_bytes()) < messages.FORMAT:
        assert state_of(file.read_bytes()).updates  # test_upgrade.py checks the migration.
    else:
        read_whole(file.read_bytes(), kind)
    with pytest.raises(NewerFormat, match="upgrade tacl"):
        messages.decode(newer(file.read_bytes()), kind)


@files_of(PACKED)
def test_recordings_and_the_archive(file, kind):
    data = gzip.decompress(file.read_bytes())
    for part in read_whole(data, list[kind]):
        for line in part.lines if kind is Segment else ():
            # A start that an older release proposed names no worker. test_upgrade.py checks what becomes of it.
            if not (line.is_old and b"StartProposed" in line.message):
                read_whole(line.message, Message)
    with pytest.raises(NewerFormat, match="upgrade tacl"):
        unpack(gzip.compress(newer(data)), file.name, kind)


@files_of(JSON)
def test_what_the_store_keeps(file, kind):
    head, *pieces = file.read_bytes().splitlines()
    body = records.decode(head, kind, file.name)
    assert_kept(json.loads(head)["body"], json.loads(records.encode(body))["body"])
    for line in pieces:
        assert msgspec.json.encode(msgspec.json.decode(line, type=Piece)).startswith(line[:-1])
    with pytest.raises(NewerFormat, match="upgrade tacl"):
        records.decode(newer_json(head), kind, file.name)


def test_a_checkpoints_random_state(samples, tmp_path):
    randomness.load(samples)
    first = random.random()
    randomness.load(samples)
    assert random.random() == first
    (tmp_path / randomness.FILE).write_bytes(newer_json((samples / randomness.FILE).read_bytes()))
    with pytest.raises(TaclError, match="upgrade tacl"):
        randomness.load(tmp_path)


def test_a_real_run_replays_to_the_same_decisions():
    """A change to the machine that fails this changes what a log means, and needs a new format."""
    segments = replay.from_file(SAMPLES / str(messages.FORMAT) / "recording")
    assert [difference for segment in segments for difference in differences(segment)] == []
    events = [line.entry().event for segment in segments for line in segment.lines]
    todo = [each for segment in segments for decision in segment.decisions for each in decision.instructions]
    assert any(isinstance(event, EpochDone) for event in events)
    assert any(isinstance(event, StartProposed) and event.merge for event in events)
    assert any(isinstance(event, LegEnded) and event.result == "failed" for event in events)
    assert any(isinstance(each, Notice) and "made to fail" in each.detail for each in todo)
    # The killed worker's update went on from its checkpoint.
    assert any(isinstance(each, Send) and isinstance(each.order, Leg) and each.order.resume for each in todo)


def test_a_scheduler_starts_from_the_snapshot_and_leaves_a_newer_one_alone(samples, fake_redis_url):
    connection, snapshot = Bus(fake_redis_url).connection, (samples / "redis/snapshot").read_bytes()
    lease, log = Lease(connection, 60), Log(connection)
    assert lease.acquire()
    lease.compact("0-0", snapshot)
    state = LoggedState(log, lease, Metrics()).state
    assert state.profiles["m"]["cpu"][0].legs and state.updates
    lease.compact("0-0", newer(snapshot))
    with pytest.raises(NewerFormat, match="left as it is"):
        LoggedState(log, lease, Metrics())
    assert log.marks().snapshot == newer(snapshot)


@pytest.fixture
def own(samples, tmp_path):
    shutil.copytree(samples / "store", tmp_path / "models", symlinks=True)
    return Project(tmp_path)


def test_the_store_goes_on_where_it_was(own, samples):
    kinds = {type(each.change).__name__ for name in "mc" for each in Store(own.config.store).model(name).records()}
    first = {"Version", "Rejection", "Rollback", "Held", "Adopted", "Moved", "Decided", "Abandoned"}
    assert kinds == (first if samples.name == "1" else {kind.__name__ for kind in get_args(records.AnyChange)})
    assert (own.live_rows(), [hold.reason for hold in own.ledger().holds()]) == ([*"abc"], ["rewritten", "rejected"])
    assert len(list(Archive(own.config).segments())) == len(list(Archive(own.config).digests())) == 2
    assert own.publish("open").version == 5
    assert (own.folder / "models/m/current/rows").read_text() == "a b c e f"


def test_stored_candidates_can_still_be_decided_on(tmp_path):
    shutil.copytree(SAMPLES / "2/store/c", tmp_path / "c", symlinks=True)
    store = Store(str(tmp_path)).model("c")
    state = store.last().state
    assert (state.live, state.canary, state.rejected) == (1, 3, ("4", "r10"))
    candidates.promote(Store(str(tmp_path)), Ledger(store), "r10", by="admin")
    assert (tmp_path / "c/current/rows").read_text() == (tmp_path / "c/canary/rows").read_text() == "a b c d e"


def test_a_store_with_a_newer_record_is_left_as_it_is(own):
    def contents():
        return {file: file.read_bytes() for file in own.folder.rglob("*") if file.is_file()}

    last = max((own.folder / "models/m/records").iterdir())
    last.write_bytes(newer_json(last.read_bytes()))
    before = contents()
    assert "upgrade tacl" in own.pin(update="next").reason and "upgrade tacl" in own.publish("open").reason
    for work in (lambda: own.releases.discard(Discard("open", "m")), lambda: own.releases.maintain("m", set())):
        with pytest.raises(NewerFormat):
            work()
    assert contents() == before


def test_the_samples_name_no_folder_of_the_machine_that_wrote_them():
    for file in FILES:
        data = gzip.decompress(data) if (data := file.read_bytes()).startswith(b"\x1f\x8b") else data
        assert not re.search(rb"/(tmp|home|Users|var|work|usr|opt)/", data), file
