"""A model's numbered records. Creating the next one, exclusively, is the store's only commit."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from tacl.bus.messages import new_id
from tacl.errors import TaclError
from tacl.sources.pieces import Piece, Tally
from tacl.store import records
from tacl.store.files import Files, Folder, StoreLost
from tacl.store.records import AnyChange, Listing, Record, Rejection, Rollback, Standing, Version
from tacl.store.witness import Mark, Witness

T = TypeVar("T")


class Overtaken(Exception):
    """Another writer made the next record first. Read it, and decide again."""


class History:
    """No call's cost grows faster than the logarithm of the number of records, except reading them all."""

    def __init__(self, files: Files, name: str, witness: Witness | None = None) -> None:
        self.files, self.name, self._witness = files, name, witness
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
        """Store pieces, of which those of one file follow each other. None, and nothing stored, if there are none."""
        tally = Tally()
        lines = (msgspec.json.encode(piece) + b"\n" for piece in tally.passing(pieces))
        if (first := next(lines, None)) is None:
            return None
        self.files.put(key, chain([records.encode(Piece.__struct_fields__), first], lines))
        return Listing(key, tally.amount)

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
        """With a witness, it raises StoreLost if a record that any daemon has seen is gone."""
        # Gallop from the last number known, which is gone if the store was restored from a backup.
        if self._witness:
            known = self._witnessed(self._witness)
        else:
            known = self.read(_key(self._known), Record) if self._known else None
        there, step = known.number if known else 0, 1
        while self.files.exists(_key(there + step)):
            there, step = there + step, step * 2
        there += bisect_left(range(there + 1, there + step), True, key=lambda at: not self.files.exists(_key(at)))
        self._known = there
        last = known if there == (known.number if known else 0) else self.record(there)
        if self._witness:
            self._witness.note(self.name, there, last.id if last else "")
        return last

    def _witnessed(self, witness: Witness) -> Record | None:
        def holds(mark: Mark) -> tuple[bool, Record | None]:
            record = self.read(_key(mark.number), Record) if mark.number else None
            return mark.id == (record.id if record else ""), record

        is_there, record = holds(seen := witness.mark(self.name))
        if not is_there and (newer := witness.mark_in_redis(self.name)):
            is_there, record = holds(newer)
        if not is_there:
            what = f'the history of "{self.name}" has vanished or gone back: its record {seen.number} is not in '
            raise StoreLost(what + self.files.url("records"), self.name)
        return record

    def records(self, after: int = 0) -> Iterator[Record]:
        """Oldest first."""
        last = self.last()
        for number in range(after + 1, last.number + 1 if last else 0):
            yield self.record(number)

    def missing_records(self) -> list[int]:
        """The gaps in the history. It lists all the records."""
        numbers = {int(stem) for name in self.files.list("records") if (stem := name.removesuffix(".json")).isdecimal()}
        return [
            number for number in range(1, min(max(numbers, default=0), len(numbers) + 100)) if number not in numbers
        ]

    def live(self) -> Version | None:
        last = self.last()
        return self.version(last.standing.live, last) if last and last.standing.live else None

    def version(self, version: int, last: Record | None = None) -> Version:
        last = last or self.last()
        if last is None or not 1 <= version <= last.standing.last_version:
            latest = f"its latest is {last.standing.last_version}" if last and last.standing.live else "it has none"
            raise TaclError(f'model "{self.name}" has no version {version}; {latest}')
        since = last if last.standing.live_since == last.number else self.record(last.standing.live_since)
        if isinstance(since.change, Version) and since.change.version == version:
            return since.change
        at = bisect_left(range(last.number + 1), version, lo=1, key=lambda at: self.record(at).standing.last_version)
        found = self.record(at).change
        assert isinstance(found, Version)
        return found

    def commit(self, last: Record | None, change: AnyChange, *, keep: int | None = None) -> Record:
        """Make the record that follows `last`, or raise Overtaken. A version lets all but `keep` versions expire."""
        number, standing = (last.number + 1, last.standing) if last else (1, Standing())
        if isinstance(change, Version):
            oldest = min(change.version + 1 - keep, change.parent or change.version) if keep else 1
            standing = Standing(change.version, number, change.version, max(standing.oldest_kept, oldest))
        elif isinstance(change, Rollback):
            standing = replace(standing, live=change.version, live_since=number)
        elif isinstance(change, Rejection):
            standing = replace(standing, rejections_in_a_row=standing.rejections_in_a_row + 1)
        record = Record(number, new_id(), round(time.time(), 3), change, standing)
        try:
            self.write(_key(number), record, exclusive=True)
        except FileExistsError:
            # A client that retries may have been answered by its own first try.
            if self.record(number).id != record.id:
                raise Overtaken from None
        return record

    def mend_current(self) -> None:
        """Make `current` lead to the live version. Whoever races with a newer record sees it, and goes round again."""
        shown = None
        while (live := self.live()) != shown and live is not None:
            if isinstance(self.files, Folder):
                self.files.point(f"versions/{live.version}", f"../{live.folder}")
                self.files.point("current", f"versions/{live.version}")
            else:
                self.files.point("current", live.folder)
            shown = live

    def _roll_back(self, version: int | None, check: Callable[[Version], None]) -> Record:
        while True:
            last = self.last()
            if last is None or last.standing.live is None:
                raise TaclError(f'model "{self.name}" has no version yet')
            live = self.version(last.standing.live, last)
            if version is None and live.parent is None:
                raise TaclError(f'version {live.version} of "{self.name}" has no parent to go back to')
            target = self.version((live.parent or 0) if version is None else version, last)
            if target == live:
                raise TaclError(f'version {live.version} of "{self.name}" is live already')
            if target.version < last.standing.oldest_kept or not self.files.exists(target.folder):
                oldest = f'"keep" leaves those from {last.standing.oldest_kept} on'
                raise TaclError(f'the files of version {target.version} of "{self.name}" are gone; {oldest}')
            check(target)
            try:
                record = self.commit(last, self._way(live.version, target.version, last))
            except Overtaken:
                continue
            self.mend_current()
            return record

    def _way(self, live: int, target: int, last: Record) -> Rollback:
        """Climb from both versions to the ancestor that they share."""
        undone, redone = [live], [target]
        while undone[-1] != redone[-1]:
            later = undone if undone[-1] > redone[-1] else redone
            later.append(self.version(later[-1], last).parent or 0)
        return Rollback(version=target, undone=tuple(undone[:-1]), redone=tuple(redone[:-1]))


def _key(number: int) -> str:
    return f"records/{number:010}.json"
