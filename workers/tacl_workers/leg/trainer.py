"""What a trainer is given, and how what it leaves behind is read."""

import ctypes
import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import tacl
from tacl.config import inherited_environment
from tacl.config.data import MAIN
from tacl.config.model import ModelConfig
from tacl.core.domain import Leg
from tacl.core.pools import IDENTITY_VARIABLES
from tacl.errors import TaclError
from tacl.store.model import CheckpointMissing
from tacl.system.masking import Mask, unmasked

KEPT_PARAMS = "tacl-params.json"
LAST_LINES, LAST_BYTES = 20, 4000
LARGEST_LOG_BYTES = 10_000_000
# FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_PUNCH_HOLE = 3
_OUT_OF_MEMORY = re.compile(
    r"MemoryError\b|out of memory|bad_alloc|can(no|')t allocate memory|RESOURCE_?EXHAUSTED", re.IGNORECASE
)
_CHILD_KILLED = re.compile(r"SIGKILL|\bKilled\b|(signal|code|status|Error):? (-?9|137)\b")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Settings of the agent, which a trainer has no use for.
_AGENT_VARIABLES = {"TACL_CONFIG", "TACL_SUPERVISED", "TACL_MODEL", "TACL_SHARE", *IDENTITY_VARIABLES}


class LegFolder:
    """An attempt's files on this machine."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.out, self.checkpoint, self.log = root / "out", root / "checkpoint", root / "log"
        self.reports, self.answers = root / "reports", root / "answers"
        self.data, self.params, self.python = root / "data.txt", root / "params.json", root / "python"
        self.launcher_log, self.printed = root / "launcher-log", root / "printed"
        self._params = ""
        # Hides the secrets of the trainer's environment in all that is read of its logs.
        self.mask = Mask({})

    def make(self) -> None:
        self.root.mkdir(0o700, parents=True)
        for folder in (self.out, self.checkpoint, self.python):
            folder.mkdir()
        # A trainer's own Python finds tacl here, and nothing else of the worker's environment.
        (self.python / "tacl").symlink_to(Path(tacl.__file__).parent)

    def data_of(self, source: str) -> Path:
        """The file that lists a source's files for the trainer."""
        return self.data if source == MAIN else self.root / f"data-{source.lower()}.txt"

    def write_inputs(self, data: Mapping[str, list[str]], params: Mapping[str, object], resume: Path | None) -> None:
        """Write the lists of data and the parameters.

        A resumed leg keeps the parameters that its update began with. Its checkpoint has no secrets, so those are
        taken from `params`.
        """
        self.data.touch()
        for source, names in data.items():
            if torn := next((name for name in names if "\n" in name), None):
                raise TaclError(f"the data file {torn!r} has a line break in its name; rename it")
            self.data_of(source).write_bytes(b"".join(os.fsencode(name) + b"\n" for name in names))
        if resume:
            try:
                params = unmasked(json.loads((resume / KEPT_PARAMS).read_text()), params, "params", [])
            except KeyError as error:
                raise CheckpointMissing(
                    f"{error.args[0]} has been removed since its checkpoint, so it starts again from the first epoch"
                ) from None
        self._params = json.dumps(params, default=str)
        self.params.write_text(self._params)

    def take_checkpoint(self, epoch: int) -> Path:
        """Move what the trainer has saved to a folder of its own, so that it can save again during the upload."""
        if not any(self.checkpoint.iterdir()):
            raise TaclError('the trainer said "saved", but TACL_CHECKPOINT is empty')
        taken = self.checkpoint.rename(self.root / f"checkpoint-{epoch}")
        self.checkpoint.mkdir()
        (taken / KEPT_PARAMS).write_text(json.dumps(self.mask.params(json.loads(self._params))))
        return taken

    def log_to_keep(self) -> Path:
        """A masked copy of the log, or of the start and the end of one that is too long."""
        size, half, kept = self.log.stat().st_size, LARGEST_LOG_BYTES // 2, self.root / "kept-log"
        with self.log.open("rb") as log:
            if size <= LARGEST_LOG_BYTES:
                kept.write_bytes(self.mask.read(log, 0, size))
            else:
                gap = f"\ntacl: {size - 2 * half:,} bytes left out\n".encode()
                kept.write_bytes(self.mask.read(log, 0, half) + gap + self.mask.read(log, size - half, size))
        return kept

    def trim_logs(self) -> None:
        """Free the disk space of the middle of an overlong log. The log's size and its writer are not affected."""
        for file in (self.log, self.launcher_log, self.printed) if sys.platform == "linux" else ():
            with suppress(OSError):
                if (found := file.stat()).st_blocks * 512 > 2 * LARGEST_LOG_BYTES < found.st_size:
                    with file.open("r+b") as log:
                        middle = LARGEST_LOG_BYTES * 3 // 4, found.st_size - LARGEST_LOG_BYTES * 3 // 2 - LAST_BYTES
                        ctypes.CDLL(None).fallocate(log.fileno(), _PUNCH_HOLE, *map(ctypes.c_int64, middle))

    def last_lines(self) -> str:
        """The trainer's last lines, or torchrun's if the trainer printed nothing."""
        return last_lines(self.log, self.mask) or last_lines(self.launcher_log, self.mask)

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)


