"""Collects the models of tacl.toml and of the files that it includes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tacl.config import chains
from tacl.config.budget import BudgetConfig
from tacl.config.data import Input, Sql, anchored
from tacl.config.layers import MAX_MODELS, Definition, Layer, definitions
from tacl.config.model import ModelConfig
from tacl.config.names import NAME, NAME_RULE, locate
from tacl.config.section import Section, convert_at, read
from tacl.config.team import TeamConfig
from tacl.errors import TaclError


class ModelFile(Section, frozen=True, kw_only=True):
    """What an included file may hold."""

    defaults: dict[str, Any] = {}
    models: dict[str, Any] = {}


class ModelCollector:
    """A mistake in the main file is raised. One in an included file is kept in `errors`, so that other teams go on."""

    def __init__(
        self, path: Path, main: ModelFile, store: str, budget: BudgetConfig, teams: Mapping[str, TeamConfig]
    ) -> None:
        self.models: dict[str, ModelConfig] = {}
        # The file of each model, by its name in lower case.
        self.origins: dict[str, Path] = {}
        self.errors: dict[Path, str] = {}
        self._path, self._store, self._budget, self._teams = path, store, budget, teams
        self._definitions: dict[str, Definition] = {}
        self._defaults = Layer.read(path, "defaults", main.defaults)
        self._add_all(path, main, [self._defaults])

    def include(self, file: Path, team: str | None) -> None:
        """With a `team`, all the file's models belong to that team."""
        with self._blaming(file):
            content = read(file, ModelFile, if_missing=f'mend it, or "include" in {self._path}')
            owner = Layer(self._path, f"teams.{team}", {"team": team} if team else {})
            self._add_all(file, content, [self._defaults, owner, Layer.read(file, "defaults", content.defaults)], team)

    def check_chains(self) -> None:
        """Call this once all files are in. A model that fails the check is taken out."""
        # An upstream may be in a file that has a mistake. Its versions are still in the store.
        for name, problem in [] if self.errors else list(chains.unknown_upstreams(self.models)):
            self._refuse_after(name, problem)
        while cycle := chains.cycle(self.models):
            included = [name for name in cycle if self.origins[name.lower()] != self._path]
            for name in dict.fromkeys(included or cycle):
                self._refuse_after(name, chains.cycle_message(cycle))

    def _refuse_after(self, name: str, problem: str) -> None:
        with self._blaming(self.origins[name.lower()]):
            del self.models[name]
            raise TaclError(f"{self._definitions[name].place(['after'])}: {problem}")

    def _add_all(self, file: Path, content: ModelFile, defaults: list[Layer], team: str | None = None) -> None:
        for definition in definitions(file, content.models, defaults, room=MAX_MODELS - len(self.models)):
            with self._blaming(file):
                self._claim_name(file, definition.name)
                model = self._build(definition)
                self._check_team(model, definition, team)
                self.models[definition.name] = model
                self._definitions[definition.name] = definition

    @contextmanager
    def _blaming(self, file: Path) -> Iterator[None]:
        try:
            yield
        except TaclError as error:
            if file == self._path:
                raise
            self.errors.setdefault(file, str(error))

    def _claim_name(self, file: Path, name: str) -> None:
        if not NAME.fullmatch(name):
            raise TaclError(f"{file}: models: {name!r} cannot be a model's name; {NAME_RULE}")
        # Some file systems would give "Demand" and "demand" one folder.
        if first := self.origins.get(name.lower()):
            error = f'{file}: model "{name}" is already defined in {first}'
            if first != self._path:  # Nothing says which of two included files owns it.
                self.models.pop(name, None)
                self.errors.setdefault(first, error)
            raise TaclError(error)
        self.origins[name.lower()] = file

    def _build(self, definition: Definition) -> ModelConfig:
        name, store = definition.name, self._store
        model = _with_absolute_paths(convert_at(definition.table(), ModelConfig, definition.place), definition)
        if any(_overlaps(str(source.data), store, name) for source in model.sources):
            raise TaclError(
                f"{definition.place(['data'])}: tacl keeps its own files in {store}/{name}, and would take them "
                'for data; move the data, or set another "store"'
            )
        if model.trigger.auto and self._budget.owner(model.team) is None:
            raise TaclError(
                f'{definition.place(["trigger"])}: "auto" needs a budget; add to {self._path.name}, for example: '
                '[budget] energy = "50 kWh"'
            )
        return model

    def _check_team(self, model: ModelConfig, definition: Definition, owner: str | None) -> None:
        """An included file may not escape its team's limit or weight, which the operator has set in the main file."""
        teams, main = self._teams, self._path.name

        def refuse(key: str, problem: str) -> None:
            raise TaclError(f"{definition.place([key])}: {problem}")

        if owner and model.team != owner:
            refuse("team", f'{main} gives this file to team "{owner}"; leave the key out')
        if model.team is None:
            if teams and definition.origin([]).file != self._path:
                refuse("team", f"it is missing, and a model in an included file needs one of: {', '.join(teams)}")
            return
        if teams and model.team not in teams and model.team not in self._budget.teams:
            refuse("team", f"{main} has no [teams.{model.team}]; it has: {', '.join(teams)}")
        if (limit := teams.get(model.team, TeamConfig()).workers) and model.workers > limit:
            refuse("workers", f'it needs {model.workers} workers, and team "{model.team}" may use {limit}')
        for key in ("penalty", "penalty_eta", "penalty_scale"):
            if (layer := definition.origin([key])).sets([key]) and layer.file != self._path:
                refuse(key, f"it ranks the model against other teams' models, so only {main} may set it")


def _with_absolute_paths(model: ModelConfig, definition: Definition) -> ModelConfig:
    """A relative path starts at the file whose table sets it."""

    def absolute(place: str | Sql, *key: str) -> Any:
        layer = definition.origin([*key, "sql"] if isinstance(place, Sql) else key)
        return anchored(place, partial(locate, folder=layer.file.parent))

    paths = {key: getattr(model, key) for key in ("data", "workdir", "start_from")}
    inputs = {name: each if isinstance(each, Input) else Input(data=each) for name, each in model.inputs.items()}
    return replace(
        model,
        inputs={
            name: replace(each, data=absolute(each.place, "inputs", name), sql=None) for name, each in inputs.items()
        },
        **{key: absolute(place, key) for key, place in paths.items() if place is not None},
    )


def _overlaps(data: str, store: str, model: str) -> bool:
    """A store further down in the data's folder is left out of the data, and so does no harm."""
    data, store = (place.removeprefix("file://").rstrip("/") + "/" for place in (data, store))
    return data == store or data.startswith(f"{store}{model}/")
