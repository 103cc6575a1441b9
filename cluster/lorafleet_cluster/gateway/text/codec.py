"""A model's template and tokenizer: prompts to token ids, and what each id stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.request import Chat, Prompt
from lorafleet_cluster.gateway.text.token_bytes import token_bytes
from lorafleet_cluster.gateway.timesharing import Processors
from lorafleet_deployments.sharing.shares import Share
from lorafleet_store.records import TextFormat

KEPT_TOKENIZERS = 32  # of the bases, and as many again of tenants, who so cannot evict a base's


@dataclass(frozen=True)
class Codec:
    """Runs its template and tokenizer in this process, so they must be a base's."""

    tokenizer: Tokenizer
    text: TextFormat
    processors: Processors
    share: Share  # of the tenant that it works for, in one request
    _spelt: dict[int, bytes] = field(default_factory=dict, init=False, compare=False)

    async def encode(self, prompt: Prompt, is_long: bool = False) -> list[int]:
        return prompt if isinstance(prompt, list) else await self._encode(prompt, is_long)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens too."""
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=False))

    def is_special(self, token_id: int) -> bool:
        return token_id in special_ids(self.tokenizer)

    def is_the_bases(self, token_id: int) -> bool:
        return self._piece(token_id) == self.tokenizer.id_to_token(token_id)

    async def token_of(self, text: str) -> int | None:
        """None unless it is one token."""
        token_id: int | None = self.tokenizer.token_to_id(text)
        return token_id

    def spell(self, token_id: int) -> bytes:
        """A token may be only part of a character."""
        if token_id not in self._spelt:
            self._spelt[token_id] = token_bytes(self._piece(token_id), self.decode([token_id]))
        return self._spelt[token_id]

    async def render(self, chat: Chat) -> str:
        return await self.processors.call(self.share, partial(self._render, chat))

    async def spells_as_its_base(self) -> bool:
        return True

    async def _encode(self, prompt: str | Chat, is_long: bool) -> list[int]:
        """A short prompt takes less time than the way to a thread and back."""

        def encode() -> list[int]:
            if isinstance(prompt, str):
                return self._tokenize(prompt, add_special_tokens=True)
            # A template writes its own special tokens.
            return self._tokenize(self._render(prompt), add_special_tokens=False)

        run = self.processors.in_a_thread if is_long else self.processors.call
        return await run(self.share, encode)

    def _piece(self, token_id: int) -> str:
        return self.tokenizer.id_to_token(token_id) or ""

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch call lets go of the GIL.
        (encoding,) = self.tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def _template_for(self, chat: Chat) -> str:
        if not chat.messages:
            raise InvalidRequestError("The chat has no messages. Send one.", param="messages")
        if self.text.chat_template is None:
            raise InvalidRequestError("This model has no chat template. Send a text prompt.")
        return self.text.chat_template

    def _variables_for(self, chat: Chat) -> dict[str, Any]:
        return self.text.special_tokens | chat.variables

    def _render(self, chat: Chat) -> str:
        template, variables = self._template_for(chat), self._variables_for(chat)
        tools: Any = chat.tools
        try:
            rendered = render_jinja_template(
                [chat.messages],
                tools=tools,
                chat_template=template,
                add_generation_prompt=True,
                **variables,
            )
        except Exception as error:  # an odd tool can make it raise anything
            message = f"The model's chat template refused: {error}"
            raise InvalidRequestError(message, param="messages") from None
        return str(rendered[0][0]) + chat.prefill


@lru_cache(KEPT_TOKENIZERS)
def special_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return frozenset(i for i, each in tokenizer.get_added_tokens_decoder().items() if each.special)
