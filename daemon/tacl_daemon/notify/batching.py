"""When a target gets its next message. A flood of events becomes few messages, and no event is left out."""

from collections.abc import Iterable

from tacl.config.notify import NotifyConfig
from tacl.core.domain import NEVER
from tacl.core.notifications import Notification

# Events with one cause come close together, so the first waits this long for the others.
GATHER_S = 2.0
# Each of these is news, however recently the same model had another.
_NEVER_REPEATS = ("waiting", "published", "rolled_back", "problem")


class Batcher:
    """It has no clock and does no I/O. A new leader begins with a new one, which costs at most one more message."""

    def __init__(self) -> None:
        self._sent_s = -NEVER
        # By kind and model, when a message last told of that trouble.
        self._told_s: dict[tuple[str, str | None], float] = {}

    def due_s(self, waiting: Iterable[Notification], target: NotifyConfig) -> float:
        """When to send all that waits."""
        gather_s = min(GATHER_S, target.every)
        times_s = (
            max(each.at_s + gather_s, self._told_s.get((each.kind, each.model), -NEVER) + target.repeat)
            for each in waiting
        )
        return max(min(times_s, default=NEVER), self._sent_s + target.every)

    def note_sent(self, sent: Iterable[Notification], target: NotifyConfig, now_s: float) -> None:
        self._sent_s = now_s
        self._told_s = {key: at_s for key, at_s in self._told_s.items() if at_s + target.repeat > now_s}
        self._told_s |= {(each.kind, each.model): now_s for each in sent if each.kind not in _NEVER_REPEATS}
