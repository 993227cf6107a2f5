import sys

import pytest
import structlog

from tacl_ops import cli


@pytest.fixture
def tacl(monkeypatch, capsys):
    """Runs a command in this process, and gives its exit code, output and errors."""

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tacl", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.run()
        return ended.value.code or 0, *capsys.readouterr()

    # Daemons that run as threads of the test would log into the command's output.
    before = structlog.get_config()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    yield run
    structlog.configure(**before)
