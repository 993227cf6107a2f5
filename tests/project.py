"""A project folder and the real `tacl` processes in it."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil

from support import eventually
from tacl.store import Store

TACL = [sys.executable, "-m", "tacl_ops"]


class Project:
    def __init__(self, folder):
        self.folder, self._started = folder, []
        self._log = folder / "output.log"
        self.env = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}

    def tacl(self, *words, **env):
        return subprocess.run([*TACL, *words], cwd=self.folder, env=self.env | env, capture_output=True, text=True)

    def start(self, *words):
        with self._log.open("a") as log:
            process = psutil.Popen([*TACL, *words], cwd=self.folder, env=self.env, stdout=log, stderr=log)
        self._started.append(process)
        return process

    def up(self, *words):
        before = len(self.said("tacl is up"))
        process = self.start("up", *words)
        eventually(lambda: len(self.said("tacl is up")) > before or process.poll() is not None, 200)
        assert process.poll() is None, self.output
        self._started += process.children()
        return process

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def said(self, event):
        lines = (json.loads(line) for line in self.output.splitlines(keepends=True) if line.endswith("}\n"))
        return [line for line in lines if line["event"] == event]

    def add(self, name):
        """A table of one row appears in "data"."""
        (hidden := self.folder / "data" / ".new").write_text(f"row\n{name}\n")
        hidden.rename(self.folder / "data" / f"{name}.csv")

    def status(self):
        return json.loads(self.tacl("status", "--json").stdout)

    def model(self, name):
        return Store(str(self.folder / "models")).model(name)

    def close(self):
        """End all that this project started."""
        for process in [each for each in self._started if each.is_running()]:
            with suppress(psutil.Error):
                self._started += process.children(recursive=True)
        # Parents first, or `tacl up` might start a dead child again.
        for process in sorted(self._started, key=lambda each: not isinstance(each, psutil.Popen)):
            with suppress(psutil.Error):
                process.kill()
        print(self.output)
