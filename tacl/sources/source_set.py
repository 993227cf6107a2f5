"""All of a model's sources together: their new data, whether it can be trained on, and the batches that list it."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain

import structlog
from msgspec.structs import replace

from tacl.config.data import SourceConfig
from tacl.config.model import ModelConfig
from tacl.errors import TaclError
from tacl.sources.kinds import has_become_table, open_source
from tacl.sources.patterns import Patterns
from tacl.sources.pieces import source_of
from tacl.sources.protocol import Catalog, CatalogContext, FileSample, Notifier, PollPauses, Source, SourceReport
from tacl.sources.unlearnt import Unlearnt
from tacl.store import ModelStore
from tacl.store.history import Overtaken
from tacl.store.ledger import Ledger
from tacl.store.records import Batch, Shrunk
from tacl.views.data import Amount, Extent

log = structlog.get_logger()

REOPEN_S = 10.0
# How long `catch_up` waits for files to become complete, and how much longer while there is nothing to train on.
SETTLING_S, NO_DATA_S = 1.5, 10.0
# How long it waits for a file that is being replaced.
BLOCKED_S = 60.0


class SourceSet:
    """For one thread at a time. It listens to the ledger until it is closed, and its owner must refresh the ledger."""

    def __init__(
        self,
        model: ModelConfig,
        store: ModelStore,
        ledger: Ledger,
        store_url: str,
        notifier: Notifier | None = None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self.configs = {config.name: config for config in model.sources}
        self.ledger, self.unlearnt, self._store, self._store_url = ledger, Unlearnt(), store, store_url
        self._context = CatalogContext(ledger, self.unlearnt, notifier, wake)
        self._sources: dict[str, Source] = {}
        self.catalogs: dict[str, Catalog] = {}
        # By source, why it cannot be opened.
        self._errors: dict[str, str] = {}
        self._reopen_s = 0.0
        # By source, since when its data has differed from that of the last request.
        self._changed_s: dict[str, float] = {}
        # The excluded paths with which the catalogs were opened.
        self._excluded = ledger.exclusions.paths
        ledger.listeners.append(self.touch)

    @property
    def gives_all(self) -> bool:
        return any(config.gives_all for config in self.configs.values())

    @property
    def scanned_s(self) -> float | None:
        times_s = [self.catalogs[name].scanned_s if name in self.catalogs else None for name in self.configs]
        return None if None in times_s else min(filter(None, times_s))

    @property
    def failure(self) -> str:
        """The error of the first source that cannot be read. Empty if all can."""
        return next(filter(None, (*self._errors.values(), *(each.failure for each in self.catalogs.values()))), "")

    @property
    def due_s(self) -> float:
        reopen_s = self._reopen_s if len(self.catalogs) < len(self.configs) else math.inf
        return min([reopen_s, *(catalog.due_s for catalog in self.catalogs.values())])

    @property
    def backlog_s(self) -> float:
        return min((catalog.backlog_s for catalog in self.catalogs.values()), default=math.inf)

    def step(self, now_s: float, pace: PollPauses) -> None:
        self._follow_exclusions()
        if now_s >= self._reopen_s:
            for config in [each for each in self.configs.values() if each.name not in self.catalogs]:
                self._open(config, now_s)
        for name, catalog in list(self.catalogs.items()):
            catalog.step(now_s, pace)
            if catalog.failure and has_become_table(self._sources[name]):
                self._reopen(name, now_s)

    def look_now(self) -> None:
        self._reopen_s = 0.0
        for catalog in self.catalogs.values():
            catalog.look_now()

    def touch(self, paths: Iterable[str]) -> None:
        if len(self.configs) > 1:
            paths = list(paths)
        for catalog in self.catalogs.values():
            catalog.touch(paths)

    def has(self, path: str) -> bool:
        """Whether the file's rows may still be in its source, at this path or in a file that repeats them."""
        catalog = self.catalogs.get(source_of(path))
        return (
            catalog is None or catalog.scanned_s is None or any(map(catalog.has, (path, *self.ledger.repeating(path))))
        )

    def close(self) -> None:
        self.ledger.listeners = [each for each in self.ledger.listeners if each != self.touch]
        for catalog in self.catalogs.values():
            catalog.close()

    def news(
        self, now_s: float, asked: Mapping[str, Extent] | None, *, firing: bool = True
    ) -> tuple[Amount, float | None]:
        """The amount of data that is in no request, and since when its oldest part has waited.

        `asked` has the extents of the latest open request. With `firing`, only sources that fire the trigger count.
        """
        amount, oldest_s = Amount(), math.inf
        for name, catalog in self.catalogs.items():
            if (firing and not self.configs[name].fires) or catalog.scanned_s is None:
                continue
            own, since_s = self.unlearnt.by_source().get(name, (Amount(), math.inf))
            if changed := self.changed(name, asked):
                own = max(own, changed, key=lambda each: each.rows)
                since_s = min(since_s, self._changed_s.setdefault(name, now_s))
            else:
                self._changed_s.pop(name, None)
            amount, oldest_s = amount + own, min(oldest_s, since_s)
        return amount, oldest_s if amount else None

    def changed(self, name: str, asked: Mapping[str, Extent] | None) -> Amount:
        """How much a source that is given whole differs from the latest open request, or else from the last update."""
        catalog, ledger = self.catalogs[name], self.ledger
        if not self.configs[name].gives_all:
            return Amount()
        earlier = [asked.get(name)] if asked else [ledger.answered.get(name), ledger.live_extents.get(name)]
        amounts = [catalog.changed_since(each) for each in earlier if each]
        return (amounts[0] if all(amounts) else Amount()) if amounts else catalog.changed_since(None)

    def size(self, now_s: float) -> int:
        """The number of rows in the sources that are given whole."""
        return sum(self._extent(name, now_s).rows for name in self.catalogs if self.configs[name].gives_all)

    def obstacle(self, now_s: float) -> str:
        """What a new request must wait for. Empty if nothing. It also records a hold on a source that has shrunk."""
        for name, config in self.configs.items():
            if (catalog := self.catalogs.get(name)) is None or catalog.failure:
                return f"{config.shown} to be readable"
            if catalog.scanned_s is None:
                return "its first scan"
            if config.gives_all and (why := catalog.obstacle(now_s) or self._shrinkage(name, now_s)):
                return why
        return ""

    def seal(self) -> None:
        """Fix every source's unrequested pieces. Call it before they are put in a batch."""
        for catalog in self.catalogs.values():
            catalog.seal()

    def write_batch(
        self, name: str, offer: str, now_s: float, *, skip: Iterable[str] = (), forced: bool = False
    ) -> Batch:
        """Store a batch that lists the offer's pieces, and the current data of the sources that are given whole.

        `skip` names failed offers, whose pieces the update is to leave out.
        """
        store, key = self._store, self._store.batch_key
        whole = [each for each in self.catalogs if self.configs[each].gives_all]
        extents = {each: self._extent(each, now_s) for each in self.catalogs}
        snapshots = (self.catalogs[each].snapshot(extents[each].since_s) for each in whole)
        skipped = (piece for each in skip for piece in self.unlearnt.pieces(each))
        batch = Batch(
            self.ledger.number,
            new=store.write_pieces(key(name), self.unlearnt.pieces(offer)),
            snapshot=store.write_pieces(key(name, "all.jsonl"), chain.from_iterable(snapshots)),
            skipped=store.write_pieces(key(name, "skipped.jsonl"), skipped) if whole else None,
            whole=tuple(whole),
            extents={each: extent for each, extent in extents.items() if each in whole or extent.version is not None},
            replaced=tuple(path for each in whole for path in self.catalogs[each].replaced),
            rows_once=sum(own.rows for each, (own, _) in self.unlearnt.by_source(offer).items() if each not in whole),
            rejected=tuple(self._rejected_paths()),
            forced=forced,
            excluded=self._excluded,
            windows_s={name: each.window_s for name, each in self.configs.items() if each.window_s},
        )
        store.write(key(name, "json"), batch)
        return batch

    def catch_up(self) -> None:
        """Scan every source once, and wait briefly for files that have only just arrived to become complete.

        It waits longer while there is nothing to train on, or while a file is being replaced.
        """
        began_s, no_polling = time.time(), PollPauses(math.inf, math.inf)
        self.step(began_s, no_polling)
        while True:
            now_s, backlog_s = time.time(), self.backlog_s
            if backlog_s > now_s:
                is_blocked = bool(self.obstacle(now_s)) and not self.failure
                is_ready = not is_blocked and bool(self.unlearnt.amount() or self.size(now_s))
                give_up_s = began_s + (BLOCKED_S if is_blocked else SETTLING_S + NO_DATA_S * (not is_ready))
                if now_s >= give_up_s or backlog_s >= (math.inf if is_blocked else give_up_s):
                    return
                time.sleep(min(backlog_s - now_s, SETTLING_S))
                if is_blocked:
                    self.look_now()
            self.step(time.time(), no_polling)

    def report(self) -> SourceReport:
        reports = [catalog.report() for catalog in self.catalogs.values()]
        lists = [FileSample()] * 3
        for report in reports:
            lists = [one.joined(other) for one, other in zip(lists, report[:3], strict=True)]
        failures = (*self._errors.values(), *(catalog.failure for catalog in self.catalogs.values()))
        alerts = chain(filter(None, failures), *(report.alerts for report in reports))
        return SourceReport(
            lists[0], lists[1], lists[2], tuple(alerts), sum((report.missing for report in reports), ())
        )

    def _rejected_paths(self) -> Iterable[str]:
        """The paths of rejected data that is still in its source, for sources whose rows are learnt once."""
        for hold in self.ledger.holds():
            for piece in self.ledger.held(hold.id) if hold.reason == "rejected" else ():
                name = source_of(piece.path)
                if name in self.catalogs and not self.configs[name].gives_all and self.catalogs[name].has(piece.path):
                    yield piece.path

    def _follow_exclusions(self) -> None:
        """When a source's excluded paths change, close its catalog, so that it is opened and scanned anew."""
        if (paths := self.ledger.exclusions.paths) != self._excluded:
            for name in self.catalogs.keys() & map(source_of, set(paths).symmetric_difference(self._excluded)):
                self.catalogs.pop(name).close()
                self.unlearnt.drop_files(Patterns(paths).match, name)
            self._excluded, self._reopen_s = paths, 0.0

    def _open(self, config: SourceConfig, now_s: float) -> None:
        try:
            config = replace(config, excluded=tuple(path for path in self._excluded if source_of(path) == config.name))
            source = self._sources[config.name] = open_source(config, self._store_url)
            catalog = self.catalogs[config.name] = source.catalog(self._context)
            catalog.touch(self.unlearnt.paths_of(config.name))
            self._errors.pop(config.name, None)
        except (OSError, TaclError) as error:
            self._errors[config.name], self._reopen_s = f"cannot read {config.shown}: {error}", now_s + REOPEN_S

    def _reopen(self, name: str, now_s: float) -> None:
        """Open a folder again that has become a Delta table, and forget the loose files that were seen in it."""
        self.catalogs.pop(name).close()
        self.unlearnt.forget(name)
        self._open(self.configs[name], now_s)

    def _extent(self, name: str, now_s: float) -> Extent:
        return self.catalogs[name].extent(self.configs[name].since_s(now_s))

    def _shrinkage(self, name: str, now_s: float) -> str:
        """Hold a source that has lost over half of its rows, or lift that hold. Return what an update waits for."""
        ledger, extent = self.ledger, self._extent(name, now_s)
        usual, hold = ledger.accepted.get(name) or ledger.live_extents.get(name), ledger.shrunk.get(name)
        # Rows that have only aged out of a window are not lost.
        has_shrunk = usual is not None and 2 * extent.rows < usual.rows < 2 * (usual.all_rows - extent.all_rows)
        with suppress(Overtaken):
            if usual and has_shrunk and hold is None:
                detail = f"{self.configs[name].shown} has {extent.rows:,} rows to train on, and had {usual.rows:,}"
                lost = Amount(max(usual.files - extent.files, 1), usual.rows - extent.rows)
                ledger.commit(Shrunk(source=name, lost=lost, left=extent, detail=detail))
                log.warning(
                    "data held",
                    model=self._store.name,
                    reason="shrunk",
                    what=detail,
                    see=f"tacl held {self._store.name}",
                )
            elif hold is not None and not has_shrunk:
                ledger.commit(Shrunk(source=name))
        return f'its lost rows to come back, or "tacl held {self._store.name} --release all"' if has_shrunk else ""
