"""A model's numbered records. Creating the next one, exclusively, is the store's only commit."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeVar

import msgspec

from tacl.bus.messages import new_id
from tacl.errors import TaclError
from tacl.sources.pieces import Piece, PieceCounter
from tacl.store import records, transitions
from tacl.store.files import Files, Folder, StoreLost
from tacl.store.records import AnyChange, Candidate, Listing, Record, Rollback, Version, VersionState
from tacl.store.watermarks import Watermark, Watermarks

T = TypeVar("T")


class Overtaken(Exception):
    """Another writer made the next record first. Read it, and decide again."""


class History:
    """Reads and adds a model's records. Finding one record or version takes a logarithmic number of reads."""

    def __init__(self, files: Files, name: str, watermarks: Watermarks | None = None) -> None:
        self.files, self.name, self._watermarks = files, name, watermarks
        self._known = 0

    def read(self, key: str, kind: type[T]) -> T | None:
        try:
            with self.files.open(key) as file:
                return records.decode(file.read(), kind, self.files.url(key))
        except FileNotFoundError:
            return None

    def write(self, key: str, body: object, *, exclusive: bool = False) -> None:
        self.files.put(key, [records.encode(body)], exclusive=exclusive)

    def write_pieces(self, key: str, pieces: Iterable[Piece]) -> Listing | None:
        """Store a list of pieces, which must be grouped by file. With no pieces, store nothing and return None."""
        counter = PieceCounter()
        lines = (msgspec.json.encode(piece) + b"\n" for piece in counter.count_each(pieces))
        if (first := next(lines, None)) is None:
            return None
        self.files.put(key, chain([records.encode(Piece.__struct_fields__), first], lines))
        return Listing(key, counter.amount)

    def pieces(self, key: str) -> Iterator[Piece]:
        decoder, url = msgspec.json.Decoder(Piece), self.files.url(key)
        with self.files.open(key) as file:
            records.decode(file.readline(), list[str], url)
            try:
                yield from map(decoder.decode, file)
            except msgspec.DecodeError as error:
                raise TaclError(f"{url} is damaged ({error}); restore it from a backup") from None

    def record(self, number: int) -> Record:
        if (found := self.read(_key(number), Record)) is None:
            raise TaclError(f"{self.files.url(_key(number))} is missing; restore it from a backup")
        return found

    def last(self) -> Record | None:
        """The latest record. Given watermarks, it raises StoreLost if a record that any daemon has seen is gone."""
        # Search in doubling steps from the last number known, which is gone if the store was restored from a backup.
        if self._watermarks:
            known = self._at_watermark(self._watermarks)
        else:
            known = self.read(_key(self._known), Record) if self._known else None
        there, step = known.number if known else 0, 1
        while self.files.has_file(_key(there + step)):
            there, step = there + step, step * 2
        there += bisect_left(range(there + 1, there + step), True, key=lambda at: not self.files.has_file(_key(at)))
        self._known = there
        last = known if there == (known.number if known else 0) else self.record(there)
        if self._watermarks:
            self._watermarks.note(self.name, there, last.id if last else "")
        return last

    def _at_watermark(self, watermarks: Watermarks) -> Record | None:
        """The latest record that any daemon has seen, or None if there is none. Raises StoreLost if it is gone."""

        def holds(mark: Watermark) -> tuple[bool, Record | None]:
            record = self.read(_key(mark.number), Record) if mark.number else None
            return mark.id == (record.id if record else ""), record

        is_there, record = holds(seen := watermarks.mark(self.name))
        if not is_there and (newer := watermarks.mark_in_redis(self.name)):
            is_there, record = holds(newer)
        if not is_there:
            what = f'the history of "{self.name}" has vanished or gone back: its record {seen.number} is not in '
            raise StoreLost(what + self.files.url("records"), self.name)
        return record

    def records(self, after: int = 0) -> Iterator[Record]:
        """The records after the one numbered `after`, oldest first."""
        last = self.last()
        for number in range(after + 1, last.number + 1 if last else 0):
            yield self.record(number)

    def missing_records(self) -> list[int]:
        """The numbers of the records that are missing among later ones. It lists the whole folder, so it is slow."""
        numbers = {int(stem) for name in self.files.list("records") if (stem := name.removesuffix(".json")).isdecimal()}
        return [
            number for number in range(1, min(max(numbers, default=0), len(numbers) + 100)) if number not in numbers
        ]

    def live(self) -> Version | None:
        last = self.last()
        return self.version(last.state.live, last) if last and last.state.live else None

    def version(self, version: int, last: Record | None = None) -> Version:
        """The version of this number. It may be a `Candidate` that waits, was promoted or was rejected."""
        last = last or self.last()
        if last is None or not 1 <= version <= last.state.last_version:
            latest = last.state.last_version if last else 0
            there = f"its latest is {latest}" if latest else "it has none"
            raise TaclError(f'model "{self.name}" has no version {version}; {there}')
        found = self.record_of(str(version), last).change
        assert isinstance(found, Version)
        return found

    def record_of(self, label: str, last: Record) -> Record:
        """The record that made a version, as "7", or a rejected update, as "r12". It must exist."""
        if not label.isdecimal():
            return self.record(int(label[1:]))
        version, state = int(label), last.state
        if since := {state.head: state.head_since, state.live: state.live_since}.get(version):
            likely = last if since == last.number else self.record(since)
            if isinstance(likely.change, Version) and likely.change.version == version:
                return likely
        numbers = range(last.number + 1)
        return self.record(bisect_left(numbers, version, lo=1, key=lambda at: self.record(at).state.last_version))

    def closing_record(self, label: str, last: Record) -> Record | None:
        """The record that promoted a candidate, or after which it could no longer be. None while it still can."""
        if last.state.keeps(label):
            return None
        numbers, first = range(last.number + 1), self.record_of(label, last).number
        return self.record(bisect_left(numbers, True, first, key=lambda at: not self.record(at).state.keeps(label)))

    def was_live(self, version: Version, last: Record) -> bool:
        """Whether the version has ever been live. Only a candidate that was never promoted has not."""
        if not isinstance(version, Candidate):
            return True
        closing = self.closing_record(str(version.version), last)
        return closing is not None and closing.state.live == version.version

    def keeps_files(self, version: Version, last: Record) -> bool:
        """Whether the version's files should still be in the store."""
        state = last.state
        is_recent = version.version >= state.oldest_kept
        return state.keeps(str(version.version)) or (is_recent and self.was_live(version, last))

    def commit(self, last: Record | None, change: AnyChange, *, keep: int | None = None) -> Record:
        """Write the record that follows `last`, or raise Overtaken.

        A new version expires all but the last `keep` versions.
        """
        number = last.number + 1 if last else 1
        state = transitions.after(last.state if last else VersionState(), change, number, keep)
        record = Record(number, new_id(), round(time.time(), 3), change, state)
        try:
            self.write(_key(number), record, exclusive=True)
        except FileExistsError:
            # If the S3 client has retried, the record that exists may be this one.
            if self.record(number).id != record.id:
                raise Overtaken from None
        return record

    def update_links(self) -> None:
        """Point `current` at the live version, and `canary` at the canary or, if there is none, the live version.

        It reads the last record again afterwards, in case another writer has made a newer one meanwhile.
        """
        shown: tuple[Version | None, Version | None] = None, None
        while last := self.last():
            state = last.state
            live = self.version(state.live, last) if state.live else None
            canary = self.version(state.canary, last) if state.canary else live
            if state.has_canary_link and canary is None:
                self.files.remove("canary")
            if shown == (live, canary):
                return
            if live and isinstance(self.files, Folder):
                self.files.point(f"versions/{live.version}", f"../{live.folder}")
                self.files.point("current", f"versions/{live.version}")
            elif live:
                self.files.point("current", live.folder)
            if state.has_canary_link and canary:
                self.files.point("canary", canary.folder)
            shown = live, canary

    def _roll_back(self, version: int | None, check: Callable[[Version], None], by: str | None = None) -> Record:
        while True:
            last = self.last()
            if last is None or last.state.live is None:
                raise TaclError(
                    f'model "{self.name}" has no {"live " * bool(last and last.state.last_version)}version yet'
                )
            state, live = last.state, self.version(last.state.live, last)
            target = self._live_before(live, last) if version is None else self.version(version, last)
            name = f'version {target.version} of "{self.name}"'
            if target == live:
                raise TaclError(f"{name} is live already")
            if not self.was_live(target, last):
                way_out = f'; "tacl promote {self.name} {version}" makes it so' * state.keeps(str(version))
                raise TaclError(f"{name} is a candidate that has never been live{way_out}")
            if target.version < state.oldest_kept or not self.files.exists(target.folder):
                raise TaclError(f'the files of {name} are gone; "keep" leaves those from {state.oldest_kept} on')
            check(target)
            undone, redone = self.path(live.version, target.version, last)
            withdrawn, _ = self.path(state.head, live.version, last)
            try:
                change = Rollback(version=target.version, undone=undone, redone=redone, withdrawn=withdrawn, by=by)
                record = self.commit(last, change)
            except Overtaken:
                continue
            self.update_links()
            return record

    def _live_before(self, live: Version, last: Record) -> Version:
        """The version that `live` replaced when it first went live: its parent, unless candidates were skipped."""
        label = str(live.version)
        first = self.closing_record(label, last) if isinstance(live, Candidate) else self.record_of(label, last)
        if live.parent and first and (replaced := self.record(first.number - 1).state.live):
            return self.version(replaced, last)
        which = "parent that has been live" if live.parent else "parent"
        raise TaclError(f'version {live.version} of "{self.name}" has no {which} to go back to')

    def path(self, start: int | None, end: int | None, last: Record) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The versions between `start` and `end` in the tree of parents.

        The first tuple goes from `start` up to their common ancestor, and the second from `end`. Neither has that
        ancestor.
        """
        leaving, entering = [start or 0], [end or 0]
        # A parent was the head just before its child was made, so as of that record it is found without a search.
        as_of: dict[int, Record] = {}
        while leaving[-1] != entering[-1]:
            later = leaving if leaving[-1] > entering[-1] else entering
            made = self.record_of(str(later[-1]), as_of.get(later[-1], last))
            assert isinstance(made.change, Version)
            later.append(parent := made.change.parent or 0)
            if parent:
                as_of[parent] = self.record(made.number - 1)
        return tuple(leaving[:-1]), tuple(entering[:-1])


def _key(number: int) -> str:
    return f"records/{number:010}.json"
