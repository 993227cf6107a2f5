"""What a version records about how it was made."""

from typing import Literal

from tacl.core.domain import Params, Value


class Recipe(Value, frozen=True, kw_only=True):
    """What a worker ran. Secrets in `command` and `params` are masked, so neither is ever run as it stands here."""

    # See `tacl.core.recipes`.
    id: str
    command: str | None
    # The model's, overridden by the request's.
    params: Params = {}
    epochs: int | None = None
    # The names in the model's `env`. Their values are not kept.
    env: tuple[str, ...] = ()
    # The git commit that was checked out, and whether any file of the code differed from it.
    commit: str | None = None
    uncommitted: bool = False


class LegNote(Value, frozen=True, kw_only=True):
    """Where one leg ran, and with what. Its worker writes this to the store before the trainer starts."""

    recipe: Recipe
    workers: tuple[str, ...]
    hardware: str
    first_epoch: int = 0
    # The attempt from whose checkpoint it went on.
    resumed: str | None = None


class Restart(Value, frozen=True, kw_only=True):
    """The update did not go on from the live version, but from version `base`, or with None from nothing."""

    cause: Literal["asked", "exclusion"]
    base: int | None = None
    # The rows that earlier versions had learnt and that it lacks, because their files were deleted or overwritten.
    missing_rows: int = 0


class Provenance(Value, frozen=True, kw_only=True):
    # The legs whose work is in the version, first to last.
    legs: tuple[LegNote, ...] = ()
    # The key of the list of the data that it trained on besides its new `data`.
    older_data: str | None = None
    # The paths that were excluded at the time.
    excluded: tuple[str, ...] = ()

    @property
    def recipe(self) -> Recipe | None:
        """The first leg's, so that an edit in the middle of an update leaves the version outdated."""
        return self.legs[0].recipe if self.legs else None
