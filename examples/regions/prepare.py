"""The preprocessing model: each product's category and mean price, from all the days of the catalog."""

import json
import os
from pathlib import Path

import pyarrow.parquet as pq

files = Path(os.environ["TACL_DATA"]).read_text().splitlines()
prices, categories = {}, {}
for file in files:
    for row in pq.ParquetFile(file).read().to_pylist():
        prices.setdefault(row["product"], []).append(row["price"])
        categories[row["product"]] = row["category"]

out = Path(os.environ["TACL_OUT"])
products = {product: [categories[product], sum(own) / len(own)] for product, own in prices.items()}
(out / "products.json").write_text(json.dumps(products))
(out / "metrics.json").write_text(json.dumps({"rows": sum(map(len, prices.values()))}))
