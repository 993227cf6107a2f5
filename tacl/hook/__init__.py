"""Lets tacl pause, move and throttle a Python trainer.

It runs in the trainer's own environment, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tacl.errors import TaclError
from tacl.hook import pacing
from tacl.hook.session import Session


def epochs(
    count: int | None = None, *, save: Callable[[Path], object], load: Callable[[Path], object]
) -> Iterator[int]:
    """Yield the numbers of the epochs that this process is to run, from 0 or from where a checkpoint left off.

    `save` and `load` take a folder, and must cover all that changes from epoch to epoch. The global random state of
    Python, NumPy and PyTorch is covered already. When a leg ends early the process exits inside the loop, so the
    code after it only ever sees a fully trained model. `break` means finished.

    The model's `epochs` in tacl.toml says how many there are. Without it, and outside tacl, this is `range(count)`.
    """
    if session := Session.of_this_leg():
        return _hooked(session, save, load)
    if count is None and "TACL_UPDATE_ID" in os.environ:
        raise TaclError('how many epochs? Set "epochs" for this model in tacl.toml, or write tacl.epochs(20, ...)')
    if count is None:
        print("tacl.epochs() runs one epoch outside tacl; for more, write tacl.epochs(20, ...)", file=sys.stderr)
    return iter(range(1 if count is None else count))


def share(model: object, optimizer: object = None) -> None:
    """Let this PyTorch trainer share its worker: call it once, before the first batch, in the thread that trains.

    Each step of `optimizer`, or of any optimizer, ends a batch. The trainer then reports its batch times, idles when
    it is throttled, and spills activations to the host when another leg needs its GPU's memory. Outside tacl, and on a
    worker without `neighbours`, this does nothing.
    """
    if not hasattr(model, "named_modules"):
        raise TaclError(
            f"tacl.share() takes a torch.nn.Module, not a {type(model).__name__}; "
            "without PyTorch, call tacl.pace() after each batch"
        )
    if pacer := pacing.current():
        from tacl.hook import pytorch

        pytorch.attach(pacer, model, optimizer)


def pace() -> None:
    """Like `share` for a trainer without PyTorch, but for time only. Call it after each batch; it may sleep."""
    if pacer := pacing.current():
        pacer.step(ends_batch=True)


def _hooked(session: Session, save: Callable[[Path], object], load: Callable[[Path], object]) -> Iterator[int]:
    if session.resume:
        load(session.resume)
    session.start()
    for epoch in range(session.first_epoch, session.epochs):
        try:
            yield epoch
        except GeneratorExit:
            session.done()
            raise
        session.end_epoch(epoch + 1, save)
