"""Describes a base model as transformers sees it, without loading its weights."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.pytorch_utils import Conv1D

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.models.config import num_kv_heads, quantization_method, read_config
from lorafleet_deployments.text import chat_template, generation_config
from lorafleet_deployments.text.tokenizer import (
    Json,
    appends_token,
    differing_parts,
    load_verbatim,
    serialize_for_inference,
)
from lorafleet_store.records import Base, Module, TextFormat, TokenizerChoice

Warn = Callable[[str], None]  # tells the operator
# Texts that a rebuilt tokenizer often splits differently, for an example in the warning.
SAMPLE_TEXTS = (
    "a:\n\n  1. x",
    "In 2048, 3.14",
    " a  b\tc\n",
    "cafe\u0301 \ufb01ve 你好",
    "I'LL go",
)


def describe_base(
    base_id: str,
    folder: Path,
    commit: str | None,
    fingerprint: str,
    tokenizer_from: TokenizerChoice = "transformers",
    warn: Warn = lambda _: None,
) -> tuple[Base, bytes]:
    """Returns the base's record, and the tokenizer.json whose digest is `Base.text.tokenizer`."""
    try:
        config = read_config(folder)
        model = meta_model(config)
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        text_config = config.get_text_config()
        context_length = text_config.max_position_embeddings
        num_heads = text_config.num_attention_heads
        text, tokenizer_json = _describe_text(folder, tokenizer, text_config, tokenizer_from, warn)
    except (ConfigurationError, ValueError, OSError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigurationError(
            f"The base model {base_id} cannot be served. Choose a causal language model that "
            f"transformers loads without custom code. The cause: {cause}"
        ) from error

    base = Base(
        id=base_id,
        commit=commit,
        fingerprint=fingerprint,
        architecture=type(model).__name__,
        context_length=context_length,
        vocab_size=text_config.vocab_size,
        num_tokens=min(len(tokenizer), text_config.vocab_size),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads(text_config),
        model_type=text_config.model_type,
        is_tied=model.get_output_embeddings().weight is model.get_input_embeddings().weight,
        quantization=quantization_method(config),
        modules=dict(modules_of(model)),
        text=text,
        tokenizer_from=tokenizer_from,
    )
    return base, tokenizer_json


def linear_modules(folder: Path) -> dict[str, Module]:
    """Returns the decoder's linear layers as a trainer sees them, not as an engine fuses them."""
    _, modules = describe_modules(folder)
    return {path: module for path, module in modules.items() if module.kind == "linear"}


def describe_modules(folder: Path) -> tuple[str, dict[str, Module]]:
    """Returns the `model_type` and the `modules` of the base's record."""
    config = read_config(folder)
    return config.get_text_config().model_type, dict(modules_of(meta_model(config)))


def auto_class(config: Any) -> Any:
    """Returns the class that loads a base. Some multimodal models have no text-only form."""
    is_multimodal_only = (
        type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and not config.is_encoder_decoder
    )
    return AutoModelForImageTextToText if is_multimodal_only else AutoModelForCausalLM


def meta_model(config: Any, **options: Any) -> Any:
    """Builds the model on the meta device, where it has shapes and takes no memory."""
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=False, **options)


def modules_of(model: Any) -> Iterator[tuple[str, Module]]:
    """Yields each module that an adapter may change, with its path."""
    decoder = set(model.get_decoder().modules())  # leaves out vision and audio towers
    for path, module in model.named_modules():
        if module is model.get_output_embeddings():
            yield path, _describe_module("head", module)
        elif module is model.get_input_embeddings():
            yield path, _describe_module("embedding", module)
        elif module in decoder:
            yield from _decoder_modules(path, module)


def _decoder_modules(path: str, module: Any) -> Iterator[tuple[str, Module]]:
    if path.endswith(".experts"):
        is_transposed = getattr(module, "is_transposed", False)
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 3:
                shape = (parameter.mT if is_transposed else parameter).shape
                stack = Module(kind="experts", shape=shape, is_transposed=is_transposed)
                yield f"{path}.{name}", stack
    elif isinstance(module, torch.nn.Linear | Conv1D):
        yield path, _describe_module("linear", module)
    elif isinstance(getattr(module, "weight", None), torch.Tensor):
        name = type(module).__name__
        kind = "norm" if "Norm" in name else "experts" if name.endswith("Router") else "other"
        yield path, _describe_module(kind, module)


