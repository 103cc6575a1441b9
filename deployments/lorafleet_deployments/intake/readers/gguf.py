"""Reads llama.cpp's GGUF adapters."""

from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from gguf import GGMLQuantizationType as TensorType
from pydantic import Field

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ParsedAdapter, ParsedModule
from lorafleet_deployments.intake.readers.config import Number, validate_config
from lorafleet_deployments.intake.readers.layout import deinterleave, num_layers
from lorafleet_deployments.intake.refusals import (
    PUSH_TO_ITS_BASE,
    SAVE_WITH_PEFT,
    damaged,
    unsupported,
)
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.models.families import GgufArchitecture, get_family
from lorafleet_deployments.models.gguf.header import (
    DamagedFileError,
    HeaderTooLargeError,
    TensorEntry,
    UnsupportedFileError,
    read_header,
)
from lorafleet_deployments.models.gguf.names import module_names
from lorafleet_deployments.models.rotary_layout import interleaved_heads
from lorafleet_store.names import quoted
from lorafleet_store.records import Base, Record

CONVERT_AGAIN = "Convert it with llama.cpp's convert_lora_to_gguf.py, or push the PEFT folder."
TENSOR_TYPES = (
    TensorType.F32,
    TensorType.F16,
    TensorType.BF16,
    TensorType.Q8_0,
)  # all that the converter writes
MAX_HEADER_VALUES = 60_000  # a tensor takes four, and the largest adapters have 3,000 tensors

KEYS_WITHOUT_EFFECT = {"adapter.type", "adapter.lora.task_name"}


class GgufMetadata(Record):
    """The keys of a GGUF header that affect an adapter."""

    alpha: Number = Field(0.0, alias="adapter.lora.alpha")  # to llama.cpp, 0 means a scale of 1
    activation_tokens: tuple[Annotated[int, Field(ge=0)], ...] = Field(
        (), alias="adapter.alora.invocation_tokens"
    )
    prompt_prefix: str = Field("", alias="adapter.lora.prompt_prefix")
    trained_on: str | None = Field(None, alias="general.base_model.0.repo_url")


def read(upload: UploadedFiles, weights: PurePosixPath, base: Base) -> ParsedAdapter:
    """Parses a GGUF adapter."""
    header, tensors = _open_gguf(upload.use(weights))
    metadata = _read_metadata(header, weights)
    architecture = _check_architecture(header.get("general.architecture"), base)
    paths = {name: path for path, name in tensor_names(architecture, base).items()}

    modules: defaultdict[str, ParsedModule] = defaultdict(ParsedModule)
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if part == "lora_a" and name in paths:
            modules[paths[name]].a = tensor.transposed() if name == "token_embd.weight" else tensor
        elif part == "lora_b" and name in paths:
            parsed = modules[paths[name]]
            heads = interleaved_heads(paths[name], base, architecture.rotary)
            parsed.b = deinterleave(tensor, heads) if heads else tensor
            rank = max((1, *tensor.shape[-1:]))
            parsed.scale = metadata.alpha / rank if metadata.alpha else 1.0
        elif key.endswith("_norm.weight") and key in paths:
            modules[paths[key]].weight = tensor.map(
                tensor.shape, lambda norm: norm - architecture.norm_offset
            )
        else:
            raise AdapterRefusedError(
                f"The tensor {quoted(key)} is no LoRA factor or norm of a module that {base.id} "
                f"has. {PUSH_TO_ITS_BASE}"
            )

    if any(parsed.weight for parsed in modules.values()):
        upload.warnings.append("The file's norms are applied, though llama.cpp skips them.")
    if metadata.prompt_prefix:
        upload.warnings.append(
            f"The adapter expects prompts to begin with {quoted(metadata.prompt_prefix)}. "
            "As in llama.cpp, that is left to the caller."
        )
    return ParsedAdapter("GGUF", dict(modules), metadata.trained_on, metadata.activation_tokens)


def _read_metadata(header: dict[str, Any], file: PurePosixPath) -> GgufMetadata:
    """Returns the header's settings. Refuses a file that is no LoRA, or has unknown ones."""
    kinds = header.get("general.type"), header.get("adapter.type")
    if kinds != ("adapter", "lora"):
        raise AdapterRefusedError(
            f"{quoted(str(file))} is not a LoRA adapter: its general.type is {quoted(kinds[0])} "
            f"and its adapter.type is {quoted(kinds[1])}. Push the adapter alone. {CONVERT_AGAIN}"
        )
    known = KEYS_WITHOUT_EFFECT | {field.alias for field in GgufMetadata.model_fields.values()}
    for key, value in header.items():
        if key.startswith("adapter.") and value and key not in known:
            raise unsupported("an unknown GGUF setting", quoted(key), SAVE_WITH_PEFT)
    return validate_config(GgufMetadata, header, file, CONVERT_AGAIN)


def _check_architecture(name: object, base: Base) -> GgufArchitecture:
    """Returns the base's architecture in llama.cpp, which must be known and be the file's."""
    architecture = get_family(base.model_type).gguf
    if architecture is None:
        raise AdapterRefusedError(
            f"GGUF adapters are not read for {base.id}, because llama.cpp's row order is not "
            f"known for its architecture, {base.model_type}. {SAVE_WITH_PEFT}"
        )
    if name != architecture.name:
        raise AdapterRefusedError(
            f"The adapter is for the architecture {quoted(name)}, but {base.id} is "
            f"'{architecture.name}'. {PUSH_TO_ITS_BASE}"
        )
    return architecture


def tensor_names(architecture: GgufArchitecture, base: Base) -> dict[str, str]:
    """Returns llama.cpp's tensor names by module path, with fused experts taken apart."""
    names = module_names(architecture, base.modules, num_layers(base))
    return {path: f"{name}.weight" for path, name in names.items()}


# The file format


def _open_gguf(path: Path) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """Returns a GGUF file's header, and its tensors to be read on demand."""
    try:
        settings, tensors = read_header(path, MAX_HEADER_VALUES)
    except DamagedFileError as error:
        raise damaged(path.name, str(error)) from error
    except UnsupportedFileError as error:
        raise AdapterRefusedError(f"{quoted(path.name)} cannot be read: {error}.") from error
    except HeaderTooLargeError:
        raise AdapterRefusedError(
            "The GGUF file's header is far larger than an adapter's, so it is probably a "
            f"whole model. Push the adapter alone. {CONVERT_AGAIN}"
        ) from None
    return settings, {name: _lazy_tensor(name, entry) for name, entry in tensors.items()}


def _lazy_tensor(name: str, entry: TensorEntry) -> LazyTensor:
    if entry.type not in TENSOR_TYPES:
        raise AdapterRefusedError(
            f"The tensor {quoted(name)} has the type {entry.type.name}. Convert "
            "the adapter with --outtype f32, f16, bf16 or q8_0."
        )
    return LazyTensor(name, entry.shape, entry.dequantize)
