"""Checks that a trainer left a model in TACL_OUT, and reads its metrics."""

import json
import math
import re
from pathlib import Path

from tacl.errors import TaclError
from tacl.store.files import files_in

METRICS = "metrics.json"
LARGEST_METRICS_BYTES, MOST_METRICS = 1_000_000, 200
# Logs and other files that are no model, and files whose names say that they hold one.
_SIDE_FILE = re.compile(r"(.*/)?(metrics\.json|.*\.log|log\.txt|events\.out\.tfevents\..*|\.[^/]*|_SUCCESS)")
_MODEL_FILE = re.compile(
    r"(.*/)?((model|weights)(\.\w+)?"
    r"|.*\.(pt|pth|ckpt|safetensors|bin|onnx|joblib|pkl|pickle|h5|keras|npy|npz|pb|tflite|gguf|ubj|cbm|rds|model))",
    re.IGNORECASE,
)
# NaN and infinity as Python, R, Go, C and shell scripts write them, whether or not the file is valid JSON.
_NOT_FINITE = re.compile(
    r'(?:"([^"\\]{1,200})"\s*:|[\[,])\s*"?([-+]?(?:nan|inf|infinity))"?\s*(?=[,}\]])', re.IGNORECASE
)


def require_model(out: Path) -> None:
    sizes = {name: file.stat().st_size for name, file in files_in(out, "TACL_OUT").items()}
    if not sizes:
        raise TaclError("the trainer exited with status 0 but wrote nothing to the folder in TACL_OUT")
    if empty := next((name for name, size in sizes.items() if not size and _MODEL_FILE.fullmatch(name)), None):
        raise TaclError(f"the trainer exited with status 0 but left {empty!r} in TACL_OUT empty")
    if not any(size and not _SIDE_FILE.fullmatch(name) for name, size in sizes.items()):
        found = ", ".join(name + " (empty)" * (not size) for name, size in list(sizes.items())[:5])
        raise TaclError(f"the trainer exited with status 0 but wrote no model to TACL_OUT, only {found}")


def read_metrics(out: Path) -> dict[str, float]:
    """The numbers at the top level of metrics.json.

    Raises TaclError if any value in it is not finite, and else ValueError if it is not an object of JSON.
    """
    file = out / METRICS
    if not file.is_file():
        return {}
    if file.stat().st_size > LARGEST_METRICS_BYTES:
        raise ValueError(f"it is over the limit of {LARGEST_METRICS_BYTES:,} bytes")
    data = file.read_bytes()
    if diverged := _NOT_FINITE.search(data.decode(errors="replace")):
        raise _diverged(diverged[1] or "a value", diverged[2])
    try:
        found = json.loads(data, parse_int=float)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(found, dict):
        raise ValueError('it must be an object, such as {"accuracy": 0.9}')
    numbers = [(name[:200], value) for name, value in found.items() if isinstance(value, float)]
    for name, value in numbers:
        if not math.isfinite(value):
            raise _diverged(name, value)
    return {name.encode(errors="replace").decode(): value for name, value in numbers[:MOST_METRICS]}


def _diverged(name: str, value: object) -> TaclError:
    return TaclError(
        f"{name} is {value} in the trainer's {METRICS}, so its training is taken to have diverged; "
        "write null for a metric that has no value"
    )
