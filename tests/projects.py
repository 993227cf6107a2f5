"""Fixtures of the tests that drive a project by hand."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from learning import Project
from tacl.bus.messages import new_id


@pytest.fixture
def project(tmp_path, real_redis):
    made = []

    def make(settings="", **options):
        made.append(Project(tmp_path / str(len(made)), real_redis.url, settings, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture(scope="session")
def postgres_socket():
    """The folder of a server's socket. It listens on no port."""
    programs = sorted(Path("/usr/lib/postgresql").glob("*/bin")) or [Path(shutil.which("initdb") or "/none").parent]
    if not (programs[-1] / "initdb").exists():
        pytest.skip("PostgreSQL is not installed")
    pytest.importorskip("psycopg")
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:

        def run(program, *words):
            subprocess.run(
                [programs[-1] / program, *words], user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL
            )

        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        run(
            "initdb", "-D", "db", "-U", "tacl", "-A", "scram-sha-256", "--pwfile", "password", "-E", "UTF8", "--no-sync"
        )
        run("pg_ctl", "-D", "db", "-l", "log", "-o", f"-k {folder} -h '' -F", "-w", "start")
        yield folder
        run("pg_ctl", "-D", "db", "-m", "immediate", "stop")


PASSWORD = "made-up-4711"


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """An engine, whose `address` is the URL of its empty database."""
    sa = pytest.importorskip("sqlalchemy")
    address = f"sqlite:///{tmp_path}/shop.db"
    if request.param == "postgresql":
        address = f"postgresql://tacl:{PASSWORD}@/{{}}?host={request.getfixturevalue('postgres_socket')}"
        with sa.create_engine(
            address.format("postgres"), poolclass=sa.NullPool, isolation_level="AUTOCOMMIT"
        ).connect() as first:
            first.exec_driver_sql(f"CREATE DATABASE {(name := 'd' + new_id())}")
        address = address.format(name)
    engine = sa.create_engine(address)

    def run(*statements):
        with engine.begin() as connection:
            return [connection.exec_driver_sql(each) for each in statements][-1]

    engine.address, engine.run = address, run
    yield engine
    engine.dispose()
