import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from project import Project
from support import eventually
from tacl.bus import Bus
from tacl.errors import Unreachable
from tacl_ops.local import fake_redis
from tacl_ops.local.private_redis import find_server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

SITE = Path(__file__).with_name("site")
runpy.run_path(str(SITE / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
# Idle BLAS threads spin, on cores that other tests need.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

# These begin first, so that no process is left to run one of them alone at the end.
LONGEST = """
    local/test_up.py faults/test_simulation.py pools/test_live.py monitoring/test_prometheus.py store/test_fencing.py
    local/test_mishaps.py operate/test_browser.py worth/test_live.py chaos/test_chaos.py gangs/test_torchrun.py
    docs/test_tutorial.py tune/test_command.py hook/test_lightning.py store/test_damage.py data/test_histories.py
    bus/test_replicas.py scheduler/test_daemon.py notify/test_mlflow.py provenance/test_journey.py bus/test_loss.py
    deployment/test_until.py workers/test_sharing.py workers/test_agent.py deployment/test_files.py hook/test_hook.py
    tune/test_evolution.py store/test_store.py scheduler/test_isolation.py watcher/test_setbacks.py hook/test_pacing.py
""".split()  # noqa: SIM905


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """No test may reach the Redis, the config or the cloud account of whoever runs it."""
    for name in (
        "TACL_REDIS",
        "TACL_CONFIG",
        "TACL_URL",
        "TACL_TOKEN",
        "TACL_TOKEN_FILE",
        "AWS_PROFILE",
        "AWS_SESSION_TOKEN",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(autouse=True)
def _own_s3_client():
    """fsspec keeps its clients, and one that an earlier test made would talk to that test's server."""
    if s3fs := sys.modules.get("s3fs"):
        s3fs.S3FileSystem.clear_instance_cache()


class RedisServer:
    """A durable redis-server on a socket, which a test may kill and start again."""

    def __init__(self, program, folder):
        self.folder, self.url = folder, f"unix://{folder}/socket"
        self.command = [program, "--port", "0", "--unixsocket", f"{folder}/socket", "--dir", str(folder)]
        self.command += ["--appendonly", "yes", "--save", ""]

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        try:
            return Bus(self.url).outcomes(["any"]) == {}
        except Unreachable:
            return False


@pytest.fixture
def redis_program():
    program = find_server()
    if program is None:
        pytest.skip("needs redis-server or valkey-server")
    return program


@pytest.fixture
def real_redis(redis_program):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        server = RedisServer(redis_program, Path(folder))
        server.start()
        yield server
        server.kill()


@pytest.fixture
def fake_redis_url():
    with fake_redis.serving() as url:
        yield url


@pytest.fixture(params=["fakeredis", "redis-server"])
def redis_url(request):
    if request.param == "fakeredis":
        return request.getfixturevalue("fake_redis_url")
    return request.getfixturevalue("real_redis").url


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my projéct"
    folder.mkdir()
    yield (made := Project(folder))
    made.close()
