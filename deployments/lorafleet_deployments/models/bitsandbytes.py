"""Reads the NF4 and FP4 weights that bitsandbytes saves.

A weight is flattened, cut into blocks with a scale each, and packed two codes to a byte, the first
in the upper half. Its state is in further tensors, whose names extend the weight's.
"""

import json
import re
from itertools import combinations
from math import gcd, prod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lorafleet_deployments.models.module_names import HasModules, ModuleNames
from lorafleet_deployments.models.quantized import RUN, BlockFormat, Blocks, QuantizedWeight
from lorafleet_deployments.models.stored import PlainTensor, StoredTensor
from lorafleet_store.tensors.module_update import Floats
from lorafleet_store.tensors.safetensors_io import FLOAT_TYPES, SafetensorsFile

METHOD = "bitsandbytes"
STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
USUAL_BLOCK = 64  # transformers offers no other
NUM_LEVELS, NUM_NESTED_LEVELS = 16, 256


class Scheme(NamedTuple):
    """All in a `quantization_config` that decides a decoder's 4-bit weights."""

    quant_type: str
    is_nested: bool
    modules: frozenset[str]  # the paths of those that are quantized
    patterns: frozenset[str]  # regular expressions that skip more. A tenant's are not to be run

    @classmethod
    def of(cls, stated: dict[str, Any], base: HasModules) -> Self | None:
        """Returns None for any other method. What is not stated has transformers' default."""
        if stated.get("quant_method") != METHOD or not stated.get("load_in_4bit"):
            return None
        listed, names = stated.get("llm_int8_skip_modules"), ModuleNames(base)
        kinds = ("linear", "head") if isinstance(listed, list) else ("linear",)
        skipped = set(map(str, listed)) if isinstance(listed, list) else set()
        parts = {tuple(names.normalize(each.strip(".")).split(".")) for each in skipped}
        modules = (
            path
            for path, module in base.modules.items()
            if module.kind in kinds and parts.isdisjoint(_runs(names.normalize(path).split(".")))
        )
        return cls(
            str(stated.get("bnb_4bit_quant_type", "fp4")),
            bool(stated.get("bnb_4bit_use_double_quant")),
            frozenset(modules),
            frozenset(each for each in skipped if re.search(r"[^\w.]", each)),
        )


def _runs(parts: list[str]) -> set[tuple[str, ...]]:
    """Returns every run of a path's parts, since any of them may name it in a list."""
    return {tuple(parts[start:stop]) for start, stop in combinations(range(len(parts) + 1), 2)}


def bits_in_memory(inputs: int) -> float | None:
    """Returns what each weight takes in a row of so many, or None if such rows are widened."""
    block = _whole_block(inputs, USUAL_BLOCK)
    return block and 4 + 32 / block


def _whole_block(inputs: int, stored_block: int) -> int | None:
    """Returns the largest block that straddles no row and no stored block, unless it is tiny."""
    block = gcd(inputs, stored_block)
    return None if block % RUN else block


def take_weights(files: dict[str, SafetensorsFile]) -> dict[str, StoredTensor]:
    """Returns the quantized weights among a checkpoint's keys, and removes the keys of each."""
    weights = {}
    for state in filter(None, map(STATE.fullmatch, list(files))):
        try:
            weights[state[1]] = _FlatWeight(state[1], state[0], files).as_stored()
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"the 4-bit weight {state[1]} is damaged: {cause}") from error
    return weights


class _FlatWeight:
    """A weight as one run of values, whose blocks take no notice of where a row ends."""

    def __init__(self, name: str, state_key: str, files: dict[str, SafetensorsFile]) -> None:
        state = json.loads(files.pop(state_key).read_bytes(state_key).tobytes())
        self._name, self._shape, self._block = name, tuple(state["shape"]), state["blocksize"]
        self._nested_block = state.get("nested_blocksize")
        sizes = (*self._shape, self._block, 1 if self._nested_block is None else self._nested_block)
        if len(self._shape) < 2 or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"its state is {state}")

        num_blocks = -(-prod(self._shape) // self._block)
        lengths = {".quant_map": NUM_LEVELS, ".absmax": num_blocks}
        if self._nested_block:
            self._nested_offset = np.float32(state["nested_offset"])
            lengths[".nested_quant_map"] = NUM_NESTED_LEVELS
            lengths[".nested_absmax"] = -(-num_blocks // self._nested_block)
        self._files = {part: files.pop(name + part) for part in ("", *lengths)}
        for part, length in lengths.items():
            file, key = self._files[part], name + part
            dtypes = ("U8",) if part == ".absmax" and self._nested_block else FLOAT_TYPES
            if file.shapes[key] != (length,) or file.dtype(key) not in dtypes:
                raise ValueError(f"{key} is not {length} values of the right type")
        # The codes may be saved under any type, so that FSDP can shard them with the rest.
        if self._files[""].num_bytes(name) != -(-prod(self._shape) // 2):
            raise ValueError(f"its codes do not fill the shape {self._shape}")
        self._levels = self._floats(".quant_map")

    def as_stored(self) -> StoredTensor:
        """Where blocks straddle rows, smaller ones repeat their scales. Tiny ones are widened."""
        inputs = self._shape[-1]
        if not (block := _whole_block(inputs, self._block)):
            return PlainTensor("F32", self._shape, self._dequantize, is_out_by_in=True)

        def read(first: int, last: int) -> Blocks:
            start, stop = first * inputs, last * inputs
            codes, scales = self._codes(start, stop), self._scales(start, stop, block)
            return Blocks(codes.reshape(-1, inputs), scales.reshape(-1, inputs // block))

        form = BlockFormat(4, block, "float32", levels=tuple(self._levels.tolist()))
        return QuantizedWeight(form, self._shape, read)

    def _dequantize(self, rows: slice) -> Floats:
        length, *row = self._shape
        start, stop = (prod(row) * each for each in rows.indices(length)[:2])
        values = self._levels[self._codes(start, stop)] * self._scales(start, stop, 1)
        return values.reshape(-1, *row)

    def _codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        pairs = self._files[""].read_bytes(self._name, slice(start // 2, -(-stop // 2)))
        codes = np.stack([pairs >> 4, pairs & 15], -1).reshape(-1)
        return codes[start % 2 :][: stop - start]

    def _scales(self, start: int, stop: int, step: int) -> Floats:
        """Returns the scale of every so many values."""
        first, last = start // self._block, -(-stop // self._block)
        if self._nested_block:
            codes = self._files[".absmax"].read_bytes(f"{self._name}.absmax", slice(first, last))
            outer = self._floats(".nested_absmax")[np.arange(first, last) // self._nested_block]
            scales = self._floats(".nested_quant_map")[codes] * outer + self._nested_offset
        else:
            scales = self._floats(".absmax", slice(first, last))
        repeated: Floats = scales[np.arange(start, stop, step) // self._block - first]
        return repeated

    def _floats(self, part: str, values: slice = slice(None)) -> Floats:
        return self._files[part].read_rows(self._name + part, values)
