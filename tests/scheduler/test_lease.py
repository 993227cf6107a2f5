import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from driver import CPU
from tacl.bus import Bus, safety
from tacl.bus.leader import Deposed, Lease
from tacl.bus.log import BEGINNING, Log
from tacl.bus.messages import FORMAT, NewerFormat, encode, message
from tacl.core.domain import WorkerInfo
from tacl.core.events import Requested, Ticked
from tacl.core.instructions import Send, StopLeg
from tacl.errors import TaclError, Unreachable
from tacl.store.recording import Line

WORKER = WorkerInfo("w", "s", CPU)
ORDER = Send("w", "s", StopLeg("a"))


def test_a_deposed_leader_changes_nothing(redis_url):
    bus = Bus(redis_url)
    log, old, new = Log(bus.connection), Lease(bus.connection, 60), Lease(bus.connection, 60)
    assert old.acquire() and not new.acquire()
    bus.append(message(Ticked()))
    [line] = log.read(BEGINNING, 0)
    redis.from_url(redis_url).delete("{tacl}:leader")
    assert new.acquire()
    for write in (
        lambda: old.commit(BEGINNING, line.position, sends=[ORDER]),
        lambda: old.append([message(Ticked())]),
        lambda: old.compact(line.position, b"state"),
        old.renew,
    ):
        with pytest.raises(Deposed):
            write()
    old.resign()
    assert log.marks() == (None, BEGINNING, BEGINNING) and log.read(BEGINNING, 0) == [line]
    assert bus.next_order([WORKER], 0) is None
    new.commit(BEGINNING, line.position, sends=[ORDER])
    assert log.marks().position == line.position and bus.next_order([WORKER]) == ("w", ORDER.order)
    with pytest.raises(Deposed):
        new.commit(BEGINNING, line.position, sends=[ORDER])


def test_what_a_later_release_wrote_is_refused_untouched(redis_url):
    client = redis.from_url(redis_url)
    client.hset("{tacl}:marks", "format", FORMAT + 1)
    with pytest.raises(NewerFormat, match="upgrade"):
        Lease(Bus(redis_url).connection, 60).acquire()
    assert client.keys() == [b"{tacl}:marks"]


@pytest.mark.parametrize(("setting", "value"), [("appendonly", "no"), ("maxmemory-policy", "volatile-lru")])
def test_a_redis_that_can_lose_the_log_is_refused_with_the_setting_to_change(real_redis, setting, value):
    connection = Bus(real_redis.url).connection
    assert safety.check(connection)
    redis.from_url(real_redis.url).config_set(setting, value)
    with pytest.raises(TaclError, match=setting):
        safety.check(connection)


def test_an_unreachable_redis_is_named_without_its_password(tmp_path):
    with pytest.raises(Unreachable) as error:
        Bus(f"unix://user:secret@{tmp_path}/none?password=secret").now_s()
    assert f"{tmp_path}/none" in str(error.value) and "secret" not in str(error.value)


@given(st.integers(0, 200), st.binary(max_size=8))
def test_a_damaged_entry_is_an_entry_or_is_set_aside(at, damage):
    whole = encode(message(Requested("id", "model", 5, params={"a": [1]})))
    entry = Line("1-0", 1.0, whole[:at] + damage + whole[at + len(damage) :]).entry()
    assert entry is None or entry.at_s == 1.0


def test_a_leader_whose_own_unread_entry_was_lost_starts_afresh(redis_url):
    """Else it would wait for ever for the effect of a proposal that it never reads."""
    bus, server = Bus(redis_url), redis.from_url(redis_url)
    lease = Lease(bus.connection, 60)
    assert lease.acquire()
    lease.append([message(Ticked())])
    marks = server.hgetall("{tacl}:marks")
    lease.append([message(Ticked())])
    lease.commit(BEGINNING, BEGINNING)
    # As on a replica that was promoted before it had the last write.
    server.xdel("{tacl}:log", server.xrevrange("{tacl}:log", count=1)[0][0])
    server.hset("{tacl}:marks", mapping=marks)
    with pytest.raises(Deposed):
        lease.commit(BEGINNING, BEGINNING)
