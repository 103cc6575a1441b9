"""A base's tokenizer, chat template, stop tokens and sampling defaults."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lorafleet_store.formats.text import generation_config, turn_end
from lorafleet_store.formats.text.templates import as_one
from lorafleet_store.formats.text.tokenizer_json import (
    Json,
    as_it_stands,
    differences,
    ends_prompts_with,
    for_prompts,
)
from lorafleet_store.records import TextFormat, TokenizerChoice

Warn = Callable[[str], None]  # tells the operator
PROBES = ("a:\n\n  1. x", "In 2048, 3.14", " a  b\tc\n", "cafe\u0301 \ufb01ve 你好", "I'LL go")


def describe_text(
    folder: Path, tokenizer: Any, config: Any, choice: TokenizerChoice, warn: Warn
) -> tuple[TextFormat, bytes]:
    """Also the tokenizer.json. `tokenizer` and the decoder's `config` are transformers'."""
    tokenizer_json = _chosen(folder / "tokenizer.json", tokenizer.backend_tokenizer, choice, warn)
    path = folder / generation_config.NAME
    generation = json.loads(path.read_bytes()) if path.is_file() else {}
    sampling, faults = generation_config.sampling(generation)
    for fault in faults:
        warn(f"{fault}, so it is left out. Set the base's `sampling` to have one.")
    for warning in generation_config.not_applied(generation):
        warn(warning)

    stops = _ids([generation.get("eos_token_id"), config.eos_token_id, tokenizer.eos_token_id])
    parts = json.loads(tokenizer_json)
    if ends_prompts_with(parts, stops):
        warn(
            "Its tokenizer ends every text prompt with a stop token. If training left that, save "
            "it with add_eos_token=False, and serve it under another `id`."
        )
    with_rows = [token for token in parts["added_tokens"] if token["id"] < config.vocab_size]
    ending = turn_end.ending(lambda chat: _render(tokenizer, chat))
    stops |= _ids([turn_end.closing_id(ending, with_rows, stops)])
    named = tokenizer.special_tokens_map.items()
    text = TextFormat(
        tokenizer=hashlib.sha256(tokenizer_json).hexdigest(),
        chat_template=as_one(tokenizer.chat_template),
        special_tokens={name: token for name, token in named if isinstance(token, str)},
        stop_token_ids=tuple(sorted(stops)),
        sampling=sampling,
    )
    return text, tokenizer_json


def _chosen(file: Path, rebuilt: Tokenizer, choice: TokenizerChoice, warn: Warn) -> bytes:
    """transformers 5 rebuilds parts of the file, and trainers that run on it use the result."""
    rebuilt_json = for_prompts(rebuilt)
    if not file.is_file():
        return rebuilt_json
    try:
        saved = as_it_stands(file, rebuilt)
    except Exception as error:  # tokenizers raises no narrower class
        if choice == "file":
            raise ValueError(f"its tokenizer.json does not load as it stands: {error}") from error
        return rebuilt_json
    saved_json = for_prompts(saved)
    parts = differences(json.loads(saved_json), json.loads(rebuilt_json))
    if parts and choice == "transformers":
        others = (text for text in PROBES if saved.encode(text).ids != rebuilt.encode(text).ids)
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


def _ids(stops: list[int | list[int] | None]) -> set[int]:
    lists = [[stop] if isinstance(stop, int) else stop or [] for stop in stops]
    return {token_id for ids in lists for token_id in ids}
