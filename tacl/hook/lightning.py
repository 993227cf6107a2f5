"""Makes a Lightning trainer movable: `movable(trainer).fit(model, ...)`."""

from __future__ import annotations

import os
import shutil
import sys
from argparse import Namespace
from datetime import date, datetime, timedelta
from importlib import import_module
from pathlib import Path, PosixPath
from typing import Any, TypeVar
from unittest.mock import patch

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
        # "lightning" and "pytorch_lightning" have the same classes, which do not mix, so use the trainer's own.
        base = next(kind for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer"))
        package = import_module(base.__module__.rpartition(".trainer.trainer")[0])
        own.callbacks.insert(0, type("Movable", (_LightningCallback, package.Callback), {})(session, package))
    return trainer


def _resume_from(trainer: Any, path: str) -> None:
    """Have `fit` load this checkpoint as plain data. It comes from the store, so it must not be able to run code."""
    trainer.ckpt_path, load = path, trainer.strategy.load_checkpoint

    def load_safely(checkpoint_path: Any, *args: Any, **options: Any) -> Any:
        if str(checkpoint_path) != path:
            return load(checkpoint_path, *args, **options)
        del trainer.strategy.load_checkpoint
        import_module("torch.serialization").add_safe_globals(_harmless_globals())
        # This overrides the weights_only=False that Lightning itself passes before 2.6.
        with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
            return load(path)

    trainer.strategy.load_checkpoint = load_safely


def _harmless_globals() -> list[Any]:
    """What the state of callbacks and schedulers often holds, beyond the types that PyTorch itself allows."""
    found: list[Any] = [PosixPath, Namespace, date, datetime, timedelta]
    if numpy := sys.modules.get("numpy"):
        found += [numpy.ndarray, numpy.dtype, numpy.float64().__reduce__()[0], numpy.zeros(0).__reduce__()[0]]
        found += [type(numpy.dtype(code)) for code in "?bhilqBHILQefd"]
    return found


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if isinstance(value, (list, tuple)):
        return type(value) in (list, tuple) and all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, PosixPath)


class _LightningCallback:
    """Ends an epoch at the start of the next, since validation, schedulers and early stopping are done only then."""

    def __init__(self, session: Session, package: Any) -> None:
        self._session, self._started, self._is_saving = session, False, False
        self._finders = package.callbacks.LearningRateFinder, package.callbacks.BatchSizeFinder
        self._attributes = import_module(f"{package.__name__}.utilities.parsing")

    def _finders_of(self, trainer: Any) -> list[Any]:
        return [callback for callback in trainer.callbacks if isinstance(callback, self._finders)]

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Keep the learning rate and the batch size that finders have set, and leave out what would not load.

        A resumed script builds its model itself, so hyperparameters that are not plain data are not needed.
        """
        if not self._is_saving:
            return
        for kind in ("", "datamodule_"):
            checkpoint.pop(f"{kind}hparams_type", None)
            if (key := f"{kind}hyper_parameters") in checkpoint:
                checkpoint[key] = {name: value for name, value in checkpoint[key].items() if _is_plain(value)}
        names = []
        for finder in self._finders_of(trainer):
            name = getattr(finder, "_batch_arg_name", None) or getattr(finder, "_attr_name", None)
            names += [name] if name else ["lr", "learning_rate"]
        there = (name for name in names if self._attributes.lightning_hasattr(module, name))
        if found := {name: self._attributes.lightning_getattr(module, name) for name in there}:
            checkpoint[FOUND] = found

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._started:
            self._session.end_epoch(trainer.current_epoch, lambda folder: self._save(trainer, folder))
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
        """Restore the finders' results and the epoch count, and copy the best models so far to this run's folder."""
        if self._started or not self._session.resume:
            return
        # A finder would search again from the trained weights, and then start over at epoch 0.
        for finder in self._finders_of(trainer):
            finder.on_fit_start = lambda *_: None
        for name, value in checkpoint.get(FOUND, {}).items():
            self._attributes.lightning_setattr(module, name, value)
        for progress in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
            progress["ready"] = progress["started"]  # The next epoch was counted as ready, but had not begun.
        for number, saver in enumerate(trainer.checkpoint_callbacks):
            state, kept = checkpoint["callbacks"].get(saver.state_key), self._session.resume / f"kept-{number}"
            if state and kept.exists():
                shutil.copytree(kept, saver.dirpath, dirs_exist_ok=True)
                here = {path: os.path.join(saver.dirpath, os.path.basename(path)) for path in _kept_paths(state)}
                state["best_k_models"] = {here[path]: score for path, score in state["best_k_models"].items()}
                state.update({key: here[state[key]] for key in state if key.endswith("_model_path") and state[key]})
                state["dirpath"] = saver.dirpath

    def _save(self, trainer: Any, folder: Path) -> None:
        self._is_saving = True
        try:
            trainer.save_checkpoint(folder / CHECKPOINT, weights_only=False)  # Here it means "with the optimizers".
        finally:
            self._is_saving = False
        for number, saver in enumerate(trainer.checkpoint_callbacks):
            for path in filter(os.path.isfile, _kept_paths(saver.state_dict())):
                (folder / f"kept-{number}").mkdir(exist_ok=True)
                shutil.copy(path, folder / f"kept-{number}")


def _kept_paths(state: dict[str, Any]) -> set[str]:
    return {*state.get("best_k_models", ()), *(state[key] for key in state if key.endswith("_model_path"))} - {""}
