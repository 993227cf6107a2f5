"""From the real scheduler, through a real Redis, to a webhook."""

import pytest
import redis
from structlog.testing import capture_logs

from daemons import Pool
from support import eventually
from tacl import config, machine
from tacl.bus import Bus, outbox
from tacl.core.events import Requested
from tacl.core.notifications import Notification
from tacl.errors import TaclError
from tacl.store.records import Candidate, CandidateRejection, Held, Listing
from tacl.views.data import Amount
from tacl.views.status import Status
from tacl_daemon import notify
from tacl_daemon.notify import problems, sender
from tacl_ops.operate.doctor import examine


@pytest.fixture
def pool(tmp_path, real_redis, monkeypatch):
    monkeypatch.setattr(notify, "POLL_S", 0.02)
    monkeypatch.setattr(problems, "LASTING_S", 1e9)
    monkeypatch.setattr(sender, "LONGEST_PAUSE_S", 0.05)
    return Pool(tmp_path, real_redis.url)


def configure(pool, targets):
    pool.write("a", f'{targets}\n[models.b]\nteam = "growth"\nepochs = 4\nretries = 0')
    pool.config = config.load(pool.path)


def test_each_target_gets_its_kinds_and_its_teams_events(pool, webhook):
    filters = {"all": "", "growth": 'team = "growth"', "news": 'on = ["published"]'}
    tables = (f'[notify.{name}]\nurl = "{webhook.url}/{name}"\nevery = "0s"\nrepeat = "0s"\n' for name in filters)
    configure(pool, "".join(f"{table}{more}\n" for table, more in zip(tables, filters.values(), strict=True)))
    store = pool.store.model("a")
    with pool.scheduler():
        late = pool.client.submit("a", within=0.01)
        eventually(webhook.events)
        with pool.workers():
            assert [pool.client.wait(late, 90).version, pool.train("a").version] == [1, 2]
            store.roll_back()
            failed = pool.train("b", params={"error": "no such column"})
        held = store.commit(store.last(), Held(reason="failed", data=Listing("none", Amount(1, 7)), detail="bad row"))
        store.commit(store.last(), Candidate(version=3, folder="none", update="u", parent=1))
        store.commit(store.last(), CandidateRejection(version=3, by="ci", undone=(3,)))
        eventually(lambda: len(webhook.events()) == 9)
        eventually(lambda: not redis.from_url(pool.url).xlen("{tacl}:outbox"))
    by_kind = {each["kind"]: each for each in webhook.events("/all")}
    assert by_kind.keys() == {"late", "failed", "rolled_back", "held", "waiting", "rejected"}
    assert "tacl promote a 3" in by_kind["waiting"]["detail"]
    assert (by_kind["late"]["request"], by_kind["rolled_back"]["version"]) == (late, 1)
    assert by_kind["held"]["hold"] == held.number and "7 rows in 1 file" in by_kind["held"]["detail"]
    assert webhook.events("/growth") == [by_kind["failed"]]
    assert (by_kind["failed"]["update"], by_kind["failed"]["detail"]) == (failed.update, "no such column")
    assert [each["version"] for each in webhook.events("/news")] == [1, 2]


def test_events_outlast_a_failing_target_a_restart_and_a_crash_of_redis(pool, webhook, real_redis, monkeypatch):
    monkeypatch.setenv("TACL_NOTIFY_OPS", f"{webhook.url}/sesame")
    configure(pool, '[notify.ops]\nevery = "0s"')
    webhook.is_open.clear()
    with capture_logs() as logs, pool.scheduler(), pool.workers():
        pool.train("a", params={"error": "first"})
        eventually(lambda: webhook.seen)
        # The target hangs, and updates go on.
        assert [pool.train("b", params={"error": "second"}).status, pool.train("b").version] == ["failed", 1]
        webhook.status = 503
        webhook.is_open.set()
        [problem] = eventually(lambda: [each for each in pool.client.status().problems if "2 waiting" in each])
    assert problem.startswith("notify.ops cannot be reached") and "503" in problem
    real_redis.kill()
    real_redis.start()
    kept = b"".join(file.read_bytes() for file in real_redis.folder.rglob("*.aof"))
    assert b"second" in kept and b"sesame" not in kept and "sesame" not in f"{logs}{pool.config}"
    webhook.status = 200
    with pool.scheduler():
        eventually(lambda: "second" in str(webhook.events()))
    assert list({each["id"]: each["detail"] for each in webhook.events()}.values()) == ["first", "second"]
    assert webhook.events()[0] == webhook.seen[0].body["events"][0]


