"""Reads what PEFT saves, and what other trainers save in its layout.

Every tensor is accounted for: it is a part of a module, it is known to have no effect, or the
adapter is refused.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.fold.checks import require_gathered
from lorafleet_deployments.intake.fold.module_map import ModuleMap, TargetModule
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ParsedAdapter, ParsedModule
from lorafleet_deployments.intake.readers.peft_config import (
    BdLoraConfig,
    LoraScaling,
    PeftConfig,
    read_config,
    resolve_scaling,
)
from lorafleet_deployments.intake.refusals import (
    PUSH_TO_ITS_BASE,
    SAME_CONFIG,
    SAVE_WITH_PEFT,
    has_shape,
    unsupported,
)
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.models.module_names import (
    TORCH_WRAPPERS,
    ModuleNames,
    embedding_and_head,
)
from lorafleet_store.names import quoted
from lorafleet_store.records import Base, Module
from lorafleet_store.tensors.module_update import Floats

# All that torchtune's export for PEFT writes in the config.
TORCHTUNE_KEYS = {"r", "lora_alpha", "target_modules", "peft_type", "base_model_name_or_path"}


@dataclass
class PeftModule:
    """One module's tensors, as PEFT saved them."""

    name: str  # as PEFT knew the module, which is what its patterns were matched against
    # By the values of PART_OF_ENDING, or "weight" or "bias", perhaps after "trained " or "frozen ".
    parts: dict[str, LazyTensor] = field(default_factory=dict)

    def to_parsed(self) -> ParsedModule:
        """Returns the parts by their roles. A trained copy goes before the frozen original."""
        get = self.parts.get
        return ParsedModule(
            a=get("a"),
            b=get("b"),
            magnitude=get("magnitude"),
            b_bias=get("b_bias"),
            rows=get("rows"),
            weight=get("trained weight") or get("weight") or get("frozen weight"),
            bias=get("trained bias") or get("bias") or get("frozen bias"),
        )


def read(
    tensors: dict[str, LazyTensor], upload: UploadedFiles, weights: PurePosixPath, base: Base
) -> ParsedAdapter:
    """Parses the tensors of a PEFT adapter."""
    config = read_config(upload, weights.parent)
    saved_modules, parameters = _group_by_module(tensors, upload.warnings)
    saved_modules = _find_tinker_head(saved_modules, base)
    saved_modules = _resolve_target_parameters(saved_modules, config, base)
    scaling = resolve_scaling(
        config, [saved.name for saved in saved_modules.values()], upload.warnings
    )
    module_map = ModuleMap(base)
    modules = {
        path: _parse_module(saved, module_map.find(path), scaling[saved.name], config, base)
        for path, saved in saved_modules.items()
    }
    modules = {path: _with_row_ids(parsed, path, config) for path, parsed in modules.items()}
    if base.is_tied:
        modules = _propagate_tied_changes(modules, saved_modules, config, base)
    _warn_of_unscaled_embedding(modules, config, base, upload.warnings)
    _warn_of_torchtune_export(modules, config, base, upload.warnings)
    return ParsedAdapter(
        "PEFT",
        modules,
        config.base_model_name_or_path,
        config.alora_invocation_tokens or (),
        config.revision,
        parameters,
        left_out=tuple(t for key, t in tensors.items() if TOWER.search(key) and ".lora_B" in key),
    )


def _parse_module(
    saved: PeftModule,
    target: TargetModule | None,
    scaling: LoraScaling,
    config: PeftConfig,
    base: Base,
) -> ParsedModule:
    """Returns one module's tensors as plain LoRA, in the canonical layout.

    One that fits no module of the base that takes LoRA passes through, for folding to judge.
    """
    parsed = replace(
        saved.to_parsed(), scale=scaling.scale, trains_weight=_is_own_copy(saved, config)
    )
    if target is None or target.module.kind == "other":
        return parsed
    if parsed.weight and target.module.is_transposed:
        parsed.weight = parsed.weight.transposed()
    if target.module.is_stack:
        parsed = _unpack_experts(parsed, target, config, base.model_type)
    return _to_plain_lora(parsed, saved, target.module, scaling.rank, config)


