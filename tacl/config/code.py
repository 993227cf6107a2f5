"""Finds a model's training code by following its command, and keeps the id of each model's recipe up to date."""

import ast
import glob
import hashlib
import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

import msgspec

from tacl.config.model import ModelConfig

SHELL_SUFFIXES = {".sh", ".bash", ".zsh"}
SCRIPT_SUFFIXES = {".py", ".ipynb", ".r", ".jl", ".js", ".mjs", ".ts", ".lua", ".rb", ".pl", ".sql", *SHELL_SUFFIXES}
SETTINGS_SUFFIXES = {".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini"}
# A file that follows such a word is written by the command, not read.
_WRITES = re.compile(r"\d?>.*|tee|-o|--?[\w-]*(out|log|save|dump|write|report|result|metric|export)[\w-]*")
# Looking for edits takes at most this share of a core.
TIME_SHARE = 0.005
# A file that was written this recently may be written again without its time changing, so it is not cached.
SETTLED_S = 2.0

# The SHA-256 of each file, by its path from the model's workdir.
Code = dict[str, str]


class _Import(NamedTuple):
    """`level` is the number of leading dots."""

    level: int
    parts: tuple[str, ...]


class _CodeFile(NamedTuple):
    sha256: str
    imports: tuple[_Import, ...] = ()
    # The words of a shell script.
    words: tuple[str, ...] = ()


def code_of(model: ModelConfig) -> Code:
    """The files that the model's `code` key names. It is empty if this machine does not have them.

    By default they are the scripts and settings files that the command names, and all local modules that those import.
    """
    workdir = Path(model.workdir)
    if model.code is None:
        search = _Search(workdir, model.env.get("PYTHONPATH", ""))
        search.follow(_words(model.command) if isinstance(model.command, str) else model.command or ())
        has_script = any(file.suffix.lower() not in SETTINGS_SUFFIXES for file in search.found)
        found = search.found if has_script else {}
    else:
        found = {file: read for file in _matching(model.code, workdir) if (read := _read(file))}
    return dict(sorted((_name(file, workdir), read.sha256[:16]) for file, read in found.items()))


def recipe_id(model: ModelConfig, code: Code) -> str:
    """See `tacl.core.recipes`. Versions keep it, so no release may compute it differently."""
    if model.command is None:
        return ""
    return f"{_digest([model.command, model.params])}.{_digest(sorted(code.values())) if code else ''}"


class Recipes:
    """The id of each model's recipe on this machine. Call `poll` about once a second."""

    def __init__(self, models: Mapping[str, ModelConfig]) -> None:
        self.ids: dict[str, str] = {}
        self._models: Mapping[str, ModelConfig] | None = None
        self._due_s = 0.0
        self.poll(models)

    def poll(self, models: Mapping[str, ModelConfig]) -> bool:
        """Say whether `ids` has just changed."""
        if models is self._models and time.monotonic() < self._due_s:
            return False
        began_s, before = time.thread_time(), self.ids
        shared: dict[object, Code] = {}
        ids = {}
        for name, model in models.items():
            if (key := (model.command, model.workdir, model.code, model.env.get("PYTHONPATH"))) not in shared:
                shared[key] = code_of(model)
            ids[name] = recipe_id(model, shared[key])
        pause_s = (time.thread_time() - began_s) / TIME_SHARE if models is self._models and ids == before else 0.0
        self.ids, self._models, self._due_s = ids, models, time.monotonic() + min(pause_s, 30.0)
        return ids != before


