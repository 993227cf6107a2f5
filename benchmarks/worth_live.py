"""Compare the automatic trigger with a schedule, on drifting streams under a real `tacl up`.

    python benchmarks/worth_live.py FOLDER [--batches 96] [--every 1] [--pause 5.5] [--share 0.5]

FOLDER has elec2.csv.gz and bike_sharing_hour.csv. Each stream is cut into batches, which arrive `pause` seconds apart.
A batch is first predicted by each model's live version, and then added to its data. In the first run every model is
retrained on a schedule. In the second, the trigger is automatic, with a share of the first run's energy.
"""

import argparse
import csv
import gzip
import json
import os
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

FIRST, WINDOW_ROWS, HIDDEN, EPOCHS, STEP_ROWS = 4, 2000, 64, 150, 128


def streams(folder):
    """Tables whose last column is what to predict. "shuffled" has the bikes' rows in a random order."""
    with gzip.open(folder / "elec2.csv.gz", "rt") as file:
        elec2 = np.loadtxt(file, delimiter=",", skiprows=1)
    with open(folder / "bike_sharing_hour.csv") as file:
        rows = list(csv.DictReader(file))
    hour = np.array([float(row["hr"]) for row in rows]) * np.pi / 12
    weather = [[float(row[key]) for key in ("workingday", "weathersit", "temp", "hum", "windspeed")] for row in rows]
    inputs = np.column_stack([wave(n * hour) for n in (1, 2, 3) for wave in (np.sin, np.cos)] + [weather])
    bikes = np.c_[inputs, [float(row["cnt"]) / 100 for row in rows]]
    elec2 = elec2[::3]  # About as many rows as the bikes have.
    shuffled = np.random.default_rng(0).permutation(bikes)
    return {"elec2-all": elec2, "elec2-window": elec2, "bikes-all": bikes, "bikes-window": bikes, "shuffled": shuffled}


def given():
    files = Path(os.environ["TACL_DATA"]).read_text().splitlines()
    return np.vstack([np.loadtxt(file, delimiter=",", skiprows=1, ndmin=2) for file in files])


def scaled(table, model):
    return np.c_[np.clip((table[:, :-1] - model["mean"]) / model["scale"], -5, 5), np.ones(len(table))]


def error(table, model):
    """The mean absolute error."""
    return float(np.abs(np.maximum(scaled(table, model) @ model["inner"], 0) @ model["outer"] - table[:, -1]).mean())


