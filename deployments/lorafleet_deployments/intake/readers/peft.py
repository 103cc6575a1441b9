"""Reads what PEFT saves, and what other trainers save in its layout."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.fold.checks import require_gathered
from lorafleet_deployments.intake.fold.module_map import MappedModule, ModuleMap
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ModuleTensors, ParsedAdapter
from lorafleet_deployments.intake.readers.peft_config import (
    BlockDiagonal,
    PeftConfig,
    Scaling,
    read_config,
    scalings,
)
from lorafleet_deployments.intake.refusals import (
    PUSH_TO_ITS_BASE,
    SAME_CONFIG,
    SAVE_WITH_PEFT,
    has_shape,
    unsupported,
)
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.models.module_names import TORCH_WRAPPERS, ModuleNames
from lorafleet_store.names import quoted
from lorafleet_store.records import Base, Module
from lorafleet_store.tensors.canonical import Floats

# Accounts for every tensor name in a PEFT file: a part of a module, ignored, or a refusal.


MAX_KEY_LENGTH = 1000

NAME = r"(\.(?!weight$|bias$)(?P<name>[^.]+))?"  # a raw state_dict() keeps the adapter's name
PART_OF_ENDING = {
    re.compile(rf"\.lora_A{NAME}\.weight$"): "a",
    re.compile(rf"\.lora_B{NAME}\.weight$"): "b",
    re.compile(rf"\.lora_B{NAME}\.bias$"): "b_bias",
    re.compile(rf"\.lora_embedding_A{NAME}$"): "a",
    re.compile(rf"\.lora_embedding_B{NAME}$"): "b",
    re.compile(rf"\.lora_magnitude_vector{NAME}(\.weight)?$"): "magnitude",
    re.compile(rf"\.lora_diag{NAME}$"): "diagonal",
    re.compile(rf"\.token_adapter\.trainable_tokens_delta{NAME}$"): "rows",
}
# A whole parameter: of the copy that modules_to_save trains, of the module beneath, or unmarked.
PARAMETER = re.compile(r"\.(?P<part>weight|bias)$|(?<=\.gate_up_proj)$|(?<=\.down_proj)$")
TRAINED = re.compile(rf"\.modules_to_save{NAME}(?=\.)")
BENEATH = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.)")

WITHOUT_EFFECT = re.compile(
    r"\.(lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)(\.|$)"
    r"|\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$"  # constants, in older releases
)
TOWER = re.compile(
    r"(^|\.)((vision|audio)_(tower|model|encoder)|visual|embed_(vision|audio)"
    r"|(multi_modal|mm)_projector|connector)\."
)
CLASSIFIER = re.compile(r"(^|\.)(score|classifier|v_head|qa_outputs)\.")


@dataclass
class PeftModule:
    """One module's tensors."""

    name: str  # as PEFT knew the module, which is what its patterns were matched against
    parts: dict[str, LazyTensor] = field(default_factory=dict)

    def draft(self) -> ModuleTensors:
        get = self.parts.get
        return ModuleTensors(
            a=get("a"),
            b=get("b"),
            magnitude=get("magnitude"),
            b_bias=get("b_bias"),
            rows=get("rows"),
            weight=get("trained weight") or get("weight") or get("frozen weight"),
            bias=get("trained bias") or get("bias") or get("frozen bias"),
        )


def sort_tensors(tensors: dict[str, LazyTensor], warnings: list[str]) -> dict[str, PeftModule]:
    """By the module's path, without PEFT's prefix or torch's wrappers."""
    modules: dict[str, PeftModule] = {}
    key_of_adapter: dict[str, str] = {}
    for key in _of_the_decoder(list(tensors), warnings):
        name, part, adapter = _parse(key)
        found = modules.setdefault(TORCH_WRAPPERS.sub("", name), PeftModule(name))
        if (other := found.parts.setdefault(part, tensors[key]).key) != key:
            raise _several_adapters(other, key)
        if part == "a":
            found.name = name
        if adapter:
            key_of_adapter[adapter] = key
    if len(key_of_adapter) > 1:
        raise _several_adapters(*list(key_of_adapter.values())[:2])
    return modules


def _of_the_decoder(keys: list[str], warnings: list[str]) -> list[str]:
    if key := next(filter(CLASSIFIER.search, keys), None):
        remedy = "Only text generation is served: train with task_type='CAUSAL_LM'."
        raise unsupported("a classifier head", f"the tensor {quoted(key)}", remedy)
    kept = [key for key in keys if not (TOWER.search(key) or WITHOUT_EFFECT.search(key))]
    if towers := list(filter(TOWER.search, keys)):
        if not kept:
            remedy = "Only text is served: target the language model's layers too."
            raise unsupported("only an image or audio tower", quoted(towers[0]), remedy)
        warnings.append(
            f"{len(towers)} tensors of an image or audio tower were left out, such as "
            f"{quoted(towers[0])}. Only text is served, and they have no effect on it."
        )
    if not kept:
        raise AdapterRefusedError(
            "The weights file holds no LoRA tensors. PEFT writes such a file when the model is "
            "still wrapped by torch.compile, DDP or FSDP: unwrap it and save again."
        )
    return kept


