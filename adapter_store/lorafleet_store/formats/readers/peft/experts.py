"""PEFT's target_parameters: one pair of matrices for a whole stack of experts."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.draft import Draft, Stored
from lorafleet_store.formats.folding.checks import require_gathered
from lorafleet_store.formats.folding.sites import Site
from lorafleet_store.formats.messages import PUSH_TO_ITS_BASE, has_shape, quoted
from lorafleet_store.formats.readers.peft import tinker
from lorafleet_store.formats.readers.peft.config import Config
from lorafleet_store.formats.readers.peft.keys import Found
from lorafleet_store.module_names import ModuleNames
from lorafleet_store.records import Base

NESTED = re.compile(r"(?P<experts>.+\.experts)(?P<nesting>(\.base_layer)*)")
# The models whose experts Unsloth ran with its own kernels before it began to note their layout.
ONCE_GROUPED_BY_UNSLOTH = {
    *("deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe", "gemma4", "glm4_moe", "glm4_moe_lite"),
    *("gpt_oss", "lfm2_moe", "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"),
}


def name_parameters(modules: dict[str, Found], config: Config, base: Base) -> dict[str, Found]:
    """Keys do not name the parameter. Each one targeted wraps the module again, in order."""
    names, stacks = ModuleNames(base), defaultdict(list)
    for path, module in base.modules.items():
        if module.is_stack:
            parent, _, parameter = path.rpartition(".")
            stacks[names.plain(parent)].append(parameter)

    named = {path: found for path, found in modules.items() if not NESTED.fullmatch(path)}
    for path, found in modules.items():
        if path in named:
            if _is_targeted(f"{found.name}.weight", config):
                found.name += ".weight"
        elif nested := NESTED.fullmatch(path):
            experts, depth = nested["experts"], nested["nesting"].count(".")
            parameters = stacks[names.plain(experts)]
            targeted = [name for name in parameters if _is_targeted(f"{experts}.{name}", config)]
            if (
                depth >= len(targeted)
                or experts + ".base_layer" * (len(targeted) - 1) not in modules
            ):
                raise AdapterRefusedError(
                    f"The tensors of {quoted(path)} do not match the experts of {base.id} that "
                    f"target_parameters names, {targeted}. {PUSH_TO_ITS_BASE}"
                )
            name = f"{experts}.{targeted[-1 - depth]}"
            named.setdefault(name, Found(name)).parts.update(found.parts)
    return named


def _is_targeted(parameter: str, config: Config) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in config.target_parameters or ())


def unpack_experts(draft: Draft, site: Site, config: Config, model_type: str) -> Draft:
    """From [experts * rank, in] and [out, rank * experts] to a pair for each expert."""
    if not (draft.a and draft.b):
        return draft
    count = site.module.shape[0]
    if len(draft.a.shape) == len(draft.b.shape) == 3:
        return tinker.with_own_factors(draft, count)
    flat_b = _flattened(draft.b, count)
    for tensor, packed_axis in [(draft.a, 0), (flat_b, 1)]:
        require_gathered(tensor, is_matrix=True)
        if len(tensor.shape) != 2 or tensor.shape[packed_axis] % count:
            raise AdapterRefusedError(
                f"{has_shape(tensor.key, tensor.shape)}, which does not divide among {count} "
                f"experts. {PUSH_TO_ITS_BASE}"
            )
    a_shape = (count, draft.a.shape[0] // count, draft.a.shape[1])
    a = draft.a.mapped(a_shape, lambda values: values.reshape(a_shape))
    outputs, rank = flat_b.shape[0], flat_b.shape[1] // count
    parameter = site.paths[0].rpartition(".")[2]
    is_grouped = flat_b is not draft.b or _is_grouped(parameter, config, model_type)
    packed, axes = ((count, rank), (1, 0, 2)) if is_grouped else ((rank, count), (2, 0, 1))
    b = flat_b.mapped(
        (count, outputs, rank), lambda values: values.reshape(outputs, *packed).transpose(axes)
    )
    if _is_swapped(a, site, config):
        a, b = b.transposed(), a.transposed()
    return replace(draft, a=a, b=b)


def _flattened(b: Stored, count: int) -> Stored:
    """Unsloth saves a grouped B as [out, experts, rank], so that PEFT cannot misread it."""
    if len(b.shape) != 3 or b.shape[1] != count:
        return b
    shape = (b.shape[0], count * b.shape[2])
    return b.mapped(shape, lambda values: values.reshape(shape))


def _is_grouped(parameter: str, config: Config, model_type: str) -> bool:
    """Whether an expert's columns of B lie side by side. The shapes are the same either way."""
    mapping = config.auto_mapping or {}
    noted = [
        _dig(config.unsloth_fused_expert_lora, "parameters", parameter, "lora_B_layout"),
        config.lora_b_layout,
        _dig(mapping, "unsloth_fused_expert_lora", "parameters", parameter, "lora_B_layout"),
        mapping.get("lora_B_layout"),
    ]
    layout = next(filter(None, noted), None)
    if layout is None:
        is_known = model_type.removesuffix("_text") in ONCE_GROUPED_BY_UNSLOTH
        return is_known and config.is_unsloths
    if layout not in ("rank_major", "grouped_by_expert"):
        raise AdapterRefusedError(
            f"The experts' lora_B_layout is {quoted(layout)}, not 'rank_major' or "
            "'grouped_by_expert'. Load the adapter with a current Unsloth and save it again."
        )
    return bool(layout == "grouped_by_expert")


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_swapped(a: Stored, site: Site, config: Config) -> bool:
    """Before 0.19, PEFT took every stack for [experts, in, out], and so trained the transpose."""
    _, outputs, inputs = site.module.shape
    if site.module.is_transposed:
        return False
    if outputs != inputs:
        return a.shape[-1] == outputs
    version = config.peft_version or ""
    # Builds from between the two releases may be of either kind.
    if not re.match(r"[0-9]+\.[0-9]+", version) or re.match(r"0\.18\..*dev", version):
        raise AdapterRefusedError(
            f"The experts of {quoted(a.key)} are square, so only the release of PEFT tells which "
            f"way round they were trained, and peft_version is {quoted(version)}. Set it to 0.18.0 "
            "or 0.19.0 in adapter_config.json, whichever the trainer behaved as."
        )
    return version.startswith(("0.17.", "0.18."))
