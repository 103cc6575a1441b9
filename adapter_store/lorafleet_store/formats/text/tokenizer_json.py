"""What a tokenizer.json means, and the tokenizer that it is without transformers' rebuilding."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

Json = dict[str, Any]


def as_it_stands(file: Path, rebuilt: Tokenizer) -> Tokenizer:
    """The file's own tokenizer, with the tokens that the files beside it gave the rebuilt one."""
    tokenizer: Tokenizer = Tokenizer.from_file(str(file))
    known = tokenizer.get_added_tokens_decoder()
    added = sorted(rebuilt.get_added_tokens_decoder().items())
    tokenizer.add_tokens([token for i, token in added if known.get(i) != token])
    if tokenizer.post_processor is None and not rebuilt.num_special_tokens_to_add(is_pair=False):
        # It does nothing, but any later load would add it, and so change the digest.
        tokenizer.post_processor = rebuilt.post_processor
    return tokenizer


def for_prompts(tokenizer: Tokenizer) -> bytes:
    """Its tokenizer.json, without what only batches and training have a use for."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return str(tokenizer.to_str()).encode()


def differences(one: Json, other: Json) -> list[str]:
    """The parts that make them mean different things."""
    theirs = meaning(other)
    return [part for part, own in meaning(one).items() if own != theirs[part]]


def meaning(tokenizer: Json) -> Json:
    """What decides ids and text in a tokenizer.json, without what training leaves set in it."""
    model = {
        key: v for key, v in tokenizer["model"].items() if v is not False and v not in (None, "")
    }
    merges = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", [])]
    decoder = tokenizer.get("decoder")
    return {
        "added_tokens": tokenizer.get("added_tokens"),
        "normalizer": _steps(tokenizer.get("normalizer"), "normalizers"),
        "pre_tokenizer": [
            {key: value for key, value in step.items() if key != "trim_offsets"}
            for step in _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
        ],
        "model": model | {"merges": merges},  # releases write merges and defaults differently
        "post_processor": [each for step in _post(tokenizer) for each in _around_a_prompt(step)],
        # A byte-level decoder reads none of its settings.
        "decoder": "ByteLevel" if decoder and decoder["type"] == "ByteLevel" else decoder,
    }


def ends_prompts_with(tokenizer: Json, ids: Collection[int]) -> bool:
    return any(_ends_with(step, ids) for step in _post(tokenizer))


def without_ending(tokenizer: Json, ids: Collection[int]) -> Tokenizer:
    """One that puts none of those after a prompt."""
    copy = tokenizer | {"post_processor": json.loads(json.dumps(tokenizer["post_processor"]))}
    for step in _post(copy):
        while _ends_with(step, ids):
            step["single"].pop()
    changed: Tokenizer = Tokenizer.from_str(json.dumps(copy))
    return changed


def _steps(part: Json | None, key: str) -> list[Json]:
    if part is None:
        return []
    if part["type"] == "Sequence":
        return [step for inner in part[key] for step in _steps(inner, key)]
    return [part]


def _post(tokenizer: Json) -> list[Json]:
    return _steps(tokenizer.get("post_processor"), "processors")


def _around_a_prompt(step: Json) -> list[Any]:
    if step["type"] == "ByteLevel":  # which only moves offsets
        return []
    if step["type"] != "TemplateProcessing":
        return [step]
    return [] if (pieces := _pieces(step)) == [None] else [pieces]


def _pieces(template: Json) -> list[list[int] | None]:
    """The ids that it puts around a prompt, with None for the prompt itself."""
    names = [piece.get("SpecialToken", {}).get("id") for piece in template["single"]]
    return [name and template["special_tokens"][name]["ids"] for name in names]


def _ends_with(step: Json, ids: Collection[int]) -> bool:
    pieces = _pieces(step) if step["type"] == "TemplateProcessing" else []
    return bool(pieces and (last := pieces[-1]) and last[-1] in ids)
