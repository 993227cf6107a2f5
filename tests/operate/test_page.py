"""The scheduler's HTTP address, and what its pages say."""

import socket
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from daemons import Pool, running
from operate.told import Told
from support import eventually
from tacl import config
from tacl.core.domain import Tariff
from tacl.core.events import TariffChanged
from tacl_daemon import scheduler
from tacl_daemon.web import Site, server
from tacl_ops.local.demo import fleet


def get(url, path, method="GET", **headers):
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9465", 200),
        ("[::1]:1", 200),
        ("10.0.0.7", 200),
        ("TACL.example.org", 200),
        ("rebound.example.org", 421),
        ("localhost.example.org:9465", 421),
        ("127.0.0.1.example.org", 421),
        ("[", 421),
    ],
)
def test_only_its_own_names_are_answered(host, status):
    with closing(Site(hosts=("tacl.example.org",))) as site:
        site.open("127.0.0.1:0")
        found = [get(site.url, path, Host=host)[0] for path in ("/page.css", "/", "/metrics", "/healthz")]
    # A name in "hosts" means that a proxy leads here, so the page asks for a token.
    assert found == ([200, 401, 401, 200] if status == 200 else [421, 421, 421, 200])


def test_it_only_reads_and_takes_any_query(site):
    (told := Told()).show(site)
    told.request("r")
    assert {get(site.url, "/", method)[0] for method in ("POST", "PUT", "DELETE")} == {405}
    assert {get(site.url, path)[0] for path in ("/../server.py", "/model?name=%ff", "/update", "/update?id=x")} == {404}
    assert {get(site.url, path)[0] for path in ("/?page=-1&span=x", "/workers?page=99&q=%00", "/update?id=r")} == {200}


def test_a_standby_is_healthy_and_says_that_it_does_not_lead(tmp_path, real_redis, monkeypatch):
    pool, sites = Pool(tmp_path, real_redis.url), []
    monkeypatch.setattr(scheduler, "Site", lambda *args: sites.append(Site(*args)) or sites[-1])
    pool.path.write_text(pool.path.read_text().replace('listen = ""', 'listen = "127.0.0.1:0"'))
    pool.config = config.load(pool.path)
    with ExitStack() as first:
        first.enter_context(pool.scheduler())
        assert get(eventually(lambda: pool.client.status().page_url), "/readyz") == (200, "leading\n")
        with pool.scheduler():
            url = eventually(lambda: sites[1:] and sites[1].role == "standby" and sites[1].url)
            assert get(url, "/readyz") == get(url, "/healthz") == (200, "standby: another scheduler leads\n")
            assert "does not lead" in get(url, "/")[1] and "tacl_leader 0" in get(url, "/metrics")[1]
            first.close()
            eventually(lambda: "Waiting for a worker" in get(url, "/")[1])
            real_redis.kill()
            eventually(lambda: get(url, "/readyz")[0] == 503)
            assert get(url, "/healthz")[0] == 200


def test_a_client_that_asks_nothing_is_sent_away(site, monkeypatch):
    monkeypatch.setattr(server, "CONNECTION_S", 0.1)
    with socket.create_connection(("127.0.0.1", urlsplit(site.url).port), timeout=60) as silent:
        silent.sendall(b"GET / HT")
        assert silent.recv(1) == b""


def test_cost_shows_from_the_first_priced_leg_although_carbon_has_a_table(site, tmp_path):
    (tmp_path / "tacl.toml").write_text('[report.carbon]\nprice = 400\nunit = "g/kWh"')
    (told := Told()).feed(TariffChanged(Tariff(prices=(3e4,), unit="EUR")))
    told.show(site, config.load(tmp_path / "tacl.toml"))
    assert "EUR" not in get(site.url, "/")[1]
    told.train("m")
    told.show(site)
    eventually(lambda: "1.00 EUR" in (said := get(site.url, "/")[1]) and "g CO₂e" in said, 30)


def test_a_scheduler_that_is_starting_raises_no_alarm(site):
    for site.role in ("starting", "leading"):
        said = get(site.url, "/")[1].partition("<main")[2]
        assert "tacl is starting" in said and "warning" not in said and "error" not in said


def test_the_fleet_demo_serves_every_page():
    said = []
    with running(lambda stop: fleet.run(stop, 8, said.append)):
        url = eventually(lambda: next((line.split()[1] for line in said if line.startswith("Open")), None), 200)
        overview = get(url, "/")[1]
        assert (
            "Simulated" in overview
            and all(f'class="{shape} c' in overview for shape in ("leg", "planned"))
            and "EUR" in overview
        )
        update = overview.partition('href="./update?')[2].partition('"')[0]
        for path in ("/workers", "/model?name=faces-east", f"/update?{update}"):
            status, said = get(url, path)
            assert status == 200 and "banner" not in said.partition("<main")[2]
            time.sleep(0.2)  # A minute on the demo's clock.
