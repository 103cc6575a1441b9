"""The part of a tokenizer that turns ids into text, in a form that is safe outside the sandbox.

Loading a whole tokenizer holds the GIL and runs its regexes. This is a few flat buffers of bounded
size, and a decoder whose work is in proportion to the tokens that it is given.
"""

import json
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tokenizers import Tokenizer

MAX_TOKENS = 2**20
MAX_TOKEN_BYTES = 2048
MAX_VOCABULARY_BYTES = 16 * 2**20
MAX_DECODER_STEPS = 8
MAX_DECODER_BYTES = 2048

ABSENT, ORDINARY, SPECIAL = range(3)


class Spelling:
    def __init__(self, decoder: bytes, kinds: bytes, offsets: bytes, text: bytes) -> None:
        no_tokens = {"type": "BPE", "vocab": {}, "merges": []}
        shell = json.dumps({"model": no_tokens, "decoder": json.loads(decoder)})
        self._decoder = Tokenizer.from_str(shell).decoder
        self._kinds = kinds  # one for each id
        self._offsets = memoryview(offsets).cast("I")  # of each id's token in the text
        self._text = text

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        """As `Tokenizer.decode` does."""
        shown = (ORDINARY,) if skip_special_tokens else (ORDINARY, SPECIAL)
        tokens = [self.piece(i) for i in ids if i < len(self._kinds) and self._kinds[i] in shown]
        return str(self._decoder.decode(tokens)) if self._decoder else " ".join(tokens)

    def is_special(self, token_id: int) -> bool:
        return token_id < len(self._kinds) and self._kinds[token_id] == SPECIAL

    def piece(self, token_id: int) -> str:
        """The token as the vocabulary has it, or nothing."""
        if token_id >= len(self._kinds):
            return ""
        return self._text[self._offsets[token_id] : self._offsets[token_id + 1]].decode()


def take_apart(tokenizer: Tokenizer) -> list[bytes]:
    """The arguments of its `Spelling`. Raises ValueError if their cost would not be bounded."""
    size = max(tokenizer.get_vocab().values()) + 1
    if size > MAX_TOKENS:
        raise ValueError(f"its ids run to {size - 1}, and the limit is {MAX_TOKENS - 1}")
    tokens = [tokenizer.id_to_token(i) for i in range(size)]
    special = {t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special}
    kinds = bytes(ABSENT if t is None else SPECIAL if t in special else ORDINARY for t in tokens)
    spelled = [(token or "").encode() for token in tokens]
    if max(map(len, spelled)) > MAX_TOKEN_BYTES:
        raise ValueError(f"a token is longer than the limit of {MAX_TOKEN_BYTES} bytes")
    if sum(map(len, spelled)) > MAX_VOCABULARY_BYTES:
        raise ValueError(f"its tokens are over the limit of {MAX_VOCABULARY_BYTES} bytes in all")
    offsets = array("I", accumulate(map(len, spelled), initial=0))
    return [_bounded_decoder(tokenizer), kinds, offsets.tobytes(), b"".join(spelled)]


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
