"""Each deployment file passes its own tool's check, and agrees with tacl on what that tool cannot know."""

import os
import shutil
import subprocess
import sys
from socket import AF_UNIX, socket

import pytest
import redis
import yaml
from typer.main import get_command

from manual import OPS, ROOT, program, run
from support import eventually
from tacl import config
from tacl.bus import Bus, safety
from tacl_ops import cli
from tacl_workers.agent import GOODBYE_S, KILL_S

STOPPING_S = config.WorkerConfig().grace + KILL_S + GOODBYE_S


def assert_tacl_takes(words):
    group = get_command(cli.build())
    group.get_command(None, words[0]).make_context(words[0], list(words[1:]))


@pytest.fixture
def compose(tmp_path):
    shutil.copytree(OPS / "docker", tmp_path / "docker", ignore=shutil.ignore_patterns("secrets"))
    (tmp_path / "docker/secrets").mkdir()
    for name in ("redis_password", "grafana_password", "tacl_token"):
        (tmp_path / f"docker/secrets/{name}").write_text("sesame\n")
    return yaml.safe_load(run("docker-compose", "--file", "compose.yml", "config", cwd=tmp_path / "docker"))["services"]


@pytest.fixture(scope="module")
def kubernetes():
    tool = program("kustomize", "kubectl")
    verb = "build" if tool.endswith("kustomize") else "kustomize"
    return {
        (each["kind"], each["metadata"]["name"]): each
        for each in yaml.safe_load_all(run(tool, verb, OPS / "kubernetes"))
    }


def pod(kubernetes, name, kind="Deployment"):
    return kubernetes[kind, name]["spec"]["template"]["spec"]


@pytest.mark.parametrize("name", ["scheduler", "watcher", "worker"])
def test_systemd_finds_no_fault_in_the_unit(name, tmp_path):
    text = (OPS / f"systemd/tacl-{name}.service").read_text()
    (unit := tmp_path / f"tacl-{name}.service").write_text(text.replace("/opt/tacl/bin/tacl", sys.executable))
    # It only warns of a key that it does not know.
    assert unit.name not in run("systemd-analyze", "verify", unit)
    assert_tacl_takes(text.split("/opt/tacl/bin/tacl")[1].splitlines()[0].split())
    assert name != "worker" or int(text.split("TimeoutStopSec=")[1].split()[0]) > STOPPING_S


