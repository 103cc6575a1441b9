"""Reads torchtune's own adapter files, as opposed to its copies for PEFT."""

import re
from collections import defaultdict
from pathlib import PurePosixPath

from pydantic import PositiveInt

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ParsedAdapter, ParsedModule
from lorafleet_deployments.intake.readers.config import Scale, read_adapter_config, require_rank
from lorafleet_deployments.intake.readers.layout import deinterleave
from lorafleet_deployments.intake.refusals import SAVE_WITH_PEFT, unsupported
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.models.families import get_family
from lorafleet_deployments.models.module_names import TORCH_WRAPPERS
from lorafleet_deployments.models.rotary_layout import interleaved_heads
from lorafleet_store.names import quoted
from lorafleet_store.records import Base, Record

GIVE_THE_SCALE = (
    'Put an adapter_config.json such as {"r": 8, "lora_alpha": 16} beside the weights, with the '
    "recipe's lora_rank and lora_alpha."
)
# torchtune's names within a layer, and transformers'.
PROJECTIONS = {
    "attn.q_proj": "self_attn.q_proj",
    "attn.k_proj": "self_attn.k_proj",
    "attn.v_proj": "self_attn.v_proj",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
}
ANY_PROJECTION = "|".join(map(re.escape, PROJECTIONS))
KEY = re.compile(
    rf"(?:output|layers\.(?P<layer>[0-9]+)\.(?P<projection>{ANY_PROJECTION}))"
    r"\.(?P<part>lora_a\.weight|lora_b\.weight|magnitude)"
)


class TorchtuneConfig(Record):
    """The adapter_config.json that torchtune saves."""

    r: PositiveInt
    lora_alpha: Scale
    base_model_name_or_path: str | None = None


def read(
    tensors: dict[str, LazyTensor], upload: UploadedFiles, weights: PurePosixPath, base: Base
) -> ParsedAdapter:
    """Parses the tensors of torchtune's adapter_model.pt."""
    rotary = get_family(base.model_type).torchtune
    if rotary is None:
        raise AdapterRefusedError(
            f"torchtune's own format is not read for {base.id}, because its row order is not "
            f"known for that architecture, {base.model_type}. {SAVE_WITH_PEFT}"
        )
    config = read_adapter_config(TorchtuneConfig, upload, weights, GIVE_THE_SCALE)

    modules: defaultdict[str, ParsedModule] = defaultdict(
        lambda: ParsedModule(scale=config.lora_alpha / config.r)
    )
    seen = set()
    for key, tensor in tensors.items():
        match = KEY.fullmatch(TORCH_WRAPPERS.sub("", key))
        if match is None or match[0] in seen:
            raise AdapterRefusedError(
                f"The tensor {quoted(key)} is a duplicate, or no LoRA or DoRA tensor of a "
                "torchtune text decoder. Push the adapter_model.pt that the recipe saved."
            )
        seen.add(match[0])
        path = _module_path(match)
        heads = interleaved_heads(path, base, rotary)
        in_order = deinterleave(tensor, heads) if heads else tensor
        if match["part"] == "lora_a.weight":
            require_rank(tensor, config.r)
            modules[path].a = tensor
        elif match["part"] == "lora_b.weight":
            modules[path].b = in_order
        elif path in base.modules and base.modules[path].has_bias:
            raise unsupported("torchtune's DoRA on a layer whose bias it rescales", quoted(key))
        else:
            modules[path].magnitude = in_order

    if base.model_type == "gemma2":
        upload.warnings.append(
            "torchtune 0.6's Gemma 2 is not the published model: it swaps the norms around the "
            "MLP, and caps the hidden state instead of the logits. The adapter is applied to the "
            "published one, so it may answer differently than in torchtune."
        )
    return ParsedAdapter("torchtune", dict(modules), config.base_model_name_or_path)


def _module_path(key: re.Match[str]) -> str:
    """Returns transformers' path of the module that a key belongs to."""
    if key["layer"] is None:
        return "lm_head"
    return f"model.layers.{key['layer']}.{PROJECTIONS[key['projection']]}"
