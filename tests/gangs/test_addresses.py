"""Where a gang listens, and how its trainer's end is told through torchrun."""

import socket
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest

from tacl.core.domain import Leg
from tacl.errors import TaclError
from tacl.store.records import Pinning
from tacl_workers.leg import gang, trainer
from worker_rig import rigged

JOINS = """
import os, pathlib, time, torch.distributed as dist
dist.init_process_group("gloo")
with open("pids", "a") as pids: print(os.getpid(), os.getppid(), file=pids)
while os.path.exists("hold-0"): time.sleep(0.05)
os.kill(os.getpid(), 9)
"""


def leg_at(rendezvous, rank=1):
    return Leg("a", "u", "m", ("one", "two"), None, 1, 1.0, "m", rank=rank, rendezvous=rendezvous)


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_a_gang_listens_on_loopback_alone_and_a_killed_trainer_is_seen_as_such(tmp_path, fake_redis_url, monkeypatch):
    monkeypatch.setattr(trainer, "oom_kills", lambda: int(not (tmp_path / "hold-0").exists()))
    with rigged(tmp_path, fake_redis_url, monkeypatch) as rig:
        rig.hold(0)
        rig.start(workers=2, command=[sys.executable, "-c", JOINS])
        rig.store.pin(Pinning("u", 0, None))
        for rank in (0, 1):
            rig.send(leg := leg_at(rig.workers[0].rendezvous, rank), rank)
        sockets = [each for pid in rig.pids(2) for each in psutil.Process(pid).net_connections()]
        listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
        assert {ip for ip, _ in listening} == {"127.0.0.1"}
        assert leg.rendezvous in {f"{ip}:{port}" for ip, port in listening}
        rig.release(0)
        assert rig.end(leg).result == "out_of_memory"


def test_gloo_and_nccl_use_the_interface_that_leads_to_the_meeting_point(monkeypatch):
    interfaces = {"eth0": [SimpleNamespace(address="10.0.0.5")], "fabric": [SimpleNamespace(address="127.0.0.1")]}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    env = gang.environment(leg_at("127.0.0.7:29500"), {"NCCL_SOCKET_IFNAME": "ib0"})
    assert (env["GLOO_SOCKET_IFNAME"], env["NCCL_SOCKET_IFNAME"]) == ("fabric", "ib0")


def test_a_hosts_name_that_means_loopback_is_refused(monkeypatch):
    found = [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", ("127.0.1.1", 29500))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    with pytest.raises(TaclError, match=r"node-1 means 127\.0\.1\.1"):
        gang.environment(leg_at("node-1:29500"), {})
