"""A command that a message shows must run as shown."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import typer.main

from tacl_ops import cli

ROOT = Path(__file__).parents[2]
FOLDERS = [ROOT / name for name in ("tacl", "daemon", "workers", "ops/tacl_ops")]
COMMANDS = typer.main.get_command(cli.build()).commands


def texts_in(file):
    """The file's strings other than docstrings and help, with "1" for each value that is filled in."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    prose = [node.value for node in nodes if isinstance(node, ast.Expr) or getattr(node, "arg", "") == "help"]
    skipped = {*prose, *(part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr) and node not in skipped:
            yield "".join(part.value if isinstance(part, ast.Constant) else "1" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
            yield node.value


def hints():
    for file in (file for folder in FOLDERS for file in folder.rglob("*.py")):
        for text in texts_in(file):
            yield from ((file, hint) for hint in re.findall(r'(?<!such as )"tacl ([^"]+)"', text))
            yield from (
                (file, hint) for hint in re.findall(r"^tacl (\w+(?: 1)?)$", text) if hint.split()[0] in COMMANDS
            )
    for file in (file for folder in FOLDERS for file in folder.rglob("*.html")):
        text = re.sub(r"\{\{.*?\}\}", "1", file.read_text())
        yield from ((file, hint) for hint in re.findall(r"<code[^>]*>tacl ([^<]+)</code>", text))


def fault_of(hint):
    name, *words = shlex.split(hint)
    if name not in COMMANDS:
        return "no such command"
    if "MODEL" in words:
        return "it does not name the model"
    try:
        COMMANDS[name].make_context(name, words)
    except Exception as error:
        return error.format_message()


@pytest.mark.parametrize("hint", ["retry", "cancel MODEL", "held 1 --free all", "mend 1"])
def test_a_bad_hint_is_noticed(hint):
    assert fault_of(hint)


def test_every_hint_is_a_whole_command():
    found = set(hints())
    assert {"retry 1", "logs 1 1", "watch"} < {hint for _, hint in found}
    assert [(file.name, hint, fault) for file, hint in found if (fault := fault_of(hint))] == []
