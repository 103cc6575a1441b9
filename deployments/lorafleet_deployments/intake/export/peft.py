"""Writes a folder that PEFT loads, in float32."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lorafleet.adapter_files import DEFAULTS_FILE
from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.intake.fold.module import dora_norms
from lorafleet_deployments.intake.parsed_adapter import LazyTensor
from lorafleet_deployments.models.module_names import embedding_and_head
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_deployments.text import generation_config
from lorafleet_store.records import (
    VOCABULARY_KINDS,
    Base,
    Defaults,
    Feature,
    SamplingDefaults,
    TextFormat,
)
from lorafleet_store.tensors.canonical import CanonicalAdapter
from lorafleet_store.tensors.module_update import Floats, ModuleUpdate, num_kept_tokens
from lorafleet_store.tensors.safetensors_io import write_safetensors

LORA_BIAS = "biases on layers that have none in the base"
# The pairs that one PEFT adapter cannot have together.
INCOMPATIBLE_FEATURES = (
    (Feature.GAIN, LORA_BIAS),
    (Feature.GAIN, Feature.EXPERTS),
    (Feature.GAIN, Feature.ACTIVATION),
    (LORA_BIAS, Feature.EMBEDDING),
    (LORA_BIAS, Feature.EXPERTS),
    (Feature.ACTIVATION, Feature.EMBEDDING),
    (Feature.ACTIVATION, Feature.EXPERTS),
)


@dataclass(frozen=True)
class PeftLayout:
    """The features of PEFT that express an adapter.

    DoRA and LoRA biases are all or nothing in PEFT, so other modules get neutral ones.
    """

    ranks: dict[str, int]  # of the modules that have factors
    dora: bool
    lora_bias: bool
    token_rows: dict[str, list[int]]  # the ids of trainable tokens, by module
    weights: frozenset[str]  # the modules whose whole weight is written
    frozen: frozenset[str]  # those of them that were only resized
    num_tokens: int  # of the embedding and the head


def write(adapter: CanonicalAdapter, base: Base, weights: BaseWeights, folder: Path) -> None:
    """Writes the weights and the config to `folder`, or raises InvalidRequestError."""
    layout = _choose_layout(adapter, base)
    settings = _adapter_config(layout, adapter, base)
    tensors = (
        (f"base_model.model.{key}", tensor)
        for path in sorted(adapter.keys() | layout.weights)
        for key, tensor in _module_tensors(
            path, adapter.get(path, ModuleUpdate()), layout, base, weights
        )
    )
    write_safetensors(tensors, {"format": "pt"}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))


def write_text_files(text: TextFormat, base: TextFormat, tokenizer: Path, folder: Path) -> None:
    """Writes an adapter's own tokenizer, template, stop tokens and defaults, for transformers."""
    shutil.copyfile(tokenizer, folder / "tokenizer.json")
    # The adapter's record has only the special tokens that its template names.
    known = {token["content"] for token in json.loads(tokenizer.read_bytes())["added_tokens"]}
    usual = {name: token for name, token in base.special_tokens.items() if token in known}
    # This class takes tokenizer.json as it is, where a model's own would rebuild parts of it.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **usual, **text.special_tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    own = Defaults(
        sampling=text.sampling or SamplingDefaults(),
        template_variables=text.template_variables,
        system_prompt=text.system_prompt,
    )
    # Whoever loads this file takes it in place of the base's.
    sampling = generation_config.from_sampling_defaults(
        own.sampling.over(base.sampling or SamplingDefaults())
    )
    generation = {"eos_token_id": text.stop_token_ids, **sampling}
    (folder / generation_config.FILE_NAME).write_text(json.dumps(generation, indent=2))
    if own != Defaults():
        (folder / DEFAULTS_FILE).write_bytes(
            own.model_dump_json(indent=2, exclude_defaults=True).encode()
        )
    if text.chat_template is not None:
        (folder / "chat_template.jinja").write_bytes(text.chat_template.encode())


# The layout, and the config that describes it


