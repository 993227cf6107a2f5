"""What the status says about recipes: which one each model would be trained with now, and which workers differ."""

from tacl.core import recipes
from tacl.core.units import show_names
from tacl.machine import State

# Each process reloads its config at a different moment, so a difference is reported only after this long.
RELOAD_GRACE_S = 15.0


def recipe_ids(state: State) -> dict[str, str]:
    """The id of each model's current recipe. If the scheduler lacks the command or the code, it is the workers' id.

    That fallback applies only if the workers agree on one id.
    """
    found = {}
    for name, model in state.models.items():
        found[name] = wanted = model.policy.recipe
        if not wanted.partition(".")[2]:
            offered = {own for workers in state.classes.values() for own in workers.recipes.get(name, ())}
            if len(usable := [own for own in offered if not recipes.difference(own, wanted)]) == 1:
                found[name] = usable[0]
    return found


class DifferingWorkers:
    """Reports workers whose recipe differs from the scheduler's, even while no update waits for them."""

    def __init__(self) -> None:
        # By class and model, the time since which the recipes have differed.
        self._since_s: dict[tuple[str, str], float] = {}

    def problems(self, state: State, now_s: float) -> list[str]:
        """A sentence for each class whose recipes have differed from the scheduler's for RELOAD_GRACE_S."""
        since_s, found = {}, []
        for name, workers in state.classes.items():
            lasting = []
            for model in () if workers.drained else workers.recipes:
                if part := state.recipe_difference(workers, model):
                    since_s[name, model] = self._since_s.get((name, model), now_s)
                    lasting += [f"{model} ({part})"] * (now_s - since_s[name, model] >= RELOAD_GRACE_S)
            if lasting:
                members = (each for each, worker in state.workers.items() if worker.worker_class == name)
                which = f"{name} (such as {first})" if (first := next(members, None)) else name
                models = show_names(lasting, 3)
                found.append(
                    f"the workers of {which} have another recipe than the scheduler for {models}, "
                    "and get no such update; give both the same tacl.toml and code"
                )
        self._since_s = since_s
        return found
