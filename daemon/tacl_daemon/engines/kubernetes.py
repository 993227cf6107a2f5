"""Kubernetes, through its official client. A worker is one bare pod, and a label says which pool it belongs to."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml
from kubernetes.dynamic import DynamicClient
from urllib3.exceptions import HTTPError

from kubernetes import client
from kubernetes import config as kubeconfig
from tacl.config import Config
from tacl.core.pools import Identity
from tacl.errors import TaclError
from tacl_daemon.engines.engine import CALL_TIMEOUT_S, Engine, EngineJob

OWNER, RENTAL, WORKER = "tacl/owner", "tacl/rental", "tacl/worker"
PODS_PER_CALL = 500
OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# A container that waits for one of these reasons does so until a person acts. A single failed pull is not among them.
STUCK_REASONS = {
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CrashLoopBackOff",
}
Json = dict[str, Any]


class ApiError(TaclError):
    def __init__(self, status: int, words: str) -> None:
        super().__init__(words)
        self.status = status


class Kubernetes(Engine):
    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        # The client, and the default namespace for a template that names none.
        self._connection: tuple[Any, str] | None = None
        # Every namespace that the template has named, so that pods are still found after an edit.
        self._namespaces: frozenset[str] = frozenset()

    def jobs(self) -> list[EngineJob]:
        try:
            self._namespaces |= {self._namespace_of(self._manifest())}
        except TaclError:
            if not self._namespaces:
                raise
        return [_job(pod) for namespace in self._namespaces for pod in self._pods(namespace)]

    def start(self, identity: Identity) -> EngineJob:
        return _job(self._create(identity))

    def stop(self, job: EngineJob) -> None:
        namespace, name = job.id.split("/")
        try:
            self._call("DELETE", namespace, f"pods/{name}", {})
        except ApiError as refusal:
            if refusal.status != 404:
                raise

    def check(self) -> Iterator[str]:
        count, namespace = len(self.jobs()), self._namespace_of(self._manifest())
        yield f"Kubernetes answers, and has {count:,} of its pods in the namespace {namespace}"
        pod = self._create(Identity(f"{self.name}-1", "check", self.settings.device, 1.0), dryRun="All")
        self.stop(_job(pod))  # There is no such pod, but the right to delete one is checked first.
        yield "its template passes a dry run, and tacl may list, create and delete pods"

    def _pods(self, namespace: str) -> Iterator[Json]:
        options = {"labelSelector": f"{OWNER}={self.owner},{RENTAL},{WORKER}", "limit": PODS_PER_CALL}
        while True:
            page = self._call("GET", namespace, "pods", options)
            yield from page["items"] or ()
            if not (token := page["metadata"].get("continue")):
                return
            options["continue"] = token

    def _manifest(self) -> Json:
        try:
            pod = yaml.safe_load(self._template())
        except yaml.YAMLError as error:
            raise TaclError(f"{self.settings.template} is not one YAML document: {error}") from None
        match pod:
            case {"kind": "Pod", "spec": {"containers": [*containers]}} if all(type(c) is dict for c in containers):
                if isinstance(metadata := pod.get("metadata") or {}, dict):
                    return {**pod, "metadata": metadata}
        raise TaclError(f'{self.settings.template} must hold a "kind: Pod" with its "spec" and "containers"')

    def _namespace_of(self, pod: Json) -> str:
        return str(pod["metadata"].get("namespace") or self._connect()[1])

    def _create(self, identity: Identity, **options: str) -> Json:
        pod = self._manifest()
        namespace, metadata, spec = self._namespace_of(pod), pod["metadata"], pod["spec"]
        self._namespaces |= {namespace}
        metadata["name"] = f"tacl-{re.sub('[^a-z0-9]+', '-', identity.worker.lower())[:40]}-{identity.rental}"
        labels = {OWNER: self.owner, RENTAL: identity.rental, WORKER: identity.worker}
        metadata["labels"] = (metadata.get("labels") or {}) | labels
        # A worker that exits has been given back, so Kubernetes must not restart it.
        spec["restartPolicy"] = "Never"
        address = {"name": "TACL_ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        own = [{"name": name, "value": value} for name, value in identity.environment().items()]
        for container in spec["containers"]:
            given = container.get("env") or []
            container["env"] = [*[address] * all(each.get("name") != "TACL_ADDRESS" for each in given), *given, *own]
            # So the pod's status tells why a worker gave up, and tacl needs no right to read logs.
            container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
        return self._call("POST", namespace, "pods", {"fieldValidation": "Strict", **options}, pod)

    def _connect(self) -> tuple[Any, str]:
        if self._connection is None:
            settings, context = client.Configuration(), self.settings.context
            settings.retries = 0  # Retries would not keep to the pool's rate of calls.
            try:
                if "KUBERNETES_SERVICE_HOST" in os.environ and not (context or os.environ.get("KUBECONFIG")):
                    kubeconfig.load_incluster_config(settings)
                    namespace = OWN_NAMESPACE.read_text().strip()
                else:
                    file = os.environ.get("KUBECONFIG")
                    kubeconfig.load_kube_config(file, context, settings, persist_config=False)
                    contexts, current = kubeconfig.list_kube_config_contexts(file)
                    chosen = next((each for each in contexts if each["name"] == context), current)
                    namespace = chosen["context"].get("namespace") or "default"
            except (kubeconfig.ConfigException, yaml.YAMLError) as error:
                way_out = "set KUBECONFIG, or in a pod give the scheduler a service account"
                raise TaclError(f"no way to Kubernetes is known: {str(error).rstrip('.')}; {way_out}") from None
            self._connection = DynamicClient(client.ApiClient(settings), discoverer=lambda *_: None), namespace
        return self._connection

    def _call(self, method: str, namespace: str, path: str, query: Json, body: Json | None = None) -> Json:
        """Call the API with plain JSON. The client's typed objects refuse "cpu: 4", drop unknown keys, and are slow."""
        api, path = self._connect()[0], f"/api/v1/namespaces/{quote(namespace, safe='')}/{path}"
        self._await_turn()
        try:
            answer = api.request(
                method, path, body, query_params=[*query.items()], serialize=False, _request_timeout=CALL_TIMEOUT_S
            )
            status, text = answer.status, answer.data
        except client.ApiException as error:
            status, text = error.status or 0, error.body or error.reason
        except HTTPError as error:
            raise TaclError(f"Kubernetes does not answer: {error}") from None
        if status == 401:
            self._connection = None  # The kubeconfig may have a newer token by now.
        try:
            said: Json = json.loads(text)
        except ValueError:
            raise ApiError(status, f"Kubernetes answers with {status}: {text!s:.200}") from None
        if not 200 <= status < 300:
            raise ApiError(status, said.get("message") or f"Kubernetes answers with {status}")
        return said


