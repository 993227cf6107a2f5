"""A real Prometheus scrapes the demo's project, and is asked all that the dashboard and the alerts ask."""

import json
import math
import re
import shutil
import socket
import subprocess
from importlib.resources import files
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import pytest
import yaml

from manual import OPS, page, program, run
from support import eventually
from tacl.views.conditions import LEVELS, NEEDS_ATTENTION

RULES = {
    rule["alert"]: rule for rule in yaml.safe_load((OPS / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
}
DASHBOARD = json.loads((OPS / "grafana/dashboards/tacl.json").read_text())
# Grafana's variables, and then times shortened to fit a test.
FILLED = {"$job": "tacl", "$model": ".+", "$__range": "10m", "$__rate_interval": "10m", "$__interval": "1s"}
FILLED |= {":15s]": ":1s]", "> 3600": "> 2"}
TROUBLED = """
[models.broken]
command = "false"
within = "1s"
retries = 0

[models.homeless]
command = "true"
device = "gpu"
within = "1h"

[pools.unused]
engine = "command"
start = "false"
stop = "false"
max = 1
models = []
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def get(url, token=""):
    with urlopen(Request(url, headers={"Authorization": f"Bearer {token}"}), timeout=30) as answer:
        return answer.read().decode()


def settings_in(folder, token):
    """A copy of the shipped files, which reads its token from beside it."""
    shutil.copytree(OPS / "prometheus", folder)
    (folder / "tacl_token").write_text(token)
    (settings := folder / "prometheus.yml").write_text(settings.read_text().replace("/run/secrets/", ""))
    return settings


class Prometheus:
    def __init__(self, folder, target, token):
        settings, self.token = settings_in(folder, token), token.strip()
        settings.write_text(settings.read_text().replace("15s", "1s").replace("scheduler:9465", target))
        self.address = free_address()
        options = [f"--web.listen-address={self.address}", f"--config.file={settings}", f"--storage.tsdb.path={folder}"]
        self.process = subprocess.Popen([program("prometheus"), *options, "--log.level=warn"])

    def api(self, path, **query):
        return json.loads(get(f"http://{self.address}/api/v1/{path}?{urlencode(query)}"))["data"]

    def ask(self, expression):
        """Its labels and value for each series that has a number."""
        for variable, value in FILLED.items():
            expression = expression.replace(variable, value)
        found = [(each["metric"], float(each["value"][1])) for each in self.api("query", query=expression)["result"]]
        return [(labels, value) for labels, value in found if math.isfinite(value)]

    def value(self, expression):
        try:
            return sum(value for _, value in self.ask(expression))
        except OSError:  # It is still starting.
            return 0


@pytest.fixture
def scraped(project, real_redis, tmp_path):
    address, demo = free_address(), files("tacl_ops.local.demo")
    settings = (demo / "tacl.toml").read_text().replace('listen = ""', f'listen = "{address}"\nworker_timeout = "6s"')
    # With a name in "hosts", /metrics needs a token as it does off loopback.
    settings = settings.replace("worker_timeout", 'hosts = ["tacl.example.org"]\nworker_timeout')
    (project.folder / "tacl.toml").write_text(f'redis = "{real_redis.url}"\n{settings}{TROUBLED}')
    (project.folder / "train.py").write_text((demo / "train.py").read_text())
    (project.folder / "data/left").mkdir(parents=True)
    (project.folder / "data/right").mkdir()
    prometheus = Prometheus(tmp_path / "prometheus", address, project.tacl("token", "create", "prometheus").stdout)
    with prometheus.process:
        yield prometheus, address
        prometheus.process.kill()


def test_promtool_passes_the_config_the_rules_and_their_tests(tmp_path):
    assert f"{len(RULES)} rules found" in run("promtool", "check", "config", settings_in(tmp_path / "copy", "any"))
    assert "SUCCESS" in run("promtool", "test", "rules", "alerts.test.yml", cwd=OPS / "prometheus")
    cases = yaml.safe_load((OPS / "prometheus/alerts.test.yml").read_text())["tests"]
    checks = {(check["alertname"], "exp_alerts" in check) for case in cases for check in case["alert_rule_test"]}
    assert checks == {(name, fires) for name in RULES for fires in (True, False)}


def test_every_state_that_needs_attention_has_an_alert():
    general = RULES["TaclModelNeedsAttention"]["expr"]
    own = {state for rule in RULES.values() for state in re.findall(r'_state\{state="(.+?)"', rule["expr"])}
    assert set(re.search(r'state!~"(.+?)"', general)[1].split("|")) == own <= NEEDS_ATTENTION
    assert set(re.search(r'level=~"(.+?)"', general)[1].split("|")) == {LEVELS[state] for state in NEEDS_ATTENTION}


def test_each_alert_has_a_runbook_entry():
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/monitoring.md#{name.lower()}"
        assert f"\n### {name}\n" in page("monitoring")


def test_the_dashboard_has_data_in_every_panel_and_each_fault_raises_its_alert(project, scraped):
    camera = pytest.importorskip("tacl_ops.local.demo.drift").Camera()
    prometheus, address = scraped
    scheduler, watcher, worker = (project.start(part) for part in ("scheduler", "watch", "worker"))
    eventually(lambda: prometheus.value("count_over_time(tacl_workers{state='idle'}[1m])") > 2, 200)
    camera.write(project.folder / "data/left/day-1.csv", 0)
    eventually(lambda: prometheus.value("count_over_time(tacl_last_publish_timestamp_seconds[1m])") > 2)

    assert not run("promtool", "check", "metrics", input=get(f"http://{address}/metrics", prometheus.token))
    answers = {}
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            assert "vector(" not in target["expr"]
            answers[panel["title"]] = found = prometheus.ask(target["expr"])
            assert found, target["expr"]
            for label in re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]):
                assert all(label in labels for labels, _ in found), target["expr"]
    for title in ("Leading schedulers", "Requests published", "Energy above idle", "Share of the bound used"):
        assert sum(value for _, value in answers[title]) > 0, title
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert all(label in labels for labels, _ in eventually(lambda series=series: prometheus.ask(series)))
    assert [rule["health"] for rule in prometheus.api("rules")["groups"][0]["rules"]] == ["ok"] * len(RULES)
    # On a busy machine even the demo may be late, or its worker silent.
    assert not prometheus.ask('ALERTS{alertstate="firing", alertname!~"TaclBoundMissed|TaclWorkerLost"}')

    def raised(name):
        return {labels.get("model") for labels, _ in prometheus.ask(RULES[name]["expr"])}

    watcher.kill()
    for model in ("broken", "homeless"):
        assert project.tacl("submit", model).returncode == 0
    eventually(lambda: raised("TaclUpdatesFailing") == raised("TaclModelStale") == {"broken"})
    worker.kill()
    eventually(lambda: raised("TaclBoundAtRisk") == {"homeless"})
    # An update that is sent to the dead worker fails when that is found lost, perhaps within its bound.
    eventually(lambda: raised("TaclWorkerLost"))
    assert project.tacl("submit", "broken").returncode == 0
    eventually(lambda: "broken" in raised("TaclBoundMissed"))
    # A model that no watcher has ever spoken of is unwatched at once, which saves this test a minute.
    settings = project.folder / "tacl.toml"
    settings.write_text(settings.read_text() + '[models.new]\ncommand = "true"\ntrigger.cron = "0 0 1 1 *"\n')
    eventually(lambda: "new" in raised("TaclWatcherSilent"))
    settings.write_text(settings.read_text() + "mistyped = 1\n")
    eventually(lambda: raised("TaclSchedulerProblem"))
    (project.folder / "models/left/records/0000000001.json").write_text("{")
    eventually(lambda: raised("TaclModelNeedsAttention") == {"left"})
    assert not raised("TaclNoLeader")
    scheduler.kill()
    eventually(lambda: raised("TaclNoLeader"))
