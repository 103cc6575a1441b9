"""PEFT's variants whose factors are plain LoRA's, stored in another shape."""

from dataclasses import replace

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.draft import Draft, Stored
from lorafleet_store.formats.folding.checks import require_gathered
from lorafleet_store.formats.messages import SAME_CONFIG, has_shape, quoted
from lorafleet_store.formats.readers.peft.config import BlockDiagonal, Config
from lorafleet_store.formats.readers.peft.keys import Found
from lorafleet_store.formats.update import Floats
from lorafleet_store.records import Module


def as_plain_lora(draft: Draft, found: Found, module: Module, rank: int, config: Config) -> Draft:
    a, b, diagonal = draft.a, draft.b, found.parts.get("diagonal")
    if diagonal and not (a and b and config.kasa_config is not None):
        raise AdapterRefusedError(
            f"The tensor {quoted(diagonal.key)} is KaSA's, and lacks its factors or its "
            f"kasa_config. {SAME_CONFIG}"
        )
    if not (a and b):
        return draft
    require_gathered(a, is_matrix=True)
    require_gathered(b, is_matrix=True)
    if config.use_dora and not draft.magnitude:
        raise _lacks(a, "DoRA", "lora_magnitude_vector")

    if config.enable_lora and b.shape[2:] == (1,):
        b, rank = _merged(b, config.enable_lora), rank * sum(config.enable_lora)
    if config.use_bdlora and module.kind != "embedding":
        a, b = _in_blocks(a, b, found.name, config.use_bdlora)
    if config.use_qalora and a.shape[1:] == (module.shape[-1] / config.qalora_group_size,):
        a = _unpooled(a, config.qalora_group_size)  # only a GPTQ base makes PEFT pool
    if a.shape[-2] == b.shape[-1] != rank:
        raise AdapterRefusedError(
            f"{has_shape(a.key, a.shape)}, but adapter_config.json gives it rank {rank}, so its "
            f"scale is in doubt. {SAME_CONFIG}"
        )
    if module.kind == "embedding":  # PEFT takes nothing out of one
        return replace(draft, a=a, b=b)
    if config.kasa_config is not None:
        if not diagonal or diagonal.shape != b.shape[-1:]:
            raise _lacks(a, "KaSA", "lora_diag of its rank")
        b = b.mapped(b.shape, lambda values: values * diagonal.read())
    if config.removal and rank > min(module.shape[-2:], default=0):
        raise AdapterRefusedError(
            f"{has_shape(a.key, a.shape)}, and {config.removal} cannot have a rank above the "
            f"module's own. {SAME_CONFIG}"
        )
    return replace(draft, a=a, b=b, removal=config.removal)


def _lacks(a: Stored, variant: str, part: str) -> AdapterRefusedError:
    return AdapterRefusedError(
        f"adapter_config.json asks for {variant}, and the tensor {quoted(a.key)} has no {part} "
        f"beside it. {SAME_CONFIG}"
    )


def _merged(b: Stored, enabled: tuple[bool, ...]) -> Stored:
    """PEFT 0.2 gave a pair of its own to each enabled share of a fused layer's outputs."""
    squeezed = b.mapped(b.shape[:2], lambda values: values[..., 0])
    return _block_diagonal(squeezed, [n for n, is_on in enumerate(enabled) if is_on], len(enabled))


def _in_blocks(a: Stored, b: Stored, name: str, blocks: BlockDiagonal) -> tuple[Stored, Stored]:
    count = blocks.nblocks
    if any(pattern in name for pattern in blocks.target_modules_bd_a or ()):
        return _block_diagonal(a, range(count), count), b
    if any(pattern in name for pattern in blocks.target_modules_bd_b or ()):
        return a, _block_diagonal(b, range(count), count)
    return a, b


def _block_diagonal(stacked: Stored, places: range | list[int], num_places: int) -> Stored:
    """Cuts the rows into blocks. Each gets columns of its own, and the rows of its place."""
    if len(stacked.shape) != 2 or not places or stacked.shape[0] % len(places):
        raise AdapterRefusedError(
            f"{has_shape(stacked.key, stacked.shape)}, which is not {len(places)} blocks. "
            f"{SAME_CONFIG}"
        )
    height, width = stacked.shape[0] // len(places), stacked.shape[1]
    shape = (num_places * height, len(places) * width)

    def spread(values: Floats) -> Floats:
        grid = np.zeros((num_places, height, len(places), width), np.float32)
        grid[places, :, range(len(places))] = values.reshape(-1, height, width)
        return grid.reshape(shape)

    return stacked.mapped(shape, spread)


def _unpooled(a: Stored, group_size: int) -> Stored:
    """QA-LoRA averages each group of inputs, and multiplies by the number of groups."""
    rank, groups = a.shape
    factor = np.float32(groups / group_size)
    return a.mapped(
        (rank, groups * group_size), lambda values: values.repeat(group_size, 1) * factor
    )
