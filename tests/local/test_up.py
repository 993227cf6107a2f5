"""The main job, as a user does it: real processes and a real redis-server."""

import json
import shutil
import signal
from urllib.request import urlopen

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import eventually
from tacl.store.records import Version

pytestmark = pytest.mark.usefixtures("redis_program")

CONFIG = """
[scheduler]
lease = "2s"
listen = "127.0.0.1:0"

[models.m]
data = "data"
command = "sh train.sh"
train_on = "new"
within = "5m"
retries = 1
settle = 0
"""
# The model is every row that it has been given. It waits while a file "hold" is there.
TRAINER = """
touch started
while [ -e hold ]; do sleep 0.02; done
[ -z "$TACL_BASE" ] || cp "$TACL_BASE/rows" "$TACL_OUT/rows"
while read -r file; do tail -n +2 "$file" >> "$TACL_OUT/rows"; done < "$TACL_DATA"
"""


def prepare(project, trainer=TRAINER):
    (project.folder / "data").mkdir()
    (project.folder / "tacl.toml").write_text(CONFIG)
    (project.folder / "train.sh").write_text(trainer)


def rows(project):
    file = project.folder / "models/m/current/rows"
    return file.read_text().split() if file.exists() else []


def test_init_up_and_a_copy_publish_a_version(project):
    assert project.tacl("init").returncode == 0
    up = project.up()
    assert "already running" in project.tacl("up").stderr
    copy = shutil.copytree(project.folder, project.folder / "copy", ignore=shutil.ignore_patterns("redis"))
    assert "not running here" in project.tacl("pause", "demand", "-c", str(copy / "tacl.toml")).stderr
    for week in (1, 2):
        shutil.copy(project.folder / f"samples/week-{week}.csv", project.folder / "data/demand")
        eventually(lambda week=week: len(project.said("published")) == week)
    assert json.loads((project.folder / "models/demand/current/weights.json").read_text())["temperature"] > 2
    live = project.model("demand").live()
    assert (live.version, live.parent, live.data.amount.rows) == (2, 1, 168) and live.energy.total_j > 0

    eventually(lambda: project.status()["models"]["demand"]["requests"]["tally"]["outcomes"] == {"published": 2})
    assert "v2" in project.tacl("status").stdout
    families = text_string_to_metric_families(urlopen(project.status()["metrics_url"]).read().decode())
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["tacl_requests_total", "demand"] == samples["tacl_request_latency_seconds_count", "demand"] == 2
    assert samples["tacl_bound_violations_total", "demand"] == samples["tacl_queue_depth", "demand"] == 0
    assert sum(samples["tacl_energy_joules_total", "demand", source] for source in ("measured", "estimated")) > 0
    assert samples["tacl_planning_seconds_count",] > 0
    assert "all the same" in project.tacl("replay", "--save", "live.log").stdout
    assert "all the same" in project.tacl("replay", "live.log").stdout

    children = up.children(recursive=True)
    up.send_signal(signal.SIGINT)
    assert up.wait() == 0 and not any(child.is_running() for child in children)
    assert "all the same" in project.tacl("replay").stdout
    stopped = project.tacl("status")
    assert stopped.returncode == 3 and "v2" in stopped.stdout and "not running" in stopped.stdout


@pytest.mark.parametrize("victim", ["scheduler", "watch", "worker", "redis", "up", "everything"])
def test_kill_9_midway_publishes_exactly_once(project, victim):
    prepare(project)
    (project.folder / "hold").touch()
    up = project.up()
    project.add("first")
    eventually((project.folder / "started").exists)
    parts = {"redis" if "-server" in child.name() else child.cmdline()[4]: child for child in up.children()}
    parts["up"] = up
    for process in [up, *parts.values()] if victim == "everything" else [parts[victim]]:
        process.kill()
    if victim in ("up", "everything"):
        up.wait()
        project.up()
    (project.folder / "hold").unlink()
    eventually(lambda: rows(project))
    project.add("second")
    eventually(lambda: "second" in rows(project))
    assert rows(project) == ["first", "second"]
    assert [r.change.version for r in project.model("m").records() if isinstance(r.change, Version)] == [1, 2]
    assert "all the same" in project.tacl("replay").stdout and "Traceback" not in project.output


