"""Gives each model its codec, and keeps what a tenant wrote out of the gateway's process."""

import asyncio
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from tokenizers import Tokenizer

from lorafleet.errors import ContextLengthError, InvalidRequestError
from lorafleet_cluster.gateway.lookup.memo import Memo
from lorafleet_cluster.gateway.request import Chat
from lorafleet_cluster.gateway.text.codec import KEPT_TOKENIZERS, Codec, special_ids
from lorafleet_cluster.gateway.text.sandboxes import Sandboxes
from lorafleet_cluster.gateway.timesharing import Processors
from lorafleet_deployments.sharing.shares import Share
from lorafleet_store.blobs import BASES, Blobs, tenant_area
from lorafleet_store.records import Base, TextFormat
from lorafleet_store.sandbox.process import Limits, Sandbox, SandboxError
from lorafleet_store.sandbox.spelling import Spelling


@dataclass(frozen=True)
class _Blob:
    """Tenants who pushed the same tokenizer share it, whichever of them it was fetched for."""

    digest: str
    share: Share = field(compare=False)


@dataclass(frozen=True)
class _OwnTokenizer:
    file: IO[bytes]  # for sandboxes to load; deleted once no cache or request holds this
    spelling: Spelling
    agrees_with: dict[Tokenizer, bool] = field(default_factory=dict)  # by a base's tokenizer


class Codecs:
    def __init__(
        self, blobs: Blobs, processors: Processors, sandboxes: Sandboxes | None = None
    ) -> None:
        self._blobs = blobs
        self._processors = processors
        self._sandboxes = sandboxes or Sandboxes(Limits())
        self._of_bases = Memo(self._fetch_base, KEPT_TOKENIZERS, keep_s=math.inf)
        self._of_tenants = Memo(self._fetch_own, KEPT_TOKENIZERS, keep_s=math.inf)

    async def get(
        self, share: Share, base: Base, own: TextFormat | None, is_sandboxed: bool = False
    ) -> Codec:
        tokenizer, own = await self._of_bases.get(base.text.tokenizer), own or base.text
        if not is_sandboxed and _encodes_as(own, base.text):
            return Codec(tokenizer, base.text, self._processors, share)
        is_own = own.tokenizer != base.text.tokenizer
        own_tokenizer = await self._of_tenants.get(_Blob(own.tokenizer, share)) if is_own else None
        return _TenantCodec(
            tokenizer,
            own,
            self._processors,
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

    async def _fetch_own(self, blob: _Blob) -> _OwnTokenizer:
        # Sandboxes know a tokenizer by its path, which the digest keeps from meaning another.
        file = tempfile.NamedTemporaryFile(prefix=f"lorafleet-{blob.digest}-")  # noqa: SIM115
        path = Path(file.name)
        try:
            await self._blobs.fetch(tenant_area(blob.share.tenant), blob.digest, path)
            with _blaming("tokenizer"):
                spelling = await self._sandboxes.run(blob.share, lambda box: box.spelling(path))
        except BaseException:
            file.close()
            raise
        return _OwnTokenizer(file, spelling)


@dataclass(frozen=True)
class _TenantCodec(Codec):
    own: _OwnTokenizer | None  # None: only the template is the tenant's
    sandboxes: Sandboxes
    context_length: int

    async def render(self, chat: Chat) -> str:
        return await self.sandboxes.run(self.share, lambda box: self._render_in(box, chat))

    def decode(self, token_ids: Sequence[int]) -> str:
        if self.own is None:
            return super().decode(token_ids)
        return self.own.spelling.decode(token_ids, skip_special_tokens=False)

    def is_special(self, token_id: int) -> bool:
        return self.own.spelling.is_special(token_id) if self.own else super().is_special(token_id)

    async def token_of(self, text: str) -> int | None:
        if self.own is None:
            return await super().token_of(text)
        file = Path(self.own.file.name)
        with _blaming("tokenizer"):
            ids = await self.sandboxes.run(self.share, lambda box: box.encode(file, text, False))
        return ids[0] if len(ids) == 1 else None

    async def spells_as_its_base(self) -> bool:
        """Whether the base's ordinary tokens mean the same here. It may have added others."""
        if (own := self.own) is None:
            return True
        if self.tokenizer not in own.agrees_with:
            compare = partial(_agree, own.spelling, self.tokenizer)
            own.agrees_with[self.tokenizer] = await self.processors.in_a_thread(self.share, compare)
        return own.agrees_with[self.tokenizer]

    async def _encode(self, prompt: str | Chat, is_long: bool) -> list[int]:
        if self.own is None and isinstance(prompt, str):
            return await super()._encode(prompt, is_long)
        return await self.sandboxes.run(self.share, lambda box: self._encode_in(box, prompt))

    def _piece(self, token_id: int) -> str:
        return self.own.spelling.piece(token_id) if self.own else super()._piece(token_id)

    def _render_in(self, sandbox: Sandbox, chat: Chat) -> str:
        template, variables = self._template_for(chat), self._variables_for(chat)
        with _blaming("chat template"):
            return sandbox.render(template, variables, chat.messages, chat.tools) + chat.prefill

    def _encode_in(self, sandbox: Sandbox, prompt: str | Chat) -> list[int]:
        is_text = isinstance(prompt, str)
        if isinstance(prompt, Chat):
            prompt = self._render_in(sandbox, prompt)
        if self.own is None:
            return self._tokenize(prompt, add_special_tokens=False)
        with _blaming("tokenizer"):
            ids = sandbox.encode(Path(self.own.file.name), prompt, add_special_tokens=is_text)
        if len(ids) > self.context_length:  # before they become millions of Python's integers
            raise ContextLengthError(
                f"The prompt's {len(ids)} tokens exceed the context of {self.context_length} "
                "tokens. Shorten the prompt."
            )
        return ids.tolist()


def _agree(own: Spelling, base: Tokenizer) -> bool:
    special = special_ids(base)
    ids = [i for i in range(base.get_vocab_size()) if i not in special]
    return bool(own.decode(ids, skip_special_tokens=True) == base.decode_batch([ids])[0])


def _encodes_as(own: TextFormat, base: TextFormat) -> bool:
    """Then only its stop tokens and its defaults are its own."""
    template = base.chat_template or ""
    names = [name for name in own.special_tokens | base.special_tokens if name in template]
    return (own.tokenizer, own.chat_template) == (base.tokenizer, base.chat_template) and all(
        own.special_tokens.get(name) == base.special_tokens.get(name) for name in names
    )


@contextmanager
def _blaming(part: str) -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        raise InvalidRequestError(
            f"The adapter's {part} {error}. Change the prompt, or push the adapter again with "
            f"another {part}."
        ) from None
