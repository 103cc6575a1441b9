"""Incremental detokenizing, and the search for stop strings in its text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lorafleet_cluster.gateway.inference.tokenizer import UNFINISHED, ModelTokenizer

MAX_PENDING = 16  # tokens; without a bound, each step would decode a whole run of them again


@dataclass(frozen=True)
class Decoder:
    """Decodes tokens, and shows only the special ones that a request wants."""

    tokenizer: ModelTokenizer
    skip_special_tokens: bool | None = None  # None: the base's, but not an adapter's own
    sought: Collection[str] = ()  # stop strings and tags. A token that one of them holds is text

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(filter(self.shows, token_ids)))

    def shows(self, token_id: int) -> bool:
        if self.skip_special_tokens is False or not self.tokenizer.is_special(token_id):
            return True
        if self.skip_special_tokens is None and not self.tokenizer.is_base_token(token_id):
            return True
        return any(self.tokenizer.token_bytes(token_id) in each.encode() for each in self.sought)


class Detokenizer:
    """Turns tokens into text as they come, never cutting a character.

    A token's text depends on its neighbours, so each is decoded together with those just before.
    """

    def __init__(self, decoder: Decoder, before: Sequence[int]) -> None:
        """With nothing `before`, SentencePiece drops the space that it puts before a first word."""
        self._shows, self._decode = decoder.shows, decoder.tokenizer.decode
        tails = (list(filter(self._shows, before[-length:])) for length in range(4, 9))
        self._context = next((t for t in tails if not self._decode(t).startswith(UNFINISHED)), [])
        self._pending: list[int] = []
        self._owed = ""  # an unfinished character at the end of the context, not yet sent

    def add(self, token_id: int) -> str:
        if not self._shows(token_id):
            return ""
        self._pending.append(token_id)
        text = self.flush()
        is_unfinished = text.endswith(UNFINISHED)
        if (not text or is_unfinished) and len(self._pending) < MAX_PENDING:
            return ""
        if text:
            self._context, self._owed = self._pending, UNFINISHED if is_unfinished else ""
        self._pending = []
        return text.removesuffix(UNFINISHED)

    def flush(self) -> str:
        """Returns whatever `add` has kept back."""
        before = self._decode(self._context).removesuffix(self._owed)
        after = self._decode(self._context + self._pending)
        # A prompt of token ids may end inside a character, which the answer then completes.
        return after[len(before if after.startswith(before) else before.rstrip(UNFINISHED)) :]


class StopChecker:
    """Watches a stream of text for stop strings, which may span its pieces."""

    def __init__(self, strings: Sequence[str], includes_string: bool = False) -> None:
        self.is_reached = False
        self.found: str | None = None  # the stop string, once it is reached
        self._strings = strings
        self._includes_string = includes_string
        self._unsent = ""  # text that may yet turn out to begin one

    def add(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now known to be the answer's.

        Unless it `may_stop`, a stop string that ends in this piece is passed over for good.
        """
        if not self._strings:
            return text
        text, num_seen, self._unsent = self._unsent + text, len(self._unsent), ""
        starts = ((text.find(s, max(num_seen - len(s) + 1, 0)), s) for s in self._strings)
        if may_stop and (found := [(start, string) for start, string in starts if start >= 0]):
            self.is_reached = True
            start, self.found = min(found)
            return text[:start] + (self.found if self._includes_string else "")
        safe = min(unmatched_length(text, string) for string in self._strings)
        self._unsent = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._unsent


def unmatched_length(text: str, string: str) -> int:
    """Returns the length of `text`, without an end of it that could grow into `string`."""
    start = text.find(string[0], max(len(text) - len(string), 0))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return len(text) if start < 0 else start