def _choose_layout(adapter: CanonicalAdapter, base: Base) -> PeftLayout:
    """Decides how PEFT will express the adapter, or raises InvalidRequestError."""

    def modules_with(part: str) -> set[str]:
        return {path for path, parts in adapter.shapes.items() if part in parts}

    vocab_paths = [path for path, module in base.modules.items() if module.kind in VOCABULARY_KINDS]
    num_tokens, new_biases = adapter.vocab_size(base), set()
    for path in modules_with("bias_delta"):
        delta = adapter.read(path, "bias_delta")
        if path in vocab_paths:  # the tokens that a trainer cut off are cut off again
            delta = delta[: num_kept_tokens(delta)]
            num_tokens = len(delta)
        if delta.any() and not base.modules[path].has_bias:
            new_biases.add(path)

    used = {*adapter.features(base), *([LORA_BIAS] if new_biases else [])}
    for first, second in INCOMPATIBLE_FEATURES:
        if first in used and second in used:
            raise _cannot_express(f"both {first} and {second}")
    if alone := (new_biases | modules_with("gain")) - modules_with("a"):
        raise _cannot_express(f"a new bias or a gain without LoRA factors, on {min(alone)}")
    if stacks := [path for path in modules_with("replacement") if base.modules[path].is_stack]:
        raise _cannot_express(f"replaced experts, in {min(stacks)}")

    # Changed rows need not take whole matrices with them, unless more happens to either module.
    vocab_parts = {part for path in vocab_paths for part in adapter.shapes.get(path, ())}
    are_frozen = Feature.UNUSED_TOKENS in used  # or they would count as trained in the next push
    only_rows = vocab_parts <= {"row_ids", "rows"} and not are_frozen
    as_tokens = modules_with("rows") if only_rows and not _unties(adapter, base) else ()
    weights = (modules_with("replacement") | modules_with("rows")).difference(as_tokens)
    if num_tokens < base.vocab_size:
        weights.update(vocab_paths)
    # A weight under LoRA factors is loaded in place, so it reaches the module that is tied to it.
    replaced = weights.intersection(vocab_paths)
    if replaced and replaced <= modules_with("a") and _unties(adapter, base):
        what = "LoRA on a replaced embedding or head that the base ties to the other"
        raise _cannot_express(what)
    return PeftLayout(
        ranks={path: adapter.shapes[path]["a"][-2] for path in sorted(modules_with("a"))},
        dora=Feature.GAIN in used,
        lora_bias=bool(new_biases),
        token_rows={
            path: adapter.read(path, "row_ids").tolist()
            for path in sorted(as_tokens)
            if not (base.is_tied and base.modules[path].kind == "head")  # it follows the embedding
        },
        weights=frozenset(weights),
        frozen=frozenset(vocab_paths if are_frozen else ()),
        num_tokens=num_tokens,
    )


def _unties(adapter: CanonicalAdapter, base: Base) -> bool:
    """Returns whether the adapter gives a tied embedding and head different weights."""
    if not base.is_tied:
        return False
    pair = embedding_and_head(base)
    for part in ("row_ids", "rows", "replacement"):
        tensors = [
            adapter.read(path, part) for path in pair if part in adapter.shapes.get(path, ())
        ]
        if len(tensors) == 1 or (tensors and not np.array_equal(*tensors)):
            return True
    return False


def _adapter_config(layout: PeftLayout, adapter: CanonicalAdapter, base: Base) -> dict[str, Any]:
    """Returns adapter_config.json. Alpha equals the rank, because the scale is already in B."""
    if not layout.ranks:
        raise _cannot_express("no LoRA factors")
    [(rank, _)] = Counter(layout.ranks.values()).most_common(1)
    parameters = {
        path: path if base.modules[path].is_stack else f"{path}.weight"  # a router's
        for path in layout.ranks
        if base.modules[path].kind == "experts"
    }
    pattern = {parameters.get(path, path): own for path, own in layout.ranks.items() if own != rank}
    biased = any("bias_delta" in adapter.shapes[p] and base.modules[p].has_bias for p in adapter)
    # Left out where unused, so that older releases and other programs load the folder too.
    optional = {
        "rank_pattern": pattern,
        "alpha_pattern": pattern,
        "target_parameters": list(parameters.values()),
        "modules_to_save": sorted(layout.weights - layout.frozen - layout.ranks.keys()),
        "trainable_token_indices": layout.token_rows,
        "use_dora": layout.dora,
        "lora_bias": layout.lora_bias,
        "alora_invocation_tokens": adapter.header.activation_tokens,
        "revision": base.commit,
    }
    return {
        "peft_type": "LORA",
        "peft_version": "0.22.0",  # which decides how the experts' factors are laid out
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.id,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": [path for path in layout.ranks if path not in parameters],
        "bias": "all" if biased else "none",
    } | {key: value for key, value in optional.items() if value}


