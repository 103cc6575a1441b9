"""Gives each model its tokenizer and chat template.

A base's run in the gateway's process. Those that a tenant wrote are code, and run in a sandbox.
"""

import asyncio
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from lorafleet.errors import ContextLengthError, InvalidRequestError
from lorafleet_cluster.gateway.access.cache import AsyncTTLCache
from lorafleet_cluster.gateway.inference.sandbox_pool import SandboxPool
from lorafleet_cluster.gateway.request import MAX_BODY_BYTES, Chat, Json, Prompt
from lorafleet_cluster.gateway.time_slicing import TimeSlicer
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.text.chat_template import render_unfinished
from lorafleet_deployments.text.sandbox import Sandbox, SandboxError, SandboxLimits
from lorafleet_deployments.text.tokenizer import DecodeTable
from lorafleet_store.blobs.store import BASES, BlobStore, tenant_area
from lorafleet_store.records import Base, TextFormat

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes visible bytes as themselves, and the others from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}

PIECES_AT_ONCE = 1024
KEPT_TOKENIZERS = 32  # of the bases, and as many again of tenants, who so cannot evict a base's


@dataclass(frozen=True)
class ModelTokenizer:
    """A base's tokenizer and chat template, which are trusted to run in this process."""

    tokenizer: Tokenizer
    text: TextFormat
    slicer: TimeSlicer
    share: Share  # of the tenant that it works for, in one request
    _bytes: dict[int, bytes] = field(default_factory=dict, init=False, compare=False)

    async def encode(
        self,
        prompt: Prompt,
        is_long: bool = False,
        add_special_tokens: bool | None = None,  # None: not to a chat, whose template writes them
        max_length: int | None = None,
    ) -> list[int]:
        """Returns a prompt's ids. Over `max_length` it loses its first, but for those added."""
        if isinstance(prompt, list):
            return prompt[-max_length:] if max_length else prompt
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)
        ids = await self._encode(prompt, is_long, add_special_tokens)
        if max_length and len(ids) > max_length:
            added = await self._encode("", False, True) if add_special_tokens else ()
            lead = [
                one for one, other in zip(added, ids[:max_length], strict=False) if one == other
            ]
            ids = [*lead, *ids[len(ids) - max_length + len(lead) :]]
        return self._to_list(ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the tokens' text, special tokens included."""
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=False))

    def piece(self, token_id: int) -> str:
        """Returns the token as the vocabulary spells it."""
        return self.tokenizer.id_to_token(token_id) or ""

    async def check_spelling_fits(self, token_ids: Sequence[int], param: str) -> None:
        """Refuses tokens whose text no body could hold. Each of a tenant's may have 2 KiB."""
        starts = range(0, len(token_ids), PIECES_AT_ONCE)
        batches = (map(self.piece, token_ids[at : at + PIECES_AT_ONCE]) for at in starts)
        lengths = await self.slicer.in_slices(self.share, (sum(map(len, b)) for b in batches))
        if sum(lengths) > MAX_BODY_BYTES:
            raise InvalidRequestError(
                f"The tokens spell over {MAX_BODY_BYTES:,} characters. Ask for fewer at a time.",
                param=param,
            )

    def is_special(self, token_id: int) -> bool:
        return token_id in special_ids(self.tokenizer)

    def is_base_token(self, token_id: int) -> bool:
        return self.piece(token_id) == self.tokenizer.id_to_token(token_id)

    async def token_id_of(self, text: str) -> int | None:
        """Returns the id of a text that is one token, or else None."""
        token_id: int | None = self.tokenizer.token_to_id(text)
        return token_id

    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's bytes, which may be only part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = _token_bytes(self.piece(token_id), self.decode([token_id]))
        return self._bytes[token_id]

    async def render(self, chat: Chat) -> str:
        return await self.slicer.call(self.share, partial(self._render, chat))

    async def decodes_like_base(self) -> bool:
        return True

    def _to_list(self, ids: Sequence[int]) -> list[int]:
        return list(ids)

    async def _encode(
        self, prompt: str | Chat, is_long: bool, add_special_tokens: bool
    ) -> Sequence[int]:
        """Encodes a long prompt in a thread. A short one takes less than the way there and back."""

        def encode() -> list[int]:
            text = prompt if isinstance(prompt, str) else self._render(prompt)
            return self._tokenize(text, add_special_tokens)

        run = self.slicer.in_a_thread if is_long else self.slicer.call
        return await run(self.share, encode)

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

        def render(messages: list[Json]) -> str:
            try:
                rendered = render_jinja_template(
                    [messages],
                    tools=tools,
                    chat_template=template,
                    add_generation_prompt=chat.add_generation_prompt,
                    **variables,
                )
            except Exception as error:  # an odd tool can make it raise anything
                message = f"The model's chat template refused: {error}"
                raise InvalidRequestError(message, param="messages") from None
            return str(rendered[0][0])

        return _prompt_text(chat, render)


