"""Loads and compares tokenizer.json files, and extracts the part of a tokenizer that decodes."""

import json
from array import array
from collections.abc import Collection, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

Json = dict[str, Any]

# Limits on a `DecodeTable`.
MAX_TOKENS = 2**20
MAX_TOKEN_BYTES = 2048
MAX_VOCABULARY_BYTES = 16 * 2**20
MAX_DECODER_STEPS = 8
MAX_DECODER_BYTES = 2048

ABSENT, ORDINARY, SPECIAL = range(3)


def load_verbatim(file: Path, rebuilt: Tokenizer) -> Tokenizer:
    """Loads a tokenizer.json as it stands, where transformers would rebuild parts of it.

    It gains the tokens that the files beside it gave `rebuilt`, which is transformers' version.
    """
    tokenizer: Tokenizer = Tokenizer.from_file(str(file))
    known = tokenizer.get_added_tokens_decoder()
    added = sorted(rebuilt.get_added_tokens_decoder().items())
    tokenizer.add_tokens([token for i, token in added if known.get(i) != token])
    if tokenizer.post_processor is None and not rebuilt.num_special_tokens_to_add(is_pair=False):
        # It does nothing, but any later load would add it, and so change the digest.
        tokenizer.post_processor = rebuilt.post_processor
    return tokenizer


