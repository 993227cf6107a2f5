"""Each member of a gang is a node of its own to torchrun, so one host or many make no difference."""

import socket
import sys
from contextlib import ExitStack

from tacl.config.model import Command
from tacl.core.domain import Leg

LOOPBACK = "127.0.0.1"


def site(address: str | None) -> str:
    return "" if address else socket.gethostname()


def meeting_places(address: str | None, count: int) -> list[str]:
    """A host:port for each of this many workers: from the address's own port on, or else ports that are free now."""
    host, _, port = (address or LOOPBACK).rpartition(":")
    if host and port.isdigit():
        return [f"{host}:{int(port) + number}" for number in range(count)]
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [f"{address or LOOPBACK}:{probe.getsockname()[1]}" for probe in probes]


def command(leg: Leg, trainer: Command) -> Command:
    """All that the trainer prints goes to standard output, which leaves standard error to torchrun."""
    place = f"--nnodes={len(leg.workers)}", "--nproc-per-node=1", f"--node-rank={leg.rank}"
    argv = ("/bin/sh", "-c", trainer) if isinstance(trainer, str) else trainer
    merged = "/bin/sh", "-c", 'exec "$@" 2>&1', "sh"
    return "torchrun", *place, f"--rdzv-endpoint={leg.rendezvous}", "--max-restarts=0", "--no-python", *merged, *argv


def environment(leg: Leg, env: dict[str, str]) -> dict[str, str]:
    local = leg.rendezvous.startswith(f"{LOOPBACK}:") and sys.platform == "linux"
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if local else {}
    return defaults | env | {"TACL_RANK": str(leg.rank)}
