"""The title and the plain text of a message about one or more notifications."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

from tacl.core.notifications import Notification
from tacl.core.units import show_names

# The text stays within what Slack shows whole and Discord accepts.
LONGEST_TEXT = 1800
LONGEST_SHORT_DETAIL, SHOWN_NAMES = 240, 8
_PHRASES = {
    "problem": "has a problem",
    "failed": "failed",
    "rejected": "had an update rejected",
    "late": "missed a bound",
    "held": "has data held",
    "waiting": "has a candidate waiting",
    "rolled_back": "was rolled back",
    "published": "has a new live version",
}


def title_of(notifications: Sequence[Notification], namespace: str) -> str:
    """One line, which holds nothing that a trainer printed."""
    kinds, models = Counter[str](each.kind for each in notifications), {each.model for each in notifications}
    if len(kinds) == len(models) == 1:
        about = f"{_name(notifications[0].model)} {_PHRASES[notifications[0].kind]}"
        about += f", {len(notifications):,} times" * (len(notifications) > 1)
    else:
        counts = ", ".join(f"{kinds[kind]:,} {kind.replace('_', ' ')}" for kind in _PHRASES if kind in kinds)
        about = f"{counts} ({_name(*models) if len(models) == 1 else f'{len(models):,} models'})"
    return f"{namespace}: {about}"


def text_of(notifications: Sequence[Notification]) -> str:
    """A paragraph for each kind and model while they fit, and then one line for each kind that names the rest."""
    groups: defaultdict[tuple[str, str], list[Notification]] = defaultdict(list)
    for each in notifications:
        groups[each.kind, _name(each.model)].append(each)
    order = list(_PHRASES)
    paragraphs: list[str] = []
    rest: defaultdict[str, list[str]] = defaultdict(list)
    for (kind, name), own in sorted(groups.items(), key=lambda group: order.index(group[0][0])):
        if sum(map(len, paragraphs)) > LONGEST_TEXT // 2:
            rest[kind].append(name)
            continue
        when = f"at {_time(own[-1])}" if len(own) == 1 else f"{len(own):,} times, last at {_time(own[-1])}"
        detail = own[-1].detail if len(groups) == 1 else _shortened(own[-1].detail)
        paragraphs.append(f"{name} {_PHRASES[kind]} {when}: {detail}")
    for kind, names in rest.items():
        paragraphs.append(f"Also {kind.replace('_', ' ')}: {show_names(names, SHOWN_NAMES)}")
    return _without_mentions("\n\n".join(paragraphs))[:LONGEST_TEXT]


def _name(model: str | None) -> str:
    """A refused request may name its model with any text."""
    return re.sub(r"[^\w.-]", "?", model) if model else "the installation"


def _time(notification: Notification) -> str:
    return f"{datetime.fromtimestamp(notification.at_s, UTC):%Y-%m-%d %H:%M} UTC"


def _shortened(detail: str) -> str:
    """Its first line says what happened, and its last is the trainer's error."""
    first, *others = detail.strip().splitlines() or [""]
    return " … ".join(line[: LONGEST_SHORT_DETAIL // (1 + bool(others))] for line in (first, *others[-1:]))


def _without_mentions(text: str) -> str:
    """Discord, Mattermost and others notify a whole channel for "@everyone", even in plain text."""
    return re.sub(r"@(?=everyone|here)|(?<!\w)@", "@\N{ZERO WIDTH SPACE}", text)
