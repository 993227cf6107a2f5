import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from tacl.system import extras

DECLARED = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", ["demo", "s3", "parquet", "optuna", "drift"])
@pytest.mark.parametrize("has_pip", [True, False])
def test_the_command_installs_an_extras_own_packages_into_this_environment(extra, has_pip, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: has_pip)
    installer = [sys.executable, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "-p", sys.executable]
    assert shlex.split(extras.install_command(extra)) == [*installer, *sorted(DECLARED[extra])]