def _warn_of_unscaled_embedding(
    modules: dict[str, ParsedModule], config: PeftConfig, base: Base, warnings: list[str]
) -> None:
    """Warns if an old PEFT may have trained Gemma 3's embedding without its scale.

    PEFT began to scale an embedding's update in 0.18, which also began to note its version.
    """
    embeddings = (parsed for path, parsed in modules.items() if path.endswith("embed_tokens"))
    is_changed = any(parsed.a or parsed.rows for parsed in embeddings)
    if is_changed and base.model_type.startswith("gemma3") and not config.peft_version:
        warnings.append(
            "Before 0.18, PEFT left Gemma 3's embedding scale off its changes to the embedding, "
            "and this adapter names no peft_version. It is served as PEFT serves it now."
        )


def _warn_of_torchtune_export(
    modules: dict[str, ParsedModule], config: PeftConfig, base: Base, warnings: list[str]
) -> None:
    """Warns if the adapter looks like torchtune's export for PEFT, with rows out of order.

    That export reorders the rows of B for q and k, whatever the model, but never a magnitude.
    """
    if not config.model_fields_set <= TORCHTUNE_KEYS:
        return
    for path, parsed in modules.items():
        if path.endswith(("q_proj", "k_proj")) and (parsed.magnitude or base.model_type == "qwen2"):
            warnings.append(
                f"This looks like torchtune's PEFT export, which may misorder the rows of "
                f"{quoted(path)} for DoRA and for Qwen2. It is served as PEFT would serve it. If "
                "it answers worse than in training, push torchtune's own adapter_model.pt."
            )
            return


# From the tensors' names to modules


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
PARAMETER = re.compile(r"\.(?P<part>weight|bias)$|(?<=[._]up_proj)$|(?<=\.down_proj)$")
# Those of recurrent layers, sinks, routers and experts, which have no place in the canonical form.
RARE_PARAMETER = re.compile(
    r"\.(A_log|D|dt_bias|sinks|layer_scalar|(per_expert_)?scale|e_score_correction_bias"
    r"|(gate_up|down)_proj_bias)$"
)
TRAINED = re.compile(rf"\.modules_to_save{NAME}(?=\.)")
FROZEN = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.)")

WITHOUT_EFFECT = re.compile(
    r"\.(lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)(\.|$)"
    r"|\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$"  # constants, in older releases
)
TOWER = re.compile(
    r"(^|\.)((vision|audio)_(tower|model|encoder|embedder)|visual|embed_(vision|audio)"
    r"|(multi_modal|mm)_projector|connector)\."
)
# Nemotron's experts have two projections, and Tinker saves empty factors for a third.
PLACEHOLDER = re.compile(r"\.mixer\.experts\.w3\.lora_[AB]\.weight$")
CLASSIFIER = re.compile(r"(^|\.)(score|classifier|v_head|qa_outputs)\.")


def _group_by_module(
    tensors: dict[str, LazyTensor], warnings: list[str]
) -> tuple[dict[str, PeftModule], dict[str, LazyTensor]]:
    """Groups the tensors by their module's path, without PEFT's prefix or torch's wrappers.

    Also returns the rare parameters, by their paths.
    """
    saved_modules: dict[str, PeftModule] = {}
    parameters: dict[str, LazyTensor] = {}
    key_of_adapter: dict[str, str] = {}
    for key in _decoder_keys(list(tensors), warnings):
        if PLACEHOLDER.search(key) and tensors[key].shape == (0,):
            continue
        name, part, adapter = _parse_key(key)
        if part.endswith("parameter"):
            if part == "trained parameter" or name not in parameters:
                parameters[name] = tensors[key]
            continue
        saved = saved_modules.setdefault(TORCH_WRAPPERS.sub("", name), PeftModule(name))
        if (other := saved.parts.setdefault(part, tensors[key]).key) != key:
            raise _several_adapters_error(other, key)
        if part == "a":
            saved.name = name
        if adapter:
            key_of_adapter[adapter] = key
    if len(key_of_adapter) > 1:
        raise _several_adapters_error(*list(key_of_adapter.values())[:2])
    return saved_modules, parameters


