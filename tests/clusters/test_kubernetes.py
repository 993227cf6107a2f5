"""Pools on a real Kubernetes of one node, which has two pretend GPUs."""

import shutil
from pathlib import Path

import pytest
import yaml

from clusters.engines import Kubernetes, inside, kubectl, starter_project
from manual import OPS, blocks

pytestmark = inside("kubernetes")


@pytest.fixture
def engine(project, real_redis):
    return Kubernetes(project.folder, real_redis.folder)


@pytest.fixture
def shipped(tmp_path):
    """The project's own manifests with the manual's line, by kind and name. The API server takes them as they are."""
    folder = shutil.copytree(OPS / "kubernetes", tmp_path / "kubernetes")
    with (folder / "kustomization.yaml").open("a") as file:
        file.write(*blocks("pools", "On Kubernetes", "yaml"))
    kubectl("apply", "--filename", folder / "namespace.yaml")
    kubectl("apply", "--kustomize", folder, "--dry-run=server", "--warnings-as-errors")
    yield {(own["kind"], own["metadata"]["name"]): own for own in yaml.safe_load_all(kubectl("kustomize", folder))}
    print(kubectl("get", "events", "--namespace=tacl"))
    print(*(file.read_text() for file in Path("/var/log/pods").glob("tacl_*/*/*.log")))
    kubectl("delete", "deployments,pods", "--all", "--namespace=tacl")


def test_by_the_manual_new_data_starts_a_pod_which_publishes_and_goes(project, real_redis, rig, engine, shipped):
    template = yaml.safe_load(shipped["ConfigMap", "tacl-pool"]["data"]["gpu.yaml"])
    rig.until(lambda: "default" in kubectl("get", "serviceaccounts", "--namespace=tacl"))
    named = yaml.safe_dump(template | {"metadata": {"name": "check"}})
    kubectl("create", "--namespace=tacl", "--dry-run=server", "--filename=-", text=named)
    assert ("Deployment", "gpu-worker") not in shipped

    # Now to run them here. There is no GPU, no S3 and no Service, so Redis and the store are this machine's.
    (pool,) = blocks("pools", "On Kubernetes", "toml")
    starter_project(project, real_redis.url, pool.replace('"gpu"', '"cpu"') + '[scheduler]\nlisten = "0.0.0.0:9465"\n')
    settings = (project.folder / "tacl.toml").read_text() + '[worker]\nscratch = "/var/lib/tacl/scratch"\n'
    settings = settings.replace('"models"', f'"{project.folder}/models"').replace('"data/', f'"{project.folder}/data/')
    settings = settings.replace("[models.demand]", f'[models.demand]\nworkdir = "{project.folder}"')
    shipped["ConfigMap", "tacl"]["data"]["tacl.toml"] = settings
    shipped["Namespace", "tacl"]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = "privileged"
    deployments = [shipped["Deployment", name]["spec"] for name in ("scheduler", "watcher")]
    given = {"TACL_CONFIG": "/etc/tacl/tacl.toml", "HOME": "/tmp"}  # The image's.
    given |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
    for spec in (template["spec"], *(each["template"]["spec"] for each in deployments)):
        container = engine.for_this_cluster(spec)
        container["env"] += [{"name": name, "value": value} for name, value in given.items()]
        container["securityContext"]["capabilities"]["add"] = ["DAC_OVERRIDE"]
    for deployment in deployments:
        deployment["replicas"] = 1
    shipped["ConfigMap", "tacl-pool"]["data"]["gpu.yaml"] = yaml.safe_dump(template)
    del shipped["StatefulSet", "redis"]
    kubectl("create", "secret", "generic", "tacl", "--namespace=tacl")
    kubectl("apply", "--filename=-", text=yaml.safe_dump_all(shipped.values()))

    assert rig.until(project.model("demand").live).version == 1
    rig.until(lambda: not rig.jobs() and not project.status()["classes"][0]["pool"]["up"])
    assert project.status()["classes"][0]["pool"]["starts"] == 1


def test_a_hooked_update_survives_a_deleted_pod_with_the_same_weights(rig, engine):
    rig.interrupt_an_update(engine.table(), lambda: kubectl("delete", "pod", *engine.jobs(), "--wait=false"))


def test_a_start_that_fails_or_waits_is_named_with_kubernetess_reason(rig, engine):
    rig.configure(engine.table(imagge="misspelt"))
    assert "unknown field" in rig.project.tacl("doctor").stdout
    engine.table(image="localhost/missing:1", imagePullPolicy="Never")
    assert "passes a dry run" in rig.project.tacl("doctor").stdout and not engine.jobs()
    rig.start()
    rig.write()
    rig.trouble("ErrImageNeverPull")
    # A change of the pool's table ends its pause.
    rig.configure(engine.table("idle_watts = 1", args=["worker", "--config", "missing.toml"]))
    rig.trouble("there is no")
    rig.configure(engine.table("idle_watts = 2", resources={"limits": {"nvidia.com/gpu": 3}}))
    rig.trouble("Insufficient nvidia.com/gpu")
    patch = '[{"op": "add", "path": "/status/capacity/nvidia.com~1gpu", "value": "3"}]'
    kubectl("patch", "node", "localhost", "--subresource=status", "--type=json", "--patch", patch)
    rig.settle()


def test_doctor_names_a_missing_right(rig, engine, tmp_path):
    rig.configure(engine.table())
    settings = yaml.safe_load(kubectl("config", "view", "--raw", "--flatten"))
    settings["users"][0]["user"]["token"] = kubectl("create", "token", "default").strip()
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(settings))
    checked = rig.project.tacl("doctor", KUBECONFIG=str(tmp_path / "kubeconfig"))
    assert checked.returncode == 1 and 'cannot list resource "pods"' in checked.stdout


def test_killed_schedulers_leave_no_pod_and_touch_no_other(rig, engine):
    labels = "--labels=tacl/owner=somebody-else,tacl/rental=1,tacl/worker=a-1"
    kubectl("run", "other", "--image=localhost/box:1", labels, '--overrides={"spec": {"hostNetwork": true}}')
    rig.kill_schedulers(engine.table(), starts=4)
    assert "Running" in kubectl("get", "pod", "other")
