"""The status page in a real browser. With SCREENSHOTS set to a folder, the tests leave pictures there."""

import re
from contextlib import closing

import pytest
from msgspec.structs import replace

from daemons import Pool
from operate.told import Told
from support import eventually
from tacl import config
from tacl.actions import tokens
from tacl.config.data import SourceConfig
from tacl.core.domain import Hardware, Reading, WorkerInfo
from tacl.core.events import Cancelled, Drained, Paused, Ticked, WorkerJoined
from tacl.sources.files.reader import FileReader, FileState
from tacl.sources.files.tree import Tree
from tacl.views.data import Amount, DataView
from tacl_daemon.scheduler import live_versions
from tacl_daemon.web import Site
from tacl_daemon.web.backend import Backend
from tacl_workers import simulated

NASTY = "</title></svg><img src=x onerror=document.title=1>\"'&"
LONG = "recommendations-for-returning-customers-in-the-spring-catalogue"
PHONE = {"width": 390, "height": 800}


def rows(page):
    return page.locator("tbody tr[data-key]:not(.classes tr)").evaluate_all("rows => rows.map(row => row.dataset.key)")


def row(page, name):
    return page.locator(f'tr[data-key="{name}"]:not(.classes tr)')


def make_late(told, *names):
    for name in names:
        told.ask(name, within_s=1.0)
    told.feed(Ticked(), 2)


@pytest.fixture
def six(site, page):
    told = Told()
    told.configure("abcdef")
    told.show(site)
    page.goto(site.url)
    return told


def real_pool(tmp_path, real_redis):
    pool = Pool(tmp_path, real_redis.url)
    pool.path.write_text(pool.path.read_text().replace('listen = ""', 'listen = "127.0.0.1:0"'))
    pool.config = config.load(pool.path)
    return pool


def busy_pool(workers):
    """With late, failed, drained, paused and packed work, and names that are alike."""
    told = Told()
    for number in range(workers):
        kind = ("a100", "h100", "rtx3060", "t4")[number % 4]
        told.feed(WorkerJoined(WorkerInfo(f"{kind}-{number // 4 + 1}", "s", Hardware(kind, "cpu", 8.0))))
    plates = [f"plates-{number}" for number in range(30)]
    told.configure([f"{LONG}-eu", f"{LONG}-us", "signs", "faces", "roofs", "waste", *plates], within_s=600.0)
    told.train("signs", "t4", "earlier")
    told.fail(told.start(told.ask("faces"), "a100"))
    told.feed(Paused("faces"))
    told.pack("h100-1", *map(told.ask, plates[:4]))
    legs = []
    for number, name in enumerate(plates[4:24], 4):
        told.now_s += 5
        legs.append(told.start(told.ask(name), ("a100", "rtx3060", "t4")[number % 3]))
    told.start(told.ask("signs", within_s=1.0), "t4")
    told.feed(Drained("t4-20"))
    told.feed(Drained(legs[1].workers[0]))
    told.feed(Ticked(), 60)
    told.readings = {name: Reading(220.0, 0.8) for name, worker in told.state.workers.items() if worker.attempts}
    alert = 'held from training: 168 rows in 1 file; see "tacl held roofs"'
    told.data = {"roofs": DataView("roofs", told.now_s, told.now_s, held=Amount(1, 168), alerts=(alert,))}
    return told


@pytest.mark.parametrize("hold", ["a selected word", "a filled filter"])
def test_it_renews_and_tells_of_a_stop_while_text_is_selected(six, site, page, hold, photograph):
    if hold == "a selected word":
        row(page, "c").locator(".badge").dblclick()
        page.mouse.move(0, 0)
    else:
        page.get_by_role("searchbox").fill("fresh")
        page.keyboard.press("Shift+Tab")
        page.keyboard.press("Tab")
    assert page.evaluate("getSelection().toString()").strip() == "fresh"
    make_late(six, "e")
    six.show(site)
    page.get_by_text("1 of 6 models needs attention").wait_for()
    assert page.evaluate("getSelection().toString()").strip() == "fresh"
    site.close()
    page.get_by_text("The scheduler does not answer").wait_for()
    assert page.title().startswith("Offline")
    photograph("offline")


def test_a_selected_state_changes_when_it_is_no_longer_true(six, site, page):
    row(page, "c").locator(".badge").dblclick()
    make_late(six, "c")
    six.show(site)
    eventually(lambda: row(page, "c").locator(".badge").all_inner_texts() == ["late"])


@pytest.mark.parametrize("late", ["e", "c", "cef"])
def test_enter_opens_the_focused_model_after_rows_reorder(six, site, page, late):
    row(page, "c").locator(".name a").focus()
    make_late(six, *late)
    six.show(site)
    eventually(lambda: rows(page) == [*late, *(name for name in "abcdef" if name not in late)])
    page.keyboard.press("Enter")
    page.wait_for_url("**/model?name=c")


