"""Checks the `after` keys of all models together."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter

from tacl.config.model import ModelConfig


def unknown_upstreams(models: Mapping[str, ModelConfig]) -> Iterator[tuple[str, str]]:
    """Each model that names an upstream which does not exist, with the message for it."""
    hints: dict[str, str] = {}
    for name, model in models.items():
        for upstream in [each for each in model.upstreams.values() if each not in models][:1]:
            if not hints:  # Only the first message is shown, and a search is slow among many models.
                close = get_close_matches(upstream, models, 1)
                hints[upstream] = f'; did you mean "{close[0]}"?' if close else ""
            yield name, f'there is no model "{upstream}"{hints.get(upstream, "")}'


def cycle(models: Mapping[str, ModelConfig]) -> list[str]:
    """Models that wait for each other, each after the next and with the first repeated at the end. Empty if none do."""
    try:
        TopologicalSorter({name: model.upstreams.values() for name, model in models.items() if model.after}).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def cycle_message(models: list[str]) -> str:
    way_out = "write after = [] in its own table" if len(models) == 2 else 'take one of them out of "after"'
    return f"{' after '.join(models)} is a cycle, so none could be trained first; {way_out}"
