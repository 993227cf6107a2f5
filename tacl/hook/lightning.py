"""Makes a Lightning trainer movable: `movable(trainer).fit(model, ...)`."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any, TypeVar

from tacl.hook.session import Session

T = TypeVar("T")
CHECKPOINT = "lightning.ckpt"


def movable(trainer: T) -> T:
    """Add tacl's callback, and resume where the last leg paused. The model's `epochs` becomes `max_epochs`.

    Outside tacl, and for an update that runs whole, the trainer stays as it is.
    """
    if session := Session.of_this_leg():
        own: Any = trainer
        own.fit_loop.max_epochs = session.epochs
        if session.resume:
            own.ckpt_path = str(session.resume / CHECKPOINT)
        # The same classes are published under two names, and do not mix.
        base = next(kind for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer"))
        package = __import__(base.__module__.rpartition(".trainer.trainer")[0], fromlist=["Callback"])
        own.callbacks.insert(0, type("Movable", (_Movable, package.Callback), {})(session))
    return trainer


class _Movable:
    """The boundary is the start of the next epoch: only then are validation, schedulers and early stopping through."""

    def __init__(self, session: Session) -> None:
        self._session, self._started = session, False

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._started:
            self._session.end_epoch(trainer.current_epoch, lambda folder: _save(trainer, folder))
            return
        self._started = True
        self._session.start()
        if self._session.resume:
            # From here on it is an epoch like any other, which shuffles afresh and is validated.
            trainer.fit_loop.on_iteration_done()
            trainer.fit_loop.epoch_loop.on_iteration_done()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._started and trainer.current_epoch == self._session.epochs:
            self._session.end_epoch(trainer.current_epoch, lambda folder: None)
        elif self._started:
            self._session.done()

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Bring the best models so far along, into the folder that this run keeps them in."""
        if self._started or not self._session.resume:
            return
        for progress in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
            progress["ready"] = progress["started"]  # The next epoch had been announced, and no more.
        for number, keeper in enumerate(trainer.checkpoint_callbacks):
            state, kept = checkpoint["callbacks"].get(keeper.state_key), self._session.resume / f"kept-{number}"
            if state and kept.exists():
                shutil.copytree(kept, keeper.dirpath, dirs_exist_ok=True)
                here = {path: os.path.join(keeper.dirpath, os.path.basename(path)) for path in _kept_paths(state)}
                state["best_k_models"] = {here[path]: score for path, score in state["best_k_models"].items()}
                state.update({key: here[state[key]] for key in state if key.endswith("_model_path") and state[key]})
                state["dirpath"] = keeper.dirpath


def _kept_paths(state: dict[str, Any]) -> set[str]:
    return {*state.get("best_k_models", ()), *(state[key] for key in state if key.endswith("_model_path"))} - {""}


def _save(trainer: Any, folder: Path) -> None:
    trainer.save_checkpoint(folder / CHECKPOINT, weights_only=False)
    for number, keeper in enumerate(trainer.checkpoint_callbacks):
        for path in filter(os.path.isfile, _kept_paths(keeper.state_dict())):
            (folder / f"kept-{number}").mkdir(exist_ok=True)
            shutil.copy(path, folder / f"kept-{number}")