@pytest.mark.parametrize("change", ["rows rise", "rows fall", "a banner comes"])
def test_a_click_opens_the_model_that_was_pointed_at(six, site, page, change):
    if change == "rows fall":
        make_late(six, "e", "f")
        six.health.problems = ["something is wrong"]
        six.show(site)
        eventually(lambda: rows(page)[0] == "e")
    row(page, "c").locator(".name a").hover()
    if change == "rows fall":
        six.feed(Cancelled("r-e"))
        six.feed(Cancelled("r-f"))
        six.health.problems = []
    else:
        make_late(six, "e")
        six.fail(six.start(six.ask("a")))
        six.health.problems = ["something is wrong"] * (change == "a banner comes")
    headline = page.locator("h1").inner_text()
    six.show(site)
    eventually(lambda: page.locator("h1").inner_text() != headline)
    page.mouse.down()
    page.mouse.up()
    page.wait_for_url("**/model?name=c")


def test_rows_take_their_new_order_when_the_pointer_leaves(six, site, page):
    row(page, "c").hover()
    make_late(six, "e")
    six.show(site)
    row(page, "e").get_by_text("late", exact=True).wait_for()
    assert rows(page) == list("abcdef")
    page.mouse.move(0, 0)
    eventually(lambda: rows(page) == list("eabcdf"))


def test_a_rollback_shows_at_once_with_each_versions_data_parent_and_metrics(
    tmp_path, real_redis, page, tacl, monkeypatch, photograph
):
    monkeypatch.chdir(tmp_path)
    # So only the news of the rollback can make the scheduler look at the store again.
    monkeypatch.setattr(live_versions, "AGAIN_S", 1e6)
    pool = real_pool(tmp_path, real_redis)
    with pool.scheduler(), pool.workers():
        first = pool.train("a")
        first_url = eventually(lambda: pool.client.status().page_url)
    store, source = pool.store.model("a"), Tree(str(tmp_path))
    for version, accuracy in ((2, 0.91), (3, 0.42)):
        (tmp_path / (name := f"week-{version}.csv")).write_text("x,y\n" + "1,a\n" * version)
        piece = (
            FileReader(source, SourceConfig(data=source.place))
            .read(FileState(name, source.stat(name), 60, 60), None)
            .complete
        )
        facts = {"data": store.write_pieces(f"data/{version}", [piece]), "metrics": {"accuracy": accuracy}}
        store.commit(store.last(), replace(store.live(), version=version, parent=version - 1, update=name, **facts))
    with pool.scheduler(), pool.workers():
        url = eventually(lambda: (url := pool.client.status().page_url) != first_url and url)
        page.goto(f"{url}model?name=a")
        page.get_by_text("0.42 in v3, live").wait_for()
        assert tacl("rollback", "a")[0] == 0
        page.get_by_text("0.91 in v2, live").wait_for()
        assert "v2 by rollback" in page.locator("dl").inner_text() and "v2, " in tacl("status", "a")[1]
        assert page.locator("text.rule").text_content() == "rollback to v2"
        assert page.locator("circle.undone").text_content() == "v3: 0.42"
        listed = [" ".join(text.split()) for text in page.locator(".versions tbody tr").all_inner_texts()]
        assert re.match(r"v3 undone .* v2 3 rows in 1 file: week-3.csv accuracy 0.42", listed[1])
        assert re.match(r"v2 live .* v1 2 rows in 1 file: week-2.csv accuracy 0.91", listed[2])
        photograph("rollback")
        page.set_viewport_size(PHONE)
        assert page.locator("html").evaluate("root => root.scrollWidth") <= PHONE["width"]
        photograph("rollback-phone")
        page.goto(f"{url}update?id={first.update}")
        assert page.locator(".versions tbody tr").inner_text().split()[0] == "v1"
        assert page.locator("html").evaluate("root => root.scrollWidth") <= PHONE["width"]
        photograph("update-phone")


def test_the_pages_follow_a_real_scheduler_and_users_text_stays_text(tmp_path, real_redis, page, monkeypatch):
    pool, alike = real_pool(tmp_path, real_redis), simulated.alike
    monkeypatch.setattr(simulated, "alike", lambda number: alike(number, Hardware(NASTY, "cpu", 1.0)))
    with pool.scheduler(), pool.workers():
        pool.train("a")
        store = pool.store.model("a")
        store.commit(store.last(), replace(store.live(), version=2, metrics={NASTY: 0.25}))
        first_url = eventually(lambda: pool.client.status().page_url)
    with pool.scheduler(), pool.workers():
        page.goto(eventually(lambda: (url := pool.client.status().page_url) != first_url and url))
        page.get_by_text("1 of 1", exact=True).wait_for()
        pool.train("a", key=NASTY, params={"error": NASTY})
        page.get_by_text("1 of 3 models needs attention").wait_for()
        page.get_by_role("searchbox").fill("failing")
        eventually(lambda: rows(page) == ["a"])
        for link, part in ((".models td a", "figcaption"), (".updates a", "pre"), ("nav a[href*=workers]", "tbody td")):
            assert page.locator("main img").count() == 0
            page.locator(link).first.click()
            assert NASTY in page.locator(part).first.inner_text()
        assert page.locator("main img").count() == 0 and page.title() == "Workers · tacl"
    page.get_by_text("The scheduler does not answer").wait_for()


