"""Asks the kernel whether any process has a file open for writing."""

import fcntl
import os
import signal
import sys
from functools import lru_cache

import psutil

# On these file systems, this machine's kernel sees every writer and reports every change.
LOCAL_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay", "apfs", "hfs"}
LOCAL_SYSTEMS |= {"rootfs", "ramfs", "ecryptfs", "vfat", "exfat", "ntfs3", "fuseblk", "fuse.fuse-overlayfs"}


@lru_cache(maxsize=1024)
def is_mounted_remotely(folder: str) -> bool:
    """Whether other machines may write there, unseen by this one."""
    real = os.path.realpath(folder) + "/"
    mounts = [each for each in psutil.disk_partitions(all=True) if real.startswith(each.mountpoint.rstrip("/") + "/")]
    # Of two mounts on one folder, the later one is in effect.
    return not mounts or max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype not in LOCAL_SYSTEMS


def has_writer(descriptor: int) -> bool | None:
    """Whether any process has the file open for writing. None if unknown: only Linux tells, to the owner or root."""
    if sys.platform != "linux":
        return None
    try:
        # A writer that comes during the lease would send SIGIO, which kills. SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
