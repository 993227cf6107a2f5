"""The files that a model's `data` names: one file, a folder or a glob, on this machine or behind a URL."""

import glob
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from stat import S_ISREG
from typing import IO, Any, NamedTuple

from msgspec import Struct

from tacl.errors import TaclError
from tacl.sources.files import content, names
from tacl.sources.files.content import Content, PrefixDigests
from tacl.sources.files.writers import is_mounted_remotely
from tacl.sources.patterns import Patterns
from tacl.sources.pieces import Piece
from tacl.system import remote

# Object stores, in which a file appears complete or not at all.
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
# Asking for more objects than this one by one takes longer than a listing.
LOOKUPS_PER_LISTING = 100
# A remote file is read in blocks, of which a few are kept. Smaller ones are fetched many at a time.
BLOCK_BYTES, KEPT_BLOCKS, SMALL_BYTES, PREFETCHED_BYTES = 8 << 20, 8, 1 << 20, 64 << 20
# The suffix of the stamp of an object that must be restored from an archive before it can be read.
ARCHIVED = ".archived"
# How many folders above the source are checked for being a Delta, Hudi or Iceberg table.
TABLE_DEPTH = 5


class NotLooseFiles(TaclError):
    """The files belong to a table whose own log says which of them count."""


class Visitor(NamedTuple):
    """A scan's callbacks: before it lists a local folder, for a path it cannot list, and for one it ignores."""

    folder: Callable[[str], None] = lambda folder: None
    error: Callable[[str, OSError], None] = lambda path, error: None
    ignored: Callable[[str, str], None] = lambda path, why: None


class FileStat(Struct, frozen=True, gc=False):
    size: int
    # Differs whenever the file may have changed.
    stamp: str
    # Its modification time, which a copy may preserve; and the time of any last change to it, a rename included.
    written_s: float
    changed_s: float