def _parse(key: str) -> tuple[str, str, str | None]:
    """The module's name, which of its parts this is, and the adapter's name if the key has it."""
    # Trainers add these wrappers after PEFT has matched its patterns.
    rest = re.sub(r"\b_(fsdp|checkpoint)_wrapped_module\.", "", key)
    rest = re.sub(r"^(module\.|_orig_mod\.)*(base_model\.model\.)?", "", rest)
    if len(key) <= MAX_KEY_LENGTH:
        for pattern, part in PART_OF_ENDING.items():
            if ending := pattern.search(rest):
                return rest[: ending.start()], part, ending["name"]
        trained = TRAINED.search(rest)
        owner = "trained " if trained else "frozen " if BENEATH.search(rest) else ""
        rest = BENEATH.sub("", TRAINED.sub("", rest))
        if (ending := PARAMETER.search(rest)) and ".lora_" not in rest:
            part = owner + (ending["part"] or "weight")
            return rest[: ending.start()], part, trained["name"] if trained else None
    raise AdapterRefusedError(
        f"The tensor {quoted(key)} is not a LoRA factor or a module's weight, and ignoring it "
        f"could change the answers. {SAVE_WITH_PEFT}"
    )


def _several_adapters(key: str, other: str) -> AdapterRefusedError:
    return AdapterRefusedError(
        f"The tensors {quoted(key)} and {quoted(other)} show that the file holds several "
        f"adapters. {SAVE_WITH_PEFT}"
    )


# Where Tinker's adapters depart from PEFT's layout, in more than their modules' names.


def name_head(modules: dict[str, PeftModule], base: Base) -> dict[str, PeftModule]:
    """On a tied base, tinker-cookbook's PEFT export files the head's pair under the embedding.

    Only the shape tells: a head's A takes a hidden state, and an embedding's takes a token.
    """
    path_of_kind = {module.kind: path for path, module in base.modules.items()}
    if not base.is_tied or path_of_kind["head"] in modules:
        return modules
    embedding, head = path_of_kind["embedding"], path_of_kind["head"]
    names, (num_tokens, hidden_size) = ModuleNames(base), base.modules[embedding].shape

    def is_the_heads(path: str, found: PeftModule) -> bool:
        is_a_pair = names.find(path) == embedding and found.parts.keys() == {"a", "b"}
        return is_a_pair and found.parts["a"].shape[1:] == (hidden_size,) != (num_tokens,)

    misfiled = next((path for path, found in modules.items() if is_the_heads(path, found)), None)
    return {head if path == misfiled else path: found for path, found in modules.items()}


def with_own_factors(draft: ModuleTensors, count: int) -> ModuleTensors:
    """Both factors have an axis for the experts, and one of them may serve all the experts."""
    if draft.a and draft.b:
        if (draft.a.shape[0], draft.b.shape[0]) == (1, count):
            return replace(draft, a=_repeated(draft.a, count))
        if (draft.a.shape[0], draft.b.shape[0]) == (count, 1):
            return replace(draft, b=_repeated(draft.b, count))
    return draft


def _repeated(shared: LazyTensor, count: int) -> LazyTensor:
    return shared.mapped((count, *shared.shape[1:]), lambda values: values.repeat(count, 0))


# PEFT's target_parameters: one pair of matrices for a whole stack of experts.


NESTED = re.compile(r"(?P<experts>.+\.experts)(?P<nesting>(\.base_layer)*)")
# The models whose experts Unsloth ran with its own kernels before it began to note their layout.
ONCE_GROUPED_BY_UNSLOTH = {
    *("deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe", "gemma4", "glm4_moe", "glm4_moe_lite"),
    *("gpt_oss", "lfm2_moe", "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"),
}


def name_parameters(
    modules: dict[str, PeftModule], config: PeftConfig, base: Base
) -> dict[str, PeftModule]:
    """Keys do not name the parameter. Each one targeted wraps the module again, in order."""
    names, stacks = ModuleNames(base), defaultdict(list)
    for path, module in base.modules.items():
        if module.is_stack:
            parent, _, parameter = path.rpartition(".")
            stacks[names.normalize(parent)].append(parameter)

    named = {path: found for path, found in modules.items() if not NESTED.fullmatch(path)}
    for path, found in modules.items():
        if path in named:
            if _is_targeted(f"{found.name}.weight", config):
                found.name += ".weight"
        elif nested := NESTED.fullmatch(path):
            experts, depth = nested["experts"], nested["nesting"].count(".")
            parameters = stacks[names.normalize(experts)]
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
            named.setdefault(name, PeftModule(name)).parts.update(found.parts)
    return named


