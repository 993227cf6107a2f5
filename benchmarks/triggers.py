"""Feed a drifting stream through a real `tacl up`, and compare triggers by accuracy and energy.

    python benchmarks/triggers.py elec2.csv.gz

The stream is a table whose last column is a label of 0 or 1, with 48 rows a day. Each week is first predicted by
every model's live version, and then appended to the data. The next week comes once all updates have ended.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

DAY, WEEK, FIRST = 48, 7 * 48, 4 * 7 * 48
ON_REQUEST = "{ rows = 1_000_000_000 }"
TRIGGERS = {
    "never": ON_REQUEST,
    # The stream's weeks pass in seconds, so its schedule is kept here and not by `cron`.
    "every-4-weeks": ON_REQUEST,
    "336-rows": "{ rows = 336 }",
    "672-rows": "{ rows = 672 }",
    "accuracy-below-0.7": '{ quality = { metric = "accuracy", below = 0.7, reports = 7 } }',
    "adwin": '{ quality = { metric = "right", drift = "adwin" } }',
}


def features(table, model):
    return np.c_[np.clip((table[:, :-1] - model["mean"]) / model["scale"], -5, 5), np.ones(len(table))]


def train():
    """Logistic regression by gradient descent on the new rows, going on from the last version."""
    files = Path(os.environ["TACL_DATA"]).read_text().splitlines()
    table = np.vstack([np.loadtxt(file, delimiter=",", skiprows=1, ndmin=2) for file in files])
    scale = np.maximum(table[:, :-1].std(0), 0.01)
    model = {"mean": table[:, :-1].mean(0), "scale": scale, "weights": np.zeros(table.shape[1])}
    if os.environ["TACL_BASE"]:
        model = load(Path(os.environ["TACL_BASE"]))
    inputs, weights = features(table, model), model["weights"]
    for _ in range(500):
        weights -= 0.3 * inputs.T @ (1 / (1 + np.exp(-inputs @ weights)) - table[:, -1]) / len(table)
    np.savez(Path(os.environ["TACL_OUT"], "model.npz"), **model)


def load(folder):
    return dict(np.load(folder / "model.npz"))


def compare(stream, home, stack):
    from tacl.bus import Bus
    from tacl.client import Client
    from tacl.config import load as load_config
    from tacl.errors import TaclError
    from tacl.serving import Follower
    from tacl.store import Store
    from tacl.views.data import DataView

    header, *lines = gzip.decompress(stream.read_bytes()).splitlines(keepends=True)
    table, data = np.loadtxt(lines, delimiter=","), home / "stream.csv"
    command = json.dumps([sys.executable, os.path.abspath(__file__), "--train"])
    shared = f'data = "stream.csv"\ntrain_on = "new"\nsettle = 0\nwithin = "1m"\ncommand = {command}\n'
    models = (f'[models."{name}"]\n{shared}trigger = {trigger}\n' for name, trigger in TRIGGERS.items())
    (home / "tacl.toml").write_text("".join(models))
    data.write_bytes(header + b"".join(lines[:FIRST]))
    up = subprocess.Popen([sys.executable, "-m", "tacl_ops", "up"], cwd=home, stderr=subprocess.DEVNULL)
    stack.callback(lambda: (up.terminate(), up.wait()))
    config, store = load_config(home / "tacl.toml"), Store(str(home / "models"))

    def versions(name):
        return [record.change for record in store.model(name).records()]

    def caught_up(fed):
        views = Bus.of(config).views([f"watcher:{name}" for name in TRIGGERS], DataView).values()
        known = [sum(each.data.amount.rows for each in versions(view.model)) + view.unrequested.rows for view in views]
        return known == [fed] * len(TRIGGERS) and not any(view.requested for view in views)

    def wait_for(fed):
        while up.poll() is None:
            with suppress(TaclError):
                if caught_up(fed):
                    return
            time.sleep(0.2)
        raise SystemExit("tacl up has ended")

    wait_for(FIRST)
    client = stack.enter_context(Client(home / "tacl.toml"))
    for name in TRIGGERS:
        client.wait(client.submit(name))
    servers = {name: stack.enter_context(Follower(store.url, name, load)) for name in TRIGGERS}
    right = {name: [] for name in TRIGGERS}
    for week, start in enumerate(range(FIRST, len(table), WEEK), 1):
        rows, live = table[start : start + WEEK], {}
        for name, server in servers.items():
            server.refresh()
            live[name], model = server.get()
            right[name] += ((features(rows, model) @ model["weights"] > 0) == rows[:, -1]).tolist()
        with data.open("ab") as file:
            file.writelines(lines[start : start + WEEK])
        wait_for(start + len(rows))
        for day in np.reshape(right["accuracy-below-0.7"][-len(rows) :], (-1, DAY)):
            client.report("accuracy-below-0.7", {"accuracy": day.mean()}, version=live["accuracy-below-0.7"])
        for was_right in right["adwin"][-len(rows) :]:
            client.report("adwin", {"right": was_right}, version=live["adwin"])
        if week % 4 == 0:
            client.wait(client.submit("every-4-weeks"))
        time.sleep(1.5)  # The watcher reads reports once a second.
        wait_for(start + len(rows))
    for name in TRIGGERS:
        energies = [version.energy for version in versions(name)[1:]]
        figures = {
            "accuracy": round(float(np.mean(right[name])), 4),
            "updates": len(energies),
            "measured_j": round(sum(energy.measured_j for energy in energies), 1),
            "estimated_j": round(sum(energy.estimated_j for energy in energies), 1),
        }
        print(json.dumps({"trigger": name} | figures))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--train":
        train()
    else:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as resources:
            compare(Path(sys.argv[1]), Path(folder), resources)
