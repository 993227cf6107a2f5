"""Writes made-up data into lake/, as partitioned Parquet: python lake.py catalog|orders|labels DAY..."""

import argparse
from pathlib import Path
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

REGIONS = ["at", "be", "ch", "de", "dk", "es", "fi", "fr", "it", "nl", "no", "se"]
PRODUCTS, ORDERS_A_DAY = 40, 500


def catalog(day):
    products, rng = np.arange(PRODUCTS), np.random.default_rng(day)
    return {"product": products, "category": products % 4, "price": (10 + products) * rng.uniform(0.9, 1.1, PRODUCTS)}


def orders_and_labels(region, day):
    """Orders in category 0, and orders well above the usual price, tend to be returned."""
    rng = np.random.default_rng([crc32(region.encode()), day])
    ids, products = day * ORDERS_A_DAY + np.arange(ORDERS_A_DAY), rng.integers(0, PRODUCTS, ORDERS_A_DAY)
    markup = rng.uniform(0.6, 1.4, ORDERS_A_DAY)
    returned = rng.random(ORDERS_A_DAY) < np.where((products % 4 == 0) | (markup > 1.2), 0.9, 0.1)
    return {"order": ids, "product": products, "price": (10 + products) * markup}, {"order": ids, "returned": returned}


def write(columns, folder, day):
    folder = Path("lake", folder, f"date=2030-01-{day:02}")
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), folder / "part-0.parquet")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["catalog", "orders", "labels"])
    parser.add_argument("days", type=int, nargs="+")
    parser.add_argument("--region", choices=REGIONS, help="only this region")
    parser.add_argument("--flipped", action="store_true", help="write every label the wrong way round")
    options = parser.parse_args()
    for day in options.days:
        if options.table == "catalog":
            write(catalog(day), "catalog", day)
            continue
        for region in [options.region] if options.region else REGIONS:
            orders, labels = orders_and_labels(region, day)
            labels["returned"] ^= options.flipped
            write(orders if options.table == "orders" else labels, f"{options.table}/region={region}", day)
