"""Reads MLX-LM's adapters, of current and of old releases."""

from collections import defaultdict
from pathlib import PurePosixPath
from typing import Literal

from pydantic import AliasChoices, Field, FiniteFloat, PositiveInt

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ParsedAdapter, ParsedModule
from lorafleet_deployments.intake.readers.config import Scale, read_adapter_config, require_rank
from lorafleet_deployments.intake.refusals import SAME_CONFIG, unsupported
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.models.families import get_family
from lorafleet_deployments.models.module_names import ModuleNames, embedding_and_head
from lorafleet_store.names import quoted
from lorafleet_store.records import Base, Record

GIVE_THE_SCALE = (
    "Put the adapter_config.json of the training run beside the weights, or write one such as "
    '{"lora_parameters": {"scale": 20.0}} with the factor that MLX multiplied the update by.'
)
FUSE = "fuse the adapter with mlx_lm.fuse and have that model served as a base"


class MlxLoraParameters(Record):
    """The lora_parameters of MLX-LM's config."""

    scale: Scale
    rank: PositiveInt | None = None
    alpha: FiniteFloat | None = None


class MlxConfig(Record):
    """MLX-LM's adapter_config.json."""

    lora_parameters: MlxLoraParameters
    fine_tune_type: Literal["lora", "dora", "full"] | None = None
    use_dora: bool | None = None  # before there was fine_tune_type
    model: str | None = Field(
        None, validation_alias=AliasChoices("model", "base_model_name_or_path")
    )
    # By module. Unsloth writes these where the modules differ.
    ranks: dict[str, PositiveInt] = Field({}, alias="unsloth_mlx_lora_module_ranks")
    scales: dict[str, Scale] = Field({}, alias="unsloth_mlx_lora_module_scales")


def read(
    tensors: dict[str, LazyTensor], upload: UploadedFiles, weights: PurePosixPath, base: Base
) -> ParsedAdapter:
    """Parses the tensors of an MLX-LM adapter."""
    if not get_family(base.model_type).mlx:
        raise AdapterRefusedError(
            f"MLX adapters are not read for {base.id}, because MLX's layers are not known to equal "
            f"those of its architecture, {base.model_type}. Train with PEFT, or {FUSE}."
        )
    config = read_adapter_config(MlxConfig, upload, weights, GIVE_THE_SCALE)
    _require_known_scale(config)

    modules: defaultdict[str, ParsedModule] = defaultdict(ParsedModule)
    for key, tensor in tensors.items():
        module, _, part = key.rpartition(".")
        parsed = modules[module.replace(".switch_mlp.", ".experts.")]
        parsed.scale = config.scales.get(module, config.lora_parameters.scale)
        are_experts = ".switch_mlp." in module  # theirs alone are not transposed
        if part == "m":
            parsed.magnitude = tensor
        elif part == "lora_a" and len(tensor.shape) == 2 + are_experts:
            parsed.a = tensor if are_experts else tensor.transposed()
            require_rank(parsed.a, config.ranks.get(module, config.lora_parameters.rank))
        elif part == "lora_b" and len(tensor.shape) == 2 + are_experts:
            parsed.b = tensor if are_experts else tensor.transposed()
        else:
            raise AdapterRefusedError(
                f"The tensor {quoted(key)}, of shape {quoted(list(tensor.shape))}, is not one of "
                f"MLX's LoRA or DoRA tensors that are read. Train without it, or {FUSE}."
            )

    is_dora = config.fine_tune_type == "dora" or config.use_dora
    if is_dora and not all(parsed.magnitude for parsed in modules.values()):
        raise AdapterRefusedError(
            "adapter_config.json says DoRA, but magnitudes are missing from the weights. "
            f"{SAME_CONFIG}"
        )
    return ParsedAdapter("MLX", _with_tied_head(dict(modules), base), config.model)


def _require_known_scale(config: MlxConfig) -> None:
    """Refuses a full fine-tune, and an old config that could mean either of two scales."""
    if config.fine_tune_type == "full":
        raise AdapterRefusedError(
            "This is a full fine-tune (fine_tune_type is 'full'), not an adapter. Train with "
            "--fine-tune-type lora, or fuse it with mlx_lm.fuse and have it served as a base."
        )
    given = config.lora_parameters
    if config.fine_tune_type is None and given.alpha not in (None, given.rank):
        raise AdapterRefusedError(
            f"This config is from an old MLX-LM and has both scale ({given.scale:g}) and alpha "
            f"({given.alpha:g}). Until mid-2024 the update was multiplied by scale * alpha / rank, "
            "and since then by scale alone. In adapter_config.json, remove alpha and set scale to "
            "the factor that applied in training."
        )


def _with_tied_head(modules: dict[str, ParsedModule], base: Base) -> dict[str, ParsedModule]:
    """Copies the embedding's update to a head that is tied to it. MLX does so, unlike PEFT."""
    names = ModuleNames(base)
    by_path = {names.find(path): parsed for path, parsed in modules.items()}
    embedding_path, head = embedding_and_head(base)
    embedding = by_path.get(embedding_path, ParsedModule())
    if embedding.magnitude:
        feature = "MLX's DoRA on the embedding, with a gain for each token"
        raise unsupported(feature, quoted(embedding.magnitude.key))
    # Where the head has factors of its own, MLX's copy of the base was untied.
    if base.is_tied and embedding.a and embedding.b and head not in by_path:
        if get_family(base.model_type).mlx_may_untie:
            feature = "LoRA on an embedding that MLX may or may not have tied to the head"
            raise unsupported(feature, quoted(embedding.a.key))
        mirrored = ParsedModule(embedding.b.transposed(), embedding.a.transposed(), embedding.scale)
        return modules | {head: mirrored}
    return modules
