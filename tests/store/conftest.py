import logging

import pytest

from tacl.bus.messages import new_id


@pytest.fixture(scope="session")
def s3_endpoint():
    pytest.importorskip("s3fs")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The file system and the URL of an empty bucket on loopback."""
    import s3fs

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3_endpoint)
    system, url = s3fs.S3FileSystem(endpoint_url=s3_endpoint, use_listings_cache=False), f"s3://b{new_id()}"
    system.mkdir(url)
    return system, url


@pytest.fixture(params=["folder", "s3"])
def store_url(request, tmp_path):
    return str(tmp_path / "my modèles") if request.param == "folder" else request.getfixturevalue("bucket")[1] + "/m"
