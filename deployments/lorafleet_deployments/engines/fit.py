"""Whether a canonical file fits the base. Kernels trust shapes, so every engine asks first."""

from collections.abc import Iterator, Mapping

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.canonical import Adapter
from lorafleet_store.formats.update import Update
from lorafleet_store.records import BY_TOKEN, Module

Shapes = dict[str, tuple[int, ...]]  # by part


def fitting_updates(
    adapter: Adapter, modules: Mapping[str, Module]
) -> Iterator[tuple[str, Update]]:
    """Read the updates one at a time, refusing the first that does not fit."""
    num_added = _count_added_tokens(adapter, modules)
    for path, shapes in adapter.shapes.items():
        if path not in modules:
            raise AdapterRefusedError(f"{path} is not one of the modules that this engine adapts.")
        _check_shapes(path, shapes, modules[path], num_added)
        update = adapter[path]
        for part in shapes.keys() - {"row_ids"}:
            if getattr(update, part).dtype != np.float32:
                raise AdapterRefusedError(f"The {part} of {path} is not float32.")
        yield path, update


def _count_added_tokens(adapter: Adapter, modules: Mapping[str, Module]) -> int:
    counts = {
        _count_added_rows(adapter, path, module.shape[0])
        for path, module in modules.items()
        if module.kind in BY_TOKEN
    }
    if len(counts) > 1:
        raise AdapterRefusedError("Added tokens need rows in both the embedding and the head.")
    return max(counts, default=0)


def _count_added_rows(adapter: Adapter, path: str, vocab_size: int) -> int:
    if "row_ids" not in adapter.shapes.get(path, {}):
        return 0
    ids = adapter.read(path, "row_ids")
    if ids.dtype != np.int64 or ids.ndim != 1 or not len(ids) or (ids < 0).any():
        raise AdapterRefusedError(f"The row_ids of {path} are not a list of token ids.")
    num_added = int((ids >= vocab_size).sum())
    if (np.diff(ids) <= 0).any() or ids[-1] >= vocab_size + num_added:
        raise AdapterRefusedError(
            f"The row_ids of {path} must rise, and leave no gap after the base's vocabulary."
        )
    return num_added


def _check_shapes(path: str, shapes: Shapes, module: Module, num_added: int) -> None:
    if ("a" in shapes) != ("b" in shapes):
        raise AdapterRefusedError(f"{path} has only one of its two factors.")
    if ("rows" in shapes) != ("row_ids" in shapes):
        raise AdapterRefusedError(f"{path} has only one of its rows and its row_ids.")
    expected = _expected_shapes(shapes, module, num_added)
    for part, shape in shapes.items():
        if part not in expected:
            raise AdapterRefusedError(f"{path} is of the kind {module.kind}, which has no {part}.")
        if shape != expected[part] or 0 in shape:
            raise AdapterRefusedError(
                f"The tensors of {path} do not fit {module.shape}: its {part} is {shape}."
            )


def _expected_shapes(found: Shapes, module: Module, num_added: int) -> Shapes:
    """Of each part that the module may have, at the rank and number of rows that were found."""
    expected: Shapes = {"replacement": module.shape}
    if module.kind == "norm":
        return expected | {"bias_delta": module.shape}

    *experts, outputs, inputs = module.shape
    if module.kind in BY_TOKEN:
        count = found.get("row_ids", ())
        expected |= {"row_ids": count, "rows": (*count, inputs)}
        outputs += num_added
    if module.kind == "embedding":
        outputs, inputs = inputs, outputs
    else:
        expected["bias_delta"] = (*experts, outputs)
    rank = found.get("b", ())[-1:]
    return expected | {
        "a": (*experts, *rank, inputs),
        "b": (*experts, outputs, *(rank or (0,))),
        "gain": (*experts, outputs),
    }
