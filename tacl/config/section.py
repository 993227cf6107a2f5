"""One table of tacl.toml, checked, with errors that name the key."""

import re
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import inspect

from tacl.errors import TaclError

MAX_FILE_BYTES = 16_000_000

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e15)]
NotNegative = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
AtLeastOne = Annotated[int, msgspec.Meta(ge=1, le=10**15)]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base of the tables. `__post_init__` raises ValueError for what types cannot say."""


S = TypeVar("S", bound=Section)


def read(file: Path, kind: type[S], *, if_missing: str) -> S:
    """A whole TOML file. `if_missing` is the way out when there is none."""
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
    try:
        return msgspec.convert(table, kind, dec_hook=lambda unit, value: unit(value))
    except msgspec.ValidationError as error:
        if repr(folded := _folded(table, inspect.type_info(kind))) != repr(table):
            return convert(folded, kind, file=file, key=key)
        problem, _, path = str(error).partition(" - at `$")
        path = path.rstrip("`")
        steps = re.findall(r"\.(\w+)", path)
        where = (key + path).lstrip(".")
        raise TaclError(f"{file}: {where + ': ' if where else ''}{_reword(problem, kind, table, steps)}") from None


def _folded(value: object, info: inspect.Type) -> object:
    """With tacl's own keys and choices in lower case. The user's names stay as they are."""
    if isinstance(value, str):
        return value.lower() if value.lower() in _choices(info) else value
    if not isinstance(value, dict) or not (fields := _fields(info)):
        return value
    table: dict[str, object] = {}
    for key, inner in value.items():
        name = key.lower() if key.lower() in fields and key.lower() not in (*value, *table) else key
        table[name] = _folded(inner, fields[name]) if name in fields else inner
    return table


def _reword(problem: str, kind: type[Section], table: Any, steps: list[str]) -> str:
    info = inspect.type_info(kind)
    for step in steps:
        info = _fields(info).get(step, info)
        table = table.get(step, table) if isinstance(table, dict) else table
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        close = get_close_matches(unknown[1].lower(), _fields(info), n=1)
        hint = f'did you mean "{close[0]}"?' if close else f"the keys here are {', '.join(_fields(info))}"
        return f'unknown key "{unknown[1]}"; {hint}'
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return f'"{missing[1]}" is missing'
    if problem.startswith("Invalid enum value"):
        return f"{table!r} is not one of {', '.join(f'{choice!r}' for choice in _choices(info))}"
    if problem.startswith("Expected"):
        wanted = problem.split(", got")[0].removeprefix("Expected ").replace(" | null", "").replace("`", "")
        words = {"int": "a whole number", "float": "a number", "str": "text in quotes", "bool": "true or false"}
        words |= {"object": "a table", "array": "a list", "|": "or"}
        expected = f"expected {' '.join(words.get(word, word) for word in wanted.split())}"
        # This goes to the log.
        may_be_secret = isinstance(table, dict | list) or "env" in steps or "://" in str(table)
        return expected if may_be_secret else f"{expected}, not {table!r}"
    return problem


def _options(info: inspect.Type) -> tuple[inspect.Type, ...]:
    return info.types if isinstance(info, inspect.UnionType) else (info,)


def _choices(info: inspect.Type) -> list[object]:
    return [value for each in _options(info) if isinstance(each, inspect.LiteralType) for value in each.values]


def _fields(info: inspect.Type) -> dict[str, inspect.Type]:
    tables = (each for each in _options(info) if isinstance(each, inspect.StructType))
    return {field.encode_name: field.type for table in tables for field in table.fields}
