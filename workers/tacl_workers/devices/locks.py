"""File locks on this machine's workers and GPUs. The kernel drops them once the agent and its guards are gone."""

import fcntl
import hashlib
import os
import time
from pathlib import Path

from tacl.errors import TaclError

# How long to wait for a lock. A killed agent's guard keeps its locks until the trainer is dead too.
PATIENCE_S = 4.0


def shared(*name: str) -> Path:
    """A lock file that every tacl of this user on this machine agrees on, whatever its TMPDIR."""
    folder = Path(f"/tmp/tacl-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise TaclError(f"{folder} belongs to another user; tacl keeps its locks there, so remove it")
    return folder / hashlib.sha256("\0".join(name).encode(errors="replace")).hexdigest()[:32]


def claim(file: Path, give_up_s: float) -> int | None:
    """Return the descriptor that holds the lock, or None if it is still taken at `give_up_s` (monotonic)."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= give_up_s:
                os.close(descriptor)
                return None
            time.sleep(0.05)
        else:
            return descriptor