def _prompt_text(chat: Chat, render: Callable[[list[Json]], str]) -> str:
    if not chat.continue_final_message:
        return render(chat.messages) + chat.prefill
    if (text := render_unfinished(render, chat.messages)) is None:
        raise InvalidRequestError(
            "The model's chat template leaves out the last message's content, so it cannot be "
            "continued. Leave out continue_final_message.",
            param="continue_final_message",
        )
    return text + chat.prefill


@lru_cache(KEPT_TOKENIZERS)
def special_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return frozenset(i for i, each in tokenizer.get_added_tokens_decoder().items() if each.special)


@dataclass(frozen=True)
class _TokenizerKey:
    """Tenants who pushed the same tokenizer share it, whichever of them it was fetched for."""

    digest: str
    share: Share = field(compare=False)


@dataclass(frozen=True)
class _OwnTokenizer:
    file: IO[bytes]  # for sandboxes to load; deleted once no cache or request holds this
    decode_table: DecodeTable
    agrees_with: dict[Tokenizer, bool] = field(default_factory=dict)  # by a base's tokenizer


class TokenizerCache:
    """Fetches tokenizers from the blob store, and keeps those used lately."""

    def __init__(
        self, blobs: BlobStore, slicer: TimeSlicer, sandboxes: SandboxPool | None = None
    ) -> None:
        self._blobs = blobs
        self._slicer = slicer
        self._sandboxes = sandboxes or SandboxPool(SandboxLimits())
        self._of_bases = AsyncTTLCache(self._fetch_base, KEPT_TOKENIZERS, ttl_s=math.inf)
        self._of_tenants = AsyncTTLCache(self._fetch_own, KEPT_TOKENIZERS, ttl_s=math.inf)

    async def get(
        self, share: Share, base: Base, own: TextFormat | None, is_sandboxed: bool = False
    ) -> ModelTokenizer:
        tokenizer, own = await self._of_bases.get(base.text.tokenizer), own or base.text
        if not is_sandboxed and _encodes_as(own, base.text):
            return ModelTokenizer(tokenizer, base.text, self._slicer, share)
        is_own = own.tokenizer != base.text.tokenizer
        own_tokenizer = (
            await self._of_tenants.get(_TokenizerKey(own.tokenizer, share)) if is_own else None
        )
        return _SandboxedTokenizer(
            tokenizer,
            own,
            self._slicer,
            share,
            own_tokenizer,
            self._sandboxes,
            base.context_length,
        )

    async def close(self) -> None:
        await self._sandboxes.close()
        self._of_tenants.clear()

    async def _fetch_base(self, digest: str) -> Tokenizer:
        with tempfile.NamedTemporaryFile() as file:
            await self._blobs.fetch(BASES, digest, Path(file.name))
            return await asyncio.to_thread(Tokenizer.from_file, file.name)

    async def _fetch_own(self, blob: _TokenizerKey) -> _OwnTokenizer:
        # Sandboxes know a tokenizer by its path, which the digest keeps from meaning another.
        file = tempfile.NamedTemporaryFile(prefix=f"lorafleet-{blob.digest}-")  # noqa: SIM115
        path = Path(file.name)
        try:
            await self._blobs.fetch(tenant_area(blob.share.tenant), blob.digest, path)
            with _as_invalid_request("tokenizer"):
                decode_table = await self._sandboxes.run(
                    blob.share, lambda box: box.decode_table(path)
                )
        except BaseException:
            file.close()
            raise
        return _OwnTokenizer(file, decode_table)


