import pytest

from worker_rig import rigged


@pytest.fixture
def rig(tmp_path, fake_redis_url, monkeypatch):
    with rigged(tmp_path, fake_redis_url, monkeypatch) as rig:
        yield rig


@pytest.fixture
def real_rig(tmp_path, real_redis, monkeypatch):
    with rigged(tmp_path, real_redis.url, monkeypatch) as rig:
        yield rig
