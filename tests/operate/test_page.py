"""The scheduler's HTTP address, and its pages in a real browser."""

import shutil
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace

from daemons import Pool, running
from operate.told import Told
from support import eventually
from tacl import config
from tacl.core.domain import Hardware, WorkerInfo
from tacl.core.events import WorkerJoined
from tacl.views.scheduler import survey
from tacl_daemon import scheduler
from tacl_daemon.web import Site
from tacl_daemon.web.scene import Scene
from tacl_ops.local.demo import fleet
from tacl_workers import simulated

NASTY = "</title></svg><img src=x onerror=document.title=1>\"'&"


def get(url, path, method="GET", **headers):
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver, closing(driver.chromium.launch(executable_path=program)) as opened:
        yield opened


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, on anything that the page's policy blocks, and on any other site."""
    with closing(browser.new_page(viewport={"width": 1280, "height": 800})) as opened:
        wrong = []
        opened.on("pageerror", wrong.append)
        opened.on("console", lambda line: "Content Security Policy" in line.text and wrong.append(line.text))
        opened.on("request", lambda request: urlsplit(request.url).hostname != "127.0.0.1" and wrong.append(request))
        yield opened
    assert not wrong


@pytest.fixture
def site():
    with closing(Site(hosts=("tacl.example.org",))) as opened:
        opened.open("127.0.0.1:0")
        yield opened


def show(site, told):
    view = survey(told.state, told.now_s, {}, {})
    site.scene = Scene(told.state, told.chronicle, threading.Lock(), lambda: told.now_s, view=view)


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
def test_only_its_own_names_are_answered(site, host, status):
    assert [get(site.url, path, Host=host)[0] for path in ("/", "/metrics", "/healthz")] == [status, status, 200]


def test_it_only_reads_and_takes_any_query(site):
    show(site, told := Told())
    told.request("r")
    assert {get(site.url, "/", method)[0] for method in ("POST", "PUT", "DELETE")} == {501}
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
            eventually(lambda: "There is no worker" in get(url, "/")[1])
            real_redis.kill()
            eventually(lambda: get(url, "/readyz")[0] == 503)
            assert get(url, "/healthz")[0] == 200


def test_the_pages_follow_a_real_scheduler_and_users_text_stays_text(tmp_path, real_redis, page, monkeypatch):
    pool = Pool(tmp_path, real_redis.url)
    pool.path.write_text(pool.path.read_text().replace('listen = ""', 'listen = "127.0.0.1:0"'))
    pool.config, alike = config.load(pool.path), simulated.alike
    monkeypatch.setattr(simulated, "alike", lambda number: alike(number, Hardware(NASTY, "cpu", 1.0)))
    with pool.scheduler(), pool.workers():
        pool.train("a")
        store = pool.store.model("a")
        store.commit(store.last(), replace(store.live(), version=2, metrics={NASTY: 0.25}))
        first_url = pool.client.status().page_url
    with pool.scheduler(), pool.workers():
        page.goto(eventually(lambda: (url := pool.client.status().page_url) != first_url and url))
        page.get_by_text("1 of 1", exact=True).wait_for()
        pool.train("a", key=NASTY, params={"error": NASTY})
        page.get_by_text("1 of 3 models needs attention").wait_for()
        page.get_by_role("searchbox").fill("failing")
        eventually(lambda: page.locator(".models tbody tr").count() == 1)
        for link, part in ((".models td a", "figcaption"), ("a.id", "pre"), ("nav a[href*=workers]", "tbody td")):
            assert page.locator("main img").count() == 0
            page.locator(link).first.click()
            assert NASTY in page.locator(part).first.inner_text()
        assert page.locator("main img").count() == 0 and page.title() == "Workers · tacl"
    page.get_by_text("The scheduler does not answer").wait_for()


@pytest.mark.parametrize("workers", [1000, 5000])
def test_a_large_pool_leaves_the_models_in_sight(site, page, workers):
    told = Told()
    for number in range(workers):
        told.feed(WorkerJoined(WorkerInfo(f"gpu-{number}", "s", Hardware(f"kind-{number % 4}", "gpu", 8.0))))
    show(site, told)
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.goto(site.url)
        backgrounds.add(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
        assert page.locator(".models tbody tr").first.bounding_box()["y"] < 700
    assert len(backgrounds) == 2
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator("html").evaluate("root => root.scrollWidth") <= width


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
            assert get(url, path)[0] == 200