def test_a_lasting_problem_of_tacl_itself_is_sent(pool, webhook, monkeypatch):
    monkeypatch.setattr(notify, "STATUS_S", 0.02)
    monkeypatch.setattr(problems, "LASTING_S", 0.0)
    configure(pool, f'[notify.ops]\nurl = "{webhook.url}"\nevery = "0s"\n[notify.unset]')
    with pool.scheduler():
        eventually(lambda: "notify.unset cannot be reached: it has no URL" in str(webhook.events()))
    assert {(each["kind"], each["model"]) for each in webhook.events()} == {("problem", None)}


def test_a_problem_is_news_once_it_has_lasted_and_again_only_after_it_was_mended():
    tracker, present = problems.ProblemTracker(), [*range(2), *range(3, 9), *range(10, 15)]
    statuses = (Status(20.0 * step, [f"{step} workers are missing"] * (step in present), {}) for step in range(15))
    assert [each.at_s for status in statuses for each in tracker.news(status)] == [120.0, 260.0]


def test_a_backlog_goes_in_few_requests_and_is_bounded(pool, webhook, monkeypatch):
    monkeypatch.setattr(outbox, "MOST_WAITING", 1200)
    box = outbox.Outbox(Bus(pool.url).connection)
    box.add("a", 0, [Notification(str(number), "failed", 0.0, f"m{number}", "") for number in range(1300)])
    assert box.trim({}, ["ops"]) == 100
    configure(pool, f'[notify.ops]\nurl = "{webhook.url}"')
    with pool.scheduler():
        eventually(lambda: len(webhook.events()) == 1200)
    assert len(webhook.accepted) == 3 and webhook.events()[0]["id"] == "100"


def test_doctor_checks_each_target_and_sends_only_if_asked(pool, webhook):
    good = f'url = "{webhook.url}/sesame"'
    tables = {"good": good, "unset": "", "odd": 'url = "sesame://x"', "lonely": f'{good}\nteam = "grwoth"'}
    configure(pool, "".join(f"[notify.{name}]\n{table}\n" for name, table in tables.items()))
    for send in (False, True):
        checks = {each.subject: each for each in examine(pool.path, notify=send) if each.subject.startswith("notify")}
        assert [each.result for each in checks.values()] == ["ok", "failed", "failed", "failed"]
        assert "TACL_NOTIFY_UNSET" in checks["notify.unset"].detail and "sesame" not in str(checks)
        assert len(webhook.accepted) == send


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('[notify]\nurl = "slack://sesame"', r"such as \[notify.ops\]"),
        ("[notify.on-call]", "cannot be a target's name"),
        ('[notify.ops]\non = ["failure"]', "failure"),
    ],
)
def test_a_mistake_in_a_target_is_named(tmp_path, table, message):
    (tmp_path / "tacl.toml").write_text(table)
    with pytest.raises(TaclError, match=message):
        config.load(tmp_path / "tacl.toml")


def test_a_request_whose_entry_is_skipped_is_reported_as_failed(pool, webhook, monkeypatch):
    monkeypatch.setitem(machine._HANDLERS, Requested, lambda state, event: 1 / 0)
    configure(pool, f'[notify.growth]\nurl = "{webhook.url}"\nevery = "0s"\nteam = "growth"')
    with pool.scheduler():
        request = pool.client.submit("b")
        eventually(webhook.events)
    assert [(each["kind"], each["request"]) for each in webhook.events()] == [("failed", request)]
