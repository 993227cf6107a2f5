"""File operations on a local folder or an S3 bucket, behind one interface.

A write is atomic, and durable once it returns.
"""

import os
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import IO, NamedTuple

from tacl.errors import TaclError
from tacl.system import remote

UNFINISHED = ".unfinished-"
# An empty object in a bucket, by which a process learns that the service heeds If-None-Match.
EXCLUSIVE_PROBE = ".exclusive"
# The pauses before an exclusive write is tried again, while S3 says that another is under way.
CONFLICT_PAUSES_S = (0.05, 0.2, 1.0)


class Stat(NamedTuple):
    """`size` is None for a file in a folder that this user may not enter."""

    size: int | None
    # Differs whenever the content may have changed: a file's modification time, or an object's ETag.
    stamp: str


class StoreLost(OSError):
    """Files that the store had are gone, as after an unmount.

    tacl waits for them to come back, or for `tacl resync`.
    """

    def __init__(self, what: str, model: str) -> None:
        super().__init__(
            f"{what}, so nothing is trained or published; mount or restore the store, "
            f'or run "tacl resync {model}" to go on from what is there'
        )


class Folder:
    """A local folder or a network mount. Keys are relative paths."""

    def __init__(self, root: str) -> None:
        self.root = Path(root).absolute()
        self._has_existed = False

    def url(self, key: str) -> str:
        return str(self.root / key)

    def exists(self, key: str) -> bool:
        return (self.root / key).exists()

    def has_file(self, key: str) -> bool:
        """`exists` for a key that cannot be a folder. On S3 that takes one request, and not two."""
        return self.exists(key)

    @contextmanager
    def open(self, key: str) -> Iterator[IO[bytes]]:
        with open(self.root / key, "rb") as file:
            self._has_existed = True
            yield file

    def put(self, key: str, chunks: Iterable[bytes], *, exclusive: bool = False) -> None:
        """With `exclusive`, raise FileExistsError if another writer was first."""
        with self._draft(key) as draft:
            with open(draft, "wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            (os.link if exclusive else os.replace)(draft, self.root / key)

    def point(self, key: str, target: str) -> None:
        """Atomically make `key` a symbolic link to `target`, which is relative to the folder that `key` is in."""
        with suppress(OSError):
            if os.readlink(self.root / key) == target:
                return
        with self._draft(key) as draft:
            os.symlink(target, draft)
            os.replace(draft, self.root / key)

    def upload(self, source: Path, key: str) -> None:
        """Store a copy of a folder, or a single file inside a new folder.

        Symbolic links are replaced by their targets.
        """
        files_in(source)
        with self._draft(key) as draft:
            _copy_in(source, draft)
            for folder, _, names in os.walk(draft):
                for name in (*names, "."):
                    _sync(os.path.join(folder, name))
            self.remove(key)
            os.rename(draft, self.root / key)

    def download(self, key: str, into: Path) -> None:
        shutil.copytree(self.root / key, into, dirs_exist_ok=True)

    def list(self, key: str) -> dict[str, float]:
        """The names right under a key, each with the time of its last change."""
        found = {}
        with suppress(FileNotFoundError), os.scandir(self.root / key) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    found[entry.name] = entry.stat(follow_symlinks=False).st_mtime
        return found

    def stats(self, key: str, names: Collection[str] = ()) -> dict[str, Stat]:
        """The size and stamp of each file under a key, by relative path. Given `names`, other files may be left out."""
        found, top = {}, f"{self.root}/{key}/"
        walked = (os.path.join(folder, name)[len(top) :] for folder, _, own in os.walk(top) for name in own)
        for name in names or walked:
            try:
                found[name] = Stat((own := os.stat(top + name)).st_size, str(own.st_mtime_ns))
            except PermissionError:
                found[name] = Stat(None, "")
            except (FileNotFoundError, NotADirectoryError):
                continue
        return found

    def remove(self, key: str) -> None:
        """Remove a file, or a folder with all that is in it. It need not exist."""
        _remove(self.root / key)

    @contextmanager
    def _draft(self, key: str) -> Iterator[Path]:
        """Yield a temporary path beside `key`, to write and then rename. Afterwards, sync the folders that changed."""
        # Files that are written where a store was mounted would be hidden when it comes back.
        if self._has_existed and not self.root.exists():
            raise StoreLost(f"{self.root} has vanished", self.root.name)
        folder = (self.root / key).parent
        missing = [each for each in (folder, *folder.parents) if not each.exists()] if not folder.exists() else []
        folder.mkdir(parents=True, exist_ok=True)
        self._has_existed = True
        draft = folder / (UNFINISHED + secrets.token_hex(8))
        try:
            yield draft
        finally:
            _remove(draft)
        for changed in (folder, *(each.parent for each in missing)):
            _sync(changed)


class Bucket:
    """The interface of Folder, on S3.

    An upload is not atomic there, so it counts only once a record or report names it.
    """

    def __init__(self, url: str) -> None:
        if not url.startswith(("s3://", "s3a://")):
            raise TaclError(f"store = {remote.shown(url)!r} is neither a folder nor an s3:// URL")
        self._url = url.rstrip("/")
        self._system, self._path = remote.connect(url)
        self._is_exclusive = False

    def url(self, key: str) -> str:
        return f"{self._url}/{key}"

    def exists(self, key: str) -> bool:
        with remote.as_os_errors(self._url), suppress(FileNotFoundError):
            return bool(self._system.info(self.url(key)))
        return False

    def has_file(self, key: str) -> bool:
        with remote.as_os_errors(self._url), suppress(FileNotFoundError):
            self._system.metadata(self.url(key))
            return True
        return False

    @contextmanager
    def open(self, key: str) -> Iterator[IO[bytes]]:
        with tempfile.SpooledTemporaryFile(8 << 20) as file:
            try:
                with remote.as_os_errors(self._url):
                    # Without a range, s3fs would first ask for the size, in one or two more requests.
                    file.write(self._system.cat_file(self.url(key), start=0))
            except OSError as error:
                if _http_status(error) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # That is an empty object.
                    raise
            file.seek(0)
            yield file

    def put(self, key: str, chunks: Iterable[bytes], *, exclusive: bool = False) -> None:
        data = b"".join(chunks)
        if exclusive:
            self._require_exclusive()
            self._create(key, data)
        else:
            with remote.as_os_errors(self._url):
                self._system.pipe_file(self.url(key), data, mode="overwrite")

    def _require_exclusive(self) -> None:
        """Check once that the service honours If-None-Match. Otherwise one version could overwrite another."""
        if self._is_exclusive:
            return
        try:
            for _ in range(2):
                self._create(EXCLUSIVE_PROBE, b"")
        except FileExistsError:
            self._is_exclusive = True
        else:
            raise TaclError(
                f"{remote.shown(self._url)} lets two writers make the same file, so a version could be lost; "
                "use an S3 service that heeds If-None-Match"
            )

    def _create(self, key: str, data: bytes) -> None:
        """Write an object, or raise FileExistsError.

        It checks the HTTP status, since s3fs knows only AWS's error text.
        """
        pauses_s = iter(CONFLICT_PAUSES_S)
        while True:
            try:
                with remote.as_os_errors(self._url):
                    self._system.pipe_file(self.url(key), data, mode="create")
                return
            except OSError as error:
                if (status := _http_status(error)) == HTTPStatus.PRECONDITION_FAILED:
                    raise FileExistsError(self.url(key)) from None
                if status != HTTPStatus.CONFLICT or (pause_s := next(pauses_s, None)) is None:
                    raise
            time.sleep(pause_s)

    def point(self, key: str, target: str) -> None:
        with suppress(FileNotFoundError), self.open(key) as file:
            if file.read() == target.encode():
                return
        self.put(key, [target.encode()])

    def upload(self, source: Path, key: str) -> None:
        # Overwrite an earlier try's files instead of deleting them, since a delayed deletion could hit the new files.
        with remote.as_os_errors(self._url):
            for name, file in files_in(source).items():
                self._system.put_file(str(file), self.url(f"{key}/{name}"))

    def download(self, key: str, into: Path) -> None:
        download(self.url(key), into)

    def list(self, key: str) -> dict[str, float]:
        with remote.as_os_errors(self._url), suppress(FileNotFoundError):
            found = self._system.ls(self.url(key), detail=True)
            times = {each["name"].rstrip("/").rpartition("/")[2]: each.get("LastModified") for each in found}
            return {name: when.timestamp() if when else 0.0 for name, when in times.items()}
        return {}

    def stats(self, key: str, names: Collection[str] = ()) -> dict[str, Stat]:
        with remote.as_os_errors(self._url), suppress(FileNotFoundError):
            return {
                name.removeprefix(f"{self._path}/{key}/"): Stat(each["size"], each["ETag"])
                for name, each in self._system.find(self.url(key), detail=True).items()
            }
        return {}

    def remove(self, key: str) -> None:
        with remote.as_os_errors(self._url), suppress(FileNotFoundError):
            # One listing finds both an object and a folder of that name, and also those whose names only start so.
            folder, _, prefix = (path := f"{self._path}/{key}").rpartition("/")
            for name in self._system.find(folder, prefix=prefix):
                if name == path or name.startswith(f"{path}/"):
                    self._system.rm_file(name)


def _http_status(error: OSError) -> int | None:
    answer = getattr(error.__cause__, "response", None) or {}
    status: int | None = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


Files = Folder | Bucket


def files_at(url: str) -> Files:
    path = remote.local_path(url)
    return Bucket(url) if path is None else Folder(path)


def files_in(source: Path, what: str = "") -> dict[str, Path]:
    """The files under a folder by their relative paths, or one file by its name. Links are followed.

    Raises TaclError for anything that cannot be stored. `what` is the folder's name in that message.
    """
    return dict(_walk(source, "", (), what or str(source))) if source.is_dir() else {source.name: source}


def _walk(folder: Path, prefix: str, above: tuple[Path, ...], what: str) -> Iterator[tuple[str, Path]]:
    above = (*above, folder.resolve())
    for entry in sorted(folder.iterdir()):
        name = prefix + entry.name
        if entry.is_file():
            yield name, entry
        elif entry.is_dir() and not any(each.is_relative_to(entry.resolve()) for each in above):
            yield from _walk(entry, f"{name}/", above, what)
        elif entry.is_symlink():
            leads = "leads back to a folder above it" if entry.is_dir() else "leads to no file"
            raise TaclError(
                f"{name!r} in {what} is a link to {os.readlink(entry)!r}, which {leads}; "
                "write the file itself, or remove the link"
            )
        else:
            raise TaclError(f"{name!r} in {what} is a socket, a pipe or a device, which cannot be stored; remove it")


def _copy_in(source: Path, folder: Path) -> None:
    """Copy a folder, or one file, into the new `folder`. Permissions are kept, and a private file is never readable."""
    folder.mkdir()
    if source.is_dir():
        folder.chmod(source.stat().st_mode & 0o777 | folder.stat().st_mode & stat.S_ISGID | stat.S_IRWXU)
    for entry in source.iterdir() if source.is_dir() else [source]:
        if entry.is_dir():
            _copy_in(entry, folder / entry.name)
        else:
            (copy := folder / entry.name).touch(0o600)
            shutil.copyfile(entry, copy)
            copy.chmod(entry.stat().st_mode & 0o777)


def download(url: str, into: Path) -> None:
    """Fetch what is at a URL or under it."""
    system, root = remote.connect(url)
    with remote.as_os_errors(url):
        names = [name for name in system.find(root) if not name.endswith("/")]
        if not names:
            raise FileNotFoundError(f"there is nothing at {remote.shown(url)}")
        for name in names:
            parts = (name.removeprefix(root + "/") if name != root else name.rpartition("/")[2]).split("/")
            if ".." in parts:
                raise TaclError(f"{name} leads out of its folder; rename it")
            file = into.joinpath(*parts)
            file.parent.mkdir(parents=True, exist_ok=True)
            system.get_file(name, str(file))


def _remove(path: Path) -> None:
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
