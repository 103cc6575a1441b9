"""A running gateway takes new settings for its pools."""

import asyncio

import pytest

from lorafleet.errors import ContextLengthError, OverloadedError
from lorafleet_deployments.config import BaseSource
from tests.cluster.gateway.scripted import running_gateway, until


def base(**pool):
    return BaseSource.model_validate({"model": "b", "pools": [{"name": "p"} | pool]})


@pytest.mark.parametrize(
    "pool",
    [
        {"min_replicas": 0, "max_replicas": 3, "host_cache": "1.5GiB", "env": {"N": "0123"}},
        {"hardware": "hpu", "tensor_parallel": 2, "adapters": ["a@1", "acme/b@2"]},
    ],
)
def test_settings_survive_their_journey_as_json(pool):
    assert BaseSource.model_validate(base(**pool).model_dump(mode="json")) == base(**pool)


async def test_new_limits_apply_at_once_and_spare_an_open_request(store, tmp_path):
    async with running_gateway(store, tmp_path) as gateway, gateway.client() as client:
        model = client.model("b")
        await model.complete([1] * 20, max_tokens=1)
        gateway.replicas.go.clear()
        opened = asyncio.ensure_future(model.complete([1] * 20, max_tokens=3))
        await until(lambda: len(gateway.replicas.attempts) == 2)

        gateway.parts.reconfigure(base(context_length=10, max_rank=8, max_replicas=5))
        gateway.replicas.go.set()
        assert len((await opened).token_ids) == 3
        with pytest.raises(ContextLengthError):
            await model.complete([1] * 20, max_tokens=1)
        assert (await client.bases())[0].pools[0].max_rank == 8
        assert (await gateway.scrape_after(3)).total("max_replicas") == 5


async def test_the_queue_shrinks_with_its_pool(store, tmp_path):
    pool = {"max_replicas": 100}
    async with running_gateway(store, tmp_path, pool, places=1) as gateway:
        gateway.parts.reconfigure(base(max_requests=1))
        gateway.replicas.go.clear()
        async with gateway.client() as client:
            calls = [client.model("b").complete_many(["Hi"], max_tokens=1, n=128) for _ in range(3)]
            tasks = list(map(asyncio.ensure_future, calls))
            await until(lambda: any(task.done() for task in tasks))
            gateway.replicas.go.set()
            await asyncio.wait(tasks)
    assert {type(task.exception()) for task in tasks} == {OverloadedError, type(None)}
