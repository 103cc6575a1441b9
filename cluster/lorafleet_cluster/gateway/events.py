"""An answer or a part of one, in a form that can be made and written a little at a time.

Messages that are joined on the wire read as one, with their lists joined.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lorafleet.v1 import inference_pb2 as pb
from lorafleet_deployments.protocol import Token

PACK_BYTES = 4 << 10  # about 150 log-probabilities


@dataclass(frozen=True)
class Part:
    message: pb.Generation
    # Serialized messages that hold only log-probabilities. These come before the message's own.
    of_the_prompt: Sequence[bytes] = ()  # shared with the prompt's other answers
    packed: Sequence[bytearray] = ()

    @property
    def has_logprobs(self) -> bool:
        return bool(self.of_the_prompt or self.packed or self.message.logprobs)

    def logprobs(self) -> Iterator[Sequence[pb.TokenLogprob]]:
        """The answer's own, a few at a time."""
        for each in self.packed:
            yield pb.Generation.FromString(bytes(each)).logprobs
        yield self.message.logprobs

    def on_the_wire(self) -> list[bytes | bytearray]:
        return [*self.of_the_prompt, *self.packed, self.message.SerializeToString()]


class Whole:
    """One answer's parts so far. Not as one message, which would keep all that it replaces."""

    def __init__(self) -> None:
        self._message = pb.Generation()
        self._text, self._reasoning = bytearray(), bytearray()
        self._of_the_prompt: list[bytes] = []
        self._packed: list[bytearray] = []

    def add(self, part: Part) -> None:
        """Takes the part's message apart."""
        message = part.message
        self._text += message.text.encode()
        self._reasoning += message.reasoning_content.encode()
        self._of_the_prompt += part.of_the_prompt
        if message.logprobs:
            pack(self._packed, pb.Generation(logprobs=message.logprobs).SerializeToString())
        if message.finish_reason or message.served.HasField("route"):
            message.ClearField("logprobs")
            message.ClearField("text")
            message.ClearField("reasoning_content")
            self._message.MergeFrom(message)
        else:
            self._message.token_ids.extend(message.token_ids)
            self._message.prompt_token_ids.extend(message.prompt_token_ids)
            self._message.tool_calls.extend(message.tool_calls)

    def joined(self) -> Part:
        self._message.text = self._text.decode()
        self._message.reasoning_content = self._reasoning.decode()
        self._text.clear()
        self._reasoning.clear()
        return Part(self._message, self._of_the_prompt, self._packed)


def pack(blocks: list[bytearray], data: bytes, size: int = PACK_BYTES) -> None:
    """Adds to the last block, unless that has reached the size."""
    if blocks and len(blocks[-1]) < size:
        blocks[-1] += data
    else:
        blocks.append(bytearray(data))


# An engine's log-probabilities, as the contract's messages.


LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold

Spell = Callable[[int], bytes]


def logprob_message(spell: Spell, token: Token, text_offset: int) -> pb.TokenLogprob:
    message = _message(spell, token.id, token.logprob or 0.0)
    message.text_offset = text_offset
    message.top.extend(_message(spell, token_id, logprob) for token_id, logprob in token.top)
    return message


def _message(spell: Spell, token_id: int, logprob: float) -> pb.TokenLogprob:
    utf8 = spell(token_id)
    return pb.TokenLogprob(
        token_id=token_id,
        text=utf8.decode(errors="replace"),
        utf8=utf8,
        logprob=max(logprob, LEAST_LOGPROB),
    )
