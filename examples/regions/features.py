"""What the trainer and the server both make of an order."""

import json

import numpy as np


def features(orders, folder):
    """The product's category, and the price as a share of its usual one. `folder` has products.json."""
    products = json.loads((folder / "products.json").read_text())
    categories, usual_prices = np.array([products[str(product)] for product in orders["product"]]).T
    return np.column_stack([categories, np.asarray(orders["price"]) / usual_prices])
