"""Gradient boosting with whatever settings TACL_PARAMS holds, and the library's defaults for the rest."""

import json
import os
from pathlib import Path

import joblib
import numpy as np
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.model_selection import train_test_split

settings = json.loads(Path(os.environ["TACL_PARAMS"]).read_text())
table = np.vstack(
    [np.genfromtxt(name, delimiter=",")[1:] for name in Path(os.environ["TACL_DATA"]).read_text().splitlines()]
)
# Fixed seeds give every trial the same split, so that their scores compare.
train, check = train_test_split(table, test_size=0.3, random_state=0)
model = GradientBoostingClassifier(random_state=0, **settings).fit(train[:, :-1], train[:, -1])

out = Path(os.environ["TACL_OUT"])
joblib.dump(model, out / "model.joblib")
(out / "metrics.json").write_text(json.dumps({"accuracy": model.score(check[:, :-1], check[:, -1])}))
