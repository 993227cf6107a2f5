"""Follows examples/regions/README.md under a real `tacl up`. It takes a minute, so `make test-examples` runs it."""

import re
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest

from manual import ROOT, program
from support import eventually
from tacl.store.provenance import training_set
from tacl.store.records import Excluded
from targets import free_port, in_mlflow

EXAMPLE = ROOT / "examples/regions"
# These only look, so they are repeated until tacl has got there, as a reader would.
LOOKING = re.compile(r"cat |tacl (status|versions)|python registry.py")


class ReadmeReader:
    """It replaces the page's two ports with those of the servers that it has started."""

    def __init__(self, project, stack):
        self.project, self.stack, self.addresses = project, stack, {"8099": str(free_port())}

    def run(self, command):
        options = {"cwd": self.project.folder, "env": self.project.env, "capture_output": True, "text": True}
        done = subprocess.run(command, shell=True, **options)
        assert done.returncode == 0 or LOOKING.match(command), f"{command}: {done.stderr}"
        return done.stdout

    def sh(self, text):
        for command in text.splitlines():
            for shown, own in self.addresses.items():
                command = command.replace(shown, own)
            if command.startswith("tacl up"):
                self.up = self.project.up()
                self.addresses["http://127.0.0.1:9465/"] = eventually(lambda: self.project.said("leading"))[0]["page"]
            elif command.endswith("&"):
                options = {"cwd": self.project.folder, "env": self.project.env, "shell": True}
                self.stack.callback(self.stack.enter_context(subprocess.Popen(f"exec {command[:-1]}", **options)).kill)
            elif export := re.fullmatch(r"export (\w+)=(.*)", command):
                self.project.env[export[1]] = self.run(f'printf %s "{export[2]}"')
            else:
                self.run(command)

    def console(self, text):
        eventually(lambda: is_up_to_date(self.project), 240)
        for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            self.expect(*step.splitlines())

    def expect(self, command, *lines):
        """Each line that the page shows must be printed. "…" stands for any text, and a space for any spaces."""
        patterns = [
            ".*".join(" +".join(map(re.escape, re.split(" +", part))) for part in re.split(" ?… ?", line))
            for line in lines
        ]

        def is_printed():
            print(f"$ {command}\n{(output := self.run(command))}")
            return all(re.search(f"^{pattern}", output, re.MULTILINE) for pattern in patterns)

        assert eventually(is_printed) if LOOKING.match(command) else is_printed()


def regions(project):
    return sorted(folder.name.removeprefix("region=") for folder in project.folder.glob("lake/orders/*"))


def head(project, name):
    """The model's newest version, live or waiting."""
    store = project.model(name)
    return store.version(last.state.head) if (last := store.last()) and last.state.head else None


def usable_files(project, region):
    """The region's files in the lake, by table and day, without the bad batch once that is excluded."""
    files = {(file.parts[-4], file.parts[-2]): file for file in project.folder.glob(f"lake/*/region={region}/*/*")}
    if any(isinstance(record.change, Excluded) for record in project.model(f"returns-{region}").records()):
        del files["labels", "date=2030-01-03"]
    return files


def is_up_to_date(project):
    """Whether every model has trained on exactly what the lake has, and every region on the live preprocessing."""
    products = head(project, "products")
    if not products or products.metrics["rows"] != 40 * len(list(project.folder.glob("lake/catalog/*"))):
        return False
    for region in regions(project):
        version = head(project, name := f"returns-{region}")
        if not version or version.upstream != {"products": products.version}:
            return False
        paths = (piece.path for piece in training_set(project.model(name), version))
        trained = [("labels" if "labels" in path else "orders", re.search(r"date=[\d-]+", path)[0]) for path in paths]
        if sorted(trained) != sorted(usable_files(project, region)):
            return False
    return True


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("redis_program")
def test_the_example_works_as_written(project):
    import pyarrow.parquet as pq

    program("curl")

    assert len((EXAMPLE / "tacl.toml").read_text().splitlines()) < 40
    for file in [EXAMPLE / "tacl.toml", *EXAMPLE.glob("*.py")]:
        shutil.copy(file, project.folder)
    with ExitStack() as stack:
        reader = ReadmeReader(project, stack)
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", (EXAMPLE / "README.md").read_text(), re.S | re.M):
            getattr(reader, language)(block)
        names = ["products", *(f"returns-{region}" for region in regions(project))]
        states = {name: project.model(name).last().state for name in names}
        counts = {name: each.last_version for name, each in states.items()}
        # No model was retrained without a reason.
        assert len(names) == 13 and counts == dict.fromkeys(names, 2) | {
            "returns-at": 3,
            "returns-se": 3,
            "returns-no": 5,
        }
        database, live = project.folder / "mlflow.db", {name: each.live for name, each in states.items()}
        eventually(
            lambda: dict(in_mlflow(database, "SELECT name, count(*) FROM model_versions GROUP BY name")) == counts
        )
        aliases = "SELECT name, version FROM registered_model_aliases WHERE alias = 'live'"
        eventually(lambda: dict(in_mlflow(database, aliases)) == live)
        reader.up.send_signal(signal.SIGINT)
        assert reader.up.wait() == 0

    for region in regions(project):
        ids = {"orders": set(), "labels": set()}
        for (table, _), file in usable_files(project, region).items():
            ids[table] |= set(pq.ParquetFile(file).read()["order"].to_pylist())
        metrics = head(project, f"returns-{region}").metrics
        assert metrics["rows"] == len(ids["orders"] & ids["labels"]) and metrics["accuracy"] > 0.8
    assert project.model("returns-no").version(3).metrics["accuracy"] < 0.8
    assert (project.folder / "lake/labels/region=no/date=2030-01-03/part-0.parquet").exists()
    assert (project.folder / "events.txt").read_text().count("failed returns-") == 1
