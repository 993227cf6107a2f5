"""Turns a path into a page. Pages are made one at a time, and kept long enough to leave the scheduler its core."""

import shlex
import threading
import time
from datetime import datetime
from functools import cached_property, partial
from http import HTTPStatus
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

import jinja2

from tacl.core import units
from tacl.core.domain import CARBON
from tacl.views.alternatives import label
from tacl_daemon.web import drawing
from tacl_daemon.web.contents import Contents
from tacl_daemon.web.memory import Memory
from tacl_daemon.web.scene import Scene

PAGES = {"/": "overview", "/model": "model", "/update": "update", "/workers": "workers"}
STATIC = {"/page.css": "text/css", "/page.js": "text/javascript", "/icon.svg": "image/svg+xml"}
KEYS = ("name", "id", "q", "span", "page")
HTML = "text/html; charset=utf-8"
# The same page is made again only after this many times as long as it took.
KEPT_FOR, LEAST_KEPT_S, LONGEST_KEPT_S, MOST_KEPT = 30, 0.5, 15.0, 50
# After any page, none is made for this many times as long as it took.
REST = 2


class Reply(NamedTuple):
    body: bytes
    status: int = HTTPStatus.OK
    kind: str = "text/plain; charset=utf-8"


class Pages:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._memory: Memory | None = None
        self._kept: dict[str, tuple[float, Reply]] = {}
        self._rested_s = 0.0

    def answer(self, path: str, query: str, scene: Scene | None, role: str) -> Reply:
        """Without a scene, the page only says the scheduler's `role`."""
        if path in STATIC:
            return Reply(files(__package__).joinpath("static", path[1:]).read_bytes(), kind=STATIC[path])
        if path not in PAGES:
            return Reply(b"not found\n", HTTPStatus.NOT_FOUND)
        asked = {key: value[:1000] for key, value in parse_qsl(query) if key in KEYS}
        if scene is None or scene.view is None:
            self._memory, self._kept = None, {}
            return Reply(self._render("absent", path, asked, None, {"role": role}), kind=HTML)
        with self._lock:
            key, clock_s = f"{path}?{urlencode(asked)}", time.monotonic()
            kept = {name: each for name, each in list(self._kept.items())[-MOST_KEPT:] if each[0] > clock_s}
            if key not in kept:
                time.sleep(max(self._rested_s - clock_s, 0))
                began_s = time.thread_time()
                reply = self._make(path, asked, scene)
                took_s, clock_s = time.thread_time() - began_s, time.monotonic()
                kept[key] = clock_s + min(max(KEPT_FOR * took_s, LEAST_KEPT_S), LONGEST_KEPT_S), reply
                self._rested_s = clock_s + REST * took_s
            self._kept = kept
            return kept[key][1]

    def _make(self, path: str, asked: dict[str, str], scene: Scene) -> Reply:
        memory = self._memory = self._memory if self._memory and self._memory.scene is scene else Memory(scene)
        memory.problems.clear()
        assert scene.view is not None
        values = getattr(Contents(memory, scene.view, asked), PAGES[path])()
        name, status = ("missing", HTTPStatus.NOT_FOUND) if values is None else (PAGES[path], HTTPStatus.OK)
        shared = {"view": scene.view, "problems": list(dict.fromkeys(memory.problems))[:5]}
        return Reply(self._render(name, path, asked, scene, shared | (values or {})), status, HTML)

    def _render(
        self, name: str, path: str, asked: dict[str, str], scene: Scene | None, values: dict[str, object]
    ) -> bytes:
        now_s = scene.now_s() if scene else time.time()

        def here(**changes: object) -> str:
            return f".{path}?{urlencode({key: value for key, value in (asked | changes).items() if value})}"

        shared: dict[str, object] = {"scene": scene, "asked": asked, "here": here, "now_s": now_s, "problems": []}
        page = self._templates.get_template(f"{name}.html").render(shared | values, moment=partial(_moment, now_s))
        return page.encode(errors="replace")

    @cached_property
    def _templates(self) -> jinja2.Environment:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
            undefined=jinja2.StrictUndefined,
        )
        environment.filters |= {
            "duration": units.show_duration,
            "energy": units.show_energy,
            "power": units.show_power,
            "amount": units.show_amount,
            "count": "{:,}".format,
            "percent": "{:.0%}".format,
            "clock": lambda at_s: datetime.fromtimestamp(at_s).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
            "shell": shlex.quote,
        }
        environment.globals |= {"label": label, "link": _link, "spans": drawing.SPANS_S, "CARBON": CARBON}
        return environment


def _moment(now_s: float, at_s: float) -> str:
    return units.show_moment(at_s, now_s)


def _link(page: str, **query: str) -> str:
    """Relative, so that a proxy may put the pages under any path."""
    return f"./{page}?{urlencode(query, errors='replace')}"
