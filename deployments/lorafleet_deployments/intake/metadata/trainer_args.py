"""Reads what ms-swift and LLaMA-Factory record about prompts, and about the base they loaded.

Such a file may hold keys to other services. So it is not stored, and no message quotes from it
but the settings that are named here. training_args.bin is a pickle, and is never opened.
"""

import json
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from lorafleet.adapter_files import (
    LLAMA_FACTORY_ARGUMENTS,
    MODELFILE,
    SWIFT_ARGUMENTS,
    TRAINER_ARGUMENTS,
)
from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.metadata.files import TextFiles
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.models import bitsandbytes
from lorafleet_deployments.text.tokenizer import Json
from lorafleet_store.names import quoted
from lorafleet_store.records import Defaults

THINKING = "enable_thinking"
# Other programs give their files the same names.
SWIFT_KEYS = {"swift_version", "train_type", "tuner_type"}
LLAMA_FACTORY_KEY = "finetuning_type"
# Their names for the method, the bits, the 4-bit type and nested scales.
SWIFT_QUANTIZATION = (
    "quant_method",
    "quant_bits",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
)
LLAMA_FACTORY_QUANTIZATION = (
    "quantization_method",
    "quantization_bit",
    "quantization_type",
    "double_quantization",
)


@dataclass
class TrainerArgs:
    """The settings of a training run that matter to serving its adapter."""

    system_prompt: str | None = None
    enable_thinking: bool | None = None
    new_tokens: list[str] = field(default_factory=list)
    quantization: str | None = None  # the setting by which it quantized the base as it loaded it
    quantization_config: Json = field(default_factory=dict)  # which it gave transformers for that
    warnings: list[str] = field(default_factory=list)

    def defaults(self, template: str | None) -> Defaults:
        """Returns the defaults with which requests are prompted as the run's examples were."""
        is_used = self.enable_thinking is not None and THINKING in (template or "")
        variables = {THINKING: self.enable_thinking} if is_used else {}
        return Defaults(system_prompt=self.system_prompt, template_variables=variables)

    def check_new_tokens(self, added_tokens: list[Json]) -> None:
        """Refuses a tokenizer that lacks the tokens that the trainer added.

        ms-swift adds them at each start, and saves no tokenizer beside an adapter.
        """
        known = {token["content"] for token in added_tokens}
        if missing := [token for token in self.new_tokens if token not in known]:
            raise AdapterRefusedError(
                f"{SWIFT_ARGUMENTS} lists {quoted(missing[0])} in new_special_tokens, and the "
                "tokenizer lacks it. Add those tokens to the base's tokenizer in that order, with "
                "add_special_tokens(), and save it beside the adapter."
            )


def read_trainer_args(upload: UploadedFiles, adapter_folder: PurePosixPath) -> TrainerArgs:
    """Reads the trainers' files at or above the adapter's folder. A damaged one is a warning."""
    args = TrainerArgs()
    for name in TRAINER_ARGUMENTS:
        saved = _parse(TextFiles(upload, adapter_folder, (name,)), name)
        if saved is None:
            args.warnings.append(
                f"{name} could not be read, so any system prompt in it is not applied. If a "
                "trainer wrote it, copy it again."
            )
        elif name == SWIFT_ARGUMENTS and saved.keys() & SWIFT_KEYS and "template" in saved:
            _read_swift(saved, args)
        elif name == LLAMA_FACTORY_ARGUMENTS and LLAMA_FACTORY_KEY in saved:
            _read_llama_factory(saved, args)
    if TextFiles(upload, adapter_folder, (MODELFILE,)).found:
        args.warnings.append(
            f"Ollama's {MODELFILE} is not applied. Give its SYSTEM and PARAMETER lines as the "
            "push's defaults, and its TEMPLATE as a chat_template.jinja."
        )
    return args


def _parse(files: TextFiles, name: str) -> Json | None:
    """Returns the file's settings, or None if it is damaged.

    A parser's message may quote a line, so none is passed on.
    """
    if not files.found:
        return {}
    import yaml  # most pushes have no such file, and need not import it

    parse = json.loads if name.endswith(".json") else yaml.safe_load
    try:
        saved = parse(files.read_text(name))
    except (AdapterRefusedError, ValueError, RecursionError, yaml.YAMLError):
        return None
    return saved if isinstance(saved, dict) else {}


def _read_swift(saved: Json, args: TrainerArgs) -> None:
    args.system_prompt = _get(saved, "system", str)
    args.enable_thinking = _get(saved, THINKING, bool)
    args.new_tokens = list(map(str, _get(saved, "new_special_tokens", list) or []))
    _read_base_settings(saved, "quant_method", SWIFT_ARGUMENTS, args)
    args.quantization_config = _quantization_config(saved, *SWIFT_QUANTIZATION)
    if saved.get("use_chat_template") is False:
        args.warnings.append(
            "ms-swift trained it without a chat template. Send it text prompts, not chats."
        )
    elif saved.get("template_backend") != "jinja":
        args.warnings += _template_warnings("ms-swift", saved)
    if prefix := _get(saved, "response_prefix", str):
        args.warnings.append(
            f"ms-swift begins each answer with {quoted(prefix)}, its response_prefix, which is not "
            "applied. Put it at the end of a chat_template.jinja's generation prompt."
        )


def _read_llama_factory(saved: Json, args: TrainerArgs) -> None:
    args.system_prompt = _get(saved, "default_system", str)
    args.enable_thinking = _get(saved, THINKING, bool)
    _read_base_settings(saved, "quantization_bit", LLAMA_FACTORY_ARGUMENTS, args)
    args.quantization_config = _quantization_config(saved, *LLAMA_FACTORY_QUANTIZATION)
    args.warnings += _template_warnings("LLaMA-Factory", saved)


def _template_warnings(trainer: str, saved: Json) -> list[str]:
    if not (name := _get(saved, "template", str)):
        return []
    return [
        f"{trainer} trained it with its own template {quoted(name)}, which is Python code. Chats "
        "get the tokenizer's template. If the two differ, add a chat_template.jinja that matches."
    ]


def _read_base_settings(saved: Json, quantization_key: str, file: str, args: TrainerArgs) -> None:
    if (how := saved.get(quantization_key)) and isinstance(how, str | int):
        args.quantization = f"{quantization_key} is {quoted(how)} in {file}"
    # No proof of another base: ms-swift may copy the base's own, and LLaMA-Factory may not use it.
    if saved.get("rope_scaling"):
        args.warnings.append(
            f"{file} sets rope_scaling, which is not applied. The adapter answers as trained only "
            "on a base whose config.json scales RoPE in the same way."
        )


def _quantization_config(saved: Json, method: str, bits: str, kind: str, nested: str) -> Json:
    """Both trainers default to bitsandbytes' NF4, with nested scales."""
    name = saved.get(method) or "bnb"
    return {
        "quant_method": bitsandbytes.METHOD if name == "bnb" else name,
        "load_in_4bit": saved.get(bits) in (4, "4"),
        "bnb_4bit_quant_type": saved.get(kind, "nf4"),
        "bnb_4bit_use_double_quant": saved.get(nested, True),
    }


def _get(saved: Json, key: str, kind: type) -> Any:
    """Returns a setting or None, and refuses one of another type."""
    value = saved.get(key)
    if not (value is None or isinstance(value, kind)):
        raise AdapterRefusedError(
            f"In the trainer's arguments, {key} should be a {kind.__name__} or null, but is of "
            f"the type {type(value).__name__}. Correct it, or push without that file."
        )
    return value
