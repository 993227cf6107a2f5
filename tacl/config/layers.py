"""Builds each model's settings from the tables that apply to it: `[defaults]`, a table for many models, and its own."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import inspect

from tacl.config.model import ModelConfig
from tacl.config.section import fields_of, unknown_key
from tacl.errors import TaclError

# The policies of all models travel to the scheduler in one message, which has a size limit.
MAX_MODELS = 20_000
FOR_EACH = "for_each"
# A command never has a value pasted into it, because a shell may run it.
_COMMAND_KEYS = frozenset({"command", "on_publish"})
# "${region}" is a shell's variable, and not a placeholder.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_]\w*)\}")
_MODEL_KEYS = fields_of(inspect.type_info(ModelConfig))

Values = Mapping[str, str | int]


@dataclass(frozen=True)
class Layer:
    """One table of model keys, such as `defaults` or `models.demand`, and the file in which it stands."""

    file: Path
    name: str
    keys: dict[str, Any]

    @classmethod
    def read(cls, file: Path, name: str, table: object, also: Sequence[str] = ()) -> "Layer":
        """Refuse keys that are neither a model's nor among `also`. The values are checked once layers are merged."""
        if not isinstance(table, dict):
            raise TaclError(f"{file}: {name}: expected a table")
        known = _MODEL_KEYS | dict.fromkeys(also, inspect.AnyType())
        keys = _lower_case(_long_form(table), known)
        if unknown := [key for key in keys if key not in known]:
            raise TaclError(f"{file}: {name}: {unknown_key(unknown[0], known)}")
        return cls(file, name, keys)

    def sets(self, path: Sequence[str]) -> bool:
        return self._value(path) is not None

    def adds_to(self, path: Sequence[str]) -> bool:
        """Whether it has keys in the table at this path."""
        return isinstance(value := self._value(path), dict) and bool(value)

    def _value(self, path: Sequence[str]) -> object:
        value: object = self.keys
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value


