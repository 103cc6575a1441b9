"""Compiling kernels with Numba: the target processor, the disk cache, and LLVM intrinsics."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_ALL = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = [each[1:] for each in _ALL.split(",") if each.startswith("+")]
LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4  # floats in a vector
VECTOR_REGISTERS = 32 if "avx512f" in FEATURES or "neon" in FEATURES else 16
HAS_FLOAT16 = "f16c" in FEATURES or "neon" in FEATURES  # an instruction that widens it

FLOAT = 4  # bytes
SHARED_FILES = ("interface.py", "step_tables.py")  # whose constants are compiled in

_OPTIONS: dict[str, Any] = {"error_model": "numpy"}  # no exceptions from division
# Python never calls a kernel's helpers, and wrappers for that would take long to compile.
_HELPER_OPTIONS = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


_names: set[tuple[str, str]] = set()


def _claim_name(function: Function, variant: str) -> Function:
    """Give a helper a name that no other has. Closures of one function must each have a `variant`.

    Numba tells those apart by a counter, which differs between processes. So kernels that two
    processes had cached could be linked to each other's closures.
    """
    function.__qualname__ += variant and f"_{variant}"
    if (name := (function.__module__, function.__qualname__)) in _names:
        raise ValueError(f"Two kernels are named {function.__qualname__}. Give each a variant.")
    _names.add(name)
    return function


def native(function: Function, variant: str = "") -> Function:
    """Compile a function that only other kernels call. It is cached as part of its callers."""
    return cast(Function, numba.njit(**_HELPER_OPTIONS)(_claim_name(function, variant)))


def vectorised(function: Function) -> Function:
    """Compile as `native` does, but let sums be reordered. NaN and infinity still propagate."""
    options = _HELPER_OPTIONS | {"fastmath": {"reassoc", "contract"}}
    return cast(Function, numba.njit(**options)(_claim_name(function, "")))


def entry_point(function: Function) -> Function:
    """Compile a function of integers, for Python to call. It runs without the GIL."""
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    compile_now = numba.njit(signature, cache=True, nogil=True, **_OPTIONS)
    return cast(Function, compile_now(_versioned(function)))


def callback(function: Callable[..., None], variant: str) -> Any:
    """Compile a closure of integers, for kernels to call by its `address`."""
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, cache=True, **_OPTIONS)(
        _versioned(_claim_name(function, variant))
    )


def task(function: Callable[[Any, Any, int], None]) -> Any:
    """Compile `function(arguments, step, index)` for a `ThreadTeam` to call by its `address`."""
    signature = types.void(*[types.CPointer(types.int64)] * 2, types.int64)
    return numba.cfunc(signature, cache=True, **_OPTIONS)(_versioned(function))


def _versioned(function: Function) -> Function:
    """Name a function's cache files for all that its code depends on.

    Numba notices changes to the function's own file only, and two processes that add different
    entries to one index can mix them up. With one entry for each name, racing writers agree.
    """
    digest = hashlib.sha256(f"{numba.__version__} {config.CPU_NAME} {FEATURES}".encode())
    folder = Path(__file__).parent
    for source in [*(folder.parent / name for name in SHARED_FILES), *sorted(folder.glob("*.py"))]:
        digest.update(source.read_bytes())
    function.__qualname__ += f"_{digest.hexdigest()[:12]}"
    return function


# Intrinsics, for what Numba's Python cannot express: raw pointers, atomics and calls by address.

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
WORD_POINTER = I64.as_pointer()


def llvm_intrinsic(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)`, which writes LLVM code, into a function for kernels."""

    def wrap(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            value = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if result is types.void else value

        def type_call(_context: Any, *_arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(parameters)), generate

        return intrinsic(type_call)

    return wrap


def call_external(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _pointer_to(item: Any, kind: Any) -> Any:
    """Return a function for kernels that turns an address into a pointer."""
    cast_address = llvm_intrinsic(types.CPointer(item), types.int64)
    return cast_address(lambda builder, address: builder.inttoptr(address, kind.as_pointer()))


floats_at, integers_at = _pointer_to(types.float32, ir.FloatType()), _pointer_to(types.int64, I64)
bytes_at, halves_at = _pointer_to(types.uint8, I8), _pointer_to(types.uint16, I16)
words_at = _pointer_to(types.uint32, I32)


def _unpack(_context: Any, pointer: Any, first: Any, count: Any) -> Any:
    """`unpack(pointer, first, count)` reads a tuple of integers. The count must be a constant."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.gep(values[0], [values[1]])
        words = [builder.load(builder.gep(start, [I64(i)])) for i in range(count.literal_value)]
        return context.make_tuple(builder, signature.return_type, words)

    return types.UniTuple(types.int64, count.literal_value)(pointer, first, count), generate


unpack: Any = intrinsic(prefer_literal=True)(_unpack)


@llvm_intrinsic(types.float32, types.int32)
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.FloatType())


@llvm_intrinsic(types.int32, types.float32)
def bits_of_float(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, I32)


@llvm_intrinsic(types.int64, types.int64)
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, WORD_POINTER), "acquire", 8)


@llvm_intrinsic(types.void, types.int64, types.int64)
def atomic_store(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, builder.inttoptr(address, WORD_POINTER), "release", 8)


@llvm_intrinsic(types.int64, types.int64, types.int64)
def atomic_subtract(builder: Any, address: Any, amount: Any) -> Any:
    """Subtract, and return the previous value."""
    return builder.atomic_rmw("sub", builder.inttoptr(address, WORD_POINTER), amount, "acq_rel")


@llvm_intrinsic(types.void, *[types.int64] * 4)
def call_task(builder: Any, address: Any, arguments: Any, step: Any, index: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [WORD_POINTER, WORD_POINTER, I64])
    pointers = [builder.inttoptr(each, WORD_POINTER) for each in (arguments, step)]
    builder.call(builder.inttoptr(address, signature.as_pointer()), [*pointers, index])


@llvm_intrinsic(types.int64, types.int64)
def stack_floats(builder: Any, count: Any) -> Any:
    """Allocate floats on the stack, until the calling function returns, and give their address."""
    memory = builder.alloca(ir.FloatType(), count)
    memory.align = 64
    return builder.ptrtoint(memory, I64)


yield_core: Any = types.ExternalFunction("sched_yield", types.int32())
sleep_microseconds: Any = types.ExternalFunction("usleep", types.int32(types.uint32))
