"""The limits of this process's control groups, in version 1 or 2."""

import re
from contextlib import suppress
from math import inf
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def quota_cores() -> float:
    """The container's CPU quota, in cores. Infinite if there is none."""
    quotas = [_words(folder / "cpu.max") for folder in _folders("")]
    quotas += [_words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us") for folder in _folders("cpu")]
    return min((int(each[0]) / int(each[1]) for each in quotas if each and each[0].isdecimal()), default=inf)


def memory_limit_bytes() -> float:
    limits = [_words(folder / "memory.max") for folder in _folders("")]
    limits += [_words(folder / "memory.limit_in_bytes") for folder in _folders("memory")]
    return min((int(each[0]) for each in limits if each and each[0].isdecimal()), default=inf)


def is_grouped() -> bool:
    """Whether a control group decides this process's part of the processor, as in a container."""
    if old := _folders("cpu"):
        # A container may see its own group as the root, but only the real root has this file.
        return not (old[0] / "release_agent").exists()
    return any(_words(folder / "cpu.weight") for folder in _folders(""))


def group_killed_together() -> Path | None:
    """The group whose processes all die when it runs out of memory, as a container's do from Kubernetes 1.28 on."""
    for folder in _folders(""):
        if _words(folder / "memory.oom.group") == ["1"] and "".join(_words(folder / "memory.max")).isdecimal():
            return folder
    return None


def memory_taken(group: Path) -> float:
    """The share of the group's limit that is taken by memory that the kernel cannot free, unlike the file cache."""
    words, limit = _words(group / "memory.stat"), "".join(_words(group / "memory.max"))
    figures = dict(zip(words[::2], words[1::2], strict=True))
    taken = sum(int(figures.get(kind, 0)) for kind in ("anon", "shmem", "pagetables", "slab_unreclaimable"))
    return taken / int(limit) if limit.isdecimal() else 0.0


def _folders(controller: str) -> list[Path]:
    """The folders of this process's control group and of those above it. For version 2, `controller` is empty."""
    names = rf"(?:\w+,)*{controller}(?:,\w+)*" if controller else ""
    with suppress(OSError):
        if found := re.search(rf"^\d+:{names}:/(.*)$", MEMBERSHIP.read_text(), re.MULTILINE):
            return [ROOT / controller / path for path in (Path(found[1]), *Path(found[1]).parents)]
    return []


def _words(file: Path) -> list[str]:
    with suppress(OSError):
        return file.read_text().split()
    return []
