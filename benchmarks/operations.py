"""Times all that a user does, on a small project and on one ten times as large as is usual. See docs/measurements.md.

python benchmarks/operations.py [--sizes small large] [PART ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch
from urllib.request import Request, urlopen

import history
import optuna
import psutil
from load.rig import Rig

from tacl import config, planner
from tacl.actions import tokens
from tacl.bus.messages import message, new_id
from tacl.client import Client
from tacl.config.data import SourceConfig
from tacl.core.domain import Energy
from tacl.core.events import Concluded, EpochDone, Requested
from tacl.core.instructions import Discard, Pin, Publish
from tacl.serving import Follower
from tacl.sources.files.reader import FileReader, FileState
from tacl.sources.files.tree import Tree
from tacl.store import Store
from tacl.store.records import Candidate, Version
from tacl_daemon.releases import Releases
from tacl_daemon.watcher.offers import Offer
from tacl_ops.simulator.folder import write_scenario
from tacl_ops.simulator.reference import WORKERS_PER_CLASS, reference_day
from tacl_ops.tuner.sampler import TaclSampler
from watcher import cpu_s
from workers import Pool

TACL = [sys.executable, "-m", "tacl_ops"]
IDLE_S = 30


class Size(NamedTuple):
    models: int
    workers: int
    running: int
    # Of the log in Redis, which is archived at 100,000.
    entries: int
    # Of one model. Each has added ten files.
    versions: int
    # In a year's archive.
    updates: int
    # In a scenario's day.
    requests: int
    trials: int


SIZES = {
    "small": Size(models=3, workers=2, running=2, entries=100, versions=10, updates=400, requests=30, trials=50),
    "large": Size(1000, 10_000, 1000, 90_000, 10_000, 120_000, 3000, 500),
}


def show(operation, figure, unit="CPU s"):
    print(f"  {operation:<58}{figure:9.2f} {unit}", flush=True)


def tacl(folder, *commands, codes=(0,)):
    """A command's processor time includes Python's start."""
    for command in commands:
        process = subprocess.Popen([*TACL, *command.split()], cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert os.waitstatus_to_exitcode(status) in codes, command
        show(f"tacl {command}", usage.ru_utime + usage.ru_stime)


@contextmanager
def timed(operation):
    began_s = time.process_time()
    yield
    show(operation, 1000 * (time.process_time() - began_s), "CPU ms")


def waited(operation, call, times=9, pause_s=0.0):
    waits_s = []
    for _ in range(times):
        time.sleep(pause_s)
        began_s = time.monotonic()
        call()
        waits_s.append(time.monotonic() - began_s)
    show(operation, 1000 * median(waits_s), "ms")


def add_models(folder, size, settings):
    with (folder / "tacl.toml").open("a") as file:
        for number in range(size.models):
            print(f"models.m{number} = {{ {settings.format(number)} }}", file=file)


def start(folder, size, stack):
    """What needs no project."""
    tacl(folder, "--help", "--version", "init")


def busy_pool(size, stack):
    """Start a scheduler with simulated workers, some of them busy. Return its rig and the running updates."""
    rig = stack.enter_context(Rig("everysec", 0, 0))
    folder, file = rig.folder, rig.folder / "tacl.toml"
    file.write_text(file.read_text().replace('listen = ""', 'listen = "127.0.0.1:0"'))
    add_models(folder, size, 'epochs = 100_000, within = "100000d"')
    rig.start_tacl(size.workers, epoch_s=86_400)
    updates = [new_id() for _ in range(size.running)]
    rig.bus.append(*(message(Requested(id_, f"m{at % size.models}", 1000)) for at, id_ in enumerate(updates)))
    attempts = rig.until(lambda: len(found := rig.attempts()) == size.running and found)
    epochs = (size.entries - rig.redis.xlen("{tacl}:log")) // size.running
    for epoch in range(1, epochs + 1):
        rig.bus.append(*(message(EpochDone(each, epoch, 86_400.0, Energy(100.0 * epoch))) for each in attempts))
    rig.until(lambda: rig.view().models["m0"].tally.epochs == epochs)
    return rig, updates


def api(folder, size, stack):
    """Each call's median time at the client, on the same pool. Every model has a version."""
    rig, updates = busy_pool(size, stack)
    settings = config.load(rig.folder / "tacl.toml")
    for number in range(size.models):
        version = Version(version=1, parent=None, folder="outputs/1/a", update=new_id())
        Store(settings.store).model(f"m{number}").commit(None, version)
    url, names = rig.view().url, count()

    def call(path, body=None):
        # A new token each time, so that no call is refused for its rate.
        token = tokens.create(settings, f"t{next(names)}", "operator", None, None, "benchmark")
        data = None if body is None else json.dumps(body).encode()
        return lambda: urlopen(Request(f"{url}{path}", data, {"Authorization": f"Bearer {token}"})).read()

    waited("The first call that reads the log", call("api/v1/history"), times=1)
    for path in ("status", "status?models=m0", "workers", "history", "explain?name=m0", "report", "export"):
        waited(f"GET {path}", call(f"api/v1/{path}"), times=3)
    for path in ("models/m0/versions", "models/m0/held", f"wait?request={updates[0]}"):
        waited(f"GET {path.partition('=')[0]}", call(f"api/v1/{path}"))
    waited("POST submit", call("api/v1/models/m1/submit", {}))
    waited("POST quality", call("api/v1/models/m1/quality", {"metrics": {"accuracy": 0.9}}))
    waited("POST pause", call("api/v1/pause", {"models": ["m1"]}), times=3)
    waited("POST drain", call("api/v1/drain", {"workers": ["*1"]}), times=3)
    waited("POST cancel", call("api/v1/cancel", {"names": ["m1"]}), times=1)
    waited("The page /metrics", call("metrics"), times=5, pause_s=0.5)
    waited("The page /workers", lambda: urlopen(f"{url}workers?span={new_id()}").read(), times=5, pause_s=0.5)


