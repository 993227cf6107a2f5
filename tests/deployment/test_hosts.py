"""The deployment page, followed on hosts that share only a network, which leads nowhere else."""

import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from manual import ROOT, blocks, program
from support import eventually
from tacl import planner

ADDRESSES = {name: f"192.0.2.{n}" for n, name in enumerate(("s3", "redis", "control", "worker-1", "worker-2"), 1)}
VARIABLES = {
    "REDIS_PASSWORD": "not-in-any-log",
    "BUCKET": "pool",
    "S3_URL": "http://s3:9000",
    "S3_KEY": "dummy",
    "S3_SECRET": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
}
UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
# What a host writes stays in its own memory.
OWN_FILES = """
mount -t tmpfs tmpfs /run
for folder in /etc /opt /tmp /usr/local /var; do
  mkdir -p /run/upper$folder /run/work$folder
  chmod --reference $folder /run/upper$folder
  mount -t overlay overlay -o lowerdir=$folder,upperdir=/run/upper$folder,workdir=/run/work$folder $folder
done
"""


class Host:
    """All its processes end with its first, and that with this one's pipe."""

    def __init__(self, stack, name):
        script = f"{OWN_FILES}hostname {name}; ip link set lo up; echo up; read _"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        first = stack.enter_context(subprocess.Popen([*UNSHARE, "sh", "-ec", script], text=True, **pipes))
        if (said := first.stdout.readline()) != "up\n":
            pytest.skip(f"cannot make a test host here: {said}")
        self.name, self.pid = name, psutil.Process(first.pid).children()[0].pid
        stack.callback(lambda: print(name, self.log, sep="\n"))

    def shell(self, script, *, check=True):
        enter = ["nsenter", "--target", str(self.pid), "--net", "--mount", "--uts", "--pid"]
        command = [*enter, "timeout", "200", "bash", "-ec", f'cd "$0"\n{script}', ROOT]
        done = subprocess.run(command, env=VARIABLES, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert not (check and done.returncode), f"{self.name}: {script}\n{done.stdout}{done.stderr}"
        return done.stdout

    @property
    def log(self):
        return self.shell("cat /run/*.log", check=False)


@pytest.fixture
def hosts():
    if os.geteuid():
        pytest.skip("making network namespaces needs root")
    for name in ("unshare", "nsenter", "setpriv", "ip", "useradd"):
        program(name)
    if not Path("/lib/systemd/system/redis-server.service").exists():
        pytest.skip("needs Debian's redis-server package; .ci/install installs it")
    pytest.importorskip("moto.server")
    with ExitStack() as stack:
        switch, made = Host(stack, "switch"), {name: Host(stack, name) for name in ADDRESSES}
        switch.shell("ip link add name switch up type bridge")
        names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        for name, host in made.items():
            ends = f"name to-{name} netns {switch.pid} type veth peer name eth0 netns {host.pid}"
            subprocess.run(["ip", "link", "add", *ends.split()], check=True)
            switch.shell(f"ip link set dev to-{name} up master switch")
            host.shell(f"ip address add {ADDRESSES[name]}/24 dev eth0; ip link set eth0 up")
            host.shell(f"echo '127.0.0.1 localhost\n{names}' > /etc/hosts")
            host.shell(f"sed '1c #!{sys.executable} -I' tests/deployment/systemctl > /usr/local/sbin/systemctl")
            # In place of the page's first step, which needs the internet.
            host.shell(f"chmod +x /usr/local/sbin/systemctl; ln -s '{sys.prefix}' /opt/tacl")
        made["s3"].shell("/opt/tacl/bin/moto_server --host 0.0.0.0 --port 9000 >/run/s3.out 2>&1 &")
        make_bucket = "import urllib.request as r; r.urlopen(r.Request('$S3_URL/$BUCKET', method='PUT'))"
        made["s3"].shell(f'until /opt/tacl/bin/python -c "{make_bucket}"; do sleep 0.5; done')
        _lend_compiled_planner(made["control"])
        yield made


def _lend_compiled_planner(host):
    """This only saves time: were numba to look elsewhere, the scheduler would compile it again."""
    for source in (Path(planner.__file__).parent, Path(planner.__file__).with_name("kernels")):
        cache = f"/var/cache/tacl/{source.name}_{hashlib.sha1(bytes(source)).hexdigest()}"
        host.shell(f"mkdir -p {cache}; cp '{source}'/__pycache__/*.nb? {cache}", check=False)


def test_a_pool_set_up_by_the_page_publishes_and_goes_on_with_either_worker(hosts):
    steps = [each for each in blocks("deployment", "Several hosts, with systemd", "sh") if each.startswith("# On ")]
    for step in steps:
        for name in re.match("# On (.*)", step)[1].split(", "):
            hosts[name].shell(step)
    control, workers = hosts["control"], [hosts["worker-1"], hosts["worker-2"]]

    def live():
        status = json.loads(control.shell(f"{steps[-1].splitlines()[1]}; tacl status --json", check=False))
        assert not status["problems"]
        return (status["models"]["demand"]["live"] or {}).get("version")

    eventually(lambda: live() == 1)
    eventually(lambda: all("worker ready" in worker.log for worker in workers))
    first, other = sorted(workers, key=lambda worker: "leg finished" not in worker.log)
    assert "leg finished" not in other.log

    # The other one has only the store from which to get version 1.
    first.shell("systemctl stop tacl-worker")
    control.shell(steps[-1].replace("week-1", "week-2"))
    eventually(lambda: live() == 2)
    assert "leg finished" in other.log

    ask = "import urllib.request as r; print(r.urlopen('http://control:9465/readyz').read().decode())"
    assert "leading" in other.shell(f'/opt/tacl/bin/python -c "{ask}"')
    assert not any(VARIABLES["REDIS_PASSWORD"] in host.log for host in hosts.values())
