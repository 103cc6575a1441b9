"""Writes a folder that PEFT loads, in float32."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lorafleet_store.base_weights import BaseWeights
from lorafleet_store.formats.canonical import Adapter
from lorafleet_store.formats.draft import Stored
from lorafleet_store.formats.export.peft_plan import Plan, config, make_plan
from lorafleet_store.formats.folding.arithmetic import dora_norms
from lorafleet_store.formats.safetensors_io import write_safetensors
from lorafleet_store.formats.update import Floats, Update
from lorafleet_store.records import BY_TOKEN, Base, Module


def write(adapter: Adapter, base: Base, weights: BaseWeights, folder: Path) -> None:
    plan = make_plan(adapter, base)
    settings = config(plan, adapter, base)
    tensors = (
        (f"base_model.model.{key}", tensor)
        for path in sorted(adapter.keys() | plan.weights)
        for key, tensor in _tensors(path, adapter.get(path, Update()), plan, base, weights)
    )
    write_safetensors(tensors, {"format": "pt"}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))


def _tensors(
    path: str, update: Update, plan: Plan, base: Base, weights: BaseWeights
) -> Iterator[tuple[str, Floats]]:
    module = base.modules[path]
    if module.kind in BY_TOKEN:
        update = _cut(update, module, plan.num_tokens)
    a, b = update.a, update.b
    kept = slice(plan.num_tokens if module.kind in BY_TOKEN else None)
    own = path if a is None else f"{path}.base_layer"
    if path in plan.token_rows and update.rows is not None:
        yield f"{path}.token_adapter.trainable_tokens_delta", update.rows
    if path in plan.weights:
        weight = _weight(path, update, weights)[kept]
        yield f"{own}.weight", weight.T if module.is_transposed else weight
    if module.has_bias and (update.bias_delta is not None or path in plan.weights):
        yield f"{own}.bias", _bias(path, update, weights)[kept]
    if a is None or b is None:
        return

    if module.is_stack:
        wrapper = _experts_wrapper(path, plan, base)
        yield f"{wrapper}.lora_A.weight", a.reshape(-1, a.shape[-1])
        yield f"{wrapper}.lora_B.weight", b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        return
    is_embedding = module.kind == "embedding"
    if plan.dora:
        gain = np.ones(len(b), np.float32) if update.gain is None else update.gain
        b = np.divide(b, gain[:, None], out=np.zeros_like(b), where=gain[:, None] != 0)
        weight = weight if path in plan.weights else _weight(path, update, weights)
        norms = dora_norms(Stored(path, weight.shape, lambda: weight), a, b, module)
        yield f"{path}.lora_magnitude_vector", gain * norms
    yield (f"{path}.lora_embedding_A" if is_embedding else f"{path}.lora_A.weight"), a
    yield (f"{path}.lora_embedding_B" if is_embedding else f"{path}.lora_B.weight"), b
    if plan.lora_bias:
        delta = None if module.has_bias else update.bias_delta
        yield f"{path}.lora_B.bias", np.zeros(len(b), np.float32) if delta is None else delta


def _cut(update: Update, module: Module, num_tokens: int) -> Update:
    if module.kind == "embedding":
        return update if update.a is None else replace(update, a=update.a[:, :num_tokens])
    by_token = {part: getattr(update, part) for part in ("b", "gain", "bias_delta")}
    return replace(update, **{k: v[:num_tokens] for k, v in by_token.items() if v is not None})


def _weight(path: str, update: Update, weights: BaseWeights) -> Floats:
    weight = weights.weight(path) if update.replacement is None else update.replacement
    if update.row_ids is not None:
        weight = np.pad(weight, [(0, max(0, update.row_ids[-1] + 1 - len(weight))), (0, 0)])
        weight[update.row_ids] = update.rows
    return weight


def _bias(path: str, update: Update, weights: BaseWeights) -> Floats:
    bias = weights.bias(path)
    if update.bias_delta is None:
        return bias
    size = len(update.bias_delta)  # with added tokens, or without those cut off
    return np.pad(bias, (0, max(0, size - len(bias))))[:size] + update.bias_delta


def _experts_wrapper(path: str, plan: Plan, base: Base) -> str:
    """PEFT wraps the experts once for each parameter, in their order, so the last is outermost."""
    experts = path.rpartition(".")[0]
    wrapped = [
        each for each in base.modules if each.startswith(f"{experts}.") and each in plan.ranks
    ]
    return experts + ".base_layer" * wrapped[::-1].index(path)
