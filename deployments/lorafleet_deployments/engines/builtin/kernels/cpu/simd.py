"""Vector operations as LLVM code, each in the best instructions that the host has."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FEATURES,
    FLOAT,
    I8,
    I16,
    I32,
    I64,
    LANES,
    call_external,
)

F32 = ir.FloatType()
VECTOR = FLOAT * LANES  # bytes
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, VECTOR)

# x86's intrinsics are named for the vector's width.
_X86 = {16: ("avx512bw", "avx512.{}.512"), 8: ("avx2", "avx2.{}"), 4: ("ssse3", "ssse3.{}.128")}
_IS_X86, _IS_NEON = _X86[LANES][0] in FEATURES, "neon" in FEATURES
_HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES


def pointer(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, I64(offset)), kind.as_pointer())


def load(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    return builder.load(pointer(builder, address, offset, kind), align=1)


def size_of(kind: Any) -> int:
    """Return a vector's bytes."""
    return int(kind.count * {F32: 4, I32: 4, I8: 1}.get(kind.element, 2))


def splat(kind: Any, value: float) -> Any:
    """Return a constant vector."""
    return kind([value] * kind.count)


def broadcast(builder: Any, value: Any, count: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, count)(None))


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_external(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def stored_floats(dtype: str) -> Any:
    """Return the type of a vector that is stored as float32, float16 or bfloat16."""
    return ir.VectorType({"float32": F32, "float16": ir.HalfType(), "bfloat16": I16}[dtype], LANES)


def widen(builder: Any, stored: Any) -> Any:
    """Return a vector of `stored_floats` as float32."""
    if stored.type.element == I16:  # the upper half of a float32
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), splat(WORDS, 16)), FLOATS)
    return stored if stored.type == FLOATS else builder.fpext(stored, FLOATS)


def look_up_floats(builder: Any, table: Sequence[float], words: Any) -> Any:
    """Return the one of 16 values that each word's lowest four bits choose."""
    if LANES == 16:
        return call_external(
            builder, "llvm.x86.avx512.permvar.sf.512", FLOATS, FLOATS(list(table)), words
        )
    if LANES == 8 and _IS_X86:
        low, high = (
            call_external(builder, "llvm.x86.avx2.permps", FLOATS, FLOATS(list(half)), words)
            for half in (table[:8], table[8:])
        )
        is_high = builder.icmp_signed("<", builder.shl(words, splat(WORDS, 28)), WORDS(None))
        return builder.select(is_high, high, low)
    codes = builder.and_(words, splat(WORDS, 15))
    if _IS_NEON:  # it looks up each of a float's bytes
        parts = [builder.bitcast(FLOATS(list(table[i : i + 4])), BYTES) for i in (0, 4, 8, 12)]
        at = builder.add(builder.mul(codes, splat(WORDS, 0x04040404)), splat(WORDS, 0x03020100))
        name = "llvm.aarch64.neon.tbl4.v16i8"
        found = call_external(builder, name, BYTES, *parts, builder.bitcast(at, BYTES))
        return builder.bitcast(found, FLOATS)
    return _look_up_each(builder, ir.VectorType(F32, 16)(list(table)), codes)


def look_up_bytes(builder: Any, table: Sequence[int], codes: Any) -> Any:
    """Return the one of 16 bytes that each byte chooses."""
    repeated = BYTES(list(table) * (VECTOR // 16))
    if _IS_X86:
        return _x86(builder, "pshuf.b", BYTES, repeated, codes)
    if _IS_NEON:
        return call_external(builder, "llvm.aarch64.neon.tbl1.v16i8", BYTES, repeated, codes)
    return _look_up_each(builder, repeated, codes)


def weight_bias(is_narrow: bool) -> int:
    """Return what `add_dots` needs added to each weight, as x86 takes one side as unsigned.

    Narrow weights lie from -64 to 63. Without VNNI, the products of wider ones would overflow.
    """
    return 128 if _HAS_VNNI else 64 if _IS_X86 and is_narrow else 0


def add_dots(builder: Any, sums: Any, weights: Any, inputs: Any, is_narrow: bool) -> Any:
    """Add to each word the dot product of its four bytes. Neither side may hold -128."""
    if _HAS_VNNI:
        words = [builder.bitcast(each, WORDS) for each in (weights, inputs)]
        return call_external(builder, f"llvm.x86.avx512.vpdpbusd.{8 * VECTOR}", WORDS, sums, *words)
    if _IS_X86:
        if not is_narrow:
            weights, inputs = _move_signs(builder, weights, inputs)
        pairs = _x86(
            builder, "pmadd.ub.sw" if LANES < 16 else "pmaddubs.w", SHORTS, weights, inputs
        )
        name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[LANES]
        fours = call_external(builder, f"llvm.x86.{name}", WORDS, pairs, splat(SHORTS, 1))
        # LLVM would put off all the additions, and spill their terms. It cannot see through this.
        unchanged = ir.FunctionType(WORDS, [WORDS])
        return builder.asm(unchanged, "", "=v,0", [builder.add(sums, fours)], side_effect=True)
    if "dotprod" in FEATURES:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return call_external(builder, name, WORDS, sums, weights, inputs)
    wide = ir.VectorType(I32, VECTOR)
    products = builder.mul(builder.sext(weights, wide), builder.sext(inputs, wide))
    for first in range(4):
        lanes = WORDS(list(range(first, VECTOR, 4)))
        sums = builder.add(sums, builder.shuffle_vector(products, products, lanes))
    return sums


def _move_signs(builder: Any, weights: Any, inputs: Any) -> tuple[Any, Any]:
    """Return the weights' magnitudes, and the inputs with the weights' signs."""
    if LANES < 16:
        return tuple(_x86(builder, "psign.b", BYTES, each, weights) for each in (weights, inputs))
    is_negative = builder.icmp_signed("<", weights, BYTES(None))
    return tuple(builder.select(is_negative, builder.neg(each), each) for each in (weights, inputs))


def _x86(builder: Any, name: str, result: Any, *values: Any) -> Any:
    return call_external(builder, "llvm.x86." + _X86[LANES][1].format(name), result, *values)


def _look_up_each(builder: Any, table: Any, codes: Any) -> Any:
    found = ir.VectorType(table.type.element, codes.type.count)(ir.Undefined)
    for lane in map(I32, range(codes.type.count)):
        value = builder.extract_element(table, builder.extract_element(codes, lane))
        found = builder.insert_element(found, value, lane)
    return found