def test_compose_takes_the_file_and_opens_only_loopback(compose):
    for name in ("scheduler", "watcher", "worker"):
        assert_tacl_takes(compose[name]["command"])
    assert int(compose["worker"]["stop_grace_period"].removesuffix("s")) > STOPPING_S
    ports = [port for service in compose.values() for port in service.get("ports", ())]
    assert len(ports) == 3 and all("127.0.0.1" in str(port) for port in ports)
    services = yaml.safe_load((OPS / "docker/compose.yml").read_text())["services"].values()
    mounted = [each.split(":")[0] for service in services for each in service["volumes"] if each.startswith(".")]
    assert mounted and all((OPS / "docker" / path).is_dir() for path in mounted)
    [job] = yaml.safe_load((OPS / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    assert job["authorization"]["credentials_file"].removeprefix("/run/secrets/") in str(
        compose["prometheus"]["secrets"]
    )


def test_kubernetes_objects_fit_their_schemas(kubernetes):
    validate = pytest.importorskip("kubernetes_validate.utils")
    assert len(kubernetes) == 10
    for each in kubernetes.values():
        validate.validate(each, validate.latest_version(), strict=True)


def test_kubernetes_runs_two_schedulers_and_gpu_workers_without_root(kubernetes):
    for name in ("scheduler", "watcher", "gpu-worker"):
        (container,) = pod(kubernetes, name)["containers"]
        assert_tacl_takes(container["args"])
        assert pod(kubernetes, name)["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert "/tmp" in [mount["mountPath"] for mount in container["volumeMounts"]]
    settings = config.load(OPS / "kubernetes/tacl.toml")
    (scheduler,), (worker,) = (pod(kubernetes, name)["containers"] for name in ("scheduler", "gpu-worker"))
    assert kubernetes["Deployment", "scheduler"]["spec"]["replicas"] == 2
    assert settings.scheduler.listen == f"0.0.0.0:{scheduler['ports'][0]['containerPort']}"
    assert settings.worker.scratch in [mount["mountPath"] for mount in worker["volumeMounts"]]
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert pod(kubernetes, "gpu-worker")["terminationGracePeriodSeconds"] > STOPPING_S


def is_listening(path):
    with socket(AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@pytest.mark.parametrize("platform", ["compose", "kubernetes"])
def test_the_containers_redis_command_makes_a_redis_that_tacl_trusts(platform, request, tmp_path):
    program("redis-server")
    found = request.getfixturevalue(platform)
    if platform == "compose":
        script = found["redis"]["command"][2].replace("$$", "$").replace("/run/secrets", "docker/secrets")
    else:
        script = pod(found, "redis", "StatefulSet")["containers"][0]["command"][2]
    script = script.replace("appendonly", "port 0\nunixsocket socket\nappendonly")
    env = os.environ | {"REDISCLI_AUTH": "sesame"}
    with subprocess.Popen(["sh", "-c", script], cwd=tmp_path, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            (short := tmp_path.parent / platform).symlink_to(tmp_path / "socket")
            eventually(lambda: is_listening(short))
            assert safety.check(Bus(f"unix://{short}?password=sesame").connection)
            with pytest.raises(redis.AuthenticationError):
                redis.Redis(unix_socket_path=str(short), protocol=2).ping()
        finally:
            server.kill()


def test_the_composed_project_trains_as_it_stands(project, real_redis):
    assert project.tacl("init").returncode == 0
    text = (OPS / "docker/project/tacl.toml").read_text().replace("/var/lib/tacl/", "").replace("0.0.0.0:9465", "")
    (project.folder / "tacl.toml").write_text(f'redis = "{real_redis.url}"\n' + text[text.index("store =") :])
    project.up()
    shutil.copy(project.folder / "samples/week-1.csv", project.folder / "data/demand")
    assert eventually(project.model("demand").live).version == 1


def test_the_dockerfile_copies_only_what_its_context_has():
    lines = [line.split() for line in (OPS / "docker/Dockerfile").read_text().splitlines()]
    sources = [path for line in lines if line[:1] == ["COPY"] and "--" not in line[1] for path in line[1:-1]]
    let_in = [line[1:] for line in (OPS / "docker/Dockerfile.dockerignore").read_text().split() if line[0] == "!"]
    assert sorted(sources) == sorted(let_in) and all((ROOT / path).exists() for path in sources)


@pytest.mark.parametrize(("command", "has_cache"), [("scheduler", True), ("worker", False)])
def test_the_entry_point_puts_the_compiled_planner_where_numba_can_write(command, has_cache, tmp_path):
    (tmp_path / "compiled").mkdir()
    (tmp_path / "compiled/kernel").write_text("compiled")
    (tmp_path / "tacl").write_text('#!/bin/sh\necho "$1"; [ -z "$NUMBA_CACHE_DIR" ] || cat "$NUMBA_CACHE_DIR"/*')
    (tmp_path / "tacl").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "TMPDIR": str(tmp_path)}
    for _ in ("a start", "a restart"):
        said = run(shutil.copy(OPS / "docker/entrypoint", tmp_path), command, env=env)
        assert said.split() == [command, *["compiled"] * has_cache]


def test_shellcheck_finds_no_fault_in_the_scripts():
    scripts = [OPS / "containers/contain", OPS / "docker/entrypoint", OPS / "slurm/worker.sbatch", *ROOT.glob(".ci/*")]
    scripts += [ROOT / "tests/clusters" / name for name in ("install", "kubernetes", "run", "slurm")]
    assert not run("shellcheck", *scripts)


def test_the_workers_unit_lets_nvidia_modprobe_run():
    assert "NoNewPrivileges" not in (OPS / "systemd/tacl-worker.service").read_text()


def test_the_kubernetes_example_runs_the_python_that_the_manual_installs_its_packages_in():
    python = config.load(OPS / "kubernetes/tacl.toml").model("demand").command.split()[0]
    assert f"python -m venv {python.removesuffix('/bin/python')} " in (ROOT / "docs/deployment.md").read_text()


@pytest.mark.parametrize(
    ("env", "until"),
    [
        ({"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}, "--until 2030-01-02T00:00:00 "),
        ({"SLURM_JOB_ID": "9"}, ""),
    ],
)
def test_a_slurm_job_finds_its_own_end_in_an_array_and_may_have_none(env, until, tmp_path):
    ends = "7) echo 2030-01-01T00:00:00; echo 2030-01-02T00:00:00;; 7_2) echo 2030-01-02T00:00:00;; *) echo NONE;;"
    for name, script in {"squeue": f"case $3 in {ends} esac", "tacl": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    said = run("sh", OPS / "slurm/worker.sbatch", "--workers", "0", env=env | {"PATH": f"{tmp_path}:{os.defpath}"})
    assert said.strip() == f"worker --name slurm-{env['SLURM_JOB_ID']} {until}--workers 0"
