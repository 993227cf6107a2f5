"""Runs a gang's member under torchrun. Each member is a node of its own, so one host or many make no difference."""

import os
import re
import socket
from contextlib import ExitStack
from ipaddress import ip_address
from pathlib import Path

import psutil

from tacl.config.model import Command
from tacl.core.domain import Leg
from tacl.errors import TaclError
from tacl.system.shell import argv_of

LOOPBACK = "127.0.0.1"
_RENDEZVOUS_SITE = Path(__file__).with_name("rendezvous")


def site(address: str | None) -> str:
    """The host's name if its workers can only join gangs on this host, which is so without an `address`. Else empty."""
    return "" if address else socket.gethostname()


def rendezvous_addresses(address: str | None, count: int) -> list[str]:
    """A host:port for each of `count` workers: counting up from the address's port, or else ports that are free now."""
    host, _, port = (address or LOOPBACK).rpartition(":")
    if host and port.isdigit():
        return [f"{host}:{int(port) + number}" for number in range(count)]
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [f"{address or LOOPBACK}:{probe.getsockname()[1]}" for probe in probes]


def command(leg: Leg, trainer: Command) -> Command:
    """The torchrun command. All the trainer's output goes to standard output, so standard error is torchrun's own."""
    place = f"--nnodes={len(leg.workers)}", "--nproc-per-node=1", f"--node-rank={leg.rank}"
    argv = argv_of(trainer)
    merged = "/bin/sh", "-c", 'exec "$@" 2>&1', "sh"
    return "torchrun", *place, f"--rdzv-endpoint={leg.rendezvous}", "--max-restarts=0", "--no-python", *merged, *argv


def environment(leg: Leg, env: dict[str, str]) -> dict[str, str]:
    """Add what binds the rendezvous server to its one address, and each rank to the interface that reaches it."""
    host, _, port = leg.rendezvous.rpartition(":")
    rendezvous_ip, own_ip = _route_to(host.strip("[]"), int(port))
    interfaces = psutil.net_if_addrs().items()
    interface = next((name for name, own in interfaces if any(each.address == own_ip for each in own)), None)
    defaults = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface) if interface else {}
    own = {"TACL_RANK": str(leg.rank)}
    if not leg.rank:
        own |= {"TACL_LISTEN": f"{rendezvous_ip}:{port}"}
        own |= {"PYTHONPATH": os.pathsep.join([str(_RENDEZVOUS_SITE), env["PYTHONPATH"]])}
    return defaults | env | own


def trainer_status(launcher_log: Path) -> int | None:
    """The trainer's exit status, from torchrun's log. torchrun itself exits with 1 for any failure."""
    with launcher_log.open("rb") as log:
        log.seek(max(launcher_log.stat().st_size - 20_000, 0))
        found = re.findall(rb"exitcode *: (-?\d+)", log.read())
    return int(found[-1]) if found else None


def _route_to(host: str, port: int) -> tuple[str, str]:
    """The host's IP address, and this machine's own address on the route to it. No packet is sent."""
    try:
        family, kind, _, _, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            rendezvous_ip, own_ip = str(place[0]), probe.getsockname()[0]
    except OSError as error:
        raise TaclError(f'the gang cannot reach {host}: {error}; see "address" under [worker]') from None
    if ip_address(rendezvous_ip).is_loopback and host not in (rendezvous_ip, "localhost"):
        raise TaclError(
            f"{host} means {rendezvous_ip} on this machine, where no other can reach it; "
            'write an IP address as "address" under [worker]'
        )
    return rendezvous_ip, own_ip
