"""Printing trainers' logs, once or as they grow."""

import re
import sys
import time

import msgspec
from msgspec.structs import asdict, replace

from tacl.actions.logs import LegLog, changed_logs, logs
from tacl.actions.session import ActionSession

POLL_S = 0.5
# A long log loses its middle. The place to go on from is then found by so many of the last characters printed.
ANCHOR = 500
# A terminal is given colours and progress bars, and no other control.
_CONTROL_CODES = re.compile(r"\x1b(?!\[[0-9;]*[mK])|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]")


def show(session: ActionSession, model: str, update: str | None, *, as_json: bool) -> None:
    found = session.call(logs, model=model, update=update)
    for number, log in enumerate(found, 1):
        _print(log, f"leg {number} of {len(found)}", as_json=as_json)


def follow(session: ActionSession, model: str, update: str | None, *, as_json: bool) -> None:
    printed: dict[str, str] = {}
    news = session.call(changed_logs, model=model, update=update)
    while True:
        for log in news.logs:
            old = printed.get(log.attempt)
            # An upload may end in the middle of a character, which is whole in the next one.
            text = log.text if news.has_ended else log.text.rstrip("\N{REPLACEMENT CHARACTER}")
            if (new := _added_text(old or "", text)) or old is None:
                _print(replace(log, text=new), "a new leg" if old is None else None, as_json=as_json, whole=False)
            printed = dict([*printed.items(), (log.attempt, text)][-100:])
        if news.has_ended:
            return
        time.sleep(POLL_S)
        news = session.call(changed_logs, model=model, **asdict(news.cursor))


def _added_text(old: str, text: str) -> str:
    if text.startswith(old):
        return text[len(old) :]
    _, found, rest = text.rpartition(old[-ANCHOR:])
    return rest if found else text


def _print(log: LegLog, title: str | None, *, as_json: bool, whole: bool = True) -> None:
    if as_json:
        print(msgspec.json.encode(log).decode(), flush=True)
        return
    if title:
        print(_CONTROL_CODES.sub("?", f"--- update {log.update}, {title} ---"), file=sys.stderr, flush=True)
    text = _CONTROL_CODES.sub("?", log.text) if sys.stdout.isatty() else log.text
    print(text, end="\n" * (whole and bool(text) and not text.endswith("\n")), flush=True)
