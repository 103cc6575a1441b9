import asyncio

import pytest

from lorafleet_deployments.engines.vllm.adapters import LoadThrottle

HOUR_S = 3600


async def gets_a_turn_at_once(pacer):
    async def take_turn():
        async with pacer.acquire():
            pass

    task = asyncio.create_task(take_turn())
    await asyncio.sleep(0)
    return not task.cancel()


async def test_loads_go_one_at_a_time():
    pacer = LoadThrottle(is_decoding=lambda: False)
    async with pacer.acquire():
        assert not await gets_a_turn_at_once(pacer)
    assert await gets_a_turn_at_once(pacer)


@pytest.mark.parametrize("is_decoding", [True, False])
async def test_a_load_delays_the_next_only_while_requests_run(is_decoding):
    pacer = LoadThrottle(lambda: is_decoding)
    async with pacer.acquire():
        pacer.record_load(HOUR_S)

    assert await gets_a_turn_at_once(pacer) is not is_decoding
    assert pacer.counters()["load_stall_ms"] == (1000 * HOUR_S if is_decoding else 0)