def environment(
    leg: Leg, model: ModelConfig, folder: LegFolder, *, base: Path | None, resume: Path | None
) -> dict[str, str]:
    env = {"PYTHONUNBUFFERED": "1"} | {
        name: value for name, value in inherited_environment().items() if name not in _AGENT_VARIABLES
    }
    env |= model.env
    env["PATH"] = os.pathsep.join([env.get("PATH") or os.defpath, os.path.dirname(sys.executable)])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder.python), env.get("PYTHONPATH")]))
    own = {
        "DATA": folder.data,
        **{f"DATA_{name.upper()}": folder.data_of(name) for name in model.inputs},
        "BASE": base or "",
        "OUT": folder.out,
        "PARAMS": folder.params,
        "UPDATE_ID": leg.update,
        "EPOCHS": leg.epochs or "",
        "FIRST_EPOCH": leg.first_epoch,
        "RESUME": resume or "",
        "CHECKPOINT": folder.checkpoint,
        "REPORTS": folder.reports,
        "ANSWERS": folder.answers,
    }
    return env | {f"TACL_{name}": str(value) for name, value in own.items()}


def last_lines(file: Path, mask: Mask) -> str:
    """A log's last lines as a terminal would show them: without escapes, and a progress bar in its last state."""
    try:
        with file.open("rb") as opened:
            size = file.stat().st_size
            text = mask.read(opened, size - LAST_BYTES, size).decode(errors="replace")
    except OSError:
        return ""
    lines = (_ESCAPES.sub("", line.rstrip().rpartition("\r")[2]) for line in text.split("\n"))
    return "\n".join([line for line in lines if line.strip()][-LAST_LINES:])


def oom_kills() -> int | None:
    """How many processes the kernel has killed for lack of memory since boot. None if it does not tell."""
    try:
        found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None


def ran_out_of_memory(status: int, lines: str, oom_kills_before: int | None) -> bool:
    """Judge by a failed command's status, its last lines, and the kernel's count of kills before it started."""
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return oom_kills() != oom_kills_before
    # A launcher whose child the kernel killed exits with a status of its own.
    if _CHILD_KILLED.search(lines) and oom_kills() != oom_kills_before:
        return True
    # Only the very last lines count, since the command may have survived an earlier shortage.
    return bool(_OUT_OF_MEMORY.search("\n".join(lines.split("\n")[-6:])))


def describe_exit(who: str, status: int, lines: str) -> str:
    """How a command failed, in one line that ends with the command's own last line."""
    names = {number.value: number.name for number in signal.Signals}
    # A shell reports a signal as 128 + its number.
    name = names.get(-status if status < 0 else status - 128)
    last = lines.rpartition("\n")[2].strip()[:200]
    if name == "SIGPIPE":
        return f"{who} was killed by SIGPIPE: one part of its pipeline stopped reading before another had ended"
    return f"{who} was killed by {name}" if name else f"{who} exited with status {status}{': ' + last if last else ''}"
