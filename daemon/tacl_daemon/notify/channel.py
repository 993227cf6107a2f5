"""Delivery through Apprise. No error that leaves this module holds a part of the URL."""

import logging
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

import apprise
import msgspec
from apprise.plugins.custom_json import NotifyJSON

from tacl.core.notifications import Notification
from tacl.errors import TaclError
from tacl.system.masking import without_url
from tacl_daemon.notify.wording import text_of, title_of

TIMEOUT_S = 60.0
MOST_EVENTS_IN_A_REQUEST = 500
_TYPES = {"failed": "failure", "problem": "failure"} | dict.fromkeys(
    ["rejected", "late", "held", "rolled_back"], "warning"
)

# Apprise's own log lines name hosts and parts of URLs.
logging.getLogger("apprise").propagate = False


class Channel:
    def __init__(self, url: str) -> None:
        self._url = url
        self._service: Any = apprise.Apprise.instantiate(url) or _plain_webhook(url)
        if self._service is None:
            raise TaclError(
                "its URL is not understood; use an Apprise URL such as slack://TOKEN_A/TOKEN_B/TOKEN_C or "
                "mailtos://USER:PASSWORD@HOST?to=ADDRESS, or a webhook's https:// address"
            )
        self._is_webhook = isinstance(self._service, NotifyJSON)
        self.service_name = "a JSON webhook" if self._is_webhook else str(self._service.service_name)
        # A webhook gets every event in full. Any number fit in a summary for people.
        self.most_events = MOST_EVENTS_IN_A_REQUEST if self._is_webhook else None

    def deliver(self, notifications: Sequence[Notification], namespace: str) -> None:
        types = {_TYPES.get(each.kind) for each in notifications}
        worst = next((each for each in ("failure", "warning") if each in types), "info")
        self.send(title_of(notifications, namespace), text_of(notifications), namespace, notifications, worst)

    def send(
        self, title: str, text: str, namespace: str, events: Sequence[Notification] = (), level: str = "info"
    ) -> None:
        """Raise TaclError unless the target has accepted the message."""
        if self._is_webhook:
            self._service.payload_extras |= {"namespace": namespace, "events": msgspec.to_builtins(events)}
        # Told that this is plain text, Apprise escapes it for a service that shows HTML or Markdown.
        with apprise.Apprise(self._service).notify(text, title, level, body_format="text", timeout=TIMEOUT_S) as result:
            if not result:
                said = [entry.message for entry in result.logs()]
                raise TaclError(without_url(said[0], self._url)[:300] if said else "the target did not answer")


def _plain_webhook(url: str) -> Any:
    """Apprise's own json:// URLs give query parameters a meaning, so an http(s) URL is handed over in parts."""
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            return None
        host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
        # A redirected POST arrives as a GET without the events, and would count as delivered.
        options = {"secure": parts.scheme == "https", "host": host, "port": parts.port, "redirect": False}
        webhook: Any = NotifyJSON(**options)  # type: ignore[no-untyped-call]
    except ValueError:
        return None
    webhook.fullpath = parts.path + f"?{parts.query}" * bool(parts.query)
    webhook.user, webhook.password = (each and unquote(each) for each in (parts.username, parts.password))
    return webhook
