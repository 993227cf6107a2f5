"""The files that a model's `data` names: one file, a folder or a glob, on this machine or behind a URL."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache
from stat import S_ISREG
from typing import IO, Any, NamedTuple

from tacl.sources.pieces import Piece
from tacl.sources.writers import is_mounted_remotely
from tacl.system import remote

# A fingerprint reads this much of a file: all of a small one, and evenly spaced windows of a large one.
FINGERPRINT_BYTES, WINDOWS = 4 << 20, 8
# Objects appear whole there, or not at all.
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
# Asking for more objects than this one by one takes longer than a listing.
LOOKUPS_PER_LISTING = 100

_NOT_DATA = re.compile(
    r"""\..* | ~\$.* | \#.*\# | .*~ | thumbs\.db | desktop\.ini | __macosx | __pycache__ | lost\+found
    | _(success|temporary|tmp|(common_|spark_)?metadata|delta_log|(started|committed)_.*) | .*_\$folder\$
    | .*\.(tmp|temp|part|partial|filepart|crdownload|download|incomplete|inprogress|swp|crc|lock|bak|_copying_)
    | .*\.tmp[.-].* | tmp[a-z0-9_]{8} | .*\.[a-z]{3,7}\.(?!\d{8})[0-9a-f]{8}""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


class Stat(NamedTuple):
    size: int
    # Differs whenever the file may have changed.
    stamp: str
    # When its content was written, which a copy may preserve; and when anything last happened to it.
    written_s: float
    changed_s: float


class Source:
    """Paths are relative to `root`. Hidden and temporary names, the marker and the store are never data."""

    def __init__(self, place: str, *, marker: str | None = None, store: str | None = None) -> None:
        local = remote.local_path(place)
        self.place, self.is_local = place, local is not None
        self.is_atomic = place.partition("://")[0] in OBJECT_STORES
        self._system: Any = None if self.is_local else remote.connect(place)[0]
        whole = (place if local is None else local).rstrip("/")
        parts = whole.split("/")
        # A folder that is there is no pattern, be it called "runs [2027]".
        magics = (at for at, part in enumerate(parts) if glob.has_magic(part))
        magic = next((at for at in magics if local is None or not os.path.isdir("/".join(parts[: at + 1]))), None)
        self.root = whole
        self._pattern: list[str] = []
        if self._stat_at(whole):
            self.root, self._pattern = "/".join(parts[:-1]), [glob.escape(parts[-1])]
        elif magic is not None:
            self.root, self._pattern = "/".join(parts[:magic]), parts[magic:]
        # Whether this machine's kernel sees every write.
        self.is_near = self.is_local and not is_mounted_remotely(self.root)
        self._marker = marker
        inside = (store or "").removeprefix("file://").rstrip("/")
        self._store = inside[len(self.root) + 1 :] + "/" if inside.startswith(self.root + "/") else None

    @property
    def is_flat(self) -> bool:
        """Whether it is one file, so that the folders beside it are of no interest."""
        return len(self._pattern) == 1 and self._stat_at(self.place.removeprefix("file://")) is not None

    def exists(self) -> bool:
        return not self.is_local or os.path.isdir(self.root)

    def url(self, path: str) -> str:
        return f"{self.root}/{path}"

    def wants(self, path: str, *, folder: bool = False) -> bool:
        """Whether a file is data, or a folder may hold some."""
        parts = path.split("/")
        if parts[-1] == self._marker or (self._store and (path + "/").startswith(self._store)):
            return False
        named = self._pattern  # A hidden name that the config spells out is meant.
        if any(_is_hidden(part) and part not in named for part in parts):
            return False
        return not named or _matches(named, parts, folder)

    def scan(
        self,
        under: str = "",
        *,
        on_error: Callable[[str, OSError], None],
        on_folder: Callable[[str], None] = lambda folder: None,
    ) -> Iterator[tuple[str, Stat]]:
        """Every data file, in no order. A local folder that cannot be listed goes to `on_error`."""
        if self.is_local:
            yield from self._walk(under, frozenset(), on_error, on_folder)
            return
        prefix = self._system._strip_protocol(self.root).rstrip("/") + "/"
        with remote.as_os_errors(self.place):
            one = self.is_flat and self.place
            found = self._system.find(one or self.root, detail=True)
            if not found and self.is_atomic and not self._system.exists(bucket := prefix.partition("/")[0]):
                raise FileNotFoundError(f'there is no bucket "{bucket}"')
        for name, info in found.items():
            path = name.removeprefix(prefix)
            if path != name and info["type"] == "file" and not path.endswith("/") and self.wants(path):
                yield path, _remote_stat(info)

    def _walk(
        self,
        folder: str,
        above: frozenset[tuple[int, int]],
        on_error: Callable[[str, OSError], None],
        on_folder: Callable[[str], None],
    ) -> Iterator[tuple[str, Stat]]:
        prefix, folders = folder and folder + "/", []
        try:
            own = os.stat(self.url(folder))
            if (own.st_dev, own.st_ino) in above:
                return  # A link leads in a circle.
            on_folder(folder)
            with os.scandir(self.url(folder)) as entries:
                for entry in entries:
                    path = prefix + entry.name
                    try:
                        if entry.is_dir():
                            folders += [path] * self.wants(path, folder=True)
                        elif self.wants(path) and S_ISREG((found := entry.stat()).st_mode):
                            yield path, _local_stat(found)
                    except FileNotFoundError:
                        continue
                    except OSError as error:
                        on_error(path, error)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            on_error(folder, error)
            return
        for inner in folders:
            yield from self._walk(inner, above | {(own.st_dev, own.st_ino)}, on_error, on_folder)

    def stat(self, path: str) -> Stat | None:
        """None if there is no such file."""
        return self._stat_at(self.url(path))

    def stats(self, count: int) -> Callable[[str], Stat | None]:
        """The quickest `stat` for about this many files."""
        if self.is_local or count <= LOOKUPS_PER_LISTING:
            return self.stat
        return dict(self.scan(on_error=lambda path, error: None)).get

    def _stat_at(self, url: str) -> Stat | None:
        try:
            if self.is_local:
                found = os.stat(url)
                return _local_stat(found) if S_ISREG(found.st_mode) else None
            with remote.as_os_errors(url):
                info = self._system.info(url)
            return _remote_stat(info) if info["type"] == "file" else None
        except (FileNotFoundError, NotADirectoryError):
            return None

    @contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        if self.is_local:
            with open(self.url(path), "rb") as file:
                yield file
        else:
            with remote.as_os_errors(self.place), self._system.open(self.url(path), "rb", cache_type="none") as file:
                yield file

    def contains(self, piece: Piece, path: str, stat: Stat | None) -> bool:
        """Whether the file at `path` is the one that the piece was cut from, or a longer copy of a file of lines."""
        if stat is None or stat.size < piece.checked or (piece.header is None and stat.size != piece.checked):
            return False
        if stat.stamp == piece.stamp and path == piece.path:
            return True
        if piece.header is None and self.is_atomic:
            return digest(stat.stamp.encode()) == piece.fingerprint
        with self.open(path) as file:
            return fingerprint(file, piece.checked) == piece.fingerprint


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:20]


