"""Opens remote file systems through fsspec, for both data sources and the store."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from tacl.errors import TaclError
from tacl.system import extras


def local_path(place: str) -> str | None:
    """The local path that a path or URL names, or None for a remote URL."""
    place = place.removeprefix("file://")
    return None if "://" in place else place


def shown(url: str) -> str:
    """The URL without any password in it."""
    return url.replace(urlsplit(url).netloc.rpartition("@")[0] + "@", "", 1) if "://" in url and "@" in url else url


def connect(url: str) -> tuple[Any, str]:
    """A file system that caches no listing, and the URL's path in it."""
    from fsspec.core import url_to_fs

    try:
        system, path = url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        if url.startswith("s3"):
            raise TaclError(extras.missing(shown(url), "s3")) from None
        raise TaclError(f"{shown(url)} needs another package: {error}") from None
    except ValueError as error:
        raise TaclError(f"cannot use {shown(url)}: {error}") from None
    return system, path.rstrip("/")


@contextmanager
def as_os_errors(url: str) -> Iterator[None]:
    """Turn any client library's error for a lost connection or login into OSError, which means "try again later"."""
    try:
        yield
    except (OSError, EOFError, TaclError):
        raise
    except Exception as error:
        raise OSError(f"cannot use {shown(url)}: {error}") from error
