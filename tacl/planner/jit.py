"""How the planner's kernels are compiled, and their seeded randomness.

numba's cache notices a change only in the file of an entry point. After editing another kernel, touch search.py.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit
from numba.extending import register_jitable

from tacl.planner.tables import Row

Function = TypeVar("Function", bound=Callable[..., Any])
MODULUS = 2**31 - 1


def entry_point(function: Function) -> Function:
    """A kernel that Python calls. It is cached on disk, and lets other threads run."""
    return cast(Function, njit(cache=True, nogil=True, error_model="numpy")(function))


def kernel(function: Function) -> Function:
    """Compiled into the entry points that use it, and plain Python when called from Python.

    It may not allocate. That spares it numba's reference counting, which would take most of a move's time.
    """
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
