"""The repository's pages and deployment files, and the programs that check them."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OPS = ROOT / "ops"


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(name, heading, language):
    """The fenced blocks of that language in one section of a page."""
    section = page(name).split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def program(*names):
    """The first of these that is installed."""
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        pytest.skip(f"needs {' or '.join(names)}; .ci/install installs it")
    return found


def run(name, *words, **options):
    """Return all that it printed, if it succeeds."""
    done = subprocess.run(
        [program(name), *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