class Tree:
    """Lists and opens a source's files. For one thread at a time.

    A file's path is `prefix`, which names the source, and then its path below `root`.
    """

    def __init__(
        self,
        place: str,
        *,
        marker: str | None = None,
        store: str | None = None,
        prefix: str = "",
        excluded: Iterable[str] = (),
    ) -> None:
        local = remote.local_path(place)
        self.place, self.is_local, self.prefix = place, local is not None, prefix
        self.is_atomic = place.partition("://")[0] in OBJECT_STORES
        self.system: Any = None if self.is_local else remote.connect(place)[0]
        whole = (place if local is None else local).rstrip("/")
        parts = whole.split("/")
        # The name of an existing folder is not a glob, even if it is "runs [2027]".
        wildcards = (at for at, part in enumerate(parts) if glob.has_magic(part))
        first_wildcard = next(
            (at for at in wildcards if local is None or not os.path.isdir("/".join(parts[: at + 1]))), None
        )
        self.root = whole
        self._pattern: list[str] = []
        if self._stat_at(whole):
            self.root, self._pattern = "/".join(parts[:-1]), [glob.escape(parts[-1])]
        elif first_wildcard is not None:
            self.root, self._pattern = "/".join(parts[:first_wildcard]), parts[first_wildcard:]
        # Whether this machine's kernel sees every write.
        self.sees_all_writes = self.is_local and not is_mounted_remotely(self.root)
        self._marker, self._excluded = marker, Patterns(excluded)
        self._prefixes = lru_cache(maxsize=16)(lambda path, stamp: PrefixDigests())
        self._prefetched: dict[str, bytes] = {}
        inside = (store or "").removeprefix("file://").rstrip("/")
        self._store = inside[len(self.root) + 1 :] + "/" if inside.startswith(self.root + "/") else None

    @property
    def is_flat(self) -> bool:
        """Whether `data` names a single file, so that nothing beside it needs listing."""
        return len(self._pattern) == 1 and self._stat_at(self.place.removeprefix("file://")) is not None

    def exists(self) -> bool:
        return not self.is_local or os.path.isdir(self.root)

    def url(self, path: str) -> str:
        return f"{self.root}/{path[len(self.prefix) :]}"

    def is_delta_table(self) -> bool:
        return not self._pattern and self._has(f"{self.root}/_delta_log")

    def check_is_loose(self) -> None:
        """Raise NotLooseFiles if the source is part of a Delta, Hudi or Iceberg table."""
        folder, inner = self.root, ""
        for _ in range(TABLE_DEPTH):
            if folder.endswith((":", ":/")) or folder in ("", "/"):
                return
            for kind, own in (("Delta", "_delta_log"), ("Hudi", ".hoodie")) if inner or self._pattern else ():
                if self._has(f"{folder}/{own}"):
                    raise _refusal(kind, folder)
            if (inner == "data" or (self._pattern and not inner)) and self._has(f"{folder}/metadata"):
                with remote.as_os_errors(folder):
                    if (glob if self.is_local else self.system).glob(f"{glob.escape(folder)}/metadata/*.metadata.json"):
                        raise _refusal("Iceberg", folder)
            folder, _, inner = folder.rpartition("/")

    def _has(self, url: str) -> bool:
        with suppress(PermissionError), remote.as_os_errors(url):
            return os.path.isdir(url) if self.is_local else bool(self.system.exists(url))
        return False

    def wants(self, path: str, *, folder: bool = False) -> bool:
        """Whether a file is data, or a folder may hold some."""
        return self._why_not(path[len(self.prefix) :].split("/"), folder) is None

    def _why_not(self, parts: list[str], folder: bool, *, known: int = 0) -> str | None:
        """Why a path is not data: None if it is, and empty if the config leaves it out on purpose.

        The first `known` parts have been checked before.
        """
        if parts[-1] == self._marker or (self._store and "/".join([*parts, ""]).startswith(self._store)):
            return ""
        if self._pattern and not _matches(self._pattern, parts, folder):
            return ""
        for part in parts[known:]:
            if (why := names.why_not_data(part)) and not self._is_asked_for(part, why):
                return why
        return "excluded" if self._excluded and self._excluded.match(self.prefix + "/".join(parts)) else None

    def _is_asked_for(self, name: str, why: str) -> bool:
        """Whether the config's glob asks for a name that is ignored by default, as "*.temp" asks for "sensor.temp"."""
        return any(names.why_not_data(own) == why and (own == name or fnmatchcase(name, own)) for own in self._pattern)

    def scan(self, under: str, visitor: Visitor) -> Iterator[tuple[str, FileStat]]:
        """Every data file in and below a folder, in no order. `under` is `prefix` for the root, or ends in "/"."""
        if self.is_local:
            yield from self._walk(under, frozenset(), visitor)
            return
        top = self.system._strip_protocol(self.root).rstrip("/") + "/"
        with remote.as_os_errors(self.place):
            one = self.is_flat and self.place
            found = self.system.find(one or self.root, detail=True)
            if not found and self.is_atomic and not self.system.exists(bucket := top.partition("/")[0]):
                raise FileNotFoundError(f'there is no bucket "{bucket}"')
        for name, info in found.items():
            path = name.removeprefix(top)
            if path != name and info["type"] == "file" and not path.endswith("/"):
                self._check_path(path)
                if (why := self._why_not(path.split("/"), False)) is None:
                    yield self.prefix + path, _remote_stat(info)
                elif why:
                    visitor.ignored(self.prefix + path, why)

    def _walk(self, folder: str, above: frozenset[tuple[int, int]], visitor: Visitor) -> Iterator[tuple[str, FileStat]]:
        inner, folders = folder[len(self.prefix) :], []
        parts = inner.split("/")[:-1]
        try:
            own = os.stat(self.url(folder))
            if (own.st_dev, own.st_ino) in above:
                return  # A link leads in a circle.
            visitor.folder(folder)
            with os.scandir(self.url(folder)) as entries:
                for entry in entries:
                    path = folder + entry.name
                    try:
                        is_folder = entry.is_dir()
                        if is_folder or "metadata" in path:
                            self._check_path(inner + entry.name)
                        if why := self._why_not([*parts, entry.name], is_folder, known=len(parts)):
                            visitor.ignored(path + "/" * is_folder, why)
                        elif why is None and is_folder:
                            folders.append(path + "/")
                        elif why is None and S_ISREG((found := entry.stat()).st_mode):
                            yield path, local_stat(found)
                    except FileNotFoundError:
                        continue
                    except OSError as error:
                        visitor.error(path, error)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            visitor.error(folder.rstrip("/"), error)
            return
        for each in folders:
            yield from self._walk(each, above | {(own.st_dev, own.st_ino)}, visitor)

    def _check_path(self, path: str) -> None:
        if (found := names.table_format(path)) and (not found[1] or self.wants(self.prefix + found[1], folder=True)):
            raise _refusal(found[0], f"{self.root}/{found[1]}".rstrip("/"))

    def stat(self, path: str) -> FileStat | None:
        """None if there is no such file."""
        return self._stat_at(self.url(path))

    def stats(self, count: int) -> Callable[[str], FileStat | None]:
        """The fastest `stat` function for about this many files: for many remote ones, it lists them all once."""
        if self.is_local or count <= LOOKUPS_PER_LISTING:
            return self.stat
        return dict(self.scan(self.prefix, Visitor())).get

    def _stat_at(self, url: str) -> FileStat | None:
        try:
            if self.is_local:
                found = os.stat(url)
                return local_stat(found) if S_ISREG(found.st_mode) else None
            with remote.as_os_errors(url):
                info = self.system.info(url)
            return _remote_stat(info) if info["type"] == "file" else None
        except (FileNotFoundError, NotADirectoryError):
            return None

    def prefetch(self, files: Iterable[tuple[str, int]]) -> None:
        """Download at once the small ones among these remote paths and sizes, in place of the previous prefetch."""
        self._prefetched, urls, room = {}, {}, PREFETCHED_BYTES
        for path, size in files:
            if size <= SMALL_BYTES and (room := room - size) >= 0:
                urls[path] = self.url(path)
        if len(urls) > 1 and getattr(self.system, "async_impl", False):
            with remote.as_os_errors(self.place):
                found = self.system.cat_ranges(list(urls.values()), None, None, on_error="return")
            self._prefetched = {path: data for path, data in zip(urls, found, strict=True) if isinstance(data, bytes)}

    @contextmanager
    def open_raw(self, path: str) -> Iterator[IO[bytes]]:
        if self.is_local:
            with open(self.url(path), "rb", buffering=0) as file:
                yield file
        elif path in self._prefetched:
            yield io.BytesIO(self._prefetched[path])
        else:
            blocks = {
                "block_size": BLOCK_BYTES,
                "cache_type": "blockcache",
                "cache_options": {"maxblocks": KEPT_BLOCKS},
            }
            with remote.as_os_errors(self.place), self.system.open(self.url(path), "rb", **blocks) as file:
                yield file

    @contextmanager
    def open(self, path: str) -> Iterator[Content]:
        with self.open_raw(path) as raw, content.content_of(raw, path) as found:
            yield found

    def prefixes(self, path: str, stat: FileStat) -> PrefixDigests:
        """The digests of this version of the file. Those of the last few files are cached."""
        return self._prefixes(path, stat.stamp)

    def contains(self, piece: Piece, path: str, stat: FileStat | None, opened: Content | None = None) -> bool:
        """Whether the file at `path` has the content that the piece was cut from, perhaps with more lines after it."""
        if stat is None:
            return False
        stamp = stat.stamp.removesuffix(ARCHIVED)
        if stamp == piece.stamp.removesuffix(ARCHIVED) and path == piece.path:
            return True
        if piece.header is None and self.is_atomic and content.digest(stamp.encode()) == piece.fingerprint:
            return True
        if piece.header is None and stat.size != piece.checked and not names.is_packed(path):
            return False
        try:
            if opened is not None:
                return self._begins_with(piece, opened, self.prefixes(path, stat), stat.size)
            with self.open(path) as opened:
                return self._begins_with(piece, opened, self.prefixes(path, stat), stat.size)
        except EOFError:
            return False

    def _begins_with(self, piece: Piece, opened: Content, prefixes: PrefixDigests, size: int) -> bool:
        if piece.header is None and size == piece.checked and not opened.is_raw:
            # Format 1 of the store knew a packed file by its packed bytes.
            at = opened.raw.tell()
            is_same = content.sample(opened.raw, size) == piece.fingerprint
            opened.raw.seek(at)
            if is_same:
                return True
        if opened.is_raw and size < piece.checked:
            return False
        if content.is_sample(piece.fingerprint, piece.checked):
            return content.sample(opened.file, piece.checked) == piece.fingerprint
        wanted = piece.checked + (piece.header is None)
        return prefixes.fingerprint(opened.file, wanted) == (piece.fingerprint, piece.checked)


