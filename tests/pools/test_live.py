"""Pools of the `command` engine, with real schedulers and workers. tests/clusters does the same on real clusters."""

import json
from urllib.request import urlopen

import pytest

from clusters.engines import Command
from clusters.rig import Rig
from redis_servers import free_port


@pytest.fixture
def engine(project):
    return Command(project.folder)


@pytest.fixture
def rig(project, real_redis, engine):
    yield Rig(project, real_redis.url, engine.jobs)
    project.close()
    engine.clear()


def test_a_worker_comes_and_goes_and_its_rent_is_the_same_everywhere(rig, engine):
    def read(*words):
        return json.loads(rig.project.tacl(*words, "--json").stdout)

    rig.configure(engine.table(more="idle_watts = 100\n"))
    file, address = rig.folder / "tacl.toml", f"127.0.0.1:{free_port()}"
    file.write_text(file.read_text().replace('listen = ""', f'listen = "{address}"'))
    rig.start()
    rig.write()
    rig.settle()
    pool = rig.until(lambda: (own := rig.pool()).starts and not own.up and own)
    assert pool.starts == 1 and pool.rent == pytest.approx(pool.up_s / 1000) and pool.boot_s < pool.up_s
    lines = {line["model"]: line for line in read("report")}
    assert lines["a"]["rent"] + lines["(pool own)"]["rent"] == pytest.approx(pool.rent)
    assert lines["(pool own)"]["estimated_kwh"] == pytest.approx(100 * pool.up_s / 3.6e6)
    assert read("explain", "a")["rent"] == pytest.approx(lines["a"]["rent"]) and lines["a"]["rent"] > pool.boot_s / 1000
    assert all("Rent" in rig.project.tacl(*words.split()).stdout for words in ("status", "explain a", "report"))
    page, metrics = (urlopen(f"http://{address}/{path}").read().decode() for path in ("", "metrics"))
    assert "Pools" in page and "Rent, " in page and f'tacl_pool_rent_total{{pool="own"}} {pool.rent}' in metrics
    assert rig.project.tacl("export", "past").returncode == 0
    assert rig.project.tacl("simulate", "past", "--out", "out").returncode == 0
    bills = json.loads((rig.folder / "out/summary.json").read_text())["policies"]
    assert all(each["rent"] > pool.boot_s / 1001 for each in bills.values())


def test_a_hooked_update_survives_a_preemption_with_the_same_weights(rig, engine):
    rig.interrupt_an_update(engine.table(), lambda: engine.jobs()[0].terminate())


def test_a_worker_leaves_without_its_scheduler_and_when_its_stop_command_does_nothing(rig, engine):
    table = engine.table(more='min = 1\nleave_after = "6s"\n').replace("stop = '", "stop = 'exit 0; ")
    rig.configure(table)
    rig.start()
    rig.until(lambda: (pool := rig.pool()) and pool.up)
    (first,) = engine.jobs()
    assert rig.project.tacl("drain", "own-1").returncode == 0
    rig.until(lambda: (jobs := engine.jobs()) and first not in jobs and rig.pool().up)
    rig.scheduler.kill()
    rig.until(lambda: not engine.jobs())
    assert "there has been no scheduler for 6.0s" in (rig.folder / "workers.log").read_text()


@pytest.mark.parametrize(
    ("start", "said"),
    [("echo no quota >&2; exit 3", "command failed: no quota"), ("true", "has not joined")],
)
def test_work_goes_round_a_cheaper_pool_that_gives_no_worker(rig, engine, start, said):
    broken = f'[pools.cheap]\nengine = "command"\nstart = "{start}"\nstop = "true"\nmax = 1\nboot = "1s"\n'
    rig.configure(broken + engine.table())
    rig.start()
    rig.write()
    rig.until(lambda: (pool := rig.pool("cheap")) and said in pool.trouble)
    rig.settle()
    rig.until(lambda: rig.pool("own").starts)
    assert not rig.pool("cheap").rent


def test_killed_schedulers_leave_no_worker(rig, engine):
    rig.kill_schedulers(engine.table(), starts=3)
    rig.until(lambda: not list((rig.folder / "models/_tacl/pools").glob("*/started.*")))