def test_a_start_after_kill_9_waits_for_the_old_worker_to_hand_over(project):
    prepare(project, 'echo start > "$TACL_REPORTS"; read -r _ < "$TACL_ANSWERS"' + TRAINER)
    (project.folder / "tacl.toml").write_text(CONFIG + "epochs = 2\n[worker]\ngrace = '8s'\n")
    (project.folder / "hold").touch()
    up = project.up()
    project.add("first")
    eventually((project.folder / "started").exists)
    up.kill()
    up.wait()
    project.up()
    eventually(lambda: len(project.said("leg started")) == 2)
    assert project.said("leg interrupted") and not project.said("attempt failed")


def test_a_failing_trainer_is_told_in_its_own_words_and_its_data_is_learnt_once_it_is_mended(project):
    prepare(project, "echo 'no column called price' >&2; exit 3")
    project.up()
    project.add("first")
    [failure, *_] = eventually(lambda: project.said("failed"))
    assert "no column called price" in failure["reason"]
    eventually(lambda: "no column called price" in project.tacl("status").stdout)
    (project.folder / "data/torn.csv").write_text('row\n"open')
    for words in ("1 file to try again within", "1 unfinished (torn.csv: its last line has no end)"):
        eventually(lambda words=words: words in project.tacl("status").stdout)
    (project.folder / "train.sh").write_text(TRAINER)
    project.tacl("submit", "m", "--wait")
    assert eventually(lambda: rows(project)) == ["first"] and "Traceback" not in project.output


def test_when_redis_is_lost_entirely_unlearnt_data_is_requested_again(project):
    prepare(project)
    up = project.up()
    project.add("first")
    eventually(lambda: rows(project))
    (project.folder / "hold").touch()
    (project.folder / "started").unlink()
    project.add("second")
    eventually((project.folder / "started").exists)
    [redis] = [child for child in up.children() if "-server" in child.name()]
    shutil.rmtree(project.folder / ".tacl/redis/appendonlydir")
    redis.kill()
    eventually(lambda: not redis.is_running() or redis.status() == psutil.STATUS_ZOMBIE)
    (project.folder / "hold").unlink()
    eventually(lambda: "second" in rows(project))
    assert rows(project) == ["first", "second"]


def test_a_model_that_no_worker_fits_is_named_once_and_is_at_risk_without_a_bound(project):
    prepare(project)
    (project.folder / "tacl.toml").write_text(CONFIG.replace('within = "5m"', 'classes = ["absent"]'))
    project.up()
    project.add("first")
    eventually(lambda: project.status()["models"]["m"]["condition"] == "at risk")
    [warning] = project.said("needs attention")
    assert "no worker can run it" in warning["what"]


def test_a_second_project_is_refused_the_namespace_of_the_first(project, real_redis):
    prepare(project)
    for folder in (project.folder, project.folder / "other"):
        folder.mkdir(exist_ok=True)
        (folder / "tacl.toml").write_text(f'redis = "{real_redis.url}"\n{CONFIG}')
    project.start("scheduler")
    eventually(lambda: project.status()["page_url"], 200)
    for command in ("up", "scheduler", "watch", "worker", "submit m"):
        refused = project.tacl(*command.split(), "-c", "other/tacl.toml")
        assert refused.returncode == 1 and 'its own "namespace"' in refused.stderr


def test_a_stop_does_not_wait_for_the_planner_to_compile(project):
    prepare(project)
    project.env["NUMBA_CACHE_DIR"] = str(project.folder / "compiled")
    up = project.start("up")
    eventually(lambda: list((project.folder / "compiled").glob("*")))
    children = up.children()
    up.send_signal(signal.SIGINT)
    assert up.wait() == 0 and not any(child.is_running() for child in children)
    assert not list((project.folder / "compiled").rglob("*sweep*.nbc"))
