"""A real search on examples/tuning, on one worker that live updates need too, with the scheduler killed on the way.

    python benchmarks/tuning_live.py [--trials 30] [--seed 0]

The search sees four fifths of the digits. The last fifth judges the recipe that it finds, and the library's defaults.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import joblib
import numpy as np
import psutil

from tacl.client import Client
from tacl.store import Store

EXAMPLES = Path(__file__).parent.parent / "examples"
TACL = [sys.executable, "-m", "tacl_ops"]
EVERY_S = 45
LIVE_MODEL = """
[models.live]
command = "date > $TACL_OUT/model"
within = "30s"
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", default="30")
    parser.add_argument("--seed", default="0")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(EXAMPLES / "tuning/train.py", folder)
        settings = (EXAMPLES / "tuning/tacl.toml").read_text().replace("python train.py", f"{sys.executable} train.py")
        (folder / "tacl.toml").write_text(settings + LIVE_MODEL)
        for batch in "01234":
            subprocess.run(
                [sys.executable, EXAMPLES / "digits.py", folder / ("unseen" if batch == "4" else "data"), batch]
            )
        with (folder / "up.log").open("w") as log, psutil.Popen([*TACL, "up"], cwd=folder, stderr=log) as up:
            try:
                while not (folder / "models/digits/current").exists():
                    assert up.poll() is None, (folder / "up.log").read_text()
                    time.sleep(0.5)
                measure(folder, up, ["--trials", options.trials, "--seed", options.seed])
            finally:
                up.terminate()


def measure(folder: Path, up: psutil.Popen, options: list[str]) -> None:
    client, requests = Client(folder / "tacl.toml"), []
    command = [*TACL, "tune", "digits", *options]
    with subprocess.Popen([*command, "--json"], cwd=folder, stdout=subprocess.PIPE) as tune:
        while True:
            requests.append(client.submit("live"))
            try:
                found = json.loads(tune.communicate(timeout=EVERY_S)[0])
                break
            except subprocess.TimeoutExpired:
                if len(requests) == 2:
                    next(child for child in up.children() if "scheduler" in child.cmdline()).kill()
                    print("killed the scheduler", file=sys.stderr)
    subprocess.run(command, cwd=folder, check=True)
    outcomes = [client.wait(request) for request in requests]
    met, took_s = (
        sum(each.status == "published" and not each.late for each in outcomes),
        [each.latency_s for each in outcomes],
    )
    print(
        f"\nlive updates: {met} of {len(outcomes)} in time; median {median(took_s):.1f} s, longest {max(took_s):.1f} s"
    )
    waste = [each["spent"]["measured_j"] + each["spent"]["estimated_j"] - each["joules"] for each in found["trials"]]
    print(f"trials that gave way: {sum(joules > 1e-6 for joules in waste)}, which lost {sum(waste):.0f} J")
    print(f"the winner's share of the defaults' energy: {found['winner']['joules'] / found['baseline']['joules']:.2f}")
    unseen = np.loadtxt(folder / "unseen/batch-4.csv", delimiter=",", skiprows=1)
    for name, params in (("defaults", {}), ("winner", found["best"])):
        assert client.wait(client.submit("digits", params=params)).status == "published"
        record = Store(str(folder / "models")).model("digits").live()
        accuracy = joblib.load(folder / "models/digits/current/model.joblib").score(unseen[:, :-1], unseen[:, -1])
        print(f"{name} as a live update: {record.energy.total_j:.1f} J, accuracy {accuracy:.3f} on the unseen digits")


if __name__ == "__main__":
    main()