@dataclass(frozen=True)
class Definition:
    """The layers of one model. A later layer overrides an earlier one, and `values` fill the placeholders."""

    name: str
    layers: Sequence[Layer]
    values: Values
    # The mistake in one of its tables, if any. The name stays taken, so that no other file can claim it.
    error: str = ""

    def table(self) -> dict[str, Any]:
        if self.error:
            raise TaclError(self.error)
        merged: dict[str, Any] = {}
        for layer in self.layers:
            keys = {key: value for key, value in layer.keys.items() if key != FOR_EACH}
            if FOR_EACH in layer.keys:
                merged = _merge(merged, {"params": dict(self.values)}, _MODEL_KEYS)
            merged = _merge(merged, self._fill(layer, keys, ()) if self.values else keys, _MODEL_KEYS)
        return merged

    def origin(self, path: Sequence[str]) -> Layer:
        """The last layer that sets this key, or else the table above the key. By default, the model's own layer."""
        for length in range(len(path), 0, -1):
            for layer in reversed(self.layers):
                if layer.sets(path[:length]):
                    return layer
        return self.layers[-1]

    def place(self, path: Sequence[str]) -> str:
        """The file, the table and the key, for the start of an error message."""
        layer = self.origin(path)
        place = f"{layer.file}: {'.'.join([layer.name, *path])}"
        notes = [f'for model "{self.name}"'] if layer.name != f"models.{self.name}" else []
        if others := [f"[{each.name}]" for each in self.layers if each is not layer and each.adds_to(path)]:
            notes.append(f"with {' and '.join(others)}")
        return f"{place} ({', '.join(notes)})" if notes else place

    def _fill(self, layer: Layer, value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, dict):
            return {key: self._fill(layer, inner, (*path, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._fill(layer, inner, path) for inner in value]
        if not isinstance(value, str) or "{" not in value:
            return value
        names = _PLACEHOLDER.findall(value)
        where = f"{layer.file}: {layer.name}.{'.'.join(path)}"
        if path[-1] in _COMMAND_KEYS and path[0] not in ("env", "params"):
            if used := [name for name in names if name in self.values]:
                name = used[0]
                raise TaclError(
                    f'{where}: {{{name}}} is not filled into a command; read "{name}" from TACL_PARAMS, or write '
                    f'env = {{ {name.upper()} = "{{{name}}}" }} and use ${name.upper()}'
                )
            return value
        # Parameters and variables are free text, which may have braces of its own.
        if path[0] not in ("env", "params") and (unknown := [name for name in names if name not in self.values]):
            raise TaclError(f'{where}: {{{unknown[0]}}} is not in "{FOR_EACH}", which has: {", ".join(self.values)}')
        return _fill_text(value, self.values)


def definitions(file: Path, tables: Mapping[str, object], defaults: Sequence[Layer], room: int) -> list[Definition]:
    """The models of one file, which may have up to `room` of them.

    A table that is named after one member of a table for many models overrides keys for that member.
    """
    found: dict[str, Definition] = {}
    groups = [name for name, table in tables.items() if "{" in name or _has_key(table, FOR_EACH)]
    for name in groups:
        layer = Layer.read(file, f'models."{name}"' if "{" in name else f"models.{name}", tables[name], [FOR_EACH])
        for values in _combinations(name, layer, room - len(found)):
            if (member := _fill_text(name, values)) in found:
                first = found[member].layers[-1].name
                raise TaclError(f'{file}: {layer.name}: model "{member}" is already defined by [{first}]')
            found[member] = Definition(member, [*defaults, layer], values)
    if len(found.keys() | tables.keys() - groups) > room:
        raise TaclError(f"{file}: models: there are more than the limit of {MAX_MODELS:,} models in all")
    for name in [name for name in tables if name not in groups]:
        base = found.get(name, Definition(name, defaults, {}))
        try:
            layer = Layer.read(file, f"models.{name}", tables[name])
            if not base.values and not layer.keys.keys() & {"command", "data"}:
                _refuse_misspelt_member(name, layer, groups)
            found[name] = replace(base, layers=[*base.layers, layer])
        except TaclError as error:
            found[name] = replace(base, error=str(error))
    return list(found.values())


def _has_key(table: object, key: str) -> bool:
    return isinstance(table, dict) and key in map(str.lower, table)


def _refuse_misspelt_member(name: str, layer: Layer, groups: Sequence[str]) -> None:
    """Otherwise the member would silently go without its override, such as the approval that it needs."""
    for group in groups:
        if name.lower().startswith(group.partition("{")[0].lower()) and name.endswith(group.rpartition("}")[2]):
            raise TaclError(
                f'{layer.file}: {layer.name}: "{name}" is not among the models of [models."{group}"]; '
                'mend its name, or give it a "command" or "data" to make it a model of its own'
            )


def _combinations(name: str, layer: Layer, room: int) -> Iterator[Values]:
    lists, where = layer.keys.get(FOR_EACH), f"{layer.file}: {layer.name}.{FOR_EACH}"
    if not isinstance(lists, dict) or not lists:
        raise TaclError(f'{where}: expected a table of lists, such as {{ region = ["north", "south"] }}')
    placeholders = _PLACEHOLDER.findall(name)
    for key, values in lists.items():
        if key not in placeholders:
            raise TaclError(f'{where}.{key}: each model needs its own name; write [models."{name}-{{{key}}}"]')
        if not isinstance(values, list) or not values or any(type(value) not in (str, int) for value in values):
            raise TaclError(f"{where}.{key}: expected a list of texts or whole numbers, with at least one")
    if missing := [key for key in placeholders if key not in lists]:
        raise TaclError(f"{where}: it has no list for {{{missing[0]}}} in the name")
    if (count := math.prod(map(len, lists.values()))) > room:
        raise TaclError(f"{where}: its {count:,} models would pass the limit of {MAX_MODELS:,} in all")
    return (dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values()))


def _fill_text(text: str, values: Values) -> str:
    return _PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), text)


def _merge(base: Mapping[str, Any], override: Mapping[str, Any], fields: Mapping[str, inspect.Type]) -> dict[str, Any]:
    """Tables merge key by key, and all other values replace. `false` removes an inherited key of tacl's own."""
    merged = dict(base)
    for key, value in override.items():
        if key in fields and isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge(base[key], value, fields_of(fields[key]))
        elif key in fields and value is False and not isinstance(base.get(key, False), bool):
            del merged[key]
        else:
            merged[key] = value
    return merged


def _lower_case(table: Mapping[str, Any], fields: Mapping[str, inspect.Type]) -> dict[str, Any]:
    """With tacl's own keys in lower case, so that layers agree on them. A key that is given twice stays as typed."""
    folded: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower() if key.lower() in fields and key.lower() not in (*table, *folded) else key
        is_known_table = name in fields and isinstance(value, dict)
        folded[name] = _lower_case(value, fields_of(fields[name])) if is_known_table else value
    return folded


def _long_form(table: dict[str, Any]) -> dict[str, Any]:
    """With `trigger = "auto"` as the table that it is short for."""
    short = [key for key, value in table.items() if key.lower() == "trigger" and str(value).lower() == "auto"]
    return table | {key: {"auto": True} for key in short}
