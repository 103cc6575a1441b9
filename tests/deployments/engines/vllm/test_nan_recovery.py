"""Recovery when a NaN fails a whole batch, which it does on a Gaudi and not on a CPU."""

import asyncio

import pytest

from lorafleet.errors import UnavailableError
from lorafleet_deployments.engines.base import OutputQueue
from lorafleet_deployments.engines.vllm.nan_recovery import NanRecovery
from lorafleet_deployments.engines.vllm.translation import NOT_FINITE, NonFiniteError
from lorafleet_deployments.protocol import EngineOutput, Token
from tests.deployments.engines.harness import collect, make_request

ERRORS = {"huge": NonFiniteError, "neighbour": UnavailableError}


class Batch:
    """Gives each request a token, and then waits. Only `huge` overflows when it is probed."""

    def __init__(self):
        self.queues, self.num_resets = [], 0

    async def generate(self, request):
        if request.generated:
            if request.digest == "huge":
                raise NonFiniteError(NOT_FINITE)
            return
        self.queues.append(queue := OutputQueue())
        queue.put(EngineOutput((Token(5, 0.0),)))
        async for output in queue:
            yield output

    def fail(self, error):
        for queue in self.queues:
            queue.put(error)

    async def reset(self, reason):
        self.num_resets += 1
        self.fail(reason)
        await asyncio.sleep(0)


@pytest.mark.parametrize("order", [("neighbour", "huge"), ("huge", "neighbour")], ids="-".join)
async def test_a_reader_that_comes_back_after_the_recovery_starts_no_other(order):
    batch = Batch()
    recovery = NanRecovery(batch.generate, batch.reset)
    streams = {name: recovery.generate(make_request(name, [3, 4], 9)) for name in order}
    for stream in streams.values():
        await anext(stream)

    batch.fail(NonFiniteError(NOT_FINITE))
    for name, stream in streams.items():
        with pytest.raises(ERRORS[name]):
            await collect(stream)
        assert batch.num_resets == 2  # before the probes, and after them
