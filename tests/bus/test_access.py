"""Passwords, ACLs and TLS, and the servers that are refused."""

import re
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from daemons import Pool, running
from redis_servers import PASSWORD
from support import eventually
from tacl import bus as buses
from tacl import config
from tacl.bus import Bus, safety
from tacl.bus.address import parse
from tacl.bus.log import Log
from tacl.bus.messages import message
from tacl.bus.sentinels import Sentinels
from tacl.client import Client
from tacl.core.events import Requested, Ticked
from tacl.errors import Refused, TaclError, Unreachable
from tacl_daemon import scheduler, watcher
from tacl_workers import agent

DOCUMENTED_ACL = re.search(r"^user tacl .*$", (Path(__file__).parents[2] / "docs/deployment.md").read_text(), re.M)[0]


@pytest.mark.parametrize(
    "url",
    [
        "redis://:se/cret@localhost",
        "redis://:secret#1@localhost",
        "redis://:secret?1@localhost",
        "redis://:1/secret@localhost",
        "redis://:secret@localhost:port",
        "redis://:secret@localhost/zero",
        "redis://user:secret",
        "redis://localhost?secret",
        "redis://localhost?pasword=secret",
        "redis://:secret@localhost?ssl_ca_certs=ca.pem",
        "redis://:secret@one,two",
        "redis+sentinel://:secret@localhost",
        "unix://:se/cret@/socket",
        "secret@localhost:6379",
    ],
)
def test_a_wrong_url_is_refused_without_its_password(url):
    with pytest.raises(TaclError, match='"redis"') as error:
        parse(url, Path())
    assert "cret" not in str(error.value)


@given(st.sampled_from(["redis", "unix", "rediss+sentinel"]), st.text("ab1:/?#@,=&%[]", max_size=12))
def test_whatever_a_password_holds_it_is_never_shown(scheme, rest):
    where = "/socket" if scheme == "unix" else "host/0"
    try:
        shown = parse(f"{scheme}://user:{rest}secret@{where}", Path()).shown
    except TaclError as error:
        shown = str(error)
    assert "secret" not in shown


def test_a_sentinel_url():
    where = parse("redis+sentinel://me:a%2Fb@one,[::1]:7/pool/2?sentinel_password=c+d&replicas=1", Path())
    assert (where.hosts, where.service, where.db, where.replicas) == ([("one", 26379), ("::1", 7)], "pool", 2, 1)
    assert (where.login.get_credentials(), where.sentinel_login.get_credentials()) == (("me", "a/b"), ("c+d",))


def test_a_password_comes_from_the_url_the_environment_or_a_file_beside_the_config(start, tmp_path, monkeypatch):
    server = start()
    bare = f"redis://127.0.0.1:{server.port}"
    assert Bus(server.url).now_s()
    with pytest.raises(Refused, match="refused the login"):
        Bus(bare).now_s()
    monkeypatch.setenv("TACL_REDIS_PASSWORD", PASSWORD)
    assert Bus(bare).now_s()
    (tmp_path / "tacl.toml").write_text(f'redis = "{bare}?password_file=password"')
    with pytest.raises(TaclError, match=f"cannot read the password_file {tmp_path}/password"):
        Client(tmp_path / "tacl.toml")
    server.admin.config_set("requirepass", "p@ss wörd")
    (tmp_path / "password").write_text("\ufeffp@ss wörd\r\n")
    assert not Client(tmp_path / "tacl.toml").has_scheduler()


def test_daemons_wait_out_a_changed_password_and_say_so(start, tmp_path):
    server = start()
    (tmp_path / "password").write_text(PASSWORD)
    pool = Pool(tmp_path, f"redis://127.0.0.1:{server.port}?password_file={tmp_path}/password")
    with capture_logs() as said, pool.scheduler(), pool.workers():
        assert pool.train("a").version == 1
        server.admin.config_set("requirepass", "new-secret")
        server.admin.client_kill_filter(_type="normal")
        eventually(lambda: len({line["event"] for line in said if "refused the login" in str(line)}) == 2)
        (tmp_path / "password").write_text("new-secret")
        assert pool.train("a").version == 2
    assert "secret" not in str(said)


def test_the_documented_acl_is_enough_for_everything_and_has_no_command_that_tacl_lacks(start, tmp_path):
    primary = start(DOCUMENTED_ACL)
    start(f"replicaof 127.0.0.1 {primary.port}")
    eventually(lambda: primary.info().get("slave0", {}).get("state") == "online")
    pool = Pool(tmp_path, f"redis://tacl:PASSWORD@127.0.0.1:{primary.port}")
    with pool.path.open("a") as file:
        file.write('[models.d]\ndata = "out"\ntrain_on = "all"\ntrigger.quality = {metric = "q", below = 0}')
    pool.config = config.load(pool.path)
    primary.admin.xadd("{tacl}:log", {"m": b"nonsense"})
    with capture_logs() as said, pool.scheduler(), pool.workers(), running(lambda stop: watcher.run(pool.config, stop)):
        pool.client = Client(pool.path)
        pool.client.report("d", {"q": -1})
        assert pool.train("a", key="k").status == pool.train("d").status == "published"
        assert pool.client.status().models["a"].live and not Bus(pool.url).knows("other")
        Bus(pool.url).forget("gone")
    assert not [line for line in said if "permit" in str(line)]
    assert [each for each in primary.admin.acl_log() if not each["object"].startswith("client")] == []
    sources = "".join(file.read_text() for file in Path(buses.__file__).parent.glob("*.py")).lower()
    granted = re.findall(r" \+(\w+)", DOCUMENTED_ACL)
    used = set(re.findall(r"redis\.call\('(\w+)'", sources))
    assert used <= set(granted) and all(name in used or f".{name}(" in sources for name in granted)
    with pytest.raises(Refused, match="does not permit"):
        Bus(pool.url, "other").append(message(Ticked()))


