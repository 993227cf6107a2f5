"""Trainers' logs out of the store, once or as they grow. A worker stores a running leg's every few seconds."""

import re
import sys
import time
from contextlib import suppress

import msgspec

from tacl.config import Config
from tacl.errors import TaclError, Unreachable
from tacl.store import Log, Store
from tacl.views.history.reader import Reader
from tacl_ops.operate.lookup import story

POLL_S = 0.5
# So much of what was printed is looked for, to find the place again in a log whose middle has been left out.
ANCHOR = 500
# A terminal is given colours and progress bars, and no other control.
_STEERING = re.compile(r"\x1b(?!\[[0-9;]*[mK])|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]")


def show(config: Config, model: str, name: str | None, *, as_json: bool) -> None:
    store = Store(config.store).model(model)
    found = store.logs(name)
    if not found and name:
        with suppress(TaclError):
            _, legs = story(Reader(config), config, name)
            found = [log for update in dict.fromkeys(leg.update for leg in legs) for log in store.logs(update)]
        if not found:
            raise TaclError(f'model "{model}" has no log of an update {name!r}; leave the id out for the latest')
    if not found:
        raise TaclError(f'model "{model}" has no log yet; "tacl status" says when it will train')
    for number, log in enumerate(found, 1):
        _print(log, f"leg {number} of {len(found)}", as_json=as_json)


def follow(config: Config, model: str, name: str | None, *, as_json: bool) -> None:
    store, reader, request = Store(config.store).model(model), None, None
    if name:
        reader = Reader(config)
        first = story(reader, config, name)[0][0]
        if first.model != model:
            raise TaclError(f'{name!r} is an update of "{first.model}", not of "{model}"')
        name, request = first.update, first.id
    printed: dict[str, str] = {}
    stamps: dict[str, float] = {}
    while True:
        if reader and request:
            with suppress(Unreachable):
                reader.catch_up()
            name = reader.state.requests.get(request, name)
        over = reader is not None and request not in reader.state.requests
        before, stamps = stamps, store.files.list("logs")
        changed = sorted((file for file in stamps if stamps[file] != before.get(file)), key=stamps.__getitem__)
        updates: list[str | None] = list(dict.fromkeys(file.partition(".")[0] for file in changed))
        if name or not before:
            updates = [name] * bool(changed or over)
        for log in (log for update in updates for log in store.logs(update)):
            old = printed.get(log.attempt)
            # A character that the upload tore is whole in the next one.
            text = log.text if over else log.text.rstrip("\N{REPLACEMENT CHARACTER}")
            if (new := _beyond(old or "", text)) or old is None:
                _print(log._replace(text=new), "a new leg" if old is None else None, as_json=as_json, whole=False)
            printed = dict([*printed.items(), (log.attempt, text)][-100:])
        if over:
            return
        time.sleep(POLL_S)


def _beyond(old: str, text: str) -> str:
    if text.startswith(old):
        return text[len(old) :]
    _, found, rest = text.rpartition(old[-ANCHOR:])
    return rest if found else text


def _print(log: Log, title: str | None, *, as_json: bool, whole: bool = True) -> None:
    if as_json:
        print(msgspec.json.encode(log._asdict()).decode(), flush=True)
        return
    if title:
        print(_STEERING.sub("?", f"--- update {log.update}, {title} ---"), file=sys.stderr, flush=True)
    text = _STEERING.sub("?", log.text) if sys.stdout.isatty() else log.text
    print(text, end="\n" * (whole and bool(text) and not text.endswith("\n")), flush=True)