@pytest.mark.parametrize("workers", [1000, 5000])
def test_a_large_pool_shows_its_late_failed_drained_and_packed_work(site, page, workers, photograph):
    busy_pool(workers).show(site)
    backgrounds = set()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        page.goto(site.url)
        backgrounds.add(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
        photograph(f"pool-{workers}-{scheme}")
    assert len(backgrounds) == 2
    assert rows(page)[:3] == ["signs", "faces", "roofs"] and row(page, "roofs").bounding_box()["y"] < 800
    assert row(page, "faces").locator(".badge").all_inner_texts() == ["failing", "paused"]
    assert "4 legs packed" in page.locator(".classes").inner_text()
    assert "packed with plates-1, plates-2, plates-3" in row(page, "plates-0").inner_text()
    for name in (f"{LONG}-eu", f"{LONG}-us"):
        assert row(page, name).locator(".name a").evaluate("name => name.scrollWidth <= name.clientWidth")
    assert page.locator(".models").evaluate("table => table.scrollWidth <= table.parentNode.clientWidth")

    page.goto(f"{site.url}workers")
    assert {"1 drained", "1 draining", "1 packed"} < set(page.locator("a.badge").all_inner_texts())
    page.get_by_role("link", name="1 packed").click()
    page.wait_for_url("**q=packed")
    legs = [each.bounding_box() for each in row(page, "h100-1").locator("rect.leg").all()]
    assert len(legs) == len({round(each["y"]) for each in legs}) == 4
    page.goto(f"{site.url}workers?q=plates")
    photograph("workers")


def test_a_filter_means_a_whole_state_or_name_exactly(site, page):
    (told := busy_pool(100)).show(site)
    for path, typed, found in (
        ("", "late", ["signs"]),
        ("", "Paused ", ["faces"]),
        ("", "retrying", []),
        ("", "plates-2", ["plates-2"]),
        ("", "catalogue", [f"{LONG}-eu", f"{LONG}-us"]),
        ("", "h100-1", [f"plates-{number}" for number in range(4)]),
        ("workers", "rtx3060-1", ["rtx3060-1"]),
        ("workers", "drained", ["t4-20"]),
        ("workers", "plates-3", ["h100-1"]),
    ):
        page.goto(f"{site.url}{path}?q={typed}")
        assert rows(page) == found, typed
    told.feed(Cancelled("r-signs"))
    told.show(site)
    page.goto(f"{site.url}?q=late&span=6m")
    assert rows(page) == []


@pytest.mark.parametrize("width", [320, 390, 820])
def test_a_phone_has_state_trouble_and_bound_beside_each_name(site, page, width, photograph):
    busy_pool(400).show(site)
    page.set_viewport_size(PHONE | {"width": width})
    for path in ("workers?q=plates", "update?id=r-plates-0", f"model?name={LONG}-eu", "model?name=faces", ""):
        page.goto(site.url + path)
        beyond = (
            "all => all.filter(each => each.getBoundingClientRect().right > innerWidth).map(each => each.outerHTML)"
        )
        assert page.locator("main :is(td, section, h1, .badge)").evaluate_all(beyond) == []
        photograph(f"phone-{width}-{path.partition('?')[0] or 'overview'}")
    for name, texts in {
        "signs": ("late", "passed 59s ago"),
        "faces": ("failing", "paused", "exit code 1", "10m"),
    }.items():
        for text in texts:
            assert row(page, name).get_by_text(text).first.is_visible()


def test_a_person_logs_in_and_out_and_a_revoked_token_ends_the_login(page, tmp_path):
    def log_in():
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        page.get_by_text("tacl is starting").wait_for()

    (tmp_path / "tacl.toml").write_text("")
    settings = config.load(tmp_path / "tacl.toml")
    token = tokens.create(settings, "ada", "viewer", None, None, "tests")
    with closing(Site(hosts=("tacl.example.org",), backend=Backend(lambda: settings, bus=None))) as site:
        site.open("127.0.0.1:0")
        page.goto(f"{site.url}workers?q=x")
        log_in()
        assert page.url.endswith("/workers?q=x")
        page.get_by_role("button", name="Log out").click()
        log_in()
        tokens.revoke(settings, "ada")
        page.get_by_text("Your login has ended").wait_for()