def fingerprint(file: IO[bytes], size: int) -> str:
    """Of the first `size` bytes."""
    if size <= FINGERPRINT_BYTES:
        file.seek(0)
        return digest(file.read(size))
    window, parts = FINGERPRINT_BYTES // WINDOWS, []
    for at in range(WINDOWS):
        file.seek((size - window) * at // (WINDOWS - 1))
        parts.append(file.read(window))
    return digest(*parts)


@lru_cache(maxsize=256)  # The names of folders come again and again.
def _is_hidden(name: str) -> bool:
    return _NOT_DATA.fullmatch(name) is not None


def _matches(pattern: list[str], parts: list[str], folder: bool) -> bool:
    """As a glob does, and a folder that matches brings all that is in it."""
    if not pattern or not parts:
        return not pattern or folder
    if pattern[0] == "**":
        return folder or any(_matches(pattern[1:], parts[at:], folder) for at in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:], folder)


def _local_stat(found: os.stat_result) -> Stat:
    stamp = f"{found.st_size:x}.{found.st_mtime_ns:x}.{found.st_ctime_ns - found.st_mtime_ns:x}"
    return Stat(found.st_size, stamp, found.st_mtime, found.st_ctime)


def _remote_stat(info: dict[str, Any]) -> Stat:
    when = next((info[key] for key in ("LastModified", "last_modified", "mtime", "created") if info.get(key)), 0.0)
    written_s = float(when if isinstance(when, int | float) else when.timestamp())
    tag = str(info.get("ETag") or info.get("etag") or written_s).strip('"')
    return Stat(info["size"], f"{info['size']:x}.{tag}", written_s, written_s)
