"""A prompt, as the beginning of its answers."""

import asyncio
import codecs
from collections.abc import Iterator, Sequence

from lorafleet.v1 import inference_pb2 as pb
from lorafleet_cluster.gateway.text.detokenizing import Decoder
from lorafleet_cluster.gateway.text.logprobs import logprob_message
from lorafleet_cluster.gateway.text.parts import pack
from lorafleet_deployments.engines.contract import Token


class Echo:
    """Made once, and shared by all the prompt's answers."""

    def __init__(self, decoder: Decoder, prompt: str | Sequence[int]) -> None:
        self.text = ""
        self.packed: list[bytes] = []  # its log-probabilities, as a `Part` has them
        self._codec, self._decode = decoder.codec, decoder.decode
        self._prompt = prompt
        self._is_begun = False
        self._is_made = asyncio.Event()

    async def make(self, tokens: Sequence[Token]) -> None:
        """`tokens` are the prompt's, if their log-probabilities were asked for."""
        if not self._is_begun:
            self._is_begun = True
            await self._codec.processors.in_slices(self._codec.share, self._steps(tokens))
            self._is_made.set()
        await self.wait()

    async def wait(self) -> None:
        """For the answer that makes it. If that fails, so does the request."""
        await self._is_made.wait()

    def _steps(self, tokens: Sequence[Token]) -> Iterator[None]:
        prompt, spell = self._prompt, self._codec.spell
        text = self.text = prompt if isinstance(prompt, str) else self._decode(prompt)
        utf8, characters = text.encode(), codecs.getincrementaldecoder("utf-8")("replace")
        position = offset = 0  # in bytes, and in characters
        blocks: list[bytearray] = []
        for token in tokens:
            rated = pb.Generation(prompt_logprobs=[logprob_message(spell, token, offset)])
            pack(blocks, rated.SerializeToString())
            piece = spell(token.id)
            if not utf8.startswith(piece, position):  # the tokenizer added it, or a space to it
                piece = self._decode([token.id]).encode()
            position += len(piece)
            offset = min(offset + len(characters.decode(piece)), len(text))
            yield
        self.packed = list(map(bytes, blocks))
