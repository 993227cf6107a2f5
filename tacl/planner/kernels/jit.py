"""How the planner's kernels are compiled, and their seeded randomness."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from importlib import import_module
from inspect import getsource
from typing import Any, TypeVar, cast
from zlib import crc32

from numba import config, njit
from numba.extending import register_jitable

from tacl.planner.kernels.arrays import Row

Function = TypeVar("Function", bound=Callable[..., Any])
MODULUS = 2**31 - 1
NO_CACHE = "the planner is compiled at every start, as HOME is not writable; set NUMBA_CACHE_DIR to a folder that is"
# Without numba's runtime a kernel cannot allocate, but is spared reference counting, which would take most of its time.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_rewrites": True}
_modules = {__name__, "tacl.planner.kernels.intrinsics", "tacl.planner.kernels.arrays"}
_is_interpreted = ContextVar("is_interpreted", default=False)


@contextmanager
def compiling() -> Iterator[None]:
    """Settings under which the entry points compile quickly."""
    settings: Any = config
    usual, collecting = settings.OPT, gc.isenabled()
    gc.disable()  # The compiler makes millions of objects, and nearly all stay in use.
    # Higher optimisation levels take longer to compile, and make these kernels no faster.
    settings.OPT = type(usual)(1)
    try:
        yield
    finally:
        settings.OPT = usual
        if collecting:
            gc.enable()


@contextmanager
def interpreted() -> Iterator[None]:
    """Inside this block the kernels run as plain Python: with the same results, far more slowly, and at once."""
    token = _is_interpreted.set(True)
    try:
        yield
    finally:
        _is_interpreted.reset(token)


def entry_point(function: Function) -> Function:
    """A kernel that Python calls. Its machine code is cached on disk, and lets other threads run."""
    # numba would notice a change only in the function's own file, so the cache is named after every kernel's source.
    sources = "".join(getsource(import_module(name)) for name in sorted(_modules))
    function.__qualname__ += f"_{crc32(sources.encode()):08x}"
    compiled = cast(Any, njit)(nogil=True, no_cfunc_wrapper=True, **OPTIONS)(function)
    try:
        if hasattr(compiled, "enable_caching"):  # Not under NUMBA_DISABLE_JIT.
            compiled.enable_caching()
    except RuntimeError:
        warnings.warn(NO_CACHE, stacklevel=1)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return function(*arguments) if _is_interpreted.get() else compiled(*arguments)

    return cast(Function, call)


def kernel(function: Function) -> Function:
    """A function that is compiled into the entry points that use it. Called from Python, it is plain Python."""
    _modules.add(function.__module__)
    jitable: Any = register_jitable
    return cast(Function, jitable(**OPTIONS)(function))


@kernel
def uniform(context: Row) -> float:
    """The next number in (0, 1) of the Park-Miller generator."""
    context.random = context.random * 48271 % MODULUS
    return float(context.random * (1 / MODULUS))


@kernel
def below(context: Row, count: int) -> int:
    return int(uniform(context) * count)
