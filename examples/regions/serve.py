"""Stands in for a canary server: it predicts five days of orders, and reports its accuracy. python serve.py REGION"""

import sys

import lightgbm
import numpy as np
from features import features
from lake import orders_and_labels

from tacl.client import Client
from tacl.serving import Follower

region = sys.argv[1]
name, client = f"returns-{region}", Client()


def load(folder):
    return lightgbm.Booster(model_file=folder / "model.txt"), folder


version, (model, folder) = Follower("models", name, load, stage="canary").get(wait_s=600)
accuracies = []
for day in range(20, 25):
    orders, labels = orders_and_labels(region, day)
    accuracies.append(np.mean((model.predict(features(orders, folder)) > 0.5) == labels["returned"]))
    client.report(name, {"accuracy": accuracies[-1]}, version=version)
print(f"version {version} of {name} is right about {np.mean(accuracies):.0%} of orders")