def _is_targeted(parameter: str, config: PeftConfig) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in config.target_parameters or ())


def unpack_experts(
    draft: ModuleTensors, site: MappedModule, config: PeftConfig, model_type: str
) -> ModuleTensors:
    """From [experts * rank, in] and [out, rank * experts] to a pair for each expert."""
    if not (draft.a and draft.b):
        return draft
    count = site.module.shape[0]
    if len(draft.a.shape) == len(draft.b.shape) == 3:
        return with_own_factors(draft, count)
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


def _flattened(b: LazyTensor, count: int) -> LazyTensor:
    """Unsloth saves a grouped B as [out, experts, rank], so that PEFT cannot misread it."""
    if len(b.shape) != 3 or b.shape[1] != count:
        return b
    shape = (b.shape[0], count * b.shape[2])
    return b.mapped(shape, lambda values: values.reshape(shape))


def _is_grouped(parameter: str, config: PeftConfig, model_type: str) -> bool:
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


def _is_swapped(a: LazyTensor, site: MappedModule, config: PeftConfig) -> bool:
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


# PEFT's variants whose factors are plain LoRA's, stored in another shape.


def as_plain_lora(
    draft: ModuleTensors, found: PeftModule, module: Module, rank: int, config: PeftConfig
) -> ModuleTensors:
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


def _lacks(a: LazyTensor, variant: str, part: str) -> AdapterRefusedError:
    return AdapterRefusedError(
        f"adapter_config.json asks for {variant}, and the tensor {quoted(a.key)} has no {part} "
        f"beside it. {SAME_CONFIG}"
    )


def _merged(b: LazyTensor, enabled: tuple[bool, ...]) -> LazyTensor:
    """PEFT 0.2 gave a pair of its own to each enabled share of a fused layer's outputs."""
    squeezed = b.mapped(b.shape[:2], lambda values: values[..., 0])
    return _block_diagonal(squeezed, [n for n, is_on in enumerate(enabled) if is_on], len(enabled))


def _in_blocks(
    a: LazyTensor, b: LazyTensor, name: str, blocks: BlockDiagonal
) -> tuple[LazyTensor, LazyTensor]:
    count = blocks.nblocks
    if any(pattern in name for pattern in blocks.target_modules_bd_a or ()):
        return _block_diagonal(a, range(count), count), b
    if any(pattern in name for pattern in blocks.target_modules_bd_b or ()):
        return a, _block_diagonal(b, range(count), count)
    return a, b


def _block_diagonal(stacked: LazyTensor, places: range | list[int], num_places: int) -> LazyTensor:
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


def _unpooled(a: LazyTensor, group_size: int) -> LazyTensor:
    """QA-LoRA averages each group of inputs, and multiplies by the number of groups."""
    rank, groups = a.shape
    factor = np.float32(groups / group_size)
    return a.mapped(
        (rank, groups * group_size), lambda values: values.repeat(group_size, 1) * factor
    )


# What PEFT leaves unsaid about the embedding and the head: which rows, and what is shared.


def complete(
    drafts: dict[str, ModuleTensors], modules: dict[str, PeftModule], config: PeftConfig, base: Base
) -> dict[str, ModuleTensors]:
    drafts = {path: _with_row_ids(draft, path, config) for path, draft in drafts.items()}
    if not base.is_tied:
        return drafts
    # Either spelling will do for a side that the adapter does not mention.
    names = ModuleNames(base)
    spelling = {names.find(path): path for path in drafts}
    path_of_kind = {module.kind: spelling.get(path, path) for path, module in base.modules.items()}
    paths = [path_of_kind["embedding"], path_of_kind["head"]]
    embedding, head = (drafts.get(path, ModuleTensors()) for path in paths)

    # Most changes to one side of a tied pair leave the other alone. These three reach both.
    shared = (_shared_weight(modules[path], config) for path in paths if path in modules)
    if weight := next(filter(None, shared), None):
        embedding.weight, head.weight = embedding.weight or weight, head.weight or weight
    elif head.removal and head.a:
        raise unsupported(f"{head.removal} on a tied head", f"the tensor {quoted(head.a.key)}")
    if embedding.rows and not head.rows:
        if paths[1] in modules and _is_own_copy(modules[paths[1]], config):
            raise unsupported(
                "trainable tokens beside a saved head, on a base that ties the two",
                f"the tensor {quoted(embedding.rows.key)}",
                "PEFT cannot run that either. Train the tokens alone, which trains the head's rows "
                "too, or list both modules in modules_to_save.",
            )
        head.rows, head.row_ids = embedding.rows, embedding.row_ids
    return drafts | {p: d for p, d in zip(paths, (embedding, head), strict=True) if d.tensors}


