"""A file, a folder or a glob as a source."""

from collections.abc import Iterable
from itertools import islice

from tacl.config.data import SourceConfig
from tacl.sources.files import names
from tacl.sources.files.tree import Tree, Visitor
from tacl.sources.pieces import Piece, prefix_of
from tacl.sources.protocol import Catalog, CatalogContext, Fetch, Fetched, FileSample, SourceReport

INSPECTED_FILES = 100_000


class Files:
    def __init__(self, config: SourceConfig, store: str | None) -> None:
        self.config, self._store = config, store
        self.tree = self.locate()

    def locate(self) -> Tree:
        """Work out anew what `data` names, since a path that did not exist may now be a file or a folder."""
        config = self.config
        self.tree = Tree(
            str(config.data),
            marker=config.marker,
            store=self._store,
            prefix=prefix_of(config.name),
            excluded=config.excluded,
        )
        return self.tree

    def catalog(self, context: CatalogContext) -> Catalog:
        from tacl.sources.files.catalog import FileCatalog

        return FileCatalog(self, context)

    def fetch(self, pieces: Iterable[Piece], fetch: Fetch) -> Fetched:
        from tacl.sources.files.copies import Copier

        return Copier(self.tree, self.config, fetch).fetch(pieces)

    def still_has(self, pieces: Iterable[Piece]) -> bool:
        stat_of = self.tree.stats(len(listed := list(pieces)))
        return all(self.tree.contains(piece, piece.path, stat_of(piece.path)) for piece in listed)

    def inspect(self) -> SourceReport:
        if not self.tree.exists():
            return SourceReport(alerts=(f"there is nothing at {self.config.shown}",), missing=(self.config.shown,))
        self.tree.check_is_loose()
        ignored = IgnoredFiles()
        for _ in islice(self.tree.scan(self.tree.prefix, Visitor(ignored=ignored.add)), INSPECTED_FILES):
            pass
        return SourceReport(ignored=ignored.listed)


class IgnoredFiles:
    """Counts the files that a scan ignores, and lists a few: first those that a person may have meant as data."""

    def __init__(self) -> None:
        self._count = 0
        self._first: dict[bool, dict[str, str]] = {False: {}, True: {}}

    def add(self, path: str, why: str) -> None:
        self._count += 1
        if len(first := self._first[why in names.NEVER_DATA]) < 10:
            first[path.encode(errors="replace").decode()] = why

    @property
    def listed(self) -> FileSample:
        return FileSample(
            self._count, dict([*sorted(self._first[False].items()), *sorted(self._first[True].items())][:10])
        )
