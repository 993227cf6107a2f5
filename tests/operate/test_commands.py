"""The operator's commands, against the real scheduler with simulated workers."""

import csv
import json
import re
import time
from math import isnan
from pathlib import Path

import pytest
import typer.main

from daemons import MODELS, Pool
from support import eventually
from tacl import config
from tacl.actions import report
from tacl.config.tariff import unit_name
from tacl.core.domain import CARBON
from tacl.core.tariff import mean_price
from tacl.errors import TaclError
from tacl.store import Store, archive
from tacl.views import scheduler as views
from tacl.views.history.rates import rates_of
from tacl.views.history.reader import Reader
from tacl_daemon.scheduler import leadership
from tacl_ops import cli
from tacl_ops.operate import report_text
from tacl_ops.simulator.folder import read_scenario

NASTY = '=1+1 <b>"x" \x1b]0;title\x07'
PRICES = '[tariff]\nprice = 20\nunit = "p/kWh"\n[report.carbon]\nprice = 400\nunit = "g/kWh"'


@pytest.fixture
def pool(tmp_path, real_redis, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Pool(tmp_path, real_redis.url)


def read(tacl, *words):
    code, out, err = tacl(*words, "--json")
    assert code == 0, err
    return json.loads(out)


def test_pause_explain_cancel_and_resume(pool, tacl):
    with pool.scheduler(), pool.workers():
        eventually(lambda: tacl("status")[0] == 0 and tacl("pause", "a")[0] == 0)
        first, second = pool.client.submit("a"), pool.client.submit("a")
        eventually(lambda: read(tacl, "status", "a")["models"]["a"]["requests"]["open_requests"] == 2)
        assert "Waiting: its model is paused. Its bound is in" in tacl("explain", first[:8])[1]
        assert tacl("submit", "a", "--key", "k", "--timeout", "0.05s")[0] == 5
        assert [each["status"] for each in read(tacl, "cancel", first[:8], "a:k")] == ["cancelled"] * 2
        assert tacl("resume", "a") == (0, "a may train again\n", "")
        assert pool.client.wait(second, 90).version == 1
        assert tacl("cancel", second)[:2] == (1, f"a: request {second}: too late, it had ended as published\n")
        told = read(tacl, "explain", "a")
        assert (told["update"], told["status"], told["legs"][0]["last_epoch"]) == (second, "published", 4)
        assert [each["status"] for each in read(tacl, "history")] == ["cancelled", "cancelled", "published"]
    assert tacl("status")[0] == tacl("workers")[0] == tacl("pause", "a")[0] == 3


def test_a_drained_worker_ends_its_leg_and_takes_no_other(pool, tacl):
    with pool.scheduler(), pool.workers(1, epoch_s=0.2):
        running = pool.client.submit("a")
        eventually(lambda: "busy" in tacl("workers")[1])
        assert "simulated-0" in tacl("drain", "other")[2]
        assert tacl("drain", "simulated-*", "--wait")[:2] == (0, "simulated-0 is drained\n")
        assert pool.client.wait(running, 90).status == "published"
        waiting = pool.client.submit("b")
        eventually(lambda: tacl("status", "--check")[0] == 4)
        assert "is drained" in tacl("explain", "b")[1]
        tacl("drain", "simulated-0", "--undo")
        assert pool.client.wait(waiting, 90).status == "published"


def test_an_update_that_is_not_among_the_most_urgent_gets_its_forecast(pool, tacl, monkeypatch):
    monkeypatch.setattr(views, "LISTED_UPDATES", 0)
    with pool.scheduler(), pool.workers(1, epoch_s=0.25):
        pool.train("a")
        for _ in range(20):
            pool.client.submit("a", params={"unlike": time.time()})
        last = pool.client.submit("a")
        told = eventually(lambda: tacl("explain", last)[0] == 0 and read(tacl, "explain", last))
    assert told["at_s"] < told["start_s"] < told["end_s"] < told["due_s"]


def test_retry_repeats_the_request_and_users_text_stays_text(pool, tacl):
    with pool.scheduler(), pool.workers():
        failed = pool.train("a", key='=<i>"', within="77s", params={"error": NASTY})
        eventually(lambda: tacl("status", "--check")[0] == 4)
        for words in (["status"], ["history"], ["explain", failed.request], ["retry", "a", "--wait"]):
            said = "".join(tacl(*words)[1:])
            assert '=1+1 <b>"x" \\x1b]0;title\\x07' in said and "\x1b" not in said
        first, again = read(tacl, "history", "a", "--trouble")
        assert again["id"] != first["id"] and again["due_s"] - again["arrival_s"] == pytest.approx(77)
        assert "params" not in tacl("explain", "a", "--json")[1]
        pool.train("a")
        assert "nothing to retry" in tacl("retry", "a")[2]


def test_history_report_and_export_span_the_archive_with_or_without_digests(pool, tacl, monkeypatch, tmp_path):
    monkeypatch.setattr(leadership, "SNAPSHOT_ENTRIES", 5)
    pool.write(MODELS, PRICES)
    pool.config = config.load(pool.path)
    for _ in range(2):
        with pool.scheduler(), pool.workers():
            for model in "aab":
                pool.train(model)
    tally = Reader(pool.config).state.models["b"].tally
    history = read(tacl, "history")
    assert [(each["model"], each["version"]) for each in history] == [*zip("aabaab", (1, 2, 1, 3, 4, 2), strict=True)]
    assert read(tacl, "history", "-n", "4") == history[2:] and read(tacl, "history", "b", "-n", "1") == history[5:]

    [line] = read(tacl, "report", "b")
    assert (line["requests"], line["bounds_met"], line["currency"], line["measured_kwh"]) == (2, 2, "GBP", 0)
    assert line["kwh"] == pytest.approx(tally.energy.total_j / 3.6e6)
    assert (line["cost"], line["carbon_kg"]) == pytest.approx((0.2 * line["kwh"], 0.4 * line["kwh"]))
    rows = list(csv.DictReader(tacl("report", "--csv", "--by", "month")[1].splitlines()))
    assert sum(int(row["published"]) for row in rows) == 6 and "(all)" in tacl("report")[1]

    without_teams = pool.path.read_text()
    pool.path.write_text(f'{without_teams}\n[defaults]\nteam = "growth"\n')
    *models, team = read(tacl, "report")
    assert (team["model"], team["team"], team["published"]) == ("(team growth)", "growth", 6)
    assert team["kwh"] == pytest.approx(sum(each["kwh"] for each in models)) and len(read(tacl, "report", "b")) == 1
    assert all("(team growth)" in tacl("report", *words)[1] for words in ([], ["--csv"]))
    pool.path.write_text(without_teams)

    assert tacl("export", "scenario")[0] == 0 and "not empty" in tacl("export", "scenario")[2]
    scenario = read_scenario(tmp_path / "scenario")
    assert [row.model for row in scenario.requests.values()] == list("aabaab") and len(scenario.workers) == 2
    assert {row.bound_s for row in scenario.requests.values()} == {300} and scenario.settings.energy_price == 0.2
    assert tacl("simulate", "scenario", "--compare", "none")[0] == 0

    store = Store(pool.config.store)
    digests = store.list("history/tacl")
    assert len(digests) >= 2
    for key in digests:
        store.delete(key)
    assert read(tacl, "history") == history


def test_a_short_history_reads_only_the_digests_that_it_needs(pool, monkeypatch):
    for _ in range(4):
        with pool.scheduler(), pool.workers():
            pool.train("a")
    opened, unpack = [], archive.unpack
    monkeypatch.setattr(archive, "unpack", lambda *args: opened.append(args[1]) or unpack(*args))
    assert [each.version for each in Reader(pool.config).find(lambda each: True, 1).requests] == [4]
    assert len(opened) == 1 and "history/" in opened[0]


def test_a_carbon_file_prices_only_the_hours_that_it_has(tmp_path):
    (tmp_path / "grid.csv").write_text("time (UTC),gCO2eq/kWh\n2024-01-01 00:00,400\n2024-01-01 01:00,200\n")
    (tmp_path / "tacl.toml").write_text('[report.carbon]\nfile = "grid.csv"')
    day_s = 1_704_067_200
    carbon = rates_of(config.load(tmp_path / "tacl.toml"), (), day_s - 86_400, day_s + 86_400).carbon
    assert mean_price(carbon, day_s, day_s + 7200) == pytest.approx(0.3)
    assert isnan(mean_price(carbon, day_s, day_s + 7201)) and isnan(mean_price(carbon, day_s - 60, day_s))
    (tmp_path / "tacl.toml").write_text('[report.cost]\nfile = "grid.csv"')
    with pytest.raises(TaclError, match="counts carbon"):
        rates_of(config.load(tmp_path / "tacl.toml"), (), 0, 1)


@pytest.mark.parametrize(
    ("text", "unit"),
    [("Price [EUR/MWh]", "EUR"), ("$ per kWh", "$"), ("øre/kWh", ""), ("kg/kWh", CARBON), ("lbs CO2/MWh", CARBON)],
)
def test_money_is_told_from_carbon(text, unit):
    assert unit_name(text) == unit


def test_days_follow_the_local_clock(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        saturday_s = time.mktime((2025, 3, 29, 12, 0, 0, 0, 0, -1))
        days, weeks, months = (
            list(report.starts_s(saturday_s, saturday_s + 3 * 86_400, by)) for by in ("day", "week", "month")
        )
    time.tzset()
    assert [(each - saturday_s) / 3600 for each in days] == [12, 35, 59] and (weeks, months) == ([days[1]], [days[2]])


def test_a_cell_is_never_a_formula_and_an_unknown_is_empty():
    made = report.Report("all", [0.0, 1e9], None, [report.ReportRow(0, "=cmd()", report.Totals(busy_s=5.0))])
    made.lines = report.lines_of(made)
    [row] = csv.DictReader(report_text.as_csv(made).splitlines())
    assert (row["model"], row["kwh"], row["cost"], row["carbon_kg"]) == ("'=cmd()", "", "", "")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("history zz", 'no model "zz"'),
        ("report --since 2025", "neither a time back"),
        ("report --since 1d --until 2d", "is not before"),
        ("explain a", "no request yet"),
        ("explain 12345", "no model and no request"),
        ("retry a", "tacl submit a"),
        ("export out", "earlier --since"),
        ("submit a --timeout soon", "--timeout: 'soon'"),
        ("pause a", "not loaded"),
    ],
)
def test_a_mistake_gets_one_line(pool, tacl, words, said):
    code, out, err = tacl(*words.split())
    assert (code, out, err.count("\n")) == (1, "", 1) and said in err