@pytest.mark.parametrize("command", ["eval", "xadd"])
def test_a_missing_permission_is_named(start, command):
    server = start(f"{DOCUMENTED_ACL} -{command}")
    with pytest.raises(Refused, match=r"does not permit .*docs/deployment.md"):
        Client(redis=f"redis://tacl:PASSWORD@127.0.0.1:{server.port}").submit("a")


def test_a_full_redis_says_so_and_work_goes_on_once_it_has_room(start, tmp_path):
    pool = Pool(tmp_path, (server := start()).url)
    with capture_logs() as said, pool.scheduler():
        request = pool.client.submit("a")
        server.admin.config_set("maxmemory", 1)
        with pytest.raises(Refused, match="maxmemory"):
            pool.client.submit("a")
        eventually(lambda: "maxmemory" in str(said))
        server.admin.config_set("maxmemory", 0)
        with pool.workers():
            assert pool.client.wait(request, 90).version == 1


def test_tls_checks_both_sides(start, tls):
    server = start(tls=tls)
    url, own = server.url.replace("redis:", "rediss:"), "ssl_certfile=cert.pem&ssl_keyfile=key.pem"
    assert safety.check(Bus(f"{url}?ssl_ca_certs=cert.pem&{own}", folder=tls).connection)
    for wrong, why in {
        f"{url}?{own}": "certificate verify failed",
        f"{url.replace('127.0.0.1', 'localhost')}?ssl_ca_certs=cert.pem&{own}": "Hostname mismatch",
        f"{url}?ssl_ca_certs=cert.pem": "cannot use Redis",
        server.url: "cannot use Redis",
    }.items():
        with pytest.raises(Unreachable, match=why):
            Bus(wrong, folder=tls).now_s()
    with pytest.raises(TaclError, match=r"none\.pem"):
        Bus(f"{url}?ssl_ca_certs=none.pem")


@pytest.mark.parametrize("daemon", [scheduler, watcher, agent])
def test_every_daemon_refuses_a_redis_that_can_lose_the_log(start, tmp_path, daemon):
    pool = Pool(tmp_path, (server := start()).url)
    for setting, value in (("appendonly", "no"), ("maxmemory-policy", "allkeys-lru")):
        server.admin.config_set(setting, value)
        with pytest.raises(TaclError, match=setting):
            daemon.run(pool.config, threading.Event())
    assert server.admin.keys() == []


def test_a_replica_or_a_sentinel_in_place_of_the_primary_is_named(start, monkeypatch):
    replica = start(f"replicaof 127.0.0.1 {start().port}")
    eventually(lambda: replica.info().get("master_link_status") == "up")
    with pytest.raises(TaclError, match="read-only replica"):
        safety.check(Bus(replica.url).connection)
    with monkeypatch.context() as patch, pytest.raises(Unreachable, match="failover is under way"):
        patch.setattr(Sentinels, "discover_master", lambda *_: ("127.0.0.1", replica.port))
        safety.check(Bus(replica.url.replace("redis:", "redis+sentinel:") + "/pool").connection)
    with pytest.raises(TaclError, match="is a Sentinel"):
        safety.check(Bus(f"redis://:watch-secret@127.0.0.1:{start(sentinel=True).port}").connection)


def test_hidden_settings_are_reported_and_work_goes_on(start):
    bus = Bus(start(f"{DOCUMENTED_ACL} -info").url.replace(f":{PASSWORD}", "tacl:PASSWORD"))
    with capture_logs() as said:
        safety.require(bus.connection)
    assert [line["event"] for line in said] == ["Redis hides its settings"]
    bus.append(message(Ticked()))
    assert len(Log(bus.connection).read("0-0", 0)) == 1


def test_a_managed_redis_with_a_replica_needs_no_append_only_file(start):
    primary = start("appendonly no")
    replica = start("appendonly no", f"replicaof 127.0.0.1 {primary.port}")
    eventually(lambda: primary.info().get("slave0", {}).get("state") == "online")
    bus = Bus(primary.url)
    assert safety.check(bus.connection)
    bus.append(message(Requested("kept", "m")))
    assert replica.admin.xlen("{tacl}:log") == 1
    replica.kill()
    eventually(lambda: not primary.info()["connected_slaves"])
    with pytest.raises(TaclError, match="has no replica"):
        Bus(primary.url).append(message(Requested("at risk", "m")))
    assert safety.check(Bus(f"{primary.url}?replicas=0").connection)