def _describe_module(kind: Any, module: Any) -> Module:
    is_transposed = isinstance(module, Conv1D)
    return Module(
        kind=kind,
        shape=(module.weight.T if is_transposed else module.weight).shape,
        has_bias=isinstance(getattr(module, "bias", None), torch.Tensor),
        is_transposed=is_transposed,
    )


def _describe_text(
    folder: Path, tokenizer: Any, config: Any, choice: TokenizerChoice, warn: Warn
) -> tuple[TextFormat, bytes]:
    """Returns the base's `TextFormat` and its tokenizer.json.

    `tokenizer` and the decoder's `config` are transformers' objects.
    """
    tokenizer_json = _choose_tokenizer(
        folder / "tokenizer.json", tokenizer.backend_tokenizer, choice, warn
    )
    path = folder / generation_config.FILE_NAME
    generation = json.loads(path.read_bytes()) if path.is_file() else {}
    sampling, errors = generation_config.to_sampling_defaults(generation)
    for error in errors:
        warn(f"{error}, so it is left out. Set the base's `sampling` to have one.")
    for warning in generation_config.unapplied_warnings(generation):
        warn(warning)

    stops = _token_ids(
        [generation.get("eos_token_id"), config.eos_token_id, tokenizer.eos_token_id]
    )
    parts = json.loads(tokenizer_json)
    if appends_token(parts, stops):
        warn(
            "Its tokenizer ends every text prompt with a stop token. If training left that, save "
            "it with add_eos_token=False, and serve it under another `id`."
        )
    in_vocabulary = [token for token in parts["added_tokens"] if token["id"] < config.vocab_size]
    ending = chat_template.find_turn_ending(lambda chat: _render(tokenizer, chat))
    stops |= _token_ids([chat_template.end_of_turn_id(ending, in_vocabulary, stops)])
    named = tokenizer.special_tokens_map.items()
    text = TextFormat(
        tokenizer=hashlib.sha256(tokenizer_json).hexdigest(),
        chat_template=chat_template.merge_named_templates(tokenizer.chat_template),
        special_tokens={name: token for name, token in named if isinstance(token, str)},
        stop_token_ids=tuple(sorted(stops)),
        sampling=sampling,
    )
    return text, tokenizer_json


def _choose_tokenizer(file: Path, rebuilt: Tokenizer, choice: TokenizerChoice, warn: Warn) -> bytes:
    """Returns the tokenizer.json to serve: the file as it stands, or transformers' version.

    transformers 5 rebuilds parts of the file, and trainers that run on it use the result.
    """
    rebuilt_json = serialize_for_inference(rebuilt)
    if not file.is_file():
        return rebuilt_json
    try:
        saved = load_verbatim(file, rebuilt)
    except Exception as error:  # tokenizers raises no narrower class
        if choice == "file":
            raise ValueError(f"its tokenizer.json does not load as it stands: {error}") from error
        return rebuilt_json
    saved_json = serialize_for_inference(saved)
    parts = differing_parts(json.loads(saved_json), json.loads(rebuilt_json))
    if parts and choice == "transformers":
        others = (
            text for text in SAMPLE_TEXTS if saved.encode(text).ids != rebuilt.encode(text).ids
        )
        example = next((f", so that {text!r} gets other ids" for text in others), "")
        warn(
            f"transformers rebuilds its tokenizer.json with another {' and '.join(parts)}"
            f"{example}. The rebuilt one is served, which trainers on transformers 5 use. For the "
            "file as it stands, serve the base under another `id`, with `tokenizer: file`. An "
            "adapter's own tokenizer.json is always used as it stands."
        )
    return saved_json if parts and choice == "file" else rebuilt_json


def _render(tokenizer: Any, chat: list[Json]) -> str | None:
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False))
    except Exception:  # it has no template, or one that raises whatever it likes
        return None


def _token_ids(stops: list[int | list[int] | None]) -> set[int]:
    """Flattens settings that are each an id, a list of ids or None."""
    lists = [[stop] if isinstance(stop, int) else stop or [] for stop in stops]
    return {token_id for ids in lists for token_id in ids}