def serialize_for_inference(tokenizer: Tokenizer) -> bytes:
    """Turns off padding, truncation and dropout, and returns the tokenizer.json."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return str(tokenizer.to_str()).encode()


def differing_parts(one: Json, other: Json) -> list[str]:
    """Returns the names of the parts in which two tokenizer.json files behave differently."""
    others = normalized(other)
    return [part for part, own in normalized(one).items() if own != others[part]]


def normalized(tokenizer: Json) -> Json:
    """Returns what decides ids and text in a tokenizer.json, without what training leaves set."""
    model = {
        key: v for key, v in tokenizer["model"].items() if v is not False and v not in (None, "")
    }
    merges = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", [])]
    decoder = tokenizer.get("decoder")
    return {
        "added_tokens": tokenizer.get("added_tokens"),
        "normalizer": _flatten(tokenizer.get("normalizer"), "normalizers"),
        "pre_tokenizer": [
            {key: value for key, value in step.items() if key != "trim_offsets"}
            for step in _flatten(tokenizer.get("pre_tokenizer"), "pretokenizers")
        ],
        "model": model | {"merges": merges},  # releases write merges and defaults differently
        "post_processor": [
            each for step in _post_processors(tokenizer) for each in _effect_on_prompt(step)
        ],
        # A byte-level decoder reads none of its settings.
        "decoder": "ByteLevel" if decoder and decoder["type"] == "ByteLevel" else decoder,
    }


def appends_token(tokenizer: Json, ids: Collection[int]) -> bool:
    """Returns whether the tokenizer puts one of these ids after every prompt."""
    return any(_step_appends(step, ids) for step in _post_processors(tokenizer))


def without_appended_tokens(tokenizer: Json, ids: Collection[int]) -> Tokenizer:
    """Returns a copy of the tokenizer that puts none of these ids after a prompt."""
    copy = tokenizer | {"post_processor": json.loads(json.dumps(tokenizer["post_processor"]))}
    for step in _post_processors(copy):
        while _step_appends(step, ids):
            step["single"].pop()
    changed: Tokenizer = Tokenizer.from_str(json.dumps(copy))
    return changed


def _flatten(part: Json | None, key: str) -> list[Json]:
    """Returns the steps of a part, which may be a nested `Sequence` under `key`."""
    if part is None:
        return []
    if part["type"] == "Sequence":
        return [step for inner in part[key] for step in _flatten(inner, key)]
    return [part]


def _post_processors(tokenizer: Json) -> list[Json]:
    return _flatten(tokenizer.get("post_processor"), "processors")


def _effect_on_prompt(step: Json) -> list[Any]:
    if step["type"] == "ByteLevel":  # which only moves offsets
        return []
    if step["type"] != "TemplateProcessing":
        return [step]
    return [] if (pieces := _template_pieces(step)) == [None] else [pieces]


def _template_pieces(template: Json) -> list[list[int] | None]:
    """Returns the ids that a post-processor puts around a prompt, with None for the prompt."""
    names = [piece.get("SpecialToken", {}).get("id") for piece in template["single"]]
    return [name and template["special_tokens"][name]["ids"] for name in names]


def _step_appends(step: Json, ids: Collection[int]) -> bool:
    pieces = _template_pieces(step) if step["type"] == "TemplateProcessing" else []
    return bool(pieces and (last := pieces[-1]) and last[-1] in ids)


class DecodeTable:
    """The part of a tenant's tokenizer that turns ids into text, safe outside the sandbox.

    Loading a whole tokenizer holds the GIL and runs its regexes. This is a few flat buffers of
    bounded size, and a decoder whose work is in proportion to the tokens that it is given.
    """

    def __init__(self, decoder: bytes, kinds: bytes, offsets: bytes, text: bytes) -> None:
        no_tokens = {"type": "BPE", "vocab": {}, "merges": []}
        shell = json.dumps({"model": no_tokens, "decoder": json.loads(decoder)})
        self._decoder = Tokenizer.from_str(shell).decoder
        self._kinds = kinds  # one for each id
        self._offsets = memoryview(offsets).cast("I")  # of each id's token in the text
        self._text = text

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        """Returns what `Tokenizer.decode` would."""
        shown = (ORDINARY,) if skip_special_tokens else (ORDINARY, SPECIAL)
        tokens = [self.piece(i) for i in ids if i < len(self._kinds) and self._kinds[i] in shown]
        return str(self._decoder.decode(tokens)) if self._decoder else " ".join(tokens)

    def is_special(self, token_id: int) -> bool:
        return token_id < len(self._kinds) and self._kinds[token_id] == SPECIAL

    def piece(self, token_id: int) -> str:
        """Returns the token as the vocabulary has it, or an empty string for an unknown id."""
        if token_id >= len(self._kinds):
            return ""
        return self._text[self._offsets[token_id] : self._offsets[token_id + 1]].decode()


def serialize_decode_table(tokenizer: Tokenizer) -> list[bytes]:
    """Returns the arguments of `DecodeTable`. Raises ValueError if its cost is not bounded."""
    size = max(tokenizer.get_vocab().values()) + 1
    if size > MAX_TOKENS:
        raise ValueError(f"its ids run to {size - 1}, and the limit is {MAX_TOKENS - 1}")
    tokens = [tokenizer.id_to_token(i) for i in range(size)]
    special = {t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special}
    kinds = bytes(ABSENT if t is None else SPECIAL if t in special else ORDINARY for t in tokens)
    encoded = [(token or "").encode() for token in tokens]
    if max(map(len, encoded)) > MAX_TOKEN_BYTES:
        raise ValueError(f"a token is longer than the limit of {MAX_TOKEN_BYTES} bytes")
    if sum(map(len, encoded)) > MAX_VOCABULARY_BYTES:
        raise ValueError(f"its tokens are over the limit of {MAX_VOCABULARY_BYTES} bytes in all")
    offsets = array("I", accumulate(map(len, encoded), initial=0))
    return [_bounded_decoder(tokenizer), kinds, offsets.tobytes(), b"".join(encoded)]


def _bounded_decoder(tokenizer: Tokenizer) -> bytes:
    if tokenizer.decoder is None:
        return b"null"
    state: bytes = tokenizer.decoder.__getstate__()
    decoder = json.loads(state)
    steps = decoder.get("decoders", [decoder])
    if len(steps) > MAX_DECODER_STEPS or len(state) > MAX_DECODER_BYTES:
        raise ValueError(
            f"its decoder is over the limit of {MAX_DECODER_STEPS} steps or "
            f"{MAX_DECODER_BYTES} bytes"
        )
    for step in steps:
        if not _is_bounded(step):
            raise ValueError(f"its decoder has a {step['type']} step whose cost is not bounded")
    return state


def _is_bounded(step: dict[str, Any]) -> bool:
    if step["type"] == "Replace":  # no regex, and no growth
        pattern = step["pattern"].get("String", "")
        return 0 < len(pattern) <= 16 and len(step["content"].encode()) <= len(pattern.encode())
    if step["type"] == "Strip":  # stripping the end panics on a token that is all padding
        return bool(step["stop"] == 0)
    return step["type"] in ("ByteLevel", "ByteFallback", "Fuse", "Metaspace", "WordPiece")