def pool(folder, size, stack):
    """The page, the commands and the client, on a busy pool."""
    rig, updates = busy_pool(size, stack)
    folder, file = rig.folder, rig.folder / "tacl.toml"
    for page in ("", "model?name=m0", f"update?id={updates[0]}", "workers", "metrics"):
        # Each asks for something else, so that no page is served from the cache.
        url = f"{rig.view().url}{page}{'&' if '?' in page else '?'}span="
        waited(f"GET /{page.partition('?')[0]}", lambda url=url: urlopen(url + new_id()).read(), 5, pause_s=0.5)
    tacl(folder, "status", "status --json", "workers", "history", "explain m0", "report", "doctor", "replay")
    token = tokens.create(config.load(file), "reader", "operator", None, None, "benchmark")
    with patch.dict(os.environ, TACL_URL=rig.view().url, TACL_TOKEN=token):
        print("  Through the API:")
        tacl(folder, "status", "workers", "history", "explain m0", "report", "submit m1")
        with Client() as remote:
            waited("Client.status", remote.status)
            waited("Client.submit", lambda: remote.submit("m1"))
    print("  Directly:")
    tacl(folder, "pause m1", "resume m1", "drain *1", "drain *1 --undo", "cancel m0", "retry m0", "submit m2")
    waited("Client()", lambda: Client(file).close())
    client = stack.enter_context(Client(file))
    waited("Client.status", client.status)
    waited("Client.report", lambda: client.report("m0", {"accuracy": 0.9}))
    waited("Client.submit", lambda: client.submit("m0"))
    client.cancel(request := client.submit("m0"))
    waited("Client.wait, for a request that has ended", lambda: client.wait(request))


def archive(folder, size, stack):
    """A stopped project with a year of history."""
    history.write(folder, size.models, size.updates)
    tacl(folder, "status", codes=[3])
    tacl(folder, "history", "history --trouble", "explain m1", "explain 0000000000000000", "report")
    tacl(folder, "report --since 365d --by month", "export out", "replay")


