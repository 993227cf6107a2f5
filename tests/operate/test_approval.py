"""Approval and a canary, as a user meets them: real processes, a real redis-server and a browser."""

from urllib.request import urlopen

import pytest

from support import eventually
from tacl.client import Client
from tacl.serving import Follower

pytestmark = pytest.mark.usefixtures("redis_program")

CONFIG = """
scheduler = { listen = "127.0.0.1:0" }

[models.m]
data = "data"
command = "sh train.sh"
train_on = "new"
trigger = { rows = 1000 }
settle = 0
gate = { command = "sh score.sh", better = "lower", tolerance = 1, approve = true }

[models.trial]
command = "echo weights > $TACL_OUT/model"
gate = { canary = { metric = "right", at_least = 0.9, reports = 2 } }
"""
TRAINER = """
[ -z "$TACL_BASE" ] || cp "$TACL_BASE/rows" "$TACL_OUT/rows"
while read -r file; do tail -n +2 "$file" >> "$TACL_OUT/rows"; done < "$TACL_DATA"
echo "{\\"rows\\": $(wc -l < "$TACL_OUT/rows")}" > "$TACL_OUT/metrics.json"
"""


def test_a_person_approves_one_model_and_servers_another(project, page, photograph):
    (project.folder / "data").mkdir()
    (project.folder / "tacl.toml").write_text(CONFIG)
    (project.folder / "train.sh").write_text(TRAINER)
    (project.folder / "score.sh").write_text('wc -l < "$TACL_MODEL/rows"')
    project.up()
    with Client(project.folder / "tacl.toml") as client:

        def learn(name):
            project.add(name)
            return client.wait(client.submit("m", key=name), 120)

        project.add("a")
        waited = project.tacl("submit", "m", "--key", "a", "--wait")
        assert waited.returncode == 0 and '"tacl promote m 1" makes it live' in waited.stdout
        assert client.wait(client.submit("m", key="a"), 120).version == 1
        assert not (project.folder / "models/m/current").exists()
        assert project.tacl("promote", "m", "1", "--by", "ada", "--reason", "<b>fine</b>").returncode == 0
        assert (project.folder / "models/m/current/rows").read_text() == "a\n"
        assert (learn("b").status, client.status().models["m"].waiting.versions) == ("candidate", (2,))
        # It is one row worse than the candidate that it started from, but the gate compares it with the live version.
        assert "candidate at 3 and the live version at 1" in learn("c").reason

        assert client.wait(client.submit("trial"), 120).status == "candidate"
        with Follower(project.folder / "models", "trial", str, stage="canary") as follower:
            for _ in range(2):
                client.report("trial", {"right": 1}, version=follower.get().version)
        eventually((project.folder / "models/trial/current").exists)

        eventually(lambda: client.status().models["m"].condition == "candidate")
        status = client.status()
    [trouble] = status.models["m"].troubles
    assert trouble.detail == 'v2 waits for approval: "tacl promote m 2" or "tacl reject m 2"'
    series = 'tacl_model_state{model="m",state="candidate",level="notice"} 1', 'tacl_waiting_candidates{model="m"} 1'
    series += ('tacl_last_publish_timestamp_seconds{model="m"} ',)
    eventually(lambda: all(each in urlopen(status.metrics_url).read().decode() for each in series))
    page.goto(f"{status.page_url}model?name=m")
    eventually(lambda: "kept as r4" in page.inner_text("table.versions"))
    assert trouble.detail in page.inner_text(".banner.notice")
    listed = " ".join(page.inner_text("table.versions").split())
    assert all(words in listed for words in ("v2 candidate", "promoted v1", "by ada: <b>fine</b>", "v1 live"))
    photograph("candidates")
