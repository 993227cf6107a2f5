"""Makes a Hugging Face `Trainer` movable: `movable(trainer).train()`."""

from __future__ import annotations

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import TrainerCallback

from tacl.hook.session import Session

T = TypeVar("T")
# Trainer saves some models under other layer names than it loads, and would resume with those layers untrained.
WEIGHTS = "weights.pt"


def movable(trainer: T) -> T:
    """Add tacl's callback, and resume where the last leg paused.

    The training arguments still say how long it trains. The model's `epochs` cuts those steps into equal parts, so
    even a single pass over the data can move. Outside tacl, and for an update that runs whole, nothing changes.
    """
    if session := Session.of_this_leg():
        own: Any = trainer
        own.callback_handler.callbacks.insert(0, _HuggingFaceCallback(session, own))
        if session.resume:
            own.args.restore_callback_states_from_checkpoint = True
            own.train = partial(_resume_training, own.train, _unpack(session.resume, Path(own.args.output_dir)))
    return trainer


def _resume_training(
    train: Any, checkpoint: Path, resume_from_checkpoint: object = None, *more: Any, **named: Any
) -> Any:
    """Resume from tacl's checkpoint. One that the script names was only the start of the update's first leg."""
    return train(str(checkpoint), *more, **named)


def _unpack(folder: Path, output: Path) -> Path:
    """Put the best model so far where this run will look for it, and return the checkpoint to go on from."""
    (checkpoint,) = folder.glob("checkpoint-*")
    for best in folder.glob("best/*"):
        shutil.copytree(best, output / best.name, dirs_exist_ok=True)
        file = checkpoint / "trainer_state.json"
        file.write_text(json.dumps({**json.loads(file.read_text()), "best_model_checkpoint": str(output / best.name)}))
    return checkpoint


class _HuggingFaceCallback(TrainerCallback):  # type: ignore[misc]
    """Ends an epoch at the start of the next step, since evaluation and early stopping are done only then."""

    def __init__(self, session: Session, trainer: Any) -> None:
        self._session, self._trainer = session, trainer
        self._done, self._started = session.first_epoch, False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._session.resume:
            saved = torch.load(self._session.resume / WEIGHTS, map_location="cpu", weights_only=True)
            for name, tensor in self._trained_tensors().items():
                tensor.copy_(saved[name])

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._started:
            self._started = True
            self._session.start()
        self._report(state)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._started:
            # With fewer steps than epochs, several epochs end at once, and a pause now would save a finished run.
            if state.global_step >= state.max_steps and self._done == self._session.epochs - 1:
                self._report(state)
            self._session.done()

    def _report(self, state: Any) -> None:
        while self._done < min(state.global_step, state.max_steps) * self._session.epochs // state.max_steps:
            self._done += 1
            self._session.end_epoch(self._done, self._save)

    def _trained_tensors(self) -> dict[str, Any]:
        model = self._trainer.model
        trained = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}
        kept = model.state_dict().keys()
        return {**trained, **{name: each for name, each in model.named_buffers() if name in kept}}

    def _save(self, folder: Path) -> None:
        trainer, args = self._trainer, self._trainer.args
        torch.save(self._trained_tensors(), folder / WEIGHTS)
        best = trainer.state.best_model_checkpoint
        if best:
            shutil.copytree(best, folder / "best" / Path(best).name)
        ours = {"output_dir": str(folder), "save_only_model": False, "save_total_limit": None, "push_to_hub": False}
        theirs = {name: getattr(args, name) for name in ours}
        vars(args).update(ours)
        try:
            trainer._save_checkpoint(trainer.model, trial=None)  # No public call saves the optimizer too.
        finally:
            vars(args).update(theirs)
            trainer.state.best_model_checkpoint = best