def _decoder_keys(keys: list[str], warnings: list[str]) -> list[str]:
    """Returns the keys that affect text generation, and warns of a tower's that are left out."""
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


def _parse_key(key: str) -> tuple[str, str, str | None]:
    """Returns a key's module, which of its parts it is, and the adapter's name if it has one."""
    # Trainers add these wrappers after PEFT has matched its patterns.
    rest = re.sub(r"\b_(fsdp|checkpoint)_wrapped_module\.", "", key)
    rest = re.sub(r"^(module\.|_orig_mod\.)*(base_model\.model\.)?", "", rest)
    if len(key) <= MAX_KEY_LENGTH:
        for pattern, part in PART_OF_ENDING.items():
            if ending := pattern.search(rest):
                return rest[: ending.start()], part, ending["name"]
        trained = TRAINED.search(rest)
        owner = "trained " if trained else "frozen " if FROZEN.search(rest) else ""
        rest = FROZEN.sub("", TRAINED.sub("", rest))
        if RARE_PARAMETER.search(rest) and ".lora_" not in rest:
            return rest, f"{owner}parameter", None
        if (ending := PARAMETER.search(rest)) and ".lora_" not in rest:
            part = owner + (ending["part"] or "weight")
            return rest[: ending.start()], part, trained["name"] if trained else None
    raise AdapterRefusedError(
        f"The tensor {quoted(key)} is not a LoRA factor or a module's weight, and ignoring it "
        f"could change the answers. {SAVE_WITH_PEFT}"
    )


def _several_adapters_error(key: str, other: str) -> AdapterRefusedError:
    return AdapterRefusedError(
        f"The tensors {quoted(key)} and {quoted(other)} show that the file holds several "
        f"adapters. {SAVE_WITH_PEFT}"
    )


def _find_tinker_head(saved_modules: dict[str, PeftModule], base: Base) -> dict[str, PeftModule]:
    """Moves the head's factors to the head, if they are filed under the embedding.

    tinker-cookbook's PEFT export does that on a tied base. Only the shape tells: a head's A takes a
    hidden state, and an embedding's takes a token.
    """
    if not base.is_tied:
        return saved_modules
    embedding, head = embedding_and_head(base)
    if head in saved_modules:
        return saved_modules
    names, (num_tokens, hidden_size) = ModuleNames(base), base.modules[embedding].shape

    def is_head(path: str, saved: PeftModule) -> bool:
        is_a_pair = names.find(path) == embedding and saved.parts.keys() == {"a", "b"}
        return is_a_pair and saved.parts["a"].shape[1:] == (hidden_size,) != (num_tokens,)

    misfiled = next((path for path, saved in saved_modules.items() if is_head(path, saved)), None)
    return {head if path == misfiled else path: saved for path, saved in saved_modules.items()}


# Experts: target_parameters gives a whole stack of them one pair of matrices


WRAPPED_EXPERTS = re.compile(r"(?P<experts>.+\.experts)(?P<nesting>(\.base_layer)*)")
# The models whose experts Unsloth ran with its own kernels before it began to note their layout.
ONCE_GROUPED_BY_UNSLOTH = {
    *("deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe", "gemma4", "glm4_moe", "glm4_moe_lite"),
    *("gpt_oss", "lfm2_moe", "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"),
}


def _resolve_target_parameters(
    saved_modules: dict[str, PeftModule], config: PeftConfig, base: Base
) -> dict[str, PeftModule]:
    """Files the factors of target_parameters under the parameters that they adapt.

    Keys do not name the parameter. Each one that is targeted wraps the module again, in order.
    """
    names, stacks = ModuleNames(base), defaultdict(list)
    for path, module in base.modules.items():
        if module.is_stack:
            parent, _, parameter = path.rpartition(".")
            stacks[names.normalize(parent)].append(parameter)

    named = {
        path: saved for path, saved in saved_modules.items() if not WRAPPED_EXPERTS.fullmatch(path)
    }
    for path, saved in saved_modules.items():
        if path in named:
            if _is_targeted(f"{saved.name}.weight", config):
                saved.name += ".weight"
        elif nested := WRAPPED_EXPERTS.fullmatch(path):
            experts, depth = nested["experts"], nested["nesting"].count(".")
            parameters = stacks[names.normalize(experts)]
            targeted = [name for name in parameters if _is_targeted(f"{experts}.{name}", config)]
            if (
                depth >= len(targeted)
                or experts + ".base_layer" * (len(targeted) - 1) not in saved_modules
            ):
                raise AdapterRefusedError(
                    f"The tensors of {quoted(path)} do not match the experts of {base.id} that "
                    f"target_parameters names, {targeted}. {PUSH_TO_ITS_BASE}"
                )
            name = f"{experts}.{targeted[-1 - depth]}"
            named.setdefault(name, PeftModule(name)).parts.update(saved.parts)
    return named


