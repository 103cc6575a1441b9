from unittest import mock

import pytest

from lorafleet_deployments.coalescing import coalesced
from lorafleet_deployments.engines.contract import Output, Token

PROMPT = (Token(8), Token(9, -1.0))


@pytest.mark.parametrize(
    ("num_streams", "sizes"), [(1, [1] * 8), (18, [1, 2, 2, 2, 1]), (9999, [1, 4, 3])]
)
async def test_a_busy_replica_sends_fewer_and_longer_messages(num_streams, sizes):
    async def every_48_ms():
        for step in range(8):
            time.monotonic.return_value = 0.048 * step
            yield Output((Token(step),), "length" if step == 7 else None, () if step else PROMPT)

    with mock.patch("lorafleet_deployments.coalescing.time") as time:
        outputs = [output async for output in coalesced(every_48_ms(), lambda: num_streams)]
    assert [len(output.tokens) for output in outputs] == sizes
    assert [token.id for output in outputs for token in output.tokens] == list(range(8))
    assert [output.prompt for output in outputs] == [PROMPT] + [()] * (len(sizes) - 1)
    assert [output.finish_reason for output in outputs] == [None] * (len(sizes) - 1) + ["length"]
