"""What a version records about how it was made."""

from typing import Literal

from tacl.core.domain import Params, Value


class Recipe(Value, frozen=True, kw_only=True):
    """The recipe that a worker ran. `command` and `params` have their secrets masked, so they are only for display."""

    # See `tacl.core.recipes`.
    id: str
    command: str | None
    # The model's parameters, overridden by the request's.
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
    # The attempt whose checkpoint this leg resumed from.
    resumed: str | None = None


class Restart(Value, frozen=True, kw_only=True):
    """Marks an update that started from version `base`, or with None from nothing, instead of from its parent."""

    cause: Literal["asked", "exclusion"]
    base: int | None = None
    # How many rows of earlier versions could not be learnt again, because their files were deleted or overwritten.
    missing_rows: int = 0


class Provenance(Value, frozen=True, kw_only=True):
    # The legs whose work is in the version, first to last.
    legs: tuple[LegNote, ...] = ()
    # The store key of the list of older data that the version trained on, besides its new `data`.
    older_data: str | None = None
    # The paths that were excluded at the time.
    excluded: tuple[str, ...] = ()

    @property
    def recipe(self) -> Recipe | None:
        """The first leg's recipe, so that editing the recipe during an update marks the version as outdated."""
        return self.legs[0].recipe if self.legs else None
