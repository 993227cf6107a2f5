"""Reads msgspec's validation errors, which exist only as English text. No other module parses them."""

import re
from typing import Literal, NamedTuple

import msgspec

_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "str": "text in quotes",
    "bool": "true or false",
    "object": "a table",
    "array": "a list",
    "|": "or",
}


class Invalid(NamedTuple):
    """What is wrong with a value, and where.

    `detail` is the key for "unknown key" and "missing key", what was expected for "wrong value", as in "a whole number
    >= 1", and otherwise the error's own text.
    """

    kind: Literal["unknown key", "missing key", "wrong choice", "wrong value", "other"]
    detail: str
    # The fields that lead to the value. An index into a list, or a key of a mapping, is left out.
    path: tuple[str, ...]


def parse(error: msgspec.ValidationError) -> Invalid:
    problem, _, place = str(error).partition(" - at `$")
    path = tuple(re.findall(r"\.(\w+)", place))
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        return Invalid("unknown key", unknown[1], path)
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return Invalid("missing key", missing[1], path)
    if problem.startswith("Expected"):
        wanted = problem.split(", got")[0].removeprefix("Expected ").replace(" | null", "").replace("`", "")
        return Invalid("wrong value", " ".join(_TYPE_NAMES.get(word, word) for word in wanted.split()), path)
    return Invalid("wrong choice" if problem.startswith("Invalid enum value") else "other", problem, path)
