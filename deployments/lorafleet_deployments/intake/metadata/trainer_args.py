"""What a trainer's record of its own run says about prompts, and about the base that it loaded.

Such a file may hold keys to other services. So it is not stored, and no message quotes from it
but the settings that are named here. training_args.bin is a pickle, and is never opened.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import yaml

from lorafleet.adapter_files import (
    LLAMA_FACTORY_ARGUMENTS,
    MODELFILE,
    SWIFT_ARGUMENTS,
    TRAINER_ARGUMENTS,
)
from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.metadata.tokenizer import TextFiles
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.text.tokenizer import Json
from lorafleet_store.names import quoted
from lorafleet_store.records import Defaults

THINKING = "enable_thinking"
# Other programs give their files the same names.
SWIFT_KEYS = {"swift_version", "train_type", "tuner_type"}
LLAMA_FACTORY_KEY = "finetuning_type"


@dataclass
class TrainerArgs:
    system_prompt: str | None = None
    enable_thinking: bool | None = None
    new_tokens: list[str] = field(default_factory=list)
    quantization: str | None = None  # the setting by which it quantized the base as it loaded it
    warnings: list[str] = field(default_factory=list)

    def defaults(self, template: str | None) -> Defaults:
        is_read = self.enable_thinking is not None and THINKING in (template or "")
        variables = {THINKING: self.enable_thinking} if is_read else {}
        return Defaults(system_prompt=self.system_prompt, template_variables=variables)

    def require_tokens(self, tokenizer_json: Callable[[], bytes]) -> None:
        """ms-swift adds them at each start, and saves no tokenizer beside an adapter."""
        if not self.new_tokens:
            return
        known = {token["content"] for token in json.loads(tokenizer_json())["added_tokens"]}
        if missing := [token for token in self.new_tokens if token not in known]:
            raise AdapterRefusedError(
                f"{SWIFT_ARGUMENTS} lists {quoted(missing[0])} in new_special_tokens, and the "
                "tokenizer lacks it. Add those tokens to the base's tokenizer in that order, with "
                "add_special_tokens(), and save it beside the adapter."
            )


def read_trainer_args(upload: UploadedFiles, adapter_folder: PurePosixPath) -> TrainerArgs:
    run = TrainerArgs()
    for name in TRAINER_ARGUMENTS:
        arguments = _arguments(TextFiles(upload, adapter_folder, (name,)), name)
        if arguments is None:
            run.warnings.append(
                f"{name} could not be read, so any system prompt in it is not applied. If a "
                "trainer wrote it, copy it again."
            )
        elif name == SWIFT_ARGUMENTS and arguments.keys() & SWIFT_KEYS and "template" in arguments:
            _from_swift(arguments, run)
        elif name == LLAMA_FACTORY_ARGUMENTS and LLAMA_FACTORY_KEY in arguments:
            _from_llama_factory(arguments, run)
    if TextFiles(upload, adapter_folder, (MODELFILE,)).found:
        run.warnings.append(
            f"Ollama's {MODELFILE} is not applied. Give its SYSTEM and PARAMETER lines as the "
            "push's defaults, and its TEMPLATE as a chat_template.jinja."
        )
    return run


def _arguments(files: TextFiles, name: str) -> Json | None:
    """None if it is damaged. A parser's message may quote a line, so none is passed on."""
    if not files.found:
        return {}
    parse = json.loads if name.endswith(".json") else yaml.safe_load
    try:
        arguments = parse(files.text(name))
    except (AdapterRefusedError, ValueError, RecursionError, yaml.YAMLError):
        return None
    return arguments if isinstance(arguments, dict) else {}


def _from_swift(arguments: Json, run: TrainerArgs) -> None:
    run.system_prompt = _typed(arguments, "system", str)
    run.enable_thinking = _typed(arguments, THINKING, bool)
    run.new_tokens = list(map(str, _typed(arguments, "new_special_tokens", list) or []))
    _about_the_base(arguments, "quant_method", SWIFT_ARGUMENTS, run)
    if arguments.get("use_chat_template") is False:
        run.warnings.append(
            "ms-swift trained it without a chat template. Send it text prompts, not chats."
        )
    elif arguments.get("template_backend") != "jinja":
        run.warnings += _own_template("ms-swift", arguments)
    if prefix := _typed(arguments, "response_prefix", str):
        run.warnings.append(
            f"ms-swift begins each answer with {quoted(prefix)}, its response_prefix, which is not "
            "applied. Put it at the end of a chat_template.jinja's generation prompt."
        )


def _from_llama_factory(arguments: Json, run: TrainerArgs) -> None:
    run.system_prompt = _typed(arguments, "default_system", str)
    run.enable_thinking = _typed(arguments, THINKING, bool)
    _about_the_base(arguments, "quantization_bit", LLAMA_FACTORY_ARGUMENTS, run)
    run.warnings += _own_template("LLaMA-Factory", arguments)


def _own_template(trainer: str, arguments: Json) -> list[str]:
    if not (name := _typed(arguments, "template", str)):
        return []
    return [
        f"{trainer} trained it with its own template {quoted(name)}, which is Python code. Chats "
        "get the tokenizer's template. If the two differ, add a chat_template.jinja that matches."
    ]


def _about_the_base(arguments: Json, quantizing: str, file: str, run: TrainerArgs) -> None:
    if (how := arguments.get(quantizing)) and isinstance(how, str | int):
        run.quantization = f"{quantizing} is {quoted(how)} in {file}"
    # No proof of another base: ms-swift may copy the base's own, and LLaMA-Factory may not use it.
    if arguments.get("rope_scaling"):
        run.warnings.append(
            f"{file} sets rope_scaling, which is not applied. The adapter answers as trained only "
            "on a base whose config.json scales RoPE in the same way."
        )


def _typed(arguments: Json, key: str, kind: type) -> Any:
    value = arguments.get(key)
    if not (value is None or isinstance(value, kind)):
        raise AdapterRefusedError(
            f"In the trainer's arguments, {key} should be a {kind.__name__} or null, but is of "
            f"the type {type(value).__name__}. Correct it, or push without that file."
        )
    return value
