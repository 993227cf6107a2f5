"""The demo's project in a temporary folder, with `tacl up` over fakeredis and a serving process."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from importlib.resources import files
from pathlib import Path
from typing import Self

import structlog

from tacl.config import load
from tacl.errors import TaclError
from tacl_ops.local import fake_redis, up

# Each model, and the direction in which its camera slips.
MODELS = {"left": -1, "right": 1}


class DemoProject:
    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tacl-demo-")))
            self.redis_url = stack.enter_context(fake_redis.serving())
            self._log = stack.enter_context((self.folder / "log").open("a"))
            structlog.configure(logger_factory=structlog.WriteLoggerFactory(self._log))
            # The demo must never reach a Redis that is in real use.
            os.environ.pop("TACL_REDIS", None)
            self._write_project()
            stop = threading.Event()
            self._up = threading.Thread(target=self._run, args=(stop,))
            self._up.start()
            stack.callback(self._up.join)
            stack.callback(stop.set)
            self._server = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "serve.py", *MODELS],
                    cwd=self.folder,
                    text=True,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    start_new_session=True,
                )
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def is_running(self) -> bool:
        return self._up.is_alive() and self._server.poll() is None

    def last_lines(self) -> str:
        return "\n".join((self.folder / "log").read_text().splitlines()[-20:])

    def accuracies(self, version: int) -> tuple[float, float]:
        """The models' mean accuracy in their first version, and in this one, as the server has loaded them."""
        assert self._server.stdout is not None
        print(version, file=self._server.stdin, flush=True)
        if not (answer := self._server.stdout.readline().split()):
            raise TaclError(f"the demo's server ended. Its last lines:\n{self.last_lines()}")
        return float(answer[0]), float(answer[1])

    def _write_project(self) -> None:
        here = files(__package__)
        for name in ("train.py", "serve.py"):
            (self.folder / name).write_text((here / name).read_text())
        command = json.dumps([sys.executable, "train.py"], ensure_ascii=False)
        settings = (here / "tacl.toml").read_text().replace('"python train.py"', command)
        (self.folder / "tacl.toml").write_text(f'redis = "{self.redis_url}"\n{settings}')
        for model in MODELS:
            (self.folder / "data" / model).mkdir(parents=True)

    def _run(self, stop: threading.Event) -> None:
        with suppress(up.PartFailed):
            up.run(load(self.folder / "tacl.toml"), stop, cpu_workers=1, output=self._log)
