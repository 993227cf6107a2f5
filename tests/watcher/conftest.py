import pytest

from learning import Project


@pytest.fixture
def project(tmp_path, fake_redis_url):
    made = []

    def make(settings="", **options):
        made.append(Project(tmp_path / str(len(made)), fake_redis_url, settings, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()
