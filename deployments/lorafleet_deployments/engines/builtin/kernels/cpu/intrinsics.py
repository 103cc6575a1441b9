"""What Numba's dialect of Python cannot say: raw pointers, atomics and calls by address."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

I32, I64 = ir.IntType(32), ir.IntType(64)
WORD_POINTER = I64.as_pointer()


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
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


@instruction(types.CPointer(types.float32), types.int64)
def floats_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@instruction(types.CPointer(types.int64), types.int64)
def integers_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, WORD_POINTER)


def _unpack(_context: Any, pointer: Any, first: Any, count: Any) -> Any:
    """`unpack(pointer, first, count)` reads a tuple of integers. The count must be a constant."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.gep(values[0], [values[1]])
        words = [builder.load(builder.gep(start, [I64(i)])) for i in range(count.literal_value)]
        return context.make_tuple(builder, signature.return_type, words)

    return types.UniTuple(types.int64, count.literal_value)(pointer, first, count), generate


unpack: Any = intrinsic(prefer_literal=True)(_unpack)


@instruction(types.float32, types.int32)
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.FloatType())


@instruction(types.int32, types.float32)
def bits_of_float(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, I32)


@instruction(types.int64, types.int64)
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, WORD_POINTER), "acquire", 8)


@instruction(types.void, types.int64, types.int64)
def atomic_store(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, builder.inttoptr(address, WORD_POINTER), "release", 8)


@instruction(types.int64, types.int64, types.int64)
def atomic_subtract(builder: Any, address: Any, amount: Any) -> Any:
    """Return the value from before."""
    return builder.atomic_rmw("sub", builder.inttoptr(address, WORD_POINTER), amount, "acq_rel")


@instruction(types.void, *[types.int64] * 4)
def call_task(builder: Any, address: Any, arguments: Any, step: Any, index: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [WORD_POINTER, WORD_POINTER, I64])
    pointers = [builder.inttoptr(each, WORD_POINTER) for each in (arguments, step)]
    builder.call(builder.inttoptr(address, signature.as_pointer()), [*pointers, index])


@instruction(types.int64, types.int64)
def stack_floats(builder: Any, count: Any) -> Any:
    """The address of room that lasts until the calling function returns."""
    room = builder.alloca(ir.FloatType(), count)
    room.align = 64
    return builder.ptrtoint(room, I64)


yield_core: Any = types.ExternalFunction("sched_yield", types.int32())
sleep_microseconds: Any = types.ExternalFunction("usleep", types.int32(types.uint32))
