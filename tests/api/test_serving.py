"""The API across snapshots, takeovers and a loss of Redis, and over HTTPS."""

from contextlib import ExitStack, closing

import pytest

from api.conftest import Served
from manual import run
from support import eventually
from tacl import Client
from tacl.actions import history
from tacl.actions.session import connect
from tacl.bus import Bus
from tacl.errors import Refused, TaclError
from tacl.views.history import reader
from tacl_daemon import scheduler
from tacl_daemon.scheduler import leadership
from tacl_daemon.web import Site
from tacl_daemon.web.backend import Backend


def test_a_leader_and_a_standby_tell_the_history_that_the_log_has(tmp_path, real_redis, monkeypatch):
    def agree():
        direct = connect(pool.path).call(history.history)
        told = [connect(url=site.url, token=pool.tokens["viewer"]).call(history.history) for site in sites]
        assert told == [direct] * len(sites)
        return len(direct)

    pool, sites = Served(tmp_path, real_redis.url), []
    monkeypatch.setattr(scheduler, "Site", lambda *args: sites.append(Site(*args)) or sites[-1])
    monkeypatch.setattr(leadership, "PERIODIC_S", 0.05)
    monkeypatch.setattr(reader, "MOST_BATCHES", 0)
    with pool.workers(), ExitStack() as first:
        first.enter_context(pool.scheduler())
        pool.train("ours")
        with pool.scheduler():
            eventually(lambda: sites[1:] and sites[1].role == "standby")
            through_standby = Client(url=sites[1].url, token=pool.tokens["maintainer"])
            for number in range(2, 5):
                through_standby.pause("theirs")  # A pause makes the leader archive the log.
                assert through_standby.wait(through_standby.submit("ours"), 90).version == number == agree()
            first.close()
            del sites[0]
            assert through_standby.wait(through_standby.submit("ours"), 90).version == 5 == agree()


def test_https_needs_a_certificate_that_the_client_trusts(served, tmp_path, monkeypatch):
    subject = "-subj", "/CN=tacl", "-addext", "subjectAltName=IP:127.0.0.1"
    key, certificate = str(tmp_path / "key"), str(tmp_path / "certificate")
    files = "-keyout", key, "-out", certificate
    run("openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", *subject, *files)
    with closing(Site(backend=Backend(lambda: served.config, Bus(served.url)))) as site:
        with pytest.raises(TaclError, match=r"scheduler\.certificate"):
            site.open("127.0.0.1:0", certificate)
        site.open("127.0.0.1:0", certificate, key)
        with pytest.raises(Refused, match="certificate verify failed"):
            Client(url=site.url, token=served.tokens["viewer"]).wait("any")
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        assert Client(url=site.url, token=served.tokens["viewer"]).has_scheduler()
