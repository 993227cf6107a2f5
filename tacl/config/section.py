"""Turns TOML tables into checked structs, with errors that name the file and the key."""

import tomllib
from collections.abc import Callable, Collection, Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import inspect

from tacl.errors import TaclError
from tacl.system import validation

MAX_FILE_BYTES = 16_000_000

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e15)]
NotNegative = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
AtLeastOne = Annotated[int, msgspec.Meta(ge=1, le=10**15)]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base of the config's tables. A `__post_init__` raises ValueError for a mistake that types cannot catch."""


S = TypeVar("S", bound=Section)
_type_info = cache(inspect.type_info)


def read(file: Path, kind: type[S], *, if_missing: str) -> S:
    """Read and check a TOML file. `if_missing` is the advice in the error for a file that does not exist."""
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise TaclError(f"{file} is over the limit of {MAX_FILE_BYTES:,} bytes")
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise TaclError(f"there is no {file}; {if_missing}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TaclError(f"{file}, line {line}: TOML must be in UTF-8; save the file with that encoding") from None
    except (OSError, ValueError, RecursionError) as error:
        raise TaclError(f"{file}: {error}") from None
    return convert(table, kind, file=str(file))


def convert(table: object, kind: type[S], *, file: str, key: str = "") -> S:
    def place(path: Sequence[str]) -> str:
        return ": ".join(filter(None, [file, ".".join(filter(None, [key, *path]))]))

    return convert_at(table, kind, place)


def convert_at(table: object, kind: type[S], place: Callable[[Sequence[str]], str]) -> S:
    """`place` takes the keys that lead to a wrong value, and returns the start of the error message."""
    try:
        return msgspec.convert(table, kind, dec_hook=lambda unit, value: unit(value))
    except msgspec.ValidationError as error:
        if repr(folded := _folded(table, _type_info(kind))) != repr(table):
            return convert_at(folded, kind, place)
        invalid = validation.parse(error)
        raise TaclError(f"{place(invalid.path)}: {_reword(invalid, kind, table)}") from None


def unknown_key(key: str, known: Collection[str]) -> str:
    close = get_close_matches(key.lower(), known, n=1)
    hint = f'did you mean "{close[0]}"?' if close else f"the keys here are {', '.join(known)}"
    return f'unknown key "{key}"; {hint}'


def _folded(value: object, info: inspect.Type) -> object:
    """With tacl's own keys and choices in lower case. The user's names stay as they are."""
    if isinstance(value, str):
        return value.lower() if value.lower() in _choices(info) else value
    if not isinstance(value, dict) or not (fields := fields_of(info)):
        return value
    table: dict[str, object] = {}
    for key, inner in value.items():
        name = key.lower() if key.lower() in fields and key.lower() not in (*value, *table) else key
        table[name] = _folded(inner, fields[name]) if name in fields else inner
    return table


def _reword(invalid: validation.Invalid, kind: type[Section], table: Any) -> str:
    info = _type_info(kind)
    for key in invalid.path:
        info = fields_of(info).get(key, info)
        table = table.get(key, table) if isinstance(table, dict) else table
    match invalid.kind:
        case "unknown key":
            return unknown_key(invalid.detail, fields_of(info))
        case "missing key":
            return f'"{invalid.detail}" is missing'
        case "wrong choice":
            return f"{table!r} is not one of {', '.join(f'{choice!r}' for choice in _choices(info))}"
        case "wrong value":
            # The message goes to the log.
            may_be_secret = isinstance(table, dict | list) or "env" in invalid.path or "://" in str(table)
            return f"expected {invalid.detail}" + ("" if may_be_secret else f", not {table!r}")
    return invalid.detail


def _options(info: inspect.Type) -> tuple[inspect.Type, ...]:
    return info.types if isinstance(info, inspect.UnionType) else (info,)


def _choices(info: inspect.Type) -> list[object]:
    return [value for each in _options(info) if isinstance(each, inspect.LiteralType) for value in each.values]


def fields_of(info: inspect.Type) -> dict[str, inspect.Type]:
    """The keys of the table that this type may be, with their types. Empty for any other type."""
    tables = (each for each in _options(info) if isinstance(each, inspect.StructType))
    return {field.encode_name: field.type for table in tables for field in table.fields}
