"""Trains one region's LightGBM model on those of its orders whose labels have come."""

import json
import os
import shutil
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from features import features


def read(variable):
    files = Path(os.environ[variable]).read_text().splitlines()
    return pa.concat_tables(pq.ParquetFile(file).read() for file in files)


params = json.loads(Path(os.environ["TACL_PARAMS"]).read_text())
products, out = Path(os.environ["TACL_INPUT_PRODUCTS"]), Path(os.environ["TACL_OUT"])

orders = read("TACL_DATA").join(read("TACL_DATA_LABELS"), "order", join_type="inner").sort_by("order").to_pydict()
x, y = features(orders, products), np.array(orders["returned"])
is_test = np.array(orders["order"]) % 5 == 0
settings = {"objective": "binary", "num_leaves": params["leaves"], "verbose": -1}
model = lightgbm.train(settings, lightgbm.Dataset(x[~is_test], y[~is_test]), num_boost_round=30)

model.save_model(out / "model.txt")
# A version carries the preprocessing that it was trained with, so that servers never mix two.
shutil.copy(products / "products.json", out)
accuracy = np.mean((model.predict(x[is_test]) > 0.5) == y[is_test])
(out / "metrics.json").write_text(json.dumps({"accuracy": accuracy, "rows": len(y)}))
