"""Notes in the store what a leg is about to run, for its version's provenance."""

import os
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path

from tacl.config.code import code_of, recipe_id
from tacl.config.model import ModelConfig
from tacl.core.domain import Leg, Params
from tacl.core.provenance import LegNote, Recipe
from tacl.store import ModelStore, provenance
from tacl.system.masking import Mask

GIT_TIMEOUT_S = 10.0


def note_leg(store: ModelStore, leg: Leg, model: ModelConfig, params: Params, hardware: str) -> None:
    code, mask = code_of(model), Mask(os.environ | model.env)
    commit, uncommitted = _git_state(Path(model.workdir), code)
    recipe = Recipe(
        id=recipe_id(model, code),
        command=masked_command(model),
        params=mask.params(params),
        epochs=leg.epochs,
        env=tuple(sorted(model.env)),
        commit=commit,
        uncommitted=uncommitted,
    )
    resumed = leg.resume.attempt if leg.resume else None
    note = LegNote(recipe=recipe, workers=leg.workers, hardware=hardware, first_epoch=leg.first_epoch, resumed=resumed)
    provenance.save_leg(store, leg.update, leg.attempt, note, code)


def masked_command(model: ModelConfig) -> str:
    text = model.command if isinstance(model.command, str) else shlex.join(model.command or ())
    return Mask(os.environ | model.env).command(text)


def _git_state(workdir: Path, files: Iterable[str]) -> tuple[str | None, bool]:
    """The commit that is checked out, if git can say, and whether any of the files differs from it."""
    top = next((folder for folder in (workdir, *workdir.parents) if os.path.exists(folder / ".git")), None)
    if top is None:
        return None, False
    inside = [name for name in files if Path(os.path.normpath(workdir / name)).is_relative_to(top)]
    status = ["status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--ignored", "--", *(inside or [".git"])]
    try:
        lines = subprocess.run(
            ["git", "--no-optional-locks", "--literal-pathspecs", *status],
            cwd=workdir,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=GIT_TIMEOUT_S,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None, False
    commits = (line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid") and b"(" not in line)
    return next(commits, None), any(not line.startswith(b"#") for line in lines)
