"""A plain script: it knows tacl only by its environment. With "score", it is the gate's command."""

import json
import os
import sys
import zlib
from pathlib import Path

import joblib
import numpy as np
from sklearn.linear_model import LogisticRegression

files = Path(os.environ["TACL_DATA"]).read_text().splitlines()
rows = np.vstack([np.loadtxt(file, delimiter=",", skiprows=1, ndmin=2) for file in files])
x, y = rows[:, :-1], rows[:, -1]
# A row's own content decides whether it is held out, so no version has ever trained on the rows that judge it.
held_out = np.array([zlib.crc32(row.tobytes()) % 5 == 0 for row in rows])

if sys.argv[1:] == ["score"]:
    print(joblib.load(Path(os.environ["TACL_MODEL"], "model.joblib")).score(x[held_out], y[held_out]))
else:
    model = LogisticRegression(max_iter=500).fit(x[~held_out], y[~held_out])
    out = Path(os.environ["TACL_OUT"])
    joblib.dump(model, out / "model.joblib")
    (out / "metrics.json").write_text(json.dumps({"accuracy": model.score(x[held_out], y[held_out])}))
