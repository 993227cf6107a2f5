"""The parent of a command. It leaves none of the command's processes alive, whoever dies first.

It runs as a script without site-packages, and imports little, since every leg waits for it. Standard input is a socket
to the agent, which sends the job and then lines: "kill", or a share of the time and the process groups to throttle to
it. If the socket closes, the agent has died. The guard sends the command's process id, and at the end a line with its
exit status, CPU seconds and peak memory, and whether a signal stopped the guard.
"""

import ctypes
import marshal
import os
import select
import signal
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# How long a command gets between SIGTERM and SIGKILL.
TERM_S = 2.0
# A throttled command is stopped and continued once in each period.
PERIOD_S = 0.1
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
LINUX = sys.platform == "linux"


def exec_command(job: "dict[str, Any]") -> None:
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.closerange(3, max(job["held"], default=2) + 1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if job["cores"]:
                os.sched_setaffinity(0, job["cores"])
        os.chdir(job["workdir"])
        os.execvpe(job["argv"][0], job["argv"], job["env"])
    except (OSError, ValueError) as error:
        os.write(2, f"cannot run {job['argv'][0]!r} in {job['workdir']}: {error}\n".encode())
    finally:
        os._exit(127)


def signal_group(group: int, number: int) -> None:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return


class Throttle:
    def __init__(self, command: int) -> None:
        self._command, self._share, self._groups = command, 1.0, {command}
        self._stopped: set[int] = set()
        self._received = b""
        try:
            os.setpgid(command, command)  # The child may not have made its own group yet.
        except OSError:
            return

    def listen(self) -> bool:
        """Read from the agent. Return False if the command must be killed."""
        try:
            more = os.read(0, 65536)
        except OSError:
            return False
        *lines, self._received = (self._received + more).split(b"\n")
        if not more or b"kill" in lines:
            return False
        for share, *groups in map(bytes.split, lines):
            self._share, self._groups = float(share), {self._command, *map(int, groups)}
        return True

    def turn(self) -> "float | None":
        """Stop or continue the command as is due. Return the seconds until the next change, if there is one."""
        into_s, running_s = time.monotonic() % PERIOD_S, self._share * PERIOD_S
        stop = self._groups if into_s >= running_s else set()
        for group in stop ^ self._stopped:
            signal_group(group, signal.SIGSTOP if group in stop else signal.SIGCONT)
        self._stopped = stop
        return (PERIOD_S if stop else running_s) - into_s if 0 < self._share < 1 else None

    def release(self) -> None:
        self._share = 1.0
        self.turn()


def kill_children() -> None:
    """Kill the guard's children. A process that left the command's group becomes one when its parent dies."""
    for name in filter(str.isdigit, os.listdir("/proc") if LINUX else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    os.kill(int(name), signal.SIGKILL)
        except (OSError, IndexError):
            continue


def main() -> None:
    with open(0, "rb", buffering=0, closefd=False) as agent:
        job = marshal.load(agent)
    if LINUX:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    command = os.fork()
    if command == 0:
        exec_command(job)
    signal.set_wakeup_fd(wake)
    send_to_agent(f"{command}\n")

    status, cpu_s, peak, signalled = None, 0.0, 0, False
    kill_at_s: float | None = None
    throttle = Throttle(command)
    while True:
        try:
            pid, ended, usage = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            break
        if pid:
            cpu_s, peak = cpu_s + usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss)
            status = os.waitstatus_to_exitcode(ended) if pid == command else status
            continue
        # After SIGTERM the whole group gets TERM_S. If the command ends by itself, what it leaves is killed at once.
        if time.monotonic() >= kill_at_s if kill_at_s else status is not None:
            signal_group(command, signal.SIGKILL)
            kill_children()
        ending = kill_at_s or status is not None
        ready = select.select([woken] if ending else [woken, 0], [], [], 0.05 if ending else throttle.turn())[0]
        if woken in ready and set(os.read(woken, 4096)) - {signal.SIGCHLD}:
            signalled = True  # As when systemd stops a whole service.
        if not ending and (signalled or (0 in ready and not throttle.listen())):
            kill_at_s = time.monotonic() + TERM_S
            throttle.release()
            signal_group(command, signal.SIGTERM)
    if not LINUX:
        signal_group(command, signal.SIGKILL)
    if not send_to_agent(f"{status} {cpu_s} {peak * (1024 if LINUX else 1)} {int(signalled)}\n") and job["rescue"]:
        os.execv(job["rescue"][0], job["rescue"])


def send_to_agent(line: str) -> bool:
    """Return False if the agent is gone."""
    try:
        return os.write(0, line.encode()) > 0
    except OSError:
        return False


if __name__ == "__main__":
    main()
    os._exit(0)