def _refusal(kind: str, folder: str) -> NotLooseFiles:
    way_out = (
        'name that folder itself in "data" or "inputs"' if kind == "Delta" else "export it, or convert it to Delta"
    )
    return NotLooseFiles(
        f"{remote.shown(folder)} is {'an' if kind == 'Iceberg' else 'a'} {kind} table, "
        f"and its files would give deleted and doubled rows; {way_out}"
    )


def _matches(pattern: list[str], parts: list[str], folder: bool) -> bool:
    """Whether a path's parts match a glob's. A folder that matches includes everything in it."""
    if not pattern or not parts:
        return not pattern or folder
    if pattern[0] == "**":
        return folder or any(_matches(pattern[1:], parts[at:], folder) for at in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:], folder)


def local_stat(found: os.stat_result) -> FileStat:
    stamp = f"{found.st_size:x}.{found.st_mtime_ns:x}.{found.st_ctime_ns - found.st_mtime_ns:x}"
    return FileStat(found.st_size, stamp, found.st_mtime, found.st_ctime)


def _remote_stat(info: dict[str, Any]) -> FileStat:
    when = next((info[key] for key in ("LastModified", "last_modified", "mtime", "created") if info.get(key)), 0.0)
    written_s = float(when if isinstance(when, int | float) else when.timestamp())
    tag = str(info.get("ETag") or info.get("etag") or written_s).strip('"')
    tag += ARCHIVED * (info.get("StorageClass") in ("GLACIER", "DEEP_ARCHIVE"))
    return FileStat(info["size"], f"{info['size']:x}.{tag}", written_s, written_s)
