"""The redis-server that `tacl up` runs when no URL is given: durable, and on a socket that only its user can open."""

import hashlib
import os
import shutil
import stat
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psutil

from tacl.bus import Bus
from tacl.config import Config
from tacl.errors import TaclError, Unreachable

# A Unix socket's path is limited to 104 bytes on macOS, and 108 on Linux.
LONGEST_SOCKET_PATH = 100
START_S, STOP_S = 120.0, 20.0
HOW_TO_GET = (
    "neither redis-server nor valkey-server is installed. Get one (Debian, Ubuntu: apt install redis-server; "
    "Fedora: dnf install valkey; macOS: brew install valkey; conda: conda install -c conda-forge redis-server), "
    'or set redis = "redis://…" in tacl.toml'
)


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


class PrivateRedis:
    def __init__(self, config: Config) -> None:
        if (program := find_server()) is None:
            raise TaclError(HOW_TO_GET)
        self._program, self._config = program, config
        self._folder = config.home / "redis"
        self._socket = self._make_folders()
        self._url = "unix://" + quote(str(self._socket))
        self._process: psutil.Process | None = None

    def is_reachable(self) -> bool:
        """Whether the server runs and still has its files.

        Without them it saves nothing, and new clients cannot find it.
        """
        return self.is_running() and all(map(os.path.exists, (self._socket, self._config.socket_note, self._folder)))

    def is_running(self) -> bool:
        if isinstance(self._process, psutil.Popen):
            return self._process.poll() is None
        try:
            return self._process is not None and self._process.is_running() and self._process.status() != "zombie"
        except psutil.NoSuchProcess:
            return False

    def start(self) -> None:
        """Take over the server that a killed `tacl up` left behind, or else start one."""
        if not (self._socket.exists() and self._folder.exists()):
            self._process = self._process or self._left_behind()
            self._end()
        self._make_folders()
        if not self.is_running():
            self._process = self._left_behind() or self._launch()
        bus, give_up_s = Bus(self._url), time.monotonic() + START_S
        while True:
            try:
                bus.outcomes(["any"])
                break
            except Unreachable:
                if not self.is_running() or time.monotonic() > give_up_s:
                    last = "\n".join((self._folder / "log").read_text(errors="replace").splitlines()[-5:])
                    raise TaclError(f"{self._program} did not start in {self._folder}:\n{last}") from None
                time.sleep(0.02)
        bus.close()
        # Writing it again on a full disk would leave it empty.
        if not (note := self._config.socket_note).exists() or note.read_text() != self._url:
            note.write_text(self._url)

    def stop(self) -> None:
        self._config.socket_note.unlink(missing_ok=True)
        self._end()

    def _make_folders(self) -> Path:
        self._config.home.mkdir(mode=0o700, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        return _socket_for(self._folder)

    def _end(self) -> None:
        if self._process is not None:
            with suppress(psutil.NoSuchProcess):
                self._process.terminate()
                give_up_s = time.monotonic() + STOP_S
                while self.is_running() and time.monotonic() < give_up_s:
                    time.sleep(0.02)
                # Redis ignores SIGTERM while it cannot write its append-only file.
                if self.is_running():
                    self._process.kill()

    def _left_behind(self) -> psutil.Process | None:
        with suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(int((self._folder / "pid").read_text()))
            # The process id may have been reused by another program.
            if os.path.samefile(process.cwd(), self._folder):
                return process
        return None

    def _launch(self) -> psutil.Process:
        settings = {
            "port": "0",
            "unixsocket": str(self._socket),
            "unixsocketperm": "600",
            "appendonly": "yes",
            "appendfsync": "always",
            "save": "",
            "maxmemory-policy": "noeviction",
            "loglevel": "warning",
        }
        with (self._folder / "log").open("w") as log:
            # A separate session shields Redis from Ctrl-C, so that it outlasts the parts that write to it.
            process = psutil.Popen(
                [self._program, *(word for key, value in settings.items() for word in (f"--{key}", value))],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        with suppress(OSError):  # The disk may be full. Return the process anyway, so that it can be stopped.
            (self._folder / "pid").write_text(str(process.pid))
        return process


def _socket_for(folder: Path) -> Path:
    if len(os.fsencode(socket := folder / "socket")) <= LONGEST_SOCKET_PATH:
        return socket
    short = Path(tempfile.gettempdir(), f"tacl-{os.getuid()}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}")
    short.mkdir(mode=0o700, exist_ok=True)
    found = short.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise TaclError(f"{short} is meant for Redis's socket, but is not a private folder of yours; remove it")
    return short / "socket"