def _cannot_express(what: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"This adapter has {what}, which one PEFT adapter cannot express. Use the files that it "
        "was pushed from or, if it is a merge, pull its parts."
    )


# The tensors


def _module_tensors(
    path: str, update: ModuleUpdate, layout: PeftLayout, base: Base, weights: BaseWeights
) -> Iterator[tuple[str, Floats]]:
    """Yields one module's tensors under PEFT's keys."""
    module = base.modules[path]
    if module.kind in VOCABULARY_KINDS:
        update = update.up_to_token(layout.num_tokens, is_embedding=module.kind == "embedding")
    a, b = update.a, update.b
    kept = slice(layout.num_tokens if module.kind in VOCABULARY_KINDS else None)
    own = path if a is None else f"{path}.base_layer"
    if path in layout.token_rows and update.rows is not None:
        yield f"{path}.token_adapter.trainable_tokens_delta", update.rows
    if path in layout.weights:
        weight = _updated_weight(path, update, weights)[kept]
        yield f"{own}.weight", weight.T if module.is_transposed else weight
    if module.has_bias and (update.bias_delta is not None or path in layout.weights):
        yield f"{own}.bias", _updated_bias(path, update, weights)[kept]
    if a is None or b is None:
        return

    if module.is_stack:
        wrapper = _experts_wrapper(path, layout, base)
        yield f"{wrapper}.lora_A.weight", a.reshape(-1, a.shape[-1])
        yield f"{wrapper}.lora_B.weight", b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        return
    is_embedding = module.kind == "embedding"
    if layout.dora:
        gain = np.ones(len(b), np.float32) if update.gain is None else update.gain
        b = np.divide(b, gain[:, None], out=np.zeros_like(b), where=gain[:, None] != 0)
        weight = weight if path in layout.weights else _updated_weight(path, update, weights)
        norms = dora_norms(LazyTensor(path, weight.shape, lambda: weight), a, b, module)
        yield f"{path}.lora_magnitude_vector", gain * norms
    yield (f"{path}.lora_embedding_A" if is_embedding else f"{path}.lora_A.weight"), a
    yield (f"{path}.lora_embedding_B" if is_embedding else f"{path}.lora_B.weight"), b
    if layout.lora_bias:
        delta = None if module.has_bias else update.bias_delta
        yield f"{path}.lora_B.bias", np.zeros(len(b), np.float32) if delta is None else delta


def _updated_weight(path: str, update: ModuleUpdate, weights: BaseWeights) -> Floats:
    """Returns a module's weight with its replacement and rows applied, but not its factors."""
    weight = weights.weight(path) if update.replacement is None else update.replacement
    if update.row_ids is not None:
        weight = np.pad(weight, [(0, max(0, update.row_ids[-1] + 1 - len(weight))), (0, 0)])
        weight[update.row_ids] = update.rows
    return weight


def _updated_bias(path: str, update: ModuleUpdate, weights: BaseWeights) -> Floats:
    """Returns a module's bias with its delta added."""
    bias = weights.bias(path)
    if update.bias_delta is None:
        return bias
    size = len(update.bias_delta)  # with added tokens, or without those cut off
    return np.pad(bias, (0, max(0, size - len(bias))))[:size] + update.bias_delta


def _experts_wrapper(path: str, layout: PeftLayout, base: Base) -> str:
    """Returns the path of the wrapper that holds a stack's factors.

    PEFT wraps the experts once for each parameter, in their order, so the last is outermost.
    """
    experts = path.rpartition(".")[0]
    wrapped = [
        each for each in base.modules if each.startswith(f"{experts}.") and each in layout.ranks
    ]
    return experts + ".base_layer" * wrapped[::-1].index(path)