def _job(pod: Json) -> EngineJob:
    metadata, status = pod["metadata"], pod.get("status") or {}
    conditions = {each["type"]: each for each in status.get("conditions") or ()}
    deleted = "deletionTimestamp" in metadata
    disrupted = conditions.get("DisruptionTarget", {}).get("status") == "True"
    states = [
        each.get("state", {}) for key in ("initContainerStatuses", "containerStatuses") for each in status.get(key, ())
    ]
    waits = [each["waiting"] for each in states if "waiting" in each]
    ends = [each["terminated"] for each in states if each.get("terminated", {}).get("exitCode")]
    unmet = [each for name in ("PodScheduled",) if (each := conditions.get(name)) and each["status"] == "False"]
    cause = next((each for each in (status, *ends, *waits, *unmet) if each.get("reason")), {})
    reason = ": ".join(filter(None, [cause.get("reason"), cause.get("message")]))
    reason = f"pod {metadata['name']}: {reason or status.get('phase', 'Pending')}"
    ids = f"{metadata['namespace']}/{metadata['name']}", metadata["labels"][RENTAL], metadata["labels"][WORKER]
    job = EngineJob(*ids, reason=reason, preempted=deleted or disrupted or status.get("reason") == "Evicted")
    if status.get("phase") in ("Succeeded", "Failed"):
        return job._replace(state="gone" if deleted else "ended")
    if deleted:
        return job._replace(state="ending")
    if any(each.get("reason") in STUCK_REASONS for each in waits):
        return job._replace(state="stuck")
    return job._replace(state="running" if status.get("phase") == "Running" else "pending")
