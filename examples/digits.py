"""Write one of five batches of scikit-learn's handwritten digits: python digits.py FOLDER BATCH"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

folder, batch = Path(sys.argv[1]), int(sys.argv[2])
pixels, labels = load_digits(return_X_y=True)
rows = np.array_split(np.column_stack([pixels / 16, labels]), 5)[batch]
header = ",".join([*(f"pixel{number}" for number in range(64)), "label"])
folder.mkdir(parents=True, exist_ok=True)
np.savetxt(folder / f"batch-{batch}.csv", rows, fmt="%g", delimiter=",", header=header, comments="")
