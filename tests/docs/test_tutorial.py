"""Follows the tutorial with real processes, from its second section on: tacl is installed already."""

import re
import signal
import subprocess
import time

import pytest

from manual import page
from support import eventually

# These only look, so they are repeated until tacl has got there, as a reader would.
LOOKING = re.compile(r"tacl (status|explain \w+|held \w+|versions \w+|report)")
# Which of these are printed depends on the machine, its speed and its sensors.
INCIDENTAL = {"ago", "just", "now", "ms", "estimated", "measured"}


def words(output):
    """Its plain words and versions: no time, id, amount or name of hardware."""
    return set(re.findall(r"(?<!\S)(?:[A-Za-z][a-z]+|v\d+)(?=[.,:;]?(?!\S))|ersion \d+", output)) - INCIDENTAL


class Reader:
    def __init__(self, project):
        self.project, self.up = project, None

    def run(self, command):
        project = self.project
        done = subprocess.run(command, shell=True, cwd=project.folder, env=project.env, capture_output=True, text=True)
        assert done.returncode == 0 or LOOKING.fullmatch(command), f"{command}: {done.stderr}"
        return done.stdout

    def sh(self, text):
        for command in text.splitlines():
            if command == "tacl up":
                self.up = self.project.up()
            elif command.startswith("cd "):
                self.project.folder /= command.removeprefix("cd ")
            else:
                self.run(command)

    def console(self, text):
        for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            self.expect(*step.split("\n", 1))

    def expect(self, command, shown):
        give_up_s = time.monotonic() + 90 * bool(LOOKING.fullmatch(command))
        while missing := words(shown) - words(said := self.run(command)):
            assert time.monotonic() < give_up_s, f"$ {command}\n{said}lacks {missing}"
            time.sleep(0.5)

    def python(self, text):
        self.file(text).write_text(text)

    toml = python

    def diff(self, text):
        file, lines = self.file(text), text.splitlines(keepends=True)[1:]
        old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new))
        if file.name == "tacl.toml":
            eventually(lambda: self.project.said("config reloaded"))

    def file(self, text):
        return self.project.folder / re.match(r"# (\S+)\n", text)[1]


@pytest.mark.usefixtures("redis_program")
def test_the_tutorial_works_as_written(project):
    reader, text = Reader(project), page("tutorial").split("\n## ", 2)[2]
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        getattr(reader, language)(block)
    changes = [type(record.change).__name__ for record in project.model("demand").records()]
    assert changes == ["Version", "Version", "Rejection", "Decided", "Rollback", "Decided", "Version"]
    assert "50 of 50" in reader.run("tacl explain demand")
    reader.up.send_signal(signal.SIGINT)
    assert reader.up.wait() == 0
