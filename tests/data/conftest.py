import pytest

from projects import database, postgres_socket, project  # noqa: F401
from store.conftest import moto  # noqa: F401
from tacl.bus.messages import new_id


@pytest.fixture
def bucket(moto, monkeypatch):  # noqa: F811
    """The file system and the URL of an empty bucket on loopback."""
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, moto)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    system = pytest.importorskip("s3fs").S3FileSystem(endpoint_url=moto, use_listings_cache=False)
    system.mkdir(url := f"s3://b{new_id()}")
    return system, url
