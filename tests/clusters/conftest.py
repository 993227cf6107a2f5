import pytest

from clusters.rig import Rig


@pytest.fixture
def rig(project, real_redis, engine):
    yield Rig(project, real_redis.url, engine.jobs)
    project.close()
    engine.clear()