def versions(folder, size, stack):
    """One model with a long past, as the scheduler, the watcher, a server and the commands meet it."""
    rig = stack.enter_context(Rig("everysec", 0, 0))
    (folder / "tacl.toml").write_text(f'redis = "{rig.url}"\nmodels.m = {{ data = "data", train_on = "new" }}')
    settings = config.load(folder / "tacl.toml")
    store, last, model = Store(settings.store).model("m"), None, settings.model("m")
    (folder / "data").mkdir()
    (out := folder / "out").mkdir()
    (out / "model").write_text("weights")
    known = set()

    def add(name):
        (folder / "data" / name).write_text("name,value\n" + f"{name},1\n" * 20)
        return name

    reader = FileReader(source := Tree(model.data), SourceConfig(data=model.data))
    for number in range(1, size.versions + 1):
        names = [add(f"{number:06}-{part}.csv") for part in range(10)]
        pieces = (reader.read(FileState(name, source.stat(name), 60, 60), None).complete for name in names)
        facts = {"update": new_id(), "requests": (new_id(),), "data": store.write_pieces(f"data/{number}", pieces)}
        version = Version(version=number, parent=number - 1 or None, folder=f"outputs/{number}/a", **facts)
        last = store.commit(last, version, keep=model.keep)
    store.write("expired.json", last.state.oldest_kept - 1)
    store.files.upload(out, version.folder)

    def update(releases, batches, about):
        with timed(f"Pinning {about}"):
            pinned = releases.pin(Pin(new_id(), "m", batches, everything=not batches))
        store.save_output(pinned.update, "a", out)
        with timed("Publishing it"):
            releases.publish(Publish(pinned.update, "m", "a", batches, Energy(), {}, None))
        store.save_log(pinned.update, "a", out / "model")
        releases.discard(Discard(pinned.update, "m"))
        releases.maintain("m", set())

    def offered(name):
        add(name)
        new = rig.until(lambda: rig.bus.offers("m", Offer).keys() - known)
        known.update(new)
        return tuple(new)

    def watch():
        process = psutil.Popen([*TACL, "watch"], cwd=folder, stderr=subprocess.DEVNULL)
        stack.callback(process.wait)
        stack.callback(process.terminate)
        return process

    add("first.csv")
    update(Releases(settings), (), "a submit, on a store that no scheduler has seen")
    watcher = watch()
    batches = offered("second.csv")
    show("The watcher's start, until a new file is requested", cpu_s(watcher))
    update(releases := Releases(settings), batches, "a trigger's request, after a restart")
    update(releases, offered("third.csv"), "a trigger's request")
    watcher.terminate()
    add("fourth.csv")
    update(releases, (), "a submit")
    with timed("Follower()"):
        Follower(settings.store, "m", lambda folder: folder).close()
    tacl(folder, "versions m", "logs m", "show m", "show m --json", "rollback m", "held m", "held m --release all")
    state = store.last().state
    for number in (state.last_version + 1, state.last_version + 2):
        store.files.upload(out, place := f"outputs/{number}/a")
        candidate = Candidate(version=number, parent=store.last().state.head, folder=place, update=new_id())
        store.commit(store.last(), candidate, keep=model.keep)
    tacl(folder, f"promote m {number - 1}", f"reject m {number}", "exclude m 000002-0.csv", "exclude m")


def idle(folder, size, stack):
    """All the processes of `tacl up`, with a data folder for each model."""
    (folder / "tacl.toml").write_text('scheduler.listen = "127.0.0.1:0"\n')
    add_models(folder, size, 'command = "true", train_on = "new", data = "data/{}"')
    for number in range(size.models):
        (folder / f"data/{number}").mkdir(parents=True)
    up = Pool(folder, stack).up
    parts = {"up": up} | {"redis" if "-server" in each.name() else each.cmdline()[4]: each for each in up.children()}
    show("tacl up, until its scheduler leads", sum(map(cpu_s, parts.values())))
    time.sleep(10 + size.models / 100)
    before_s = {name: cpu_s(each) for name, each in parts.items()}
    time.sleep(IDLE_S)
    shares = {name: 100 * (cpu_s(each) - before_s[name]) / IDLE_S for name, each in parts.items()}
    for name, share in (shares | {"all": sum(shares.values())}).items():
        show(f"Idle: {name}", share, "% of a core")


