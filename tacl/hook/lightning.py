"""Makes a Lightning trainer movable: `movable(trainer).fit(model, ...)`."""

from __future__ import annotations

import inspect
import os
import shutil
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from tacl.errors import TaclError
from tacl.hook.session import Session

T = TypeVar("T")
CHECKPOINT, FOUND = "lightning.ckpt", "tacl_found"


def movable(trainer: T) -> T:
    """Add tacl's callback, and resume where the last leg paused. The model's `epochs` becomes `max_epochs`.

    Outside tacl, and for an update that runs whole, the trainer stays as it is.
    """
    if session := Session.of_this_leg():
        own: Any = trainer
        own.fit_loop.max_epochs = session.epochs
        if session.resume:
            _resume_from(own, str(session.resume / CHECKPOINT))
        # The same classes are published under two names, and do not mix.
        base = next(kind for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer"))
        package = import_module(base.__module__.rpartition(".trainer.trainer")[0])
        own.callbacks.insert(0, type("Movable", (_Movable, package.Callback), {})(session, package))
    return trainer


def _resume_from(trainer: Any, path: str) -> None:
    """The trainer wrote this file itself, and its hyperparameters and callbacks may hold any of its own objects."""
    trainer.ckpt_path, load = path, trainer.strategy.load_checkpoint

    def load_whole(checkpoint_path: Any, *args: Any, **options: Any) -> Any:
        if str(checkpoint_path) != path:
            return load(checkpoint_path, *args, **options)
        del trainer.strategy.load_checkpoint
        return load(path, **({"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}))

    trainer.strategy.load_checkpoint = load_whole


class _Movable:
    """The boundary is the start of the next epoch: only then are validation, schedulers and early stopping through."""

    def __init__(self, session: Session, package: Any) -> None:
        self._session, self._started = session, False
        self._finders = package.callbacks.LearningRateFinder, package.callbacks.BatchSizeFinder
        self._attributes = import_module(f"{package.__name__}.utilities.parsing")

    def _finders_of(self, trainer: Any) -> list[Any]:
        return [callback for callback in trainer.callbacks if isinstance(callback, self._finders)]

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Keep the learning rate and the batch size that finders have set."""
        names = []
        for finder in self._finders_of(trainer):
            name = getattr(finder, "_batch_arg_name", None) or getattr(finder, "_attr_name", None)
            names += [name] if name else ["lr", "learning_rate"]
        there = (name for name in names if self._attributes.lightning_hasattr(module, name))
        if found := {name: self._attributes.lightning_getattr(module, name) for name in there}:
            checkpoint[FOUND] = found

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._started:
            self._session.end_epoch(trainer.current_epoch, lambda folder: _save(trainer, folder))
            return
        if trainer.current_epoch != self._session.first_epoch:
            raise TaclError(
                f"Lightning begins at epoch {trainer.current_epoch}, and this leg at {self._session.first_epoch}; "
                "pass no ckpt_path to fit, and run a Tuner before movable"
            )
        self._started = True
        self._session.start()
        if self._session.resume:
            # From here on it is an epoch like any other, which shuffles afresh and is validated.
            for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop):
                if hasattr(loop, "on_iteration_done"):
                    loop.on_iteration_done()
                else:  # Before Lightning 2.5.
                    loop.restarting = False

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._started and trainer.current_epoch == self._session.epochs:
            self._session.end_epoch(trainer.current_epoch, lambda folder: None)
        elif self._started:
            self._session.done()

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Bring the best models so far along, into the folder that this run keeps them in."""
        if self._started or not self._session.resume:
            return
        # A finder would search again from the trained weights, and then start over at epoch 0.
        for finder in self._finders_of(trainer):
            finder.on_fit_start = lambda *_: None
        for name, value in checkpoint.get(FOUND, {}).items():
            self._attributes.lightning_setattr(module, name, value)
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