def test_the_shell_completes_commands_and_models(pool, tacl, monkeypatch):
    monkeypatch.setenv("_TACL_COMPLETE", "complete_bash")
    for typed, offered in (("tacl hist", ["history"]), ("tacl pause ", list(MODELS))):
        monkeypatch.setenv("COMP_WORDS", typed)
        monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
        assert tacl()[1].split() == offered


def test_the_reference_has_every_command_option_and_variable():
    root = Path(__file__).parents[2]
    sections = dict(
        re.findall(r"^### `tacl (\w+)(.*?)(?=^##|\Z)", (root / "docs/commands.md").read_text(), re.M | re.S)
    )
    commands = typer.main.get_command(cli.build()).commands
    assert sections.keys() == commands.keys()
    for name, command in commands.items():
        options = {each for param in command.params for each in param.opts if each.startswith("--")} - {
            "--config",
            "--url",
        }
        assert options == set(re.findall(r"--[a-z-]+", sections[name].partition("\n")[0])), name
    sources = (
        file for folder in ("tacl", "daemon", "workers", "ops/tacl_ops") for file in (root / folder).rglob("*.py")
    )
    used = {name for file in sources for name in re.findall(r"\bTACL_[A-Z_]*[A-Z]\b", file.read_text())}
    assert used <= set(re.findall(r"TACL_\w+", (root / "docs/commands.md").read_text()))
