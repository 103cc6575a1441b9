"""Fine-tunes that live in PEFT's memory, and their canonical updates, with no reader between."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import layer as lora
from transformers.pytorch_utils import Conv1D

from lorafleet_store.tensors.module_update import ModuleUpdate
from tests.deployments.engines.harness import (
    HEADER,
    TOLERANCE,
    load,
    teacher_forced,
    write_canonical,
)
from tests.models import PROJECTIONS, VOCAB_SIZE, load_base, make_family_base

WINDOW = 13
_GEMMA = {
    "head_dim": 32,
    "pad_token_id": None,
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 20,
}
_GEMMA3 = _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}
FEATURES = {
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
}


def make_featured_base(folder, family, **overrides):
    """With Gemma's windows and caps small enough to matter in a tiny model."""
    return make_family_base(folder, family, **FEATURES.get(family, {}) | overrides)


@dataclass
class Tune:
    model: torch.nn.Module
    parts: dict  # by module, and then by part
    activation_tokens: tuple = ()

    def updates(self, without=None):
        """`without` is a module and some of its parts, to leave out."""
        module, dropped = without or (None, ())
        return {
            path: ModuleUpdate(
                **{
                    part: values.detach().numpy()
                    for part, values in parts.items()
                    if not (path == module and part in dropped)
                }
            )
            for path, parts in self.parts.items()
        }

    async def load(self, engine, digest, folder, without=None):
        header = HEADER.model_copy(update={"activation_tokens": self.activation_tokens})
        await load(engine, digest, write_canonical(self.updates(without), folder, header))


@torch.no_grad()
def tune(base, seed=0, retrained=(), rows=None, num_added=0, **lora_settings):
    """Change the parameters in `retrained` and some modules' `rows`, and then add random LoRA."""
    model, parts = load_base(base), defaultdict(dict)
    torch.manual_seed(seed)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())
    model.config.tie_word_embeddings = False

    for name in retrained:
        path, _, kind = name.rpartition(".")
        module, parameter = model.get_submodule(path), model.get_parameter(name)
        change = 0.1 * torch.randn_like(parameter)
        parameter += change
        if kind == "bias":
            parts[path]["bias_delta"] = change
        else:
            parts[path if kind == "weight" else name]["replacement"] = _weight(module, kind).clone()

    paths = {module: path for path, module in model.named_modules()}
    for module in (embedding, head):
        ids = [*(rows or {}).get(paths[module], ()), *range(VOCAB_SIZE, VOCAB_SIZE + num_added)]
        if ids:
            module.weight.data = torch.nn.functional.pad(module.weight, (0, 0, 0, num_added))
            module.weight[ids] = 0.15 * torch.randn(len(ids), module.weight.shape[1])
            parts[paths[module]] |= {"row_ids": torch.tensor(ids), "rows": module.weight[ids]}
    if getattr(head, "bias", None) is not None:
        head.bias.data = torch.nn.functional.pad(head.bias, (0, num_added))
        if "lm_head.bias" in retrained:
            change = parts["lm_head"]["bias_delta"]
            parts["lm_head"]["bias_delta"] = torch.nn.functional.pad(change, (0, num_added))
    embedding.num_embeddings = head.out_features = len(head.weight)

    settings = {"r": 5, "lora_alpha": 10, "target_modules": PROJECTIONS} | lora_settings
    wrapped = get_peft_model(model, LoraConfig(**settings)).eval()
    for name, parameter in wrapped.named_parameters():
        if "lora_B" in name or "lora_embedding" in name or "lora_magnitude" in name:
            parameter += 0.15 * torch.randn_like(parameter)
    for path, layer in model.named_modules():
        if isinstance(layer, lora.LoraLayer):
            _read_layer(path.replace(".base_layer", ""), layer, parts)
    return Tune(wrapped, dict(parts), tuple(settings.get("alora_invocation_tokens", ())))


def _weight(module, name="weight"):
    return module.weight.T if isinstance(module, Conv1D) else getattr(module, name)


def _read_layer(path, layer, parts):
    scale = layer.scaling["default"]
    if isinstance(layer, lora.ParamWrapper) and layer.num_experts > 1:
        b, a, _ = layer.get_delta_factors("default")
        if layer.get_base_layer().is_transposed:
            a, b = b.mT, a.mT
        parts[f"{path}.{layer.parameter_name}"] |= {"a": a, "b": scale * b}
        return
    found, weight = parts[path], _weight(layer.get_base_layer())
    if isinstance(layer, lora.Embedding):
        a, b = layer.lora_embedding_A["default"], scale * layer.lora_embedding_B["default"]
        weight = weight.T
    else:
        a, b = layer.lora_A["default"].weight, scale * layer.lora_B["default"].weight
        if (bias := layer.lora_B["default"].bias) is not None:
            found["bias_delta"] = found.get("bias_delta", 0) + scale * bias
    if layer.use_dora["default"]:
        found["gain"] = layer.lora_magnitude_vector["default"].weight / (weight + b @ a).norm(dim=1)
        b = found["gain"][:, None] * b
    found |= {"a": a, "b": b}


def largest_error(tokens, model, request):
    """Over the whole vocabulary, which the request must have asked for."""
    expected = teacher_forced(model, tokens, request)
    found = torch.tensor([[logprob for _, logprob in sorted(token.top)] for token in tokens])
    assert found.shape == expected.shape
    return float((found - expected).abs().max())


def assert_exact(tokens, model, request):
    assert len(tokens) == request.max_tokens
    assert largest_error(tokens, model, request) < TOLERANCE
