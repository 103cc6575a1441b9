"""How kernels are compiled: for which processor, and under what name in Numba's disk cache."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import codegen, config, types

Function = TypeVar("Function", bound=Callable[..., Any])

_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4  # floats in a vector
VECTOR_REGISTERS = 32 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 16
HAS_FLOAT16 = "+f16c" in _FEATURES or "+neon" in _FEATURES  # an instruction that widens it

_OPTIONS: dict[str, Any] = {"error_model": "numpy"}  # no exceptions from division


def native(function: Function) -> Function:
    """Compile a function that only other kernels call. It is cached as part of its callers."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def vectorised(function: Function) -> Function:
    """As `native`, and free to reorder sums. NaN and infinity still propagate."""
    return cast(Function, numba.njit(fastmath={"reassoc", "contract"}, **_OPTIONS)(function))


def entry_point(function: Function) -> Function:
    """Compile a function of integers, for Python to call. It runs without the GIL."""
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    compile_now = numba.njit(signature, cache=True, nogil=True, **_OPTIONS)
    return cast(Function, compile_now(_versioned(function)))


def task(function: Callable[[Any, Any, int], None]) -> Any:
    """Compile `function(arguments, step, index)` for a `Team`, which calls it by its `address`."""
    signature = types.void(*[types.CPointer(types.int64)] * 2, types.int64)
    return numba.cfunc(signature, cache=True, **_OPTIONS)(_versioned(function))


def _versioned(function: Function) -> Function:
    """Name a function's cache files for all that its code depends on.

    Numba notices changes to the function's own file only, and two processes that add different
    entries to one index can cross them. With one entry a name, racing writers write the same.
    """
    digest = hashlib.sha256(f"{numba.__version__} {config.CPU_NAME} {_FEATURES}".encode())
    folder = Path(__file__).parent
    for source in [folder.parent / "interface.py", *sorted(folder.glob("*.py"))]:
        digest.update(source.read_bytes())
    function.__qualname__ += f"_{digest.hexdigest()[:12]}"
    return function
