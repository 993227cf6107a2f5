"""Turns the problems that `tacl status` shows, such as a missing watcher, into one notification each."""

import re

from tacl.bus.messages import new_id
from tacl.core.notifications import Notification
from tacl.views.status import Status
from tacl_daemon.notify.events import new_notification

# A problem is reported once it has lasted this long, so that a restart or a short outage wakes nobody.
LASTING_S = 60.0


class ProblemTracker:
    """It has no clock and does no I/O. A new leader begins with a new one, and so reports lasting problems again."""

    def __init__(self) -> None:
        # For each present problem, since when it has been seen, or None once it has been reported.
        self._since_s: dict[tuple[str | None, str], float | None] = {}

    def news(self, status: Status) -> list[Notification]:
        found: list[tuple[str | None, str]] = [(None, problem) for problem in status.problems]
        for name, model in status.models.items():
            found += [(name, each.detail) for each in model.troubles if each.condition == "check store"]
        # A sentence's numbers and its end may change while the problem stays the same.
        present = {(model, re.sub(r"[\d,.]", "", detail)[:40]): detail for model, detail in found}
        self._since_s = {key: self._since_s.get(key, status.at_s) for key in present}
        due = [key for key, at_s in self._since_s.items() if at_s is not None and status.at_s - at_s >= LASTING_S]
        self._since_s |= dict.fromkeys(due)
        return [new_notification(new_id(), "problem", status.at_s, key[0], present[key]) for key in due]
