"""Reads llama.cpp's GGUF adapters."""

from collections import defaultdict
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import Field

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.containers.gguf_file import CONVERT_AGAIN, open_gguf
from lorafleet_store.formats.draft import Draft, Saved
from lorafleet_store.formats.messages import PUSH_TO_ITS_BASE, SAVE_WITH_PEFT, quoted, unsupported
from lorafleet_store.formats.readers.llama_cpp_names import (
    ARCHITECTURES,
    Architecture,
    tensor_names,
)
from lorafleet_store.formats.readers.rotary import deinterleaved
from lorafleet_store.formats.readers.settings import Number, validated
from lorafleet_store.formats.upload import Upload
from lorafleet_store.records import Base, Record

KEYS_WITHOUT_EFFECT = {"adapter.type", "adapter.lora.task_name"}


class Settings(Record):
    alpha: Number = Field(0.0, alias="adapter.lora.alpha")  # to llama.cpp, 0 means a scale of 1
    activation_tokens: tuple[Annotated[int, Field(ge=0)], ...] = Field(
        (), alias="adapter.alora.invocation_tokens"
    )
    prompt_prefix: str = Field("", alias="adapter.lora.prompt_prefix")
    trained_on: str | None = Field(None, alias="general.base_model.0.repo_url")


def read(upload: Upload, weights: PurePosixPath, base: Base) -> Saved:
    header, tensors = open_gguf(upload.use(weights))
    settings = _settings(header, weights)
    architecture = _architecture(header.get("general.architecture"), base)
    paths = {name: path for path, name in tensor_names(architecture, base).items()}

    drafts: defaultdict[str, Draft] = defaultdict(Draft)
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if part == "lora_a" and name in paths:
            drafts[paths[name]].a = tensor.transposed() if name == "token_embd.weight" else tensor
        elif part == "lora_b" and name in paths:
            draft = drafts[paths[name]]
            heads = architecture.interleaved_heads(paths[name], base)
            draft.b = deinterleaved(tensor, heads) if heads else tensor
            rank = max((1, *tensor.shape[-1:]))
            draft.scale = settings.alpha / rank if settings.alpha else 1.0
        elif key.endswith("_norm.weight") and key in paths:
            drafts[paths[key]].weight = tensor.mapped(tensor.shape, architecture.without_offset)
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
    return Saved("GGUF", dict(drafts), settings.trained_on, settings.activation_tokens)


def _settings(header: dict[str, Any], file: PurePosixPath) -> Settings:
    kinds = header.get("general.type"), header.get("adapter.type")
    if kinds != ("adapter", "lora"):
        raise AdapterRefusedError(
            f"{quoted(str(file))} is not a LoRA adapter: its general.type is {quoted(kinds[0])} "
            f"and its adapter.type is {quoted(kinds[1])}. Push the adapter alone. {CONVERT_AGAIN}"
        )
    known = KEYS_WITHOUT_EFFECT | {field.alias for field in Settings.model_fields.values()}
    for key, value in header.items():
        if key.startswith("adapter.") and value and key not in known:
            raise unsupported("an unknown GGUF setting", quoted(key), SAVE_WITH_PEFT)
    return validated(Settings, header, file, CONVERT_AGAIN)


def _architecture(name: object, base: Base) -> Architecture:
    architecture = ARCHITECTURES.get(base.model_type)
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
