"""The recipe that each model would be trained with now, which decides whether its live version is outdated."""

from tacl.core import recipes
from tacl.machine import State


def recipe_ids(state: State) -> dict[str, str]:
    """The scheduler's own. If it lacks the command or the code, it is that of the workers, provided that they agree."""
    found = {}
    for name, model in state.models.items():
        found[name] = wanted = model.policy.recipe
        if not wanted.partition(".")[2]:
            offered = {own for workers in state.classes.values() for own in workers.recipes.get(name, ())}
            if len(usable := [own for own in offered if not recipes.difference(own, wanted)]) == 1:
                found[name] = usable[0]
    return found