@dataclass(frozen=True)
class _SandboxedTokenizer(ModelTokenizer):
    """Renders in a sandbox, and encodes there too if the tokenizer is a tenant's."""

    own: _OwnTokenizer | None  # None: only the template is the tenant's
    sandboxes: SandboxPool
    context_length: int

    async def render(self, chat: Chat) -> str:
        return await self.sandboxes.run(self.share, lambda box: self._render_in(box, chat))

    def decode(self, token_ids: Sequence[int]) -> str:
        if self.own is None:
            return super().decode(token_ids)
        return self.own.decode_table.decode(token_ids, skip_special_tokens=False)

    def is_special(self, token_id: int) -> bool:
        return (
            self.own.decode_table.is_special(token_id) if self.own else super().is_special(token_id)
        )

    async def token_id_of(self, text: str) -> int | None:
        if self.own is None:
            return await super().token_id_of(text)
        file = Path(self.own.file.name)
        with _as_invalid_request("tokenizer"):
            ids = await self.sandboxes.run(self.share, lambda box: box.encode(file, text, False))
        return ids[0] if len(ids) == 1 else None

    async def decodes_like_base(self) -> bool:
        """Whether the base's ordinary tokens mean the same here. It may have added others."""
        if (own := self.own) is None:
            return True
        if self.tokenizer not in own.agrees_with:
            compare = partial(_agree, own.decode_table, self.tokenizer)
            own.agrees_with[self.tokenizer] = await self.slicer.in_a_thread(self.share, compare)
        return own.agrees_with[self.tokenizer]

    def _to_list(self, ids: Sequence[int]) -> list[int]:
        if self.own and len(ids) > self.context_length:  # before they become millions of integers
            raise ContextLengthError(
                f"The prompt's {len(ids)} tokens exceed the context of {self.context_length} "
                "tokens. Shorten the prompt."
            )
        return list(ids)

    async def _encode(
        self, prompt: str | Chat, is_long: bool, add_special_tokens: bool
    ) -> Sequence[int]:
        if self.own is None and isinstance(prompt, str):
            return await super()._encode(prompt, is_long, add_special_tokens)
        return await self.sandboxes.run(
            self.share, lambda box: self._encode_in(box, prompt, add_special_tokens)
        )

    def piece(self, token_id: int) -> str:
        return self.own.decode_table.piece(token_id) if self.own else super().piece(token_id)

    def _render_in(self, sandbox: Sandbox, chat: Chat) -> str:
        template, variables = self._template_for(chat), self._variables_for(chat)

        def render(messages: list[Json]) -> str:
            return sandbox.render(
                template, variables, messages, chat.tools, chat.add_generation_prompt
            )

        with _as_invalid_request("chat template"):
            return _prompt_text(chat, render)

    def _encode_in(
        self, sandbox: Sandbox, prompt: str | Chat, add_special_tokens: bool
    ) -> Sequence[int]:
        if isinstance(prompt, Chat):
            prompt = self._render_in(sandbox, prompt)
        if self.own is None:
            return self._tokenize(prompt, add_special_tokens)
        with _as_invalid_request("tokenizer"):
            return sandbox.encode(Path(self.own.file.name), prompt, add_special_tokens)


def _agree(own: DecodeTable, base: Tokenizer) -> bool:
    special = special_ids(base)
    ids = [i for i in range(base.get_vocab_size()) if i not in special]
    return bool(own.decode(ids, skip_special_tokens=True) == base.decode_batch([ids])[0])


def _encodes_as(own: TextFormat, base: TextFormat) -> bool:
    """Whether an adapter's prompts are its base's, so only its stops and defaults differ."""
    template = base.chat_template or ""
    names = [name for name in own.special_tokens | base.special_tokens if name in template]
    return (own.tokenizer, own.chat_template) == (base.tokenizer, base.chat_template) and all(
        own.special_tokens.get(name) == base.special_tokens.get(name) for name in names
    )


@contextmanager
def _as_invalid_request(part: str) -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        raise InvalidRequestError(
            f"The adapter's {part} {error}. Change the prompt, or push the adapter again with "
            f"another {part}."
        ) from None


def _token_bytes(piece: str, text: str) -> bytes:
    """Returns a token's bytes, from its spelling in the vocabulary and its decoded text."""
    if text != piece and (fallback := FALLBACK.fullmatch(piece)):
        return bytes.fromhex(fallback[1])
    if UNFINISHED in text and all(character in BYTES for character in piece):
        return bytes(BYTES[character] for character in piece)
    if piece.replace(SPACE_MARK, " ") == f" {text}":  # the decoder took it for a text's first
        return f" {text}".encode()
    return text.encode()
