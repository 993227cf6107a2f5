"""Paces a PyTorch trainer, and holds it to a memory cap.

Nothing is attached to the model itself, so it can be copied, pickled and compiled as before.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from tacl.hook.pacing import Device, Pacer
from tacl.hook.spill import Spiller

# What a process holds of a GPU outside PyTorch's allocator.
CONTEXT_BYTES = 1e9
# Even with all activations spilled, an operator and its gradient need this many of the largest tensor at once.
WORKING_TENSORS = 6
# The share of reserved memory that PyTorch's allocator can really use.
USABLE = 0.9
# The optimizer has made its state, and the sizes have been seen, after this many steps.
SIZING_STEPS = 2


class CudaDevice(Device):
    """The model's GPU. Until CUDA is initialised, and for a model on the CPU, its methods do nothing."""

    def __init__(self, model: Any) -> None:
        self._model, self.spiller = model, Spiller(model, "cuda")
        self._steps, self._fraction = 0, 1.0
        self._resident_bytes = self._largest_bytes = self._weight_bytes = self._pinned_bytes = self._peak_bytes = 0
        self._awaited: queue.SimpleQueue[tuple[Any, Callable[[], None]]] | None = None
        self.sizing = register_module_forward_hook(self._note_output_size)

    def stepped(self) -> None:
        self._steps += 1
        if self._steps == SIZING_STEPS:
            self.sizing.remove()
        if self._steps > SIZING_STEPS or not torch.cuda.is_initialized():
            return
        self._weight_bytes = sum(each.nbytes for each in self._model.parameters() if each.requires_grad)
        self._resident_bytes = torch.cuda.memory_allocated()

    def finish(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def when_finished(self, then: Callable[[], None]) -> None:
        """A thread does the waiting, so a trainer that loads its next batch while the GPU works is not held up."""
        if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
            then()
            return
        if self._awaited is None:
            self._awaited = queue.SimpleQueue()
            threading.Thread(target=_await_events, args=(self._awaited,), daemon=True).start()
        event = torch.cuda.Event(blocking=True)
        event.record()
        self._awaited.put((event, then))

    def apply_cap(self, cap_gb: float | None, guaranteed: bool) -> None:
        if not torch.cuda.is_initialized():
            return
        if cap_gb is None:
            self._restrict(1.0)
            self.spiller.limit(None)
            return
        cap_bytes = max(0.0, cap_gb * 1e9 - CONTEXT_BYTES)
        if self._steps < SIZING_STEPS:
            return  # Until the floor is reported, the worker keeps all of this leg's need free, so no cap is needed.
        if cap_bytes >= self._peak():
            self.spiller.limit(None)
        else:
            self.spiller.limit(max(0.0, USABLE * (cap_bytes - self._floor())))
            if not guaranteed and torch.cuda.memory_reserved() > cap_bytes:
                torch.cuda.empty_cache()
                self._pinned_bytes = torch.cuda.memory_reserved()  # Blocks that are partly in use stay.
        total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        self._restrict(1.0 if guaranteed else min(1.0, cap_bytes / total_bytes))

    def memory_report(self) -> dict[str, float]:
        if not torch.cuda.is_initialized():
            return {}
        memory_report = {"peak_gb": (self._peak() + CONTEXT_BYTES) / 1e9}
        if self._steps >= SIZING_STEPS:
            memory_report["floor_gb"] = (self._floor() + CONTEXT_BYTES) / 1e9
        return memory_report

    def _peak(self) -> int:
        """The bytes that it needs without spilling, as in its first steps. The trainer may reset PyTorch's own peak."""
        self._peak_bytes = max(self._peak_bytes, torch.cuda.max_memory_reserved())
        return self._peak_bytes

    def _floor(self) -> float:
        """The fewest bytes that it can run in: weights, gradients, the optimizer's state, and working memory."""
        largest_bytes = max(self._largest_bytes, self.spiller.largest_bytes)
        working_bytes = max(WORKING_TENSORS * largest_bytes, 2 * self._weight_bytes)
        least_bytes = max(self._resident_bytes / USABLE, self._pinned_bytes) + working_bytes / USABLE
        return min(least_bytes, self._peak())

    def _restrict(self, fraction: float) -> None:
        if fraction != self._fraction:
            torch.cuda.set_per_process_memory_fraction(fraction)
            self._fraction = fraction

    def _note_output_size(self, module: Any, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            for each in output if isinstance(output, tuple) else (output,):
                if isinstance(each, torch.Tensor) and each.is_cuda:
                    self._largest_bytes = max(self._largest_bytes, each.numel() * each.element_size())


def _await_events(awaited: queue.SimpleQueue[tuple[Any, Callable[[], None]]]) -> None:
    while True:
        event, then = awaited.get()
        event.synchronize()
        then()


class Hooks:
    """PyTorch's global hooks, which drive the pacer.

    A training batch ends with the optimizer's step, and a validation batch with the next call of the model.
    """

    def __init__(self, pacer: Pacer, model: Any, optimizer: Any) -> None:
        self._pacer, self._model, self._thread = pacer, model, threading.get_ident()
        # Lightning and Accelerate wrap the optimizer that does the work.
        self._optimizer = getattr(optimizer, "optimizer", optimizer)
        pacer.device = self.gpu = CudaDevice(model)
        self._handles = [
            register_module_forward_pre_hook(self._before_module),
            register_optimizer_step_post_hook(self._after_step),
            self.gpu.sizing,
        ]
        pacer.begin()

    def remove(self) -> None:
        self.gpu.spiller.limit(None)
        for handle in self._handles:
            handle.remove()

    def _is_training_code(self) -> bool:
        return not torch.compiler.is_compiling() and threading.get_ident() == self._thread

    def _before_module(self, module: Any, inputs: Any) -> None:
        if not self._is_training_code():
            return
        validating = not (self._model.training or torch.is_grad_enabled())
        self._pacer.enter("validation" if validating else "training")
        self._pacer.step(ends_batch=validating and module is self._model)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._is_training_code() and self._optimizer in (None, optimizer):
            self.gpu.stepped()
            self._pacer.enter("training")
            self._pacer.step(ends_batch=True, then_idle=True)


_hooks: Hooks | None = None


def attach(pacer: Pacer, model: Any, optimizer: Any) -> None:
    """Pace this model's training. A later call replaces an earlier one."""
    global _hooks
    if _hooks:
        _hooks.remove()
    _hooks = Hooks(pacer, model, optimizer)
