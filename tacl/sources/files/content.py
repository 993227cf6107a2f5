"""Opens a file's content, whatever its compression and encoding, and makes the digests that identify it."""

import bz2
import codecs
import gzip
import hashlib
import lzma
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

from tacl.errors import TaclError
from tacl.sources.files import names

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 4 << 20
# A sampled digest covers all of a file up to this size, and of a larger one this many evenly spaced windows.
SAMPLE_BYTES, WINDOWS = 4 << 20, 8
# The state of a running digest is saved at these intervals, so that a prefix's digest need not start at byte 0.
SAVE_STATE_BYTES = 32 << 20

_PACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma, b"\x28\xb5\x2f\xfd": zstd}
_WIDE = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class Content(NamedTuple):
    """`file` is decompressed, and in UTF-8 if `raw` is UTF-16. Reading a truncated packed file raises EOFError."""

    file: IO[bytes]
    raw: IO[bytes]
    packer: Any = None
    encoding: str | None = None

    @property
    def is_raw(self) -> bool:
        return self.file is self.raw

    @contextmanager
    def writing_alike(self, target: IO[bytes]) -> Iterator[Any]:
        """A writer to `target` that compresses and encodes as the raw file does."""
        with ExitStack() as stack:
            packed = stack.enter_context(self.packer.open(target, "wb")) if self.packer else target
            yield _Recoder(packed, "utf-8", self.encoding) if self.encoding else packed


class _Recoder:
    def __init__(self, target: IO[bytes], source_encoding: str, target_encoding: str) -> None:
        self._target, self._encoding = target, target_encoding
        self._decoder = codecs.getincrementaldecoder(source_encoding)("surrogatepass")

    def write(self, data: bytes) -> int:
        self._target.write(self._decoder.decode(data).encode(self._encoding, "surrogatepass"))
        return len(data)


@contextmanager
def content_of(raw: IO[bytes], path: str) -> Iterator[Content]:
    is_packed, is_text = names.is_packed(path), names.kind_of(path) in ("table", "json", "text")
    if not (is_packed or is_text):
        yield Content(raw, raw)
        return
    with ExitStack() as stack:
        start = raw.read(5)
        raw.seek(0)
        packer = next((each for magic, each in _PACKERS.items() if start.startswith(magic) and is_packed), None)
        try:
            file = stack.enter_context(packer.open(raw, "rb")) if packer else raw
            encoding = _WIDE.get(file.read(2)) if is_text else None
            file.seek(0)
            if encoding:
                narrow = stack.enter_context(tempfile.SpooledTemporaryFile(CHUNK_BYTES))
                shutil.copyfileobj(file, _Recoder(narrow, encoding, "utf-8"))
                (file := narrow).seek(0)
            yield Content(file, raw, packer, encoding)
        except (zlib.error, lzma.LZMAError, zstd.ZstdError, gzip.BadGzipFile) as error:
            raise TaclError(f"it cannot be unpacked: {error}") from None


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:20]


def sample(file: IO[bytes], size: int) -> str:
    """A digest of parts of the first `size` bytes. Format 1 of the store has this as a file's fingerprint."""
    if size <= SAMPLE_BYTES:
        file.seek(0)
        return digest(file.read(size))
    window, parts = SAMPLE_BYTES // WINDOWS, []
    for at in range(WINDOWS):
        file.seek((size - window) * at // (WINDOWS - 1))
        parts.append(file.read(window))
    return digest(*parts)


def is_sample(fingerprint: str, size: int) -> bool:
    return size > SAMPLE_BYTES and len(fingerprint) == 20


class PrefixDigests:
    """Digests of the first N bytes of one file, for any N. All of them together cost about one read of it."""

    def __init__(self) -> None:
        self._saved_states = {0: hashlib.sha256()}

    def fingerprint(self, file: IO[bytes], size: float) -> tuple[str, int]:
        """The digest of the first `size` bytes, and their number, which is lower if the file is shorter."""
        at = max(mark for mark in self._saved_states if mark <= size)
        state = self._saved_states[at].copy()
        if at < size:
            file.seek(at)
        while at < size and (chunk := file.read(int(min(size - at, CHUNK_BYTES - at % CHUNK_BYTES)))):
            state.update(chunk)
            at += len(chunk)
            if at % SAVE_STATE_BYTES == 0:
                self._saved_states[at] = state.copy()
        self._saved_states[at] = state
        # A longer digest tells a large file's full fingerprint from a sampled one.
        return state.hexdigest()[: 20 if at <= SAMPLE_BYTES else 24], at
