"""Find a recorded log, replay it, and say where it differs."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.config import load
from tacl.errors import TaclError
from tacl.store.archive import Archive
from tacl.store.recording import Segment, differences, pack, unpack

SHOWN_DIFFERENCES = 5


def from_file(path: Path) -> list[Segment]:
    return unpack(path.read_bytes(), str(path), Segment)


def from_project(config_path: Path | None) -> Iterator[Segment]:
    """The project's whole log: first the store's archive, and then what is still in Redis."""
    config = load(config_path)
    latest = None
    if config.has_redis:
        # First, so that whatever is trimmed meanwhile is in the archive by the time that is listed.
        latest = Log(Bus.of(config).connection).latest_segment()
    yield from Archive(config).segments()
    if latest and latest.lines:
        yield latest


def check(segments: Iterable[Segment], save: Path | None, *, show: bool) -> bool:
    entries = decisions = different = old = 0
    kept = []
    for segment in segments:
        if save:
            kept.append(segment)
        if show:
            _show(segment)
        entries += len(segment.lines)
        uncompared = {line.position for line in segment.lines if line.is_old}
        old += len(uncompared)
        decisions += sum(len(each.instructions) for each in segment.decisions if each.position not in uncompared)
        for difference in differences(segment):
            different += 1
            if different <= SHOWN_DIFFERENCES:
                print(f"{difference.entry}\n  recorded: {difference.recorded}\n  replayed: {difference.replayed}")
    if not entries:
        raise TaclError("there is nothing to replay: no scheduler has acted on this log yet")
    if save:
        save.write_bytes(pack(kept))
    verdict = f"{different:,} entries are now decided differently" if different else "all the same"
    print(f"Replayed {entries:,} entries and {decisions:,} decisions: {verdict}.")
    if old:
        print(f"{old:,} of the entries are in format 1, from an earlier release. Their decisions were not compared.")
    return not different


def _show(segment: Segment) -> None:
    decided = {decision.position: decision.instructions for decision in segment.decisions}
    for line in segment.lines:
        entry = line.entry()
        print(f"{line.at_s:.3f} {entry.event if entry else '(set aside)'}")
        for instruction in decided.get(line.position, ()):
            print(f"    -> {instruction}")
