"""How the ranks of a gang agree at an epoch boundary: through the trainer's own process group, and without pickle."""

from __future__ import annotations

import json
import os
import sys
from typing import TypeVar

from tacl.errors import TaclError

T = TypeVar("T")


def rank() -> int:
    return int(os.environ.get("TACL_RANK") or 0)


def exchange(value: T) -> list[T]:
    """Every rank's value, in order. All ranks must call this together. Outside a gang it is just this one."""
    if not os.environ.get("TACL_RANK"):
        return [value]
    group = sys.modules.get("torch.distributed")
    if group is None or not group.is_initialized():
        raise TaclError("a gang's trainer must call torch.distributed.init_process_group() before its hooked loop")
    torch = sys.modules["torch"]
    device = "cpu" if "gloo" in group.get_backend_config() else "cuda"
    text = json.dumps(value).encode()
    longest = torch.tensor(len(text), device=device)
    group.all_reduce(longest, op=group.ReduceOp.MAX)
    own = torch.tensor(list(text.ljust(int(longest))), dtype=torch.uint8, device=device)
    parts = [torch.empty_like(own) for _ in range(group.get_world_size())]
    group.all_gather(parts, own)
    return [json.loads(bytes(part.tolist())) for part in parts]
