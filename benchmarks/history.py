"""Writes a project whose archive holds a year of updates, for operations.py."""

import time
from itertools import count
from pathlib import Path

from tacl import config
from tacl.bus.messages import Message, encode
from tacl.core import events
from tacl.core.domain import Energy, Hardware, WorkerInfo
from tacl.machine import State, apply
from tacl.store.archive import Archive
from tacl.store.recording import Decision, Line, Segment
from tacl.views.history.recorder import Recorder

EPOCHS, SEGMENTS, SPAN_S = 20, 30, 365 * 86_400


def update(number: int, models: int) -> list[events.Event]:
    name, total = f"{number:016x}", Energy(100.0 * EPOCHS)
    opening = events.Requested(name, f"m{number % models}", 1000), events.StartProposed(name, ("w",), None, EPOCHS)
    epochs = [events.EpochDone(name, epoch, 0.1, Energy(100.0 * epoch)) for epoch in range(1, EPOCHS + 1)]
    closing = events.LegEnded(name, "finished", EPOCHS, 2.0, total), events.Concluded(name, "published", number + 1)
    return [*opening, events.Pinned(name), *epochs, *closing]


def write(folder: Path, models: int, updates: int) -> None:
    tables = "".join(f'[models.m{n}]\nwithin = "1h"\nepochs = {EPOCHS}\n' for n in range(models))
    (folder / "tacl.toml").write_text(tables)
    settings, recorder, numbers = config.load(folder / "tacl.toml"), Recorder(State()), count()
    opening = [settings.event(), events.WorkerJoined(WorkerInfo("w", "s", Hardware("cpu", "cpu", 16.0)))]
    start_s, step_s = time.time() - SPAN_S, SPAN_S / (updates * len(update(0, 1)) + SEGMENTS * len(opening))
    for segment in range(SEGMENTS):
        snapshot, lines, decisions = encode(recorder.state), [], []
        own = range(segment * updates // SEGMENTS, (segment + 1) * updates // SEGMENTS)
        for event in [*opening, *(event for each in own for event in update(each, models))]:
            number = next(numbers)
            entry = events.Entry(getattr(event, "update", str(number)), start_s + number * step_s, event)
            lines.append(Line(f"{number}-0", entry.at_s, encode(Message(entry.id, event))))
            recorder.note(event, instructions := apply(recorder.state, entry))
            decisions += filter(None, [Decision.of(lines[-1], instructions)])
        Archive(settings).add(Segment(snapshot, lines, decisions), recorder.cut())
