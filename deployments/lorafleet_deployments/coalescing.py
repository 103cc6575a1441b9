"""A message costs far more than a token in it, so tokens that come fast travel together."""

import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from lorafleet_deployments.engines.contract import Output, Token

GAP_PER_STREAM_S = 0.005
LEAST_GAP_S, MOST_GAP_S = 0.04, 0.15  # 256 streams then fit in what one gateway can relay


async def coalesced(
    outputs: AsyncIterator[Output], num_streams: Callable[[], int]
) -> AsyncGenerator[Output, None]:
    """The first and last outputs never wait, so a prompt is never held back."""
    tokens: tuple[Token, ...] = ()
    due = -math.inf
    async for output in outputs:
        tokens += output.tokens
        if (now := time.monotonic()) >= due or output.finish_reason:
            due = now + min(max(GAP_PER_STREAM_S * num_streams(), LEAST_GAP_S), MOST_GAP_S)
            yield Output(tokens, output.finish_reason, output.prompt)
            tokens = ()
