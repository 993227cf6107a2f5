"""CPU seconds of the commands that read history, on a long archive: python benchmarks/history.py [SEGMENTS]."""

import os
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

from tacl import config, events
from tacl.archive import Archive
from tacl.domain import Energy, Hardware, WorkerInfo
from tacl.history.chronicle import Chronicle
from tacl.machine import State, apply
from tacl.messages import Message, encode
from tacl.recording import Line, Segment

MODELS, EPOCHS, UPDATES_A_SEGMENT, SPAN_S = 100, 20, 4000, 25 * 86_400
COMMANDS = ["--help", "status", "history", "explain m7", "explain 0000000000000000", "report --by day", "export out"]


def update(number: int) -> list[events.Event]:
    name, total = f"{number:016x}", Energy(100.0 * EPOCHS)
    opening = events.Requested(name, f"m{number % MODELS}", 1000), events.StartProposed(name, "cpu", None, EPOCHS)
    epochs = [events.EpochDone(name, epoch, 0.1, Energy(100.0 * epoch)) for epoch in range(1, EPOCHS + 1)]
    closing = events.LegEnded(name, "finished", EPOCHS, 2.0, total), events.Concluded(name, "published", number + 1)
    return [*opening, events.Pinned(name), *epochs, *closing]


def write(folder: Path, segments: int) -> int:
    tables = "".join(f'[models.m{n}]\nwithin = "1h"\nepochs = {EPOCHS}\n' for n in range(MODELS))
    (folder / "tacl.toml").write_text(tables)
    settings, chronicle, numbers = config.load(folder / "tacl.toml"), Chronicle(State()), count()
    opening = [settings.event(), events.WorkerJoined(WorkerInfo("w", "s", Hardware("cpu", "cpu", 16.0)))]
    start_s, step_s = time.time() - SPAN_S, 0.99 * SPAN_S / (segments * UPDATES_A_SEGMENT * len(update(0)))
    for segment in range(segments):
        snapshot, lines = encode(chronicle.state), []
        updates = range(segment * UPDATES_A_SEGMENT, (segment + 1) * UPDATES_A_SEGMENT)
        for event in [*opening, *(event for each in updates for event in update(each))]:
            number = next(numbers)
            entry = events.Entry(getattr(event, "update", str(number)), start_s + number * step_s, event)
            lines.append(Line(f"{number}-0", entry.at_s, encode(Message(entry.id, event))))
            chronicle.note(event, apply(chronicle.state, entry))
        Archive(settings).add(Segment(snapshot, lines, []), chronicle.cut())
    return next(numbers)


def main() -> None:
    segments = int(sys.argv[1]) if sys.argv[1:] else 30
    with tempfile.TemporaryDirectory() as folder:
        print(f"{write(Path(folder), segments):,} entries, {segments * UPDATES_A_SEGMENT:,} updates")
        for command in COMMANDS:
            words = [sys.executable, "-m", "tacl_ops", *command.split()]
            _, status, usage = os.wait4(subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
            code = os.waitstatus_to_exitcode(status)
            print(f"tacl {command:<26} {usage.ru_utime + usage.ru_stime:5.2f} s, exit code {code}")


if __name__ == "__main__":
    main()