HOOKED = """
import os, pathlib, time, tacl
began_s, own_s = None, 0.0
for epoch in tacl.epochs(save=print, load=print):
    began_s = began_s or time.monotonic()
    own_s -= time.monotonic()
    time.sleep(1)
    own_s += time.monotonic()
pathlib.Path(os.environ["TACL_OUT"], "share").write_text(str((time.monotonic() - began_s) / own_s - 1))
"""


def hook(folder, size, stack):
    """The time between a trainer's epochs of one second, and what all of tacl uses beside them."""
    (folder / "train.py").write_text(HOOKED)
    (folder / "tacl.toml").write_text(f'models.m = {{ command = "python train.py", epochs = {IDLE_S} }}')
    own = Pool(folder, stack)
    stack.enter_context(Client(folder / "tacl.toml")).submit("m")
    own.until(EpochDone)
    parts = [own.up, *own.up.children()]
    before_s = sum(map(cpu_s, parts))
    own.until(Concluded)
    show("The hook", 100 * float((folder / "models/m/current/share").read_text()), "% of the epochs' time")
    show("tacl up meanwhile", 100 * (sum(map(cpu_s, parts)) - before_s) / (IDLE_S - 1), "% of a core")


def simulation(folder, size, stack):
    """The reference day, with its workers in proportion. Each command also writes report.html."""
    write_scenario(reference_day(count=size.requests, seed=7), folder / "day")
    workers = folder / "day/workers.csv"
    workers.write_text(workers.read_text().replace(f",{WORKERS_PER_CLASS},", f",{size.requests // 12},"))
    tacl(folder, "simulate day --policy fastest --compare none", "plan day --budget 1", "simulate day")


TUNED = """
worker.cpu_workers = 2
[models.m]
command = '''echo '{"score": 1}' > "$TACL_OUT/metrics.json"'''
tune = { maximize = "score", algorithm = "random", space = { a = { low = 1, high = 50 }, b = { low = 1, high = 50 } } }
"""


def tuning(folder, size, stack):
    """A sampler's time for each of the last tenth of the trials, over ten settings; and `tacl tune` around it."""

    def objective(trial):
        return sum((trial.suggest_float(f"x{at}", -5, 5) - at / 3) ** 2 for at in range(10))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    samplers = {name: TaclSampler(name, seed=0) for name in ("gp", "gomea", "ecga", "ga")}
    for name, sampler in (samplers | {"Optuna's TPE": optuna.samplers.TPESampler(seed=0)}).items():
        study = optuna.create_study(sampler=sampler)
        study.optimize(objective, n_trials=size.trials * 9 // 10)
        began_s = time.process_time()
        study.optimize(objective, n_trials=size.trials // 10)
        show(f"A trial of {name}", 1000 * (time.process_time() - began_s) / (size.trials // 10), "CPU ms")
    (folder / "tacl.toml").write_text(TUNED)
    Pool(folder, stack)
    began_s = time.monotonic()
    tacl(folder, f"tune m --trials {size.trials}")
    show("  for each empty trial", 1000 * (time.monotonic() - began_s) / size.trials, "ms")


def demo(folder, size, stack):
    """It is paced for a person to follow."""
    waited("tacl demo", lambda: subprocess.run([*TACL, "demo"], check=True, capture_output=True), times=1)


def main():
    parts = {
        each.__name__: each for each in (start, pool, api, archive, versions, idle, hook, simulation, tuning, demo)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    arguments = parser.parse_args()
    planner.warm_up()
    for name in arguments.parts:
        for size in arguments.sizes[: 1 if parts[name] in (start, hook, demo) else None]:
            print(f"{name}, {size}, at a load of {os.getloadavg()[0]:.1f}", flush=True)
            with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
                parts[name](Path(folder), SIZES[size], stack)


if __name__ == "__main__":
    main()
