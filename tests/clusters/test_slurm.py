"""Pools on a real Slurm of one node, which has four cores and two partitions, `low` and `high`."""

import shutil

import pytest

from clusters.engines import Slurm, inside, starter_project
from manual import OPS, blocks, run

pytestmark = inside("slurm")


@pytest.fixture
def engine(project):
    return Slurm(project.folder)


def test_by_the_manual_new_data_starts_a_worker_which_publishes_and_goes(project, real_redis, rig):
    shutil.copy(OPS / "slurm/worker.sbatch", project.folder)
    starter_project(project, real_redis.url, *blocks("pools", "On Slurm", "toml"))
    check, up = (line.split()[1:] for line in blocks("pools", "On Slurm", "sh")[0].splitlines())
    assert (checked := project.tacl(*check)).returncode == 0 and "sbatch accepts" in checked.stdout, checked.stdout
    project.up(*up[1:])
    assert rig.until(project.model("demand").live).version == 1
    rig.until(lambda: not rig.jobs() and not project.status()["classes"][0]["pool"]["up"])
    pool = project.status()["classes"][0]["pool"]
    assert pool["starts"] == 1 and pool["rent"] == pytest.approx(0.4 * pool["up_s"] / 3600) and pool["up_s"] > 0


def test_a_hooked_update_survives_a_preemption_with_the_same_weights(rig, engine):
    def preempt():
        run("sbatch", "--partition=high", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")

    rig.interrupt_an_update(engine.table(), preempt)


def test_a_start_that_fails_or_waits_is_named_with_slurms_reason(rig, engine):
    rig.configure(engine.table("--partition=missing"))
    assert "invalid partition" in rig.project.tacl("doctor").stdout
    other = run("sbatch", "--parsable", "--cpus-per-task=4", "--output=/dev/null", "--wrap=sleep 600").strip()
    rig.start()
    rig.write()
    rig.trouble("invalid partition specified: missing")
    engine.table()
    rig.trouble("is PENDING (Resources)")
    run("scancel", other)
    rig.settle()


def test_killed_schedulers_leave_no_job_and_touch_no_other(rig, engine):
    name = "--job-name=tacl-somebody-elses"
    other = run("sbatch", "--parsable", name, "--hold", "--output=/dev/null", "--wrap=true").strip()
    rig.kill_schedulers(engine.table(), starts=4)
    assert run("squeue", "--noheader", "--format=%i").split() == [other]