def train():
    """A network with one hidden layer, afresh on all rows or the latest, by gradient descent with momentum."""
    table, rng = given()[-int(os.environ["ROWS"]) :], np.random.default_rng(0)
    model = {"mean": table[:, :-1].mean(0), "scale": np.maximum(table[:, :-1].std(0), 0.01)}
    inputs = scaled(table, model)
    weights = [rng.normal(0, 0.2, (inputs.shape[1], HIDDEN)), np.zeros(HIDDEN)]
    speeds = [0.0, 0.0]
    for epoch in range(EPOCHS):
        for rows in np.array_split(rng.permutation(len(table)), max(len(table) // STEP_ROWS, 1)):
            hidden = np.maximum((own := inputs[rows]) @ weights[0], 0)
            miss = np.clip(hidden @ weights[1] - table[rows, -1], -1, 1) / len(rows)
            for n, slope in enumerate([own.T @ (np.outer(miss, weights[1]) * (hidden > 0)), hidden.T @ miss]):
                speeds[n] = 0.9 * speeds[n] - 0.02 * (1 - epoch / EPOCHS) * (slope + 0.001 * weights[n])
                weights[n] += speeds[n]
    np.savez(Path(os.environ["TACL_OUT"], "model.npz"), inner=weights[0], outer=weights[1], **model)


def load(folder):
    return dict(np.load(Path(folder, "model.npz")))


def write_config(home, names, trigger, budget=""):
    train, score = (json.dumps([sys.executable, os.path.abspath(__file__), word]) for word in ("--train", "--score"))
    scoring = f'score = {{ command = {score}, better = "lower" }}\n' * bool(budget)
    shared = f'train_on = "all"\nsettle = 0\nwithin = "5s"\ncommand = {train}\ntrigger = {trigger}\n{scoring}'
    models = ""
    for name in names:
        env = f'{{ OPENBLAS_NUM_THREADS = "1", ROWS = "{WINDOW_ROWS * name.endswith("window")}" }}'
        models += f'[models.{name}]\ndata = "data/{name}"\nenv = {env}\n{shared}'
    (home / "tacl.toml").write_text(f'{budget}\n[scheduler]\nlisten = ""\n{models}')


def run(home, tables, args, budget_j=None):
    """By model: its mean error, its updates, and its joules in training and in scoring. The first version is free."""
    from live import tacl_up, update_all

    from tacl.config import load as load_config
    from tacl.views.history.reader import Reader

    batches = {name: np.array_split(table, args.batches + FIRST) for name, table in tables.items()}

    def add(name, number):
        (folder := home / "data" / name).mkdir(parents=True, exist_ok=True)
        header = ",".join(f"c{n}" for n in range(tables[name].shape[1]))
        np.savetxt(folder / ".new", batches[name][number], "%.5g", ",", header=header, comments="")
        (folder / ".new").rename(folder / f"{number:03}.csv")

    for name in tables:
        for number in range(FIRST):
            add(name, number)
    write_config(home, tables, "{ rows = 1_000_000_000 }")
    errors = {name: [] for name in tables}
    with tacl_up(home) as client:
        update_all(client, list(tables))
        began_s = time.time()
        if budget_j:
            period = f'per = "{args.batches * args.pause}s", since = {datetime.fromtimestamp(began_s, UTC).isoformat()}'
            write_config(home, tables, '"auto"', f'budget = {{ energy = "{budget_j:.3f} J", {period} }}')
        for number in range(args.batches):
            for name in tables:
                errors[name].append(error(batches[name][FIRST + number], load(home / "models" / name / "current")))
                if number + 1 < args.batches:
                    add(name, FIRST + number)
            if budget_j:
                time.sleep(max(began_s + (number + 1) * args.pause - time.time(), 0) * (number + 1 < args.batches))
            elif (number + 1) % args.every == 0 and number + 1 < args.batches:
                update_all(client, list(tables))
    legs = [leg for leg in Reader(load_config(home / "tacl.toml")).since(began_s).legs if leg.start_s > began_s]
    figures = {}
    for name in tables:
        updates, scorings = ([leg for leg in legs if (leg.model, leg.trial) == (name, own)] for own in (False, True))
        figures[name] = {"error": round(float(np.mean(errors[name])), 4), "updates": len(updates)}
        for key, own in (("training_j", updates), ("scoring_j", scorings)):
            figures[name][key] = round(sum(leg.energy.total_j for leg in own), 1)
        figures[name]["measured_j"] = round(sum(leg.energy.measured_j for leg in (*updates, *scorings)), 1)
        print(json.dumps({"trigger": "auto" if budget_j else "schedule", "model": name} | figures[name]), flush=True)
    return figures


def compare(args, home):
    tables = streams(args.folder)
    schedule = run(home / "schedule", tables, args)
    schedule_j = sum(own["training_j"] for own in schedule.values())
    auto = run(home / "auto", tables, args, args.share * schedule_j)
    energy = sum(own["training_j"] + own["scoring_j"] for own in auto.values()) / schedule_j
    relative = np.mean([auto[name]["error"] / schedule[name]["error"] for name in tables])
    print(json.dumps({"energy_share": round(energy, 3), "error_against_schedule": round(float(relative), 4)}))


if __name__ == "__main__":
    if sys.argv[1:] == ["--train"]:
        train()
    elif sys.argv[1:] == ["--score"]:
        print(error(given(), load(os.environ["TACL_MODEL"])))
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("folder", type=Path)
        parser.add_argument("--batches", type=int, default=96)
        parser.add_argument("--every", type=int, default=1, help="the schedule's period, in batches")
        parser.add_argument("--pause", type=float, default=5.5, help="the seconds between batches")
        parser.add_argument("--share", type=float, default=0.5, help="the budget, as a share of the schedule's energy")
        parser.add_argument("--keep", type=Path, help="a new folder in which both projects stay")
        with tempfile.TemporaryDirectory() as scratch:
            compare(arguments := parser.parse_args(), arguments.keep or Path(scratch))