def _with_row_ids(draft: ModuleTensors, path: str, config: PeftConfig) -> ModuleTensors:
    if not draft.rows:
        return draft
    ids = config.trainable_token_indices
    if isinstance(ids, dict):
        ids = next((own for name, own in ids.items() if path.endswith(name)), None)
    if not ids or (len(set(ids)),) != draft.rows.shape[:1] or len(set(ids)) != len(ids):
        raise AdapterRefusedError(
            f"trainable_token_indices does not give each row of {quoted(draft.rows.key)} a token "
            f"of its own. {SAME_CONFIG}"
        )
    if draft.a:
        feature = "trainable tokens and LoRA on one module"
        raise unsupported(feature, f"the tensor {quoted(draft.rows.key)}")
    return replace(draft, row_ids=ids)


def _shared_weight(found: PeftModule, config: PeftConfig) -> LazyTensor | None:
    """The saved state of the tensor that both sides use, as opposed to one side's trained copy."""
    unmarked = None if _is_own_copy(found, config) else found.parts.get("weight")
    return found.parts.get("frozen weight") or unmarked


def _is_own_copy(found: PeftModule, config: PeftConfig) -> bool:
    return "trained weight" in found.parts or found.name.endswith(config.modules_to_save or ())


# Reads what PEFT saves, and what other trainers save in its layout.


TORCHTUNE_KEYS = {"r", "lora_alpha", "target_modules", "peft_type", "base_model_name_or_path"}


def read(
    tensors: dict[str, LazyTensor], upload: UploadedFiles, weights: PurePosixPath, base: Base
) -> ParsedAdapter:
    config = read_config(upload, weights.parent)
    modules = sort_tensors(tensors, upload.warnings)
    modules = name_parameters(name_head(modules, base), config, base)
    scaling = scalings(config, [found.name for found in modules.values()], upload.warnings)
    sites = ModuleMap(base)
    drafts = {
        path: _draft(found, sites.find(path), scaling[found.name], config, base)
        for path, found in modules.items()
    }
    drafts = complete(drafts, modules, config, base)
    _note_unscaled_embedding(drafts, config, base, upload.warnings)
    _note_torchtune_faults(drafts, config, base, upload.warnings)
    activation_tokens = config.alora_invocation_tokens or ()
    return ParsedAdapter(
        "PEFT", drafts, config.base_model_name_or_path, activation_tokens, config.revision
    )


def _draft(
    found: PeftModule, site: MappedModule | None, scaling: Scaling, config: PeftConfig, base: Base
) -> ModuleTensors:
    """Folding refuses what fits no module of the base, so that passes through unchanged."""
    draft = replace(found.draft(), scale=scaling.scale)
    if site is None:
        return draft
    if draft.weight and site.module.is_transposed:
        draft.weight = draft.weight.transposed()
    if site.module.is_stack:
        draft = unpack_experts(draft, site, config, base.model_type)
    return as_plain_lora(draft, found, site.module, scaling.rank, config)


def _note_torchtune_faults(
    drafts: dict[str, ModuleTensors], config: PeftConfig, base: Base, warnings: list[str]
) -> None:
    """Its export reorders the rows of B for q and k, whatever the model, but never a magnitude."""
    if not config.model_fields_set <= TORCHTUNE_KEYS:
        return
    for path, draft in drafts.items():
        if path.endswith(("q_proj", "k_proj")) and (draft.magnitude or base.model_type == "qwen2"):
            warnings.append(
                f"This looks like torchtune's PEFT export, which may misorder the rows of "
                f"{quoted(path)} for DoRA and for Qwen2. It is served as PEFT would serve it. If "
                "it answers worse than in training, push torchtune's own adapter_model.pt."
            )
            return


def _note_unscaled_embedding(
    drafts: dict[str, ModuleTensors], config: PeftConfig, base: Base, warnings: list[str]
) -> None:
    """PEFT began to scale an embedding's update in 0.18, which also began to note its version."""
    is_changed = any(d.a or d.rows for path, d in drafts.items() if path.endswith("embed_tokens"))
    if is_changed and base.model_type.startswith("gemma3") and not config.peft_version:
        warnings.append(
            "Before 0.18, PEFT left Gemma 3's embedding scale off its changes to the embedding, "
            "and this adapter names no peft_version. It is served as PEFT serves it now."
        )
