"""Reads llama.cpp's GGUF adapters."""

from collections import defaultdict
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from pydantic import Field

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ModuleTensors, ParsedAdapter
from lorafleet_deployments.intake.readers.config import Number, validated
from lorafleet_deployments.intake.readers.layout import deinterleaved, interleaved_heads, num_layers
from lorafleet_deployments.intake.refusals import (
    PUSH_TO_ITS_BASE,
    SAVE_WITH_PEFT,
    damaged,
    unsupported,
)
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.models.families import GgufArchitecture, get_family
from lorafleet_deployments.models.module_names import PARTS_OF_FUSED
from lorafleet_store.names import quoted
from lorafleet_store.records import Base, Record
from lorafleet_store.tensors.canonical import Floats

# Opens a tenant's GGUF file: its settings at once, and its tensors when they are asked for.


CONVERT_AGAIN = "Convert it with llama.cpp's convert_lora_to_gguf.py, or push the PEFT folder."
TYPES = (Type.F32, Type.F16, Type.BF16, Type.Q8_0)  # all that the converter writes
ARCH_OF_NAME = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
MAX_HEADER_VALUES = 60_000  # a tensor takes six, and the largest adapters have 3,000 tensors


class _BoundedReader(gguf.GGUFReader):
    """The library believes every count in a header, and reads on past the end of the file."""

    _values = 0

    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        values = super()._get(offset, dtype, count, override_order)
        if len(values) != count:
            raise ValueError("it ends too early")
        if not hasattr(self, "data_offset"):  # which is set once the header is read
            self._values += 1 + values.nbytes // 256
        if self._values > MAX_HEADER_VALUES:
            raise AdapterRefusedError(
                "The GGUF file's header is far larger than an adapter's, so it is probably a "
                f"whole model. Push the adapter alone. {CONVERT_AGAIN}"
            )
        return values


def open_gguf(path: Path) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    try:
        with np.errstate(over="raise"):
            reader = _BoundedReader(path)
        settings = {key: field.contents() for key, field in reader.fields.items()}
        if sum(tensor.n_bytes for tensor in reader.tensors) > len(reader.data):
            raise ValueError("its tensors overlap")
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise damaged(path.name, str(error)) from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise AdapterRefusedError(
            f"{quoted(path.name)} is big-endian. Convert it again without --bigendian."
        )
    return settings, {tensor.name: _stored(path, tensor) for tensor in reader.tensors}


def _stored(path: Path, tensor: gguf.ReaderTensor) -> LazyTensor:
    if tensor.tensor_type not in TYPES:
        raise AdapterRefusedError(
            f"The tensor {quoted(tensor.name)} has the type {tensor.tensor_type.name}. Convert "
            "the adapter with --outtype f32, f16, bf16 or q8_0."
        )
    shape = tuple(reversed(tensor.shape.tolist()))
    place = (tensor.data_offset, tensor.n_bytes)
    return LazyTensor(tensor.name, shape, partial(_read, path, *place, tensor.tensor_type, shape))


def _read(path: Path, offset: int, size: int, kind: Type, shape: tuple[int, ...]) -> Floats:
    # Not through the library's mapping, whose pages would stay in this process's memory.
    data = np.fromfile(path, np.uint8, size, offset=offset)
    with np.errstate(invalid="ignore"):
        values: Floats = gguf.dequantize(data, kind) if size else np.empty(0, np.float32)
    return values.reshape(shape)


# What llama.cpp calls a base's architecture and modules.


def tensor_names(architecture: GgufArchitecture, base: Base) -> dict[str, str]:
    """By module path, with the experts' fused projections taken apart."""
    names = gguf.get_tensor_name_map(ARCH_OF_NAME[architecture.name], num_layers(base))
    return {
        part: f"{name}.weight"
        for path in base.modules
        for part in parts_of(path)
        if (name := names.get_name(part.replace("language_model.", "")))
    }


def parts_of(path: str) -> list[str]:
    """llama.cpp keeps the experts' gate and up projections apart; transformers stacks them."""
    if path.endswith(".experts.gate_up_proj"):
        return [path.replace("gate_up_proj", half) for half in PARTS_OF_FUSED["gate_up_proj"]]
    return [path]


# Reads llama.cpp's GGUF adapters.


KEYS_WITHOUT_EFFECT = {"adapter.type", "adapter.lora.task_name"}


class GgufMetadata(Record):
    alpha: Number = Field(0.0, alias="adapter.lora.alpha")  # to llama.cpp, 0 means a scale of 1
    activation_tokens: tuple[Annotated[int, Field(ge=0)], ...] = Field(
        (), alias="adapter.alora.invocation_tokens"
    )
    prompt_prefix: str = Field("", alias="adapter.lora.prompt_prefix")
    trained_on: str | None = Field(None, alias="general.base_model.0.repo_url")


def read(upload: UploadedFiles, weights: PurePosixPath, base: Base) -> ParsedAdapter:
    header, tensors = open_gguf(upload.use(weights))
    settings = _settings(header, weights)
    architecture = _architecture(header.get("general.architecture"), base)
    paths = {name: path for path, name in tensor_names(architecture, base).items()}

    drafts: defaultdict[str, ModuleTensors] = defaultdict(ModuleTensors)
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if part == "lora_a" and name in paths:
            drafts[paths[name]].a = tensor.transposed() if name == "token_embd.weight" else tensor
        elif part == "lora_b" and name in paths:
            draft = drafts[paths[name]]
            heads = interleaved_heads(paths[name], base, architecture.rotary)
            draft.b = deinterleaved(tensor, heads) if heads else tensor
            rank = max((1, *tensor.shape[-1:]))
            draft.scale = settings.alpha / rank if settings.alpha else 1.0
        elif key.endswith("_norm.weight") and key in paths:
            drafts[paths[key]].weight = tensor.mapped(
                tensor.shape, lambda norm: norm - architecture.norm_offset
            )
        else:
            raise AdapterRefusedError(
                f"The tensor {quoted(key)} is no LoRA factor or norm of a module that {base.id} "
                f"has. {PUSH_TO_ITS_BASE}"
            )

    if any(draft.weight for draft in drafts.values()):
        upload.warnings.append("The file's norms are applied, though llama.cpp skips them.")
    if settings.prompt_prefix:
        upload.warnings.append(
            f"The adapter expects prompts to begin with {quoted(settings.prompt_prefix)}. "
            "As in llama.cpp, that is left to the caller."
        )
    return ParsedAdapter("GGUF", dict(drafts), settings.trained_on, settings.activation_tokens)


def _settings(header: dict[str, Any], file: PurePosixPath) -> GgufMetadata:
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
    return validated(GgufMetadata, header, file, CONVERT_AGAIN)


def _architecture(name: object, base: Base) -> GgufArchitecture:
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
