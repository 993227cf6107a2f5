"""The automatic trigger under a real `tacl up`."""

import json
import sys
import urllib.request

import pytest

from project import Project
from support import eventually
from tacl.client import Client
from tacl.core.domain import OVER_BUDGET
from tacl.store.accounts import StoredAccount
from tacl.store.ledger import Ledger
from tacl.store.records import Rollback
from tacl.worth.journal import KEY, ScoreJournal

# A model is the last value that it has seen, and its error is how far the data is from that.
SCRIPT = """
import os, sys, time
values = [float(line) for name in open(os.environ["TACL_DATA"]) for line in open(name.strip()).readlines()[1:]]
if sys.argv[1] == "score":
    guess = float(open(os.environ["TACL_MODEL"] + "/model").read())
    print(float("nan") if os.path.exists("no-labels") else 1 + abs(guess - sum(values) / len(values)))
else:
    while time.process_time() < (600 if os.path.exists("runaway") else 0.3):
        pass
    open(os.environ["TACL_OUT"] + "/model", "w").write(str(values[-1]))
"""
TRAIN, SCORE = (json.dumps([sys.executable, "-S", "model.py", word]) for word in ("train", "score"))


class Fleet(Project):
    def configure(self, budget, trigger='"auto"', score=f"command = {SCORE}"):
        (self.folder / "model.py").write_text(SCRIPT)
        (self.folder / "data").mkdir(exist_ok=True)
        (self.folder / "tacl.toml").write_text(f"""
            budget = {{ {budget} }}
            [models.m]
            data = "data"
            train_on = "all"
            settle = 0
            command = {TRAIN}
            trigger = {trigger}
            score = {{ {score}, better = "lower" }}
        """)

    def feed(self, value):
        number = len(list((self.folder / "data").iterdir()))
        (hidden := self.folder / "data" / ".new").write_text(f"value\n{value}.{number:06}\n")
        hidden.rename(self.folder / "data" / f"{number:03}.csv")

    @property
    def journal(self):
        return self.model("m").read(KEY, ScoreJournal) or ScoreJournal()

    def await_live(self, version):
        eventually(lambda: self.journal.belief and self.journal.belief.live == version, 90)

    def feed_and_await_score(self, value):
        before = len(self.journal.scores)
        self.feed(value)
        eventually(lambda: len(self.journal.scores) > before, 90)
        return self.journal.scores[-1]

    @property
    def account(self):
        return StoredAccount(str(self.folder / "models"), "tacl", "").change(lambda account: account)


@pytest.fixture
def fleet(tmp_path):
    yield (made := Fleet(tmp_path))
    made.close()


def test_a_model_is_scored_retrained_when_it_drifts_and_shown(fleet):
    fleet.configure('energy = "1 kWh", per = "1d"')
    fleet.feed(0)
    fleet.up()
    fleet.await_live(1)
    assert fleet.feed_and_await_score(8).value == pytest.approx(9, abs=0.01)
    fleet.await_live(2)
    assert fleet.feed_and_await_score(8).value == pytest.approx(1, abs=0.01)
    assert fleet.journal.changes[1].gains == pytest.approx([1.6], abs=0.01)
    assert "automatic work has taken" in fleet.tacl("explain", "m").stdout
    assert json.loads(fleet.tacl("explain", "m", "--json").stdout)["worth"]["measured_updates"] >= 1
    [line] = json.loads(fleet.tacl("report", "--json").stdout)
    assert line["gain"] > 0.5 and line["scoring_kwh"] > 0 and line["tuning_kwh"] == 0
    with urllib.request.urlopen(f"{fleet.status()['page_url']}model?name=m") as page:
        assert "Quality on new data" in page.read().decode()


def test_a_runaway_update_is_stopped_within_the_budget_and_that_outlasts_redis(fleet):
    fleet.configure('energy = "15 J", per = "100d", since = 2020-01-01T00:00:00Z')
    (fleet.folder / "runaway").touch()
    fleet.feed(0)
    up = fleet.up()
    eventually(lambda: OVER_BUDGET in fleet.output and fleet.account.automatic, 120)
    assert 5 < (spent := fleet.account.automatic) <= 15
    up.terminate()
    up.wait()
    for folder in (fleet.folder / ".tacl", fleet.folder / "models/_tacl/log", fleet.folder / "models/_tacl/history"):
        folder.rename(fleet.folder / f"lost-{folder.name}")
    (fleet.folder / "runaway").unlink()
    fleet.up()
    eventually(lambda: "too little left" in fleet.tacl("explain", "m").stdout, 60)
    assert fleet.account.automatic == spent and fleet.model("m").live() is None
    # What a person asks for is charged, but never refused.
    assert fleet.tacl("submit", "m", "--wait").returncode == 0
    eventually(lambda: fleet.account.fixed > 0, 60)


def test_it_waits_for_labels_and_goes_back_without_holding_data(fleet):
    fleet.configure('energy = "1 kWh", per = "1d"', '{ auto = true, go_back = true, cooldown = "1h" }')
    fleet.feed(0)
    fleet.up()
    fleet.await_live(1)
    fleet.feed_and_await_score(2)
    # Each score is of the data that has come since the last.
    assert fleet.feed_and_await_score(8).value == pytest.approx(9, abs=0.01)
    with Client(fleet.folder / "tacl.toml") as client:
        assert client.wait(client.submit("m"), 90).version == 2
    fleet.await_live(2)
    (fleet.folder / "no-labels").touch()
    fleet.feed(0)
    eventually(lambda: any("version 2" in path.read_text() for path in fleet.folder.glob("models/m/logs/trial*")), 90)
    assert fleet.journal.belief.scorings == 0
    (fleet.folder / "no-labels").unlink()
    fleet.await_live(1)
    (ledger := Ledger(fleet.model("m"))).refresh()
    assert ledger.last.change == Rollback(version=1, undone=()) and not ledger.holds()
    eventually(lambda: float((fleet.folder / "models/m/current/model").read_text()) < 1)


def test_servers_reports_stand_in_for_a_command(fleet):
    fleet.configure('energy = "1 kWh", per = "1d"', score='metric = "error"')
    fleet.feed(0)
    fleet.up()
    fleet.await_live(1)
    with Client(fleet.folder / "tacl.toml") as client:
        for count, error in enumerate([1.0, 1.0, 5.0], 1):
            client.report("m", {"error": error}, version=1)
            eventually(lambda count=count: len(fleet.journal.scores) == count, 60)
    fleet.feed(4)
    fleet.await_live(2)
    assert [score.value for score in fleet.journal.scores] == [1, 1, 5]
