"""Pools under stress.

`kills ENGINE` kills the scheduler at random while workers come and go. Run it beside the cluster, as in
`tests/clusters/slurm python benchmarks/engines.py kills slurm`. `calls` counts the calls of a large pool.
"""

import argparse
import io
import os
import sys
import tempfile
import time
from bisect import bisect_left
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import structlog

from clusters import engines
from clusters.rig import Rig
from pools.fake_kubernetes import FakeKubernetes, reconciling
from project import Project
from redis_servers import Server
from tacl_daemon.engines.reconciler import WantedWorker
from tacl_ops.local.private_redis import find_server


def kills(name: str, starts: int, seed: int, folder: Path) -> None:
    if name != "command" and os.environ.get("TEST_CLUSTER") != name:
        sys.exit(f"run this through tests/clusters/{name}, which starts the cluster")
    (own := folder / "project").mkdir()
    project, redis, began_s = Project(own), Server(find_server(), folder / "redis"), time.monotonic()
    engine = engines.Kubernetes(own, own) if name == "kubernetes" else getattr(engines, name.title())(own)
    with ExitStack() as stack:
        stack.callback(redis.process.kill)
        stack.callback(engine.clear)
        stack.callback(project.close)
        started, killed = Rig(project, redis.url, engine.jobs).kill_schedulers(engine.table(), starts, seed)
        versions = sum(project.model(model).live().version for model in "abc")
        with redirect_stdout(io.StringIO()):  # The daemons' output is shown only after a failure.
            stack.close()
    print(
        f"{name}: {started} workers came and went through {killed} kills, in {time.monotonic() - began_s:.0f} s. "
        f"Each row is in one of {versions} versions, and no job is left."
    )


def calls(workers: int, seconds: float, folder: Path) -> None:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    with FakeKubernetes(folder) as server:
        os.environ["KUBECONFIG"] = str(server.kubeconfig)
        up = server.fill(engine := server.engine(), workers)
        more = {f"new{n}": WantedWorker(f"new-{n}", False) for n in range(workers)}
        with reconciling(engine, up, print) as reconciler:
            for what, wanted in (("up", up), ("more starting", up | more), ("stopping", {})):
                first, cpu_s = len(server.calls), time.process_time()
                reconciler.want(wanted)
                time.sleep(seconds)
                times_s = sorted(at_s for at_s, _ in server.calls[first:])
                most = max((bisect_left(times_s, at_s + 1) - n for n, at_s in enumerate(times_s)), default=0)
                print(
                    f"{workers:,} {what}: {len(times_s) / seconds:.1f} calls a second, and at most {most} in any one; "
                    f"{(time.process_time() - cpu_s) / seconds:.0%} of a core, with the fake server"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kills", "calls"])
    parser.add_argument("engine", nargs="?", default="command", choices=["command", "slurm", "kubernetes"])
    parser.add_argument("--starts", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--workers", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=30.0, help="of each phase of calls")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "kills":
            kills(options.engine, options.starts, options.seed, Path(scratch))
        else:
            calls(options.workers, options.seconds, Path(scratch))
