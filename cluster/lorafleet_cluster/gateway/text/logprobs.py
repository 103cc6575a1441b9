"""An engine's log-probabilities, as the contract's messages."""

from collections.abc import Callable

from lorafleet.v1 import inference_pb2 as pb
from lorafleet_deployments.engines.contract import Token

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
