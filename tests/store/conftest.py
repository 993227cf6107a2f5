import logging
import os
import shutil
import subprocess
import threading
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest

from redis_servers import free_port
from support import eventually
from tacl.bus.messages import new_id

# MinIO takes no password of fewer than eight characters.
KEY = "dummy-key"


@pytest.fixture(scope="session")
def moto():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # S3 alone: moto's whole server lists its own folder at each request, to find out which service is meant.
    app = pytest.importorskip("moto.server").create_backend_app("s3")
    server = pytest.importorskip("werkzeug.serving").make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    program = shutil.which("minio") or pytest.skip("needs minio")
    folder, address = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{free_port()}"
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": KEY, "HOME": str(folder), "PATH": os.environ["PATH"]}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}

    def is_ready():
        assert server.poll() is None
        with suppress(OSError):
            return build_opener(ProxyHandler({})).open(f"http://{address}/minio/health/cluster").status == 200

    with subprocess.Popen([program, "server", "--quiet", "--address", address, folder / "data"], env=env) as server:
        try:
            eventually(is_ready)
            yield f"http://{address}"
        finally:
            server.kill()


def new_bucket(request, monkeypatch):
    s3fs, endpoint = pytest.importorskip("s3fs"), request.getfixturevalue(request.param)
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, endpoint)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, KEY)
    system, url = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False), f"s3://b{new_id()}"
    system.mkdir(url)
    return system, url


@pytest.fixture(params=["moto", "minio"])
def bucket(request, monkeypatch):
    """The file system and the URL of an empty bucket on loopback."""
    return new_bucket(request, monkeypatch)


@pytest.fixture(params=["folder", "moto", "minio"])
def store_url(request, tmp_path, monkeypatch):
    return str(tmp_path / "my modèles") if request.param == "folder" else new_bucket(request, monkeypatch)[1] + "/m"
