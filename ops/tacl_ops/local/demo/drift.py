"""Handwritten digits (Alpaydin and Kaynak, UCI; bundled with scikit-learn) seen through a camera that slips."""

from pathlib import Path

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

UNSEEN, BATCH = 450, 600


class Camera:
    def __init__(self) -> None:
        self._digits, self._random = load_digits(), np.random.default_rng(0)
        order = self._random.permutation(len(self._digits.target))
        self._unseen, self._for_training = order[:UNSEEN], order[UNSEEN:]

    def write(self, path: Path, degrees: float, *, unseen: bool = False) -> None:
        """Write a CSV file of tilted digits: a training batch or, with `unseen`, the test set."""
        chosen = self._unseen if unseen else self._random.choice(self._for_training, BATCH, replace=False)
        tilted = ndimage.rotate(self._digits.images[chosen] / 16, degrees, axes=(1, 2), reshape=False, order=1)
        rows = np.column_stack([tilted.reshape(len(chosen), -1), self._digits.target[chosen]])
        header = ",".join([*(f"pixel{number}" for number in range(64)), "digit"])
        np.savetxt(hidden := path.with_name(f".{path.name}"), rows, "%.3g", ",", header=header, comments="")
        hidden.rename(path)
