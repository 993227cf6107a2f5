import os
import shutil
import sys
from contextlib import closing
from urllib.parse import urlsplit

import pytest
import structlog

from tacl_daemon.web import Site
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


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver, closing(driver.chromium.launch(executable_path=program)) as opened:
        yield opened


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, on anything that the page's policy blocks, and on any other site."""
    with closing(browser.new_page(viewport={"width": 1400, "height": 900})) as opened:
        wrong = []
        opened.set_default_timeout(90_000)
        opened.on("pageerror", wrong.append)
        opened.on("console", lambda line: "Content Security Policy" in line.text and wrong.append(line.text))
        opened.on("request", lambda asked: urlsplit(asked.url).hostname in ("127.0.0.1", None) or wrong.append(asked))
        yield opened
    assert not wrong


@pytest.fixture
def photograph(page):
    """Saves the page as NAME.png in the folder that SCREENSHOTS names, if it is set."""

    def save(name):
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}.png", full_page=True)

    return save


@pytest.fixture
def site():
    with closing(Site()) as opened:
        opened.open("127.0.0.1:0")
        yield opened