def _is_targeted(parameter: str, config: PeftConfig) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in config.target_parameters or ())


def _unpack_experts(
    parsed: ParsedModule, target: TargetModule, config: PeftConfig, model_type: str
) -> ParsedModule:
    """Turns [experts * rank, in] and [out, rank * experts] into a pair for each expert."""
    if not (parsed.a and parsed.b):
        return parsed
    count = target.module.shape[0]
    if len(parsed.a.shape) == len(parsed.b.shape) == 3:
        return _broadcast_shared_factor(parsed, count)
    flat_b = _flatten_unsloth_b(parsed.b, count)
    for tensor, packed_axis in [(parsed.a, 0), (flat_b, 1)]:
        require_gathered(tensor, is_matrix=True)
        if len(tensor.shape) != 2 or tensor.shape[packed_axis] % count:
            raise AdapterRefusedError(
                f"{has_shape(tensor)}, which does not divide among {count} "
                f"experts. {PUSH_TO_ITS_BASE}"
            )
    a_shape = (count, parsed.a.shape[0] // count, parsed.a.shape[1])
    a = parsed.a.map(a_shape, lambda values: values.reshape(a_shape))
    outputs, rank = flat_b.shape[0], flat_b.shape[1] // count
    parameter = target.paths[0].rpartition(".")[2]
    is_grouped = flat_b is not parsed.b or _is_grouped_by_expert(parameter, config, model_type)
    packed, axes = ((count, rank), (1, 0, 2)) if is_grouped else ((rank, count), (2, 0, 1))
    b = flat_b.map(
        (count, outputs, rank), lambda values: values.reshape(outputs, *packed).transpose(axes)
    )
    if _is_transposed_stack(a, target, config):
        a, b = b.transposed(), a.transposed()
    return replace(parsed, a=a, b=b)


def _broadcast_shared_factor(parsed: ParsedModule, count: int) -> ParsedModule:
    """Repeats a factor that serves all the experts. In Tinker's, both have an axis for them."""
    if parsed.a and parsed.b:
        if (parsed.a.shape[0], parsed.b.shape[0]) == (1, count):
            return replace(parsed, a=_repeat(parsed.a, count))
        if (parsed.a.shape[0], parsed.b.shape[0]) == (count, 1):
            return replace(parsed, b=_repeat(parsed.b, count))
    return parsed


def _repeat(shared: LazyTensor, count: int) -> LazyTensor:
    return shared.map((count, *shared.shape[1:]), lambda values: values.repeat(count, 0))


def _flatten_unsloth_b(b: LazyTensor, count: int) -> LazyTensor:
    """Flattens a grouped B.

    Unsloth saves one as [out, experts, rank], so that PEFT cannot misread it.
    """
    if len(b.shape) != 3 or b.shape[1] != count:
        return b
    shape = (b.shape[0], count * b.shape[2])
    return b.map(shape, lambda values: values.reshape(shape))


def _is_grouped_by_expert(parameter: str, config: PeftConfig, model_type: str) -> bool:
    """Returns whether an expert's columns of B lie side by side, which no shape shows."""
    mapping = config.auto_mapping or {}
    noted = [
        _get_nested(config.unsloth_fused_expert_lora, "parameters", parameter, "lora_B_layout"),
        config.lora_b_layout,
        _get_nested(mapping, "unsloth_fused_expert_lora", "parameters", parameter, "lora_B_layout"),
        mapping.get("lora_B_layout"),
    ]
    layout = next(filter(None, noted), None)
    if layout is None:
        is_known = model_type.removesuffix("_text") in ONCE_GROUPED_BY_UNSLOTH
        return is_known and config.is_from_unsloth
    if layout not in ("rank_major", "grouped_by_expert"):
        raise AdapterRefusedError(
            f"The experts' lora_B_layout is {quoted(layout)}, not 'rank_major' or "
            "'grouped_by_expert'. Load the adapter with a current Unsloth and save it again."
        )
    return bool(layout == "grouped_by_expert")


def _get_nested(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_transposed_stack(a: LazyTensor, target: TargetModule, config: PeftConfig) -> bool:
    """Returns whether the factors are of the experts' transpose.

    Before 0.19, PEFT took every stack for [experts, in, out], and so trained the transpose.
    """
    _, outputs, inputs = target.module.shape
    if target.module.is_transposed:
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


# Variants whose factors are plain LoRA's, stored in another shape


def _to_plain_lora(
    parsed: ParsedModule, saved: PeftModule, module: Module, rank: int, config: PeftConfig
) -> ParsedModule:
    """Rewrites a variant's factors as plain LoRA's, and checks them against the config."""
    a, b, diagonal = parsed.a, parsed.b, saved.parts.get("diagonal")
    if diagonal and not (a and b and config.kasa_config is not None):
        raise AdapterRefusedError(
            f"The tensor {quoted(diagonal.key)} is KaSA's, and lacks its factors or its "
            f"kasa_config. {SAME_CONFIG}"
        )
    if not (a and b):
        return parsed
    require_gathered(a, is_matrix=True)
    require_gathered(b, is_matrix=True)
    if config.use_dora and not parsed.magnitude:
        raise _missing_part_error(a, "DoRA", "lora_magnitude_vector")

    if config.enable_lora and b.shape[2:] == (1,):
        b, rank = _expand_merged_linear(b, config.enable_lora), rank * sum(config.enable_lora)
    if config.use_bdlora and module.kind != "embedding":
        a, b = _expand_bdlora(a, b, saved.name, config.use_bdlora)
    if config.use_qalora and a.shape[1:] == (module.shape[-1] / config.qalora_group_size,):
        a = _expand_qalora(a, config.qalora_group_size)  # only a GPTQ base makes PEFT pool
    if a.shape[-2] == b.shape[-1] != rank:
        raise AdapterRefusedError(
            f"{has_shape(a)}, but adapter_config.json gives it rank {rank}, so its "
            f"scale is in doubt. {SAME_CONFIG}"
        )
    if module.kind == "embedding":  # PEFT takes nothing out of one
        return replace(parsed, a=a, b=b)
    if config.kasa_config is not None:
        if not diagonal or diagonal.shape != b.shape[-1:]:
            raise _missing_part_error(a, "KaSA", "lora_diag of its rank")
        b = b.map(b.shape, lambda values: values * diagonal.read())
    if config.residual_init and rank > min(module.shape[-2:], default=0):
        raise AdapterRefusedError(
            f"{has_shape(a)}, and {config.residual_init} cannot have a rank above the "
            f"module's own. {SAME_CONFIG}"
        )
    return replace(parsed, a=a, b=b, residual_init=config.residual_init)


def _missing_part_error(a: LazyTensor, variant: str, part: str) -> AdapterRefusedError:
    return AdapterRefusedError(
        f"adapter_config.json asks for {variant}, and the tensor {quoted(a.key)} has no {part} "
        f"beside it. {SAME_CONFIG}"
    )


def _expand_merged_linear(b: LazyTensor, enabled: tuple[bool, ...]) -> LazyTensor:
    """Expands the B of PEFT 0.2, which had a pair for each enabled share of a fused layer."""
    squeezed = b.map(b.shape[:2], lambda values: values[..., 0])
    return _block_diagonal(squeezed, [n for n, is_on in enumerate(enabled) if is_on], len(enabled))


def _expand_bdlora(
    a: LazyTensor, b: LazyTensor, name: str, blocks: BdLoraConfig
) -> tuple[LazyTensor, LazyTensor]:
    """Expands the factor of which BD-LoRA saves only the diagonal blocks."""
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
            f"{has_shape(stacked)}, which is not {len(places)} blocks. {SAME_CONFIG}"
        )
    height, width = stacked.shape[0] // len(places), stacked.shape[1]
    shape = (num_places * height, len(places) * width)

    def spread(values: Floats) -> Floats:
        grid = np.zeros((num_places, height, len(places), width), np.float32)
        grid[places, :, range(len(places))] = values.reshape(-1, height, width)
        return grid.reshape(shape)

    return stacked.map(shape, spread)


def _expand_qalora(a: LazyTensor, group_size: int) -> LazyTensor:
    """Expands QA-LoRA's A, which takes each group's mean input times the number of groups."""
    rank, groups = a.shape
    factor = np.float32(groups / group_size)
    return a.map((rank, groups * group_size), lambda values: values.repeat(group_size, 1) * factor)


# What PEFT leaves unsaid about the embedding and the head: which rows, and what is shared


def _with_row_ids(parsed: ParsedModule, path: str, config: PeftConfig) -> ParsedModule:
    """Adds the ids of a module's trainable tokens, which only the config has."""
    if not parsed.rows:
        return parsed
    ids = config.trainable_token_indices
    if isinstance(ids, dict):
        ids = next((own for name, own in ids.items() if path.endswith(name)), None)
    if not ids or (len(set(ids)),) != parsed.rows.shape[:1] or len(set(ids)) != len(ids):
        raise AdapterRefusedError(
            f"trainable_token_indices does not give each row of {quoted(parsed.rows.key)} a token "
            f"of its own. {SAME_CONFIG}"
        )
    if parsed.a:
        feature = "trainable tokens and LoRA on one module"
        raise unsupported(feature, f"the tensor {quoted(parsed.rows.key)}")
    return replace(parsed, row_ids=ids)


def _propagate_tied_changes(
    modules: dict[str, ParsedModule],
    saved_modules: dict[str, PeftModule],
    config: PeftConfig,
    base: Base,
) -> dict[str, ParsedModule]:
    """Gives the embedding and the head of a tied base the changes that reach both.

    Most changes to one leave the other alone. Three reach both: the shared weight, trainable
    tokens, and a residual initialisation of the head, which is refused.
    """
    # The trainer's paths of the two, or the base's for one that the adapter does not mention.
    names = ModuleNames(base)
    trainer_paths = {names.find(path): path for path in modules}
    paths = [trainer_paths.get(path, path) for path in embedding_and_head(base)]
    embedding, head = (modules.get(path, ParsedModule()) for path in paths)
    saved_embedding, saved_head = map(saved_modules.get, paths)

    shared = (_shared_weight(saved, config) for saved in (saved_embedding, saved_head) if saved)
    if weight := next(filter(None, shared), None):
        embedding.weight, head.weight = embedding.weight or weight, head.weight or weight
    elif head.residual_init and head.a:
        raise unsupported(
            f"{head.residual_init} on a tied head", f"the tensor {quoted(head.a.key)}"
        )
    if embedding.rows and not head.rows:
        if saved_head and _is_own_copy(saved_head, config):
            raise unsupported(
                "trainable tokens beside a saved head, on a base that ties the two",
                f"the tensor {quoted(embedding.rows.key)}",
                "PEFT cannot run that either. Train the tokens alone, which trains the head's rows "
                "too, or list both modules in modules_to_save.",
            )
        head.rows, head.row_ids = embedding.rows, embedding.row_ids
    pairs = zip(paths, (embedding, head), strict=True)
    return modules | {path: parsed for path, parsed in pairs if parsed.tensors}


def _shared_weight(saved: PeftModule, config: PeftConfig) -> LazyTensor | None:
    """Returns the saved tensor that both sides use, as opposed to one side's trained copy."""
    unmarked = None if _is_own_copy(saved, config) else saved.parts.get("weight")
    return saved.parts.get("frozen weight") or unmarked


def _is_own_copy(saved: PeftModule, config: PeftConfig) -> bool:
    """Returns whether modules_to_save gave the module a copy of its weight."""
    return "trained weight" in saved.parts or saved.name.endswith(config.modules_to_save or ())
