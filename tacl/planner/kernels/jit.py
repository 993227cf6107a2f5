"""How the planner's kernels are compiled, and their seeded randomness."""

import warnings
from collections.abc import Callable
from importlib import import_module
from inspect import getsource
from typing import Any, TypeVar, cast
from zlib import crc32

from numba import njit
from numba.extending import register_jitable

from tacl.planner.kernels.tables import Row

Function = TypeVar("Function", bound=Callable[..., Any])
MODULUS = 2**31 - 1
NO_CACHE = "the planner is compiled at every start, as HOME is not writable; set NUMBA_CACHE_DIR to a folder that is"
_modules = {__name__, "tacl.planner.kernels.tables"}


def entry_point(function: Function) -> Function:
    """A kernel that Python calls. It is cached on disk, and lets other threads run."""
    # numba would notice a change only in the function's own file, so the cache is named after every kernel's source.
    sources = "".join(getsource(import_module(name)) for name in sorted(_modules))
    function.__qualname__ += f"_{crc32(sources.encode()):08x}"
    compiled = njit(nogil=True, error_model="numpy")(function)
    try:
        if hasattr(compiled, "enable_caching"):  # Not under NUMBA_DISABLE_JIT.
            compiled.enable_caching()
    except RuntimeError:
        warnings.warn(NO_CACHE, stacklevel=1)
    return cast(Function, compiled)


def kernel(function: Function) -> Function:
    """Compiled into the entry points that use it, and plain Python when called from Python.

    It may not allocate. That spares it numba's reference counting, which would take most of a move's time.
    """
    _modules.add(function.__module__)
    jitable: Any = register_jitable
    return cast(Function, jitable(_nrt=False, error_model="numpy")(function))


@kernel
def uniform(context: Row) -> float:
    """The next number in (0, 1) of the Park-Miller generator."""
    context.random = context.random * 48271 % MODULUS
    return float(context.random * (1 / MODULUS))


@kernel
def below(context: Row, count: int) -> int:
    return int(uniform(context) * count)