class _Search:
    def __init__(self, workdir: Path, python_path: str) -> None:
        self.found: dict[Path, _CodeFile] = {}
        self._folder = workdir
        # Where Python would look for a top-level module.
        self._roots = [workdir, workdir / "src", *(workdir / each for each in python_path.split(os.pathsep) if each)]

    def follow(self, words: Sequence[str]) -> None:
        """Add the files that a command names."""
        for before, word in pairwise(["", *words]):
            if assignment := re.fullmatch(r"([\w-]+)=(.*)", word):
                before, word = assignment.groups()
            if before == "cd" and os.path.isdir(self._folder / word):
                self._folder = self._folder / word
                self._roots.append(self._folder)
            elif before == "PYTHONPATH":
                self._roots += [self._folder / each for each in word.split(os.pathsep) if each]
            elif before == "-m":
                self._add(self._module(self._roots, (*word.split("."), "__main__")))
            elif before == "-c" and " " in word:
                self._add(self._imported(self._folder / "-c", _imports(word)))
                self.follow(_words(word))
            elif not _WRITES.fullmatch(before) and self._is_code(word):
                file = Path(os.path.normpath(self._folder / word))
                self._roots.append(file.parent)
                self._add([file])

    def _is_code(self, word: str) -> bool:
        file = self._folder / word
        if file.name == "tacl.toml" or not os.path.isfile(file) or _is_installed(file):
            return False
        if file.suffix.lower() in SCRIPT_SUFFIXES | SETTINGS_SUFFIXES:
            return True
        with suppress(OSError), file.open("rb") as opened:
            return not os.path.isabs(word) and "/" in word and opened.read(2) == b"#!"
        return False

    def _add(self, files: Iterable[Path]) -> None:
        todo = list(files)
        while todo:
            if (file := todo.pop()) not in self.found and (read := _read(file)):
                self.found[file] = read
                self.follow(read.words)
                todo += self._imported(file, read.imports)

    def _imported(self, file: Path, imports: Iterable[_Import]) -> Iterator[Path]:
        for level, parts in imports:
            yield from self._module(file.parents[level - 1 : level] if level else self._roots, parts)

    def _module(self, roots: Iterable[Path], parts: Sequence[str]) -> Iterator[Path]:
        """The files that run when a dotted name is imported: each package's `__init__.py`, and the module itself."""
        for root in dict.fromkeys(map(os.path.normpath, roots)):
            for part in parts:
                if os.path.isfile(module := f"{root}/{part}.py"):
                    yield Path(module)
                if not part.isidentifier() or not os.path.isdir(root := f"{root}/{part}"):
                    break
                yield Path(root, "__init__.py")


def _matching(patterns: Iterable[str], workdir: Path) -> Iterator[Path]:
    """A folder stands for all the files in it, except hidden ones and Python's caches."""
    for pattern in patterns:
        for inner in (pattern, f"{pattern}/**"):
            names = glob.glob(inner, root_dir=workdir, recursive=True)
            yield from (Path(os.path.normpath(workdir / name)) for name in names if "__pycache__" not in name)


def _is_installed(file: Path) -> bool:
    """Whether it belongs to a Python environment. Those differ between machines that run the same code."""
    beside = (file.parent.parent / name for name in ("pyvenv.cfg", "conda-meta"))
    return "site-packages" in file.parts or any(map(os.path.exists, beside))


def _name(file: Path, workdir: Path) -> str:
    return os.fsencode(os.path.relpath(file, workdir)).decode(errors="replace")


def _read(file: Path) -> _CodeFile | None:
    with suppress(OSError):
        if S_ISREG((stat := file.stat()).st_mode):
            parse = _parsed if abs(time.time() - stat.st_ctime) > SETTLED_S else _parsed.__wrapped__
            return parse(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return None


@lru_cache(maxsize=20_000)
def _parsed(file: Path, *stamp: int) -> _CodeFile:
    """`stamp` only keys the cache."""
    with file.open("rb") as opened:
        sha256 = hashlib.file_digest(opened, "sha256").hexdigest()
        opened.seek(0)
        first_line = opened.readline(200)
    interpreter = first_line if first_line.startswith(b"#!") else b""
    if file.suffix == ".py" or b"python" in interpreter:
        return _CodeFile(sha256, imports=_imports(file.read_bytes()))
    if file.suffix in SHELL_SUFFIXES or re.search(rb"sh\b", interpreter):
        return _CodeFile(sha256, words=_words(file.read_text(errors="replace")))
    return _CodeFile(sha256)


def _imports(source: bytes | str) -> tuple[_Import, ...]:
    """Every import statement, also those inside functions. `from a import b` counts as `a.b`, which may be a module.

    Each statement is parsed by itself, so that a file in a newer Python's syntax gives the same result on any machine.
    """
    text = source if isinstance(source, str) else source.decode("utf-8-sig", errors="replace")
    statements = r"(?:^|[;:])[ \t]*((?:from[ \t]+[\w.]+[ \t]+)?import\b[ \t]*(?:\([^()]*\)|(?:\\\r?\n|[^\n;])+))"
    found: dict[_Import, None] = {}
    for statement in re.findall(statements, re.sub(r"#.*", "", text), re.MULTILINE):
        with suppress(SyntaxError, ValueError):
            match ast.parse(statement).body:
                case [ast.Import(names)]:
                    found |= {_Import(0, tuple(each.name.split("."))): None for each in names}
                case [ast.ImportFrom(module, names, level)]:
                    package = module.split(".") if module else []
                    found |= {_Import(level, (*package, each.name)): None for each in names}
    return tuple(found)


def _words(script: str) -> tuple[str, ...]:
    """As a shell would split it, up to the first unclosed quote."""
    lexer, words = shlex.shlex(script, posix=True, punctuation_chars=True), []
    lexer.whitespace_split = True
    with suppress(ValueError):
        for word in lexer:
            words.append(word)
    return tuple(word for word in words if len(word) < 4000 and "\0" not in word)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:10]
