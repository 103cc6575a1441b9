"""Prompts to token ids, and token ids back to text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from adapter_store.records import TextFormat
from cluster.gateway.request import Chat, Prompt
from lorafleet.errors import InvalidRequestError

UNFINISHED = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    text: TextFormat

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        # A template writes its own special tokens. Only the batch call lets go of the GIL.
        (encoding,) = self.tokenizer.encode_batch_fast(
            [self._render(prompt) if isinstance(prompt, Chat) else prompt],
            add_special_tokens=not isinstance(prompt, Chat),
        )
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=True))

    def spell(self, token_id: int) -> str:
        return str(self.tokenizer.decode([token_id], skip_special_tokens=False))

    def _render(self, chat: Chat) -> str:
        if not chat.messages:
            raise InvalidRequestError("The chat has no messages. Send at least one.")
        if self.text.chat_template is None:
            raise InvalidRequestError("This model has no chat template. Send a text prompt.")
        variables: dict[str, Any] = self.text.special_tokens
        try:
            rendered = render_jinja_template(
                [chat.messages],
                chat_template=self.text.chat_template,
                add_generation_prompt=True,
                **variables,
            )
        except TemplateError as error:
            raise InvalidRequestError(f"The model's chat template refused: {error}") from None
        return str(rendered[0][0])


class Detokenizer:
    """Text for tokens as they come, never cut inside a character.

    A token's text depends on its neighbours, so each is decoded together with those just before.
    """

    def __init__(self, codec: Codec, prompt: Sequence[int]) -> None:
        self._codec = codec
        tails = (list(prompt[-length:]) for length in range(4, 9))
        self._told = next((t for t in tails if not codec.decode(t).startswith(UNFINISHED)), [])
        self._untold: list[int] = []

    def add(self, token_id: int) -> str:
        self._untold.append(token_id)
        text = self.rest()
        if not text or text.endswith(UNFINISHED):
            return ""
        self._told, self._untold = self._untold, []
        return text

    def rest(self) -> str:
        """Whatever `add` has kept back."""
        before = self._codec.decode(self._told)
        after = self._codec.decode(self._told + self._untold)
        # A prompt of token ids may end inside a character, which the answer then completes.
        return after[len(before if after.startswith(before) else before.rstrip(UNFINISHED)) :]
