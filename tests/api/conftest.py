import json
import tempfile
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

from conftest import RedisServer
from daemons import Pool
from operate.conftest import tacl  # noqa: F401
from support import eventually
from tacl import config
from tacl.actions import tokens
from tacl.actions.operations import ROLES
from tacl_ops.local.private_redis import find_server

MODELS = {"ours": "growth", "ours-too": "growth", "theirs": "risk", "nobodys": None}


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict

    @property
    def json(self):
        return json.loads(self.text)


class Served(Pool):
    """A pool whose scheduler serves the API. It has a token for each role, and "growth", a team's maintainer."""

    def __init__(self, folder, url):
        super().__init__(folder, url)
        self.tokens = {role: self.token(role, role) for role in ROLES}
        self.tokens["growth"] = self.token("growth", "maintainer", "growth")

    def write(self, models, more=""):
        super().write([], more)
        tables = (
            f'[models.{name}]\nwithin = "5m"\nepochs = 2\nretries = 0\n' + f'team = "{team}"\n' * bool(team)
            for name, team in MODELS.items()
        )
        (data := self.path.parent / "data").mkdir()
        (data / "a.csv").write_text("x\n1\n")
        tables = *tables, '[models.fed]\ndata = "data"\ntrain_on = "all"\nepochs = 2\n'
        self.path.write_text(self.path.read_text().replace('listen = ""', 'listen = "127.0.0.1:0"') + "".join(tables))
        self.config = config.load(self.path)

    def token(self, name, role, team=None, lifetime_s=None):
        return tokens.create(self.config, name, role, team, lifetime_s, "tests")

    def ask(self, method, path, token=None, body=None, url=None, **headers):
        """`token` is one of `tokens` by name, or a token itself."""
        if token:
            headers["Authorization"] = f"Bearer {self.tokens.get(token, token)}"
        with closing(HTTPConnection(urlsplit(url or self.page_url).netloc, timeout=120)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            reply = connection.getresponse()
            return Answer(reply.status, reply.read().decode(), {key.lower(): own for key, own in reply.getheaders()})


@pytest.fixture(scope="module")
def served():
    if (program := find_server()) is None:
        pytest.skip("needs redis-server or valkey-server")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (redis := RedisServer(program, Path(folder))).start()
        stack.callback(redis.kill)
        pool = Served(Path(folder), redis.url)
        stack.enter_context(pool.scheduler())
        stack.enter_context(pool.workers())
        pool.page_url = eventually(lambda: (status := pool.client.status()).classes and status.page_url, 200)
        yield pool
