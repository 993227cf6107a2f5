"""Moves the activations that PyTorch saves for the backward pass to the host, once a GPU budget is used up."""

from __future__ import annotations

import weakref
from typing import Any

import torch

SMALLEST_BYTES = 64 * 1024


class _Saved:
    """A saved tensor, spilled to the host if it has a `span`. It lives as long as the graph needs the tensor."""

    def __init__(self, spiller: Spiller, tensor: Any, size: int, span: int | None = None) -> None:
        self._spiller, self._size, self._version = spiller, size, tensor._version
        self._geometry = None if span is None else (tensor.device, tensor.size(), tensor.stride())
        # The tensor's storage is copied with its strides. Other strides would choose kernels that round differently.
        self._tensor = tensor.detach()
        if span is not None:
            host = torch.empty(span, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
            self._tensor = host.copy_(self._tensor.as_strided((span,), (1,)))
        self._original = weakref.ref(tensor)
        self._count(size)

    def is_of(self, tensor: Any) -> bool:
        return bool(self._version == tensor._version and self._original() is tensor)

    def __del__(self) -> None:
        self._count(-self._size)

    def _count(self, size: int) -> None:
        if self._geometry is None:
            self._spiller.kept_bytes += size
        else:
            self._spiller.spilled_bytes += size

    def fetch(self) -> Any:
        if self._geometry is not None:
            device, size, stride = self._geometry
            return self._tensor.to(device, non_blocking=True).as_strided(size, stride)
        if self._tensor._version != self._version:  # PyTorch leaves this check to whoever hooks its saved tensors.
            raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
        return self._tensor


class Spiller:
    def __init__(self, model: Any, device_type: str) -> None:
        self._model, self._device_type = model, device_type
        self.budget_bytes: float | None = None
        self.kept_bytes = self.spilled_bytes = self.largest_bytes = 0
        self._weights: set[int] = set()
        self._recent: weakref.WeakValueDictionary[int, _Saved] = weakref.WeakValueDictionary()
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _Saved.fetch)

    def limit(self, budget_bytes: float | None) -> None:
        """Set the bytes of activations that stay on the GPU; None removes the hooks.

        Call it between batches, in the training thread.
        """
        if budget_bytes is not None and self.budget_bytes is None:
            self._weights = {id(each) for each in self._model.parameters()}
            self._hooks.__enter__()
        elif budget_bytes is None and self.budget_bytes is not None:
            self._hooks.__exit__()
        self.budget_bytes = budget_bytes

    def _pack(self, tensor: Any) -> _Saved:
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
        if not plain or tensor.device.type != self._device_type or id(tensor._base) in self._weights:
            return _Saved(self, tensor, 0)
        span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.size(), tensor.stride()))  # noqa: B905
        # Spilling a small tensor, or a thin slice of a large one such as a whole data set, frees nothing.
        if (size := span * tensor.element_size()) < SMALLEST_BYTES or span > 4 * tensor.numel():
            return _Saved(self, tensor, 0)
        self.largest_bytes = max(self.largest_bytes, size)
        # One layer's output is often saved again as the next one's input.
        if (saved := self._recent.get(id(tensor))) is None or not saved.is_of(tensor):
            fits = self.budget_bytes is None or self.kept_bytes + size <= self.budget_bytes
            saved = self._recent[id(tensor)] = _Saved(self, tensor, size, None if fits else span)
        return saved
