"""For each engine: a pool's table with its files, and the jobs that the engine itself says it has."""

import json
import os
import shutil
import sys
from contextlib import suppress

import psutil
import pytest
import yaml

from manual import OPS, ROOT, run

TERMS = 'max = 3\nhourly_price = 3.6\nboot = "2s"\nstart_timeout = "60s"\n'


def inside(cluster):
    """No test may reach any cluster but the one that the script beside this file has started for it."""
    reason = f'needs {cluster}, which "make test-clusters" starts where the machine can host it'
    return pytest.mark.skipif(os.environ.get("TEST_CLUSTER") != cluster, reason=reason)


class Command:
    """Its workers are processes of this machine."""

    def __init__(self, folder):
        self._pids = folder / "pids"

    def table(self, name="own", more="", terms=TERMS):
        self._pids.mkdir(exist_ok=True)
        start = 'tacl worker >>workers.log 2>&1 & echo $! >"pids/$TACL_RENTAL"'
        stop = '[ ! -s "pids/$TACL_RENTAL" ] || kill "$(cat "pids/$TACL_RENTAL")" || true'
        return f"[pools.{name}]\nengine = 'command'\nstart = '{start}'\nstop = '{stop}'\n{terms}{more}"

    def jobs(self):
        found = []
        for file in self._pids.glob("*"):
            with suppress(psutil.Error, ValueError):
                process = psutil.Process(int(file.read_text()))
                found += [process] * (process.environ().get("TACL_RENTAL") == file.name)
        return found

    def clear(self):
        for process in self.jobs():
            with suppress(psutil.Error):
                process.kill()


class Slurm:
    def __init__(self, folder):
        self._folder = folder

    def table(self, options="--cpus-per-task=1", more=""):
        script = (OPS / "slurm/worker.sbatch").read_text().replace("--cpus-per-task=4", options)
        (self._folder / "worker.sbatch").write_text(script)
        return f'[pools.own]\nengine = "slurm"\ntemplate = "worker.sbatch"\n{TERMS}{more}'

    def jobs(self):
        lines = run("squeue", "--noheader", "--format=%i %j").splitlines()
        return [line.split()[0] for line in lines if " tacl." in line]

    def clear(self):
        run("scancel", "--me", "--signal=KILL", "--full", "--quiet", "--state=RUNNING")
        run("scancel", "--me", "--quiet")


def kubectl(*words, text=None):
    return run("kubectl", *words, input=text)


class Kubernetes:
    def __init__(self, folder, redis_folder):
        self._folder, self._shared = folder, {str(folder), str(redis_folder)}

    def for_this_cluster(self, spec):
        """It has no registry and no pod network, so a pod runs this machine's own files, as root, on its loopback."""
        places = {"/usr", str(ROOT), sys.prefix, sys.base_prefix, *self._shared, *filter(os.path.isdir, sys.path)}
        places = sorted(each for each in places if not any(each.startswith(f"{other}/") for other in places))
        spec["hostNetwork"], spec["securityContext"] = True, {"seccompProfile": {"type": "RuntimeDefault"}}
        (container,) = spec["containers"]
        for number, place in enumerate(filter(os.path.isabs, places)):
            spec.setdefault("volumes", []).append({"name": f"host{number}", "hostPath": {"path": place}})
            container.setdefault("volumeMounts", []).append({"name": f"host{number}", "mountPath": place})
        container |= {"image": "localhost/box:1", "command": [sys.executable, "-m", "tacl_ops"]}
        container.setdefault("resources", {}).pop("requests", None)
        container.setdefault("env", []).append({"name": "LANG", "value": "C.UTF-8"})
        return container

    def table(self, more="", **changes):
        spec = {"terminationGracePeriodSeconds": 60, "containers": [{"name": "tacl"}]}
        self.for_this_cluster(spec).update({"args": ["worker"], "workingDir": str(self._folder)}, **changes)
        (self._folder / "pod.yaml").write_text(yaml.safe_dump({"apiVersion": "v1", "kind": "Pod", "spec": spec}))
        return f'[pools.own]\nengine = "kubernetes"\ntemplate = "pod.yaml"\n{TERMS}{more}'

    def jobs(self):
        pods = json.loads(kubectl("get", "pods", "--all-namespaces", "--output=json"))["items"]
        return [name for pod in pods if (name := pod["metadata"]["name"]).startswith("tacl-")]

    def clear(self):
        kubectl("delete", "pods", "--all", "--grace-period=1")


def starter_project(project, redis_url, pool):
    """What `tacl init` writes, with a pool."""
    assert project.tacl("init").returncode == 0
    file = project.folder / "tacl.toml"
    file.write_text(f'redis = "{redis_url}"\n{file.read_text()}\n{pool}')
    shutil.copy(project.folder / "samples/week-1.csv", project.folder / "data/demand")
