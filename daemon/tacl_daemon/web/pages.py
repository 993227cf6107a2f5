"""Renders the pages, one at a time. Each is cached, so that browsers take little of the scheduler's processor time."""

import json
import shlex
import threading
import time
from datetime import datetime
from functools import cached_property, partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlencode

import jinja2
from cachetools import TLRUCache

from tacl.core import units
from tacl.core.domain import CARBON
from tacl.views import charts
from tacl.views.alternatives import label
from tacl.views.conditions import LEVELS
from tacl_daemon.web import drawing
from tacl_daemon.web.contents import PageContents
from tacl_daemon.web.leader_state import LeaderState
from tacl_daemon.web.page_data import PageData
from tacl_daemon.web.site import ROLES, Role

PAGES = {"/": "overview", "/model": "model", "/update": "update", "/version": "version", "/workers": "workers"}
KEYS, LONGEST_VALUE = ("name", "id", "q", "span", "page", "versions", "number"), 1000
# The same page is made again only after this many times as long as it took.
KEPT_FOR, LEAST_KEPT_S, LONGEST_KEPT_S, MOST_KEPT = 30, 0.5, 5.0, 50
# After any page, none is made for this many times as long as it took.
REST = 2
# A request gives up when the pages before it take this long, as they do if the store hangs.
PATIENCE_S = 8.0


class Page(NamedTuple):
    status: int
    body: bytes


def _page_cache() -> TLRUCache[str, tuple[float, Page]]:
    """By address, when a page expires on the monotonic clock, and the page."""
    return TLRUCache(MOST_KEPT, lambda _key, kept, _now_s: kept[0])


class Pages:
    def __init__(self, *, has_login: bool = False) -> None:
        self._has_login = has_login
        self._lock = threading.Lock()
        self._data: PageData | None = None
        self._kept = _page_cache()
        self._rested_s = 0.0

    def answer(self, path: str, query: dict[str, str], leader: LeaderState | None, role: Role) -> Page:
        """While this scheduler does not lead, the page only says the scheduler's `role`."""
        if leader is None or leader.reports is None:
            self._data, self._kept = None, _page_cache()
            role = "starting" if role == "leading" else role
            values: dict[str, object] = {"role": ROLES[role], "starting": role == "starting"}
            return Page(HTTPStatus.OK, self._render("absent", path, query, None, values))
        if not self._lock.acquire(timeout=PATIENCE_S):
            return Page(HTTPStatus.SERVICE_UNAVAILABLE, b"An earlier page is still being made; the store may hang.\n")
        try:
            key = f"{path}?{urlencode(query, errors='replace')}"
            if (kept := self._kept.get(key)) is None:
                time.sleep(max(self._rested_s - time.monotonic(), 0))
                began_s = time.thread_time()
                page = self._make(path, query, leader)
                took_s, clock_s = time.thread_time() - began_s, time.monotonic()
                kept = self._kept[key] = clock_s + min(max(KEPT_FOR * took_s, LEAST_KEPT_S), LONGEST_KEPT_S), page
                self._rested_s = clock_s + REST * took_s
            return kept[1]
        finally:
            self._lock.release()

    def _make(self, path: str, query: dict[str, str], leader: LeaderState) -> Page:
        data = self._data = self._data if self._data and self._data.leader is leader else PageData(leader)
        data.problems.clear()
        contents = PageContents(data, query)
        values = getattr(contents, PAGES[path])()
        name, status = ("missing", HTTPStatus.NOT_FOUND) if values is None else (PAGES[path], HTTPStatus.OK)
        shared = contents.shared() | {"unread": list(dict.fromkeys(data.problems))[:5]}
        return Page(status, self._render(name, path, query, leader, shared | (values or {})))

    def _render(
        self, name: str, path: str, query: dict[str, str], leader: LeaderState | None, values: dict[str, object]
    ) -> bytes:
        now_s = leader.now_s() if leader else time.time()

        def here(**changes: object) -> str:
            return drawing.link(path[1:], **{key: str(value) for key, value in (query | changes).items() if value})

        shared: dict[str, object] = {"leader": leader, "asked": query, "here": here, "now_s": now_s}
        page = self._templates.get_template(f"{name}.html").render(shared | values, moment=partial(_moment, now_s))
        return page.encode(errors="replace")

    @cached_property
    def _templates(self) -> jinja2.Environment:
        environment = charts.environment(__package__, "templates")
        environment.filters |= {
            "clock": lambda at_s: datetime.fromtimestamp(at_s).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
            "shell": shlex.quote,
            "json": partial(json.dumps, ensure_ascii=False),
            "sentence": lambda text: text if text.startswith("tacl") else text[:1].upper() + text[1:],
            "figure": "{:.4g}".format,
        }
        environment.globals |= {"label": label, "link": drawing.link, "spans": drawing.SPANS_S}
        environment.globals |= {"CARBON": CARBON, "LEVELS": LEVELS, "has_login": self._has_login}
        return environment


def _moment(now_s: float, at_s: float) -> str:
    return units.show_moment(at_s, now_s)
