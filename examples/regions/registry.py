"""Prints what MLflow has for some models: python registry.py MODEL..."""

import os
import sys

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
from mlflow import MlflowClient

client = MlflowClient("sqlite:///mlflow.db")
for name in sys.argv[1:]:
    live = client.get_model_version_by_alias(name, "live")
    rows = client.get_run(live.run_id).data.metrics["rows"]
    print(f"{name}@live is version {live.version}: {rows:.0f} rows, products {live.tags['tacl_upstream_products']}")
