"""As much of Kubernetes's API as tacl calls, on loopback. Every pod runs as soon as it is made."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from urllib.parse import parse_qs, urlsplit

from tacl import config
from tacl_daemon.engines import engine_of
from tacl_daemon.engines.reconciler import Reconciler, WantedWorker


def load_pool(folder, more=""):
    (folder / "pod.yaml").write_text("kind: Pod\nspec: {containers: [{name: tacl, image: tacl}]}")
    (folder / "tacl.toml").write_text(f'[pools.p]\nengine = "kubernetes"\ntemplate = "pod.yaml"\nmax = 20000\n{more}')
    return config.load(folder / "tacl.toml")


@contextmanager
def reconciling(engine, inherited, report):
    reconciler = Reconciler(engine, inherited, report, confirm=lambda: None)
    (thread := threading.Thread(target=reconciler.run, daemon=True)).start()
    try:
        yield reconciler
    finally:
        reconciler.close()
        thread.join()


class FakeKubernetes(ThreadingHTTPServer):
    """`calls` has the time and the method of each."""

    request_queue_size = 64

    def __init__(self, folder, more=""):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pods, self.calls, self._config = {}, [], load_pool(folder, more)
        self.kubeconfig = folder / "kubeconfig"
        cluster = {"name": "fake", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}
        context = {"name": "fake", "context": {"cluster": "fake"}}
        self.kubeconfig.write_text(
            json.dumps({"clusters": [cluster], "contexts": [context], "current-context": "fake"})
        )
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def engine(self):
        return engine_of("p", self._config)

    def add(self, metadata):
        pod = {"metadata": metadata | {"namespace": "default"}, "status": {"phase": "Running"}}
        return self.pods.setdefault(metadata["name"], pod)

    def fill(self, engine, workers):
        """With so many pods that are up. Return their rentals."""
        for n in range(workers):
            labels = {"tacl/owner": engine.owner, "tacl/rental": f"r{n}", "tacl/worker": f"p-{n}"}
            self.add({"name": f"pod-{n}", "labels": labels})
        return {f"r{n}": WantedWorker(f"p-{n}", True) for n in range(workers)}

    def count(self, method):
        return sum(own == method for _, own in self.calls)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        query, pods = parse_qs(urlsplit(self.path).query), self.server.pods.copy()
        names = sorted(name for name in pods if name > query.get("continue", [""])[0])
        page = list(islice(names, int(query["limit"][0])))
        metadata = {"continue": page[-1]} if len(names) > len(page) else {}
        self._answer({"metadata": metadata, "items": [pods[name] for name in page]})

    def do_POST(self):
        self._answer(self.server.add(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["metadata"]))

    def do_DELETE(self):
        self._answer(self.server.pods.pop(self.path.rpartition("/")[2], {}))

    def _answer(self, body):
        self.server.calls.append((time.monotonic(), self.command))
        self.send_response(200)
        self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
