"""Requests under way, when their key or tenant is ended through another gateway."""

import asyncio
import json
from contextlib import AsyncExitStack, aclosing, suppress
from datetime import UTC, datetime, timedelta
from string import ascii_lowercase
from unittest.mock import patch

import grpc
import pytest
import redis

from lorafleet.errors import LorafleetError, TenantSuspendedError
from lorafleet.v1 import inference_pb2 as pb
from lorafleet.v1.inference_pb2_grpc import InferenceServiceStub
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.inference.pipeline import InferencePipeline
from lorafleet_cluster.gateway.inference.preprocess import MAX_ANSWER_LOGPROBS
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_deployments.runtime.logs import current_request_id
from lorafleet_store.tenant_deletion import delete_tenant
from lorafleet_store.tenants.api_keys import ApiKeys, Grant
from lorafleet_store.tenants.tenants import Tenants
from tests.catalog import ACTOR, add_tenant, add_versions, shares
from tests.cluster.gateway.scripted import running_gateway, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_polls")]

RUNNING, WAITING = 2, 6  # on the two replicas together
ANSWER = ascii_lowercase[:10]
SUSPENDED, INVALID = "TENANT_SUSPENDED", "INVALID_API_KEY"


@pytest.fixture
async def gateway(store, tmp_path):
    async with AsyncExitStack() as stack:
        gateway = await stack.enter_async_context(running_gateway(store, tmp_path, places=1))
        stack.callback(gateway.replicas.go.set)
        await add_tenant(store, "t", quotas={"concurrent_requests": 99})
        gateway.key = await new_key(store, "key")
        gateway.replicas.go.clear()
        yield gateway


async def new_key(store, name, **settings):
    return await ApiKeys(store).create(
        Grant(id=name, tenant="t", scopes={"infer"}, **settings), ACTOR
    )


async def suspend(store):
    await Tenants(store).update("t", lambda t: t.model_copy(update={"state": "suspended"}), ACTOR)


async def delete(store):
    await delete_tenant(store, "t", ACTOR)


async def revoke(store):
    await ApiKeys(store).revoke("t", "key", ACTOR)


async def over_grpc(gateway, key, stream=False, n=1):
    """Each of these gives the answers' text, or the error's reason."""
    async with gateway.client(key) as client:
        model = client.model("b")
        try:
            if stream:
                return "".join([p.text async for p in model.stream_complete("Hi", max_tokens=10)])
            return "".join(a.text for a in await model.complete_many(["Hi"], max_tokens=10, n=n))
        except LorafleetError as error:
            return error.reason


async def over_http(gateway, key, stream=False):
    body = {"model": "b", "prompt": "Hi", "max_tokens": 10, "stream": stream}
    async with gateway.http() as http:
        http.headers["authorization"] = f"Bearer {key}"
        lines = (await http.post("/v1/completions", json=body)).text.replace("data: ", "")
    chunks = [json.loads(line) for line in lines.splitlines() if line.startswith("{")]
    if error := chunks[-1].get("error"):
        return error["code"].upper()
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


async def crowd(gateway, key):
    """Of every kind: some running, some waiting on a replica, and some in the gateway's queue."""
    kinds = [(call, stream) for call in (over_grpc, over_http) for stream in (False, True)] * 3
    calls = [asyncio.create_task(call(gateway, key, stream)) for call, stream in kinds]
    await until_open(gateway, len(calls))
    await until(lambda: gateway.replicas.num_running == RUNNING + WAITING)
    return calls


async def until_open(gateway, count):
    async with asyncio.timeout(30):
        while await gateway.store.zcard("lorafleet:tenant:t:running") != count:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def ended(*calls):
    return await asyncio.wait_for(asyncio.gather(*calls), 30)


@pytest.mark.parametrize(("end", "reason"), [(suspend, SUSPENDED), (delete, INVALID)])
async def test_all_of_a_tenants_requests_stop(gateway, end, reason):
    calls = await crowd(gateway, gateway.key)
    await end(gateway.store)
    assert set(await ended(*calls)) == {reason}
    assert (gateway.replicas.num_running, len(gateway.replicas.attempts)) == (0, RUNNING + WAITING)
    await until_open(gateway, 0)


async def test_a_revoked_key_keeps_only_its_running_answers(gateway):
    calls = await crowd(gateway, gateway.key)
    successor = asyncio.create_task(over_grpc(gateway, await new_key(gateway.store, "next")))
    await until_open(gateway, len(calls) + 1)
    await revoke(gateway.store)
    await until_open(gateway, RUNNING + 1)
    gateway.replicas.go.set()
    assert sorted(await ended(*calls)) == [INVALID] * (len(calls) - RUNNING) + [ANSWER] * RUNNING
    assert await successor == ANSWER
    assert (await gateway.bill())["requests"] == RUNNING + 1


async def test_so_does_a_key_that_expires(gateway):
    running = [asyncio.create_task(over_grpc(gateway, gateway.key)) for _ in range(RUNNING)]
    await until(lambda: gateway.replicas.num_running == RUNNING)
    expires = datetime.now(UTC) + timedelta(hours=1)
    key = await new_key(gateway.store, "brief", expires=expires)
    with patch("lorafleet_cluster.gateway.access.auth.datetime") as clock:
        clock.now.return_value = expires - timedelta(seconds=0.2)
        assert await ended(over_grpc(gateway, key), over_http(gateway, key)) == [INVALID] * 2
    gateway.replicas.go.set()
    assert await ended(*running) == [ANSWER] * RUNNING


async def revoke_and_be_heard(gateway):
    """A request that has to wait shows when the gateway has heard."""
    witness = asyncio.create_task(over_grpc(gateway, gateway.key))
    await until_open(gateway, 2)
    await revoke(gateway.store)
    assert await ended(witness) == [INVALID]


async def test_a_request_that_has_begun_gets_all_its_answers_and_second_attempts(gateway):
    gateway.replicas.faults = ["dies"]
    call = asyncio.create_task(over_grpc(gateway, gateway.key, n=12))
    await until(lambda: gateway.replicas.num_running == RUNNING + WAITING)
    await revoke_and_be_heard(gateway)
    gateway.replicas.go.set()
    assert await ended(call) == [ANSWER * 12]
    assert len(gateway.replicas.attempts) == 12 + 1


async def test_what_has_outlived_its_key_stops_with_its_tenant(gateway):
    call = asyncio.create_task(over_grpc(gateway, gateway.key, n=RUNNING))
    await until(lambda: gateway.replicas.num_running == RUNNING)
    await revoke_and_be_heard(gateway)
    await suspend(gateway.store)
    assert await ended(call) == [INVALID]


async def test_a_stopped_answer_is_billed_only_for_what_was_streamed(gateway):
    gateway.replicas.faults = ["hangs"] * 2  # after three tokens
    gateway.replicas.go.set()
    calls = [asyncio.create_task(over_http(gateway, gateway.key, each)) for each in (False, True)]
    await until(lambda: len(gateway.replicas.attempts) == 2)
    async with asyncio.timeout(30):
        while (await gateway.bill())["output_tokens"] < 3:
            pass
    await suspend(gateway.store)
    assert await ended(*calls) == [SUSPENDED] * 2
    assert await gateway.bill() == {"requests": 1, "prompt_tokens": 2, "output_tokens": 3}


async def test_a_client_that_is_not_reading_is_stopped_too(gateway):
    gateway.replicas.go.set()
    options = {"max_tokens": MAX_ANSWER_LOGPROBS // 21, "logprobs": 20}
    headers = {"authorization": f"Bearer {gateway.key}"}
    request = pb.StreamGenerateRequest(model="b", prompts=[{"text": "Hi"}], options=options)
    body = {"model": "b", "prompt": "Hi", "stream": True} | options
    small_window = [("grpc.http2.bdp_probe", 0)]
    async with (
        grpc.aio.insecure_channel(f"127.0.0.1:{gateway.grpc_port}", small_window) as channel,
        gateway.http() as http,
        http.stream("POST", "/v1/completions", json=body, headers=headers) as response,
    ):
        call = InferenceServiceStub(channel).StreamGenerate(request, metadata=[*headers.items()])
        await call.read()
        before, billed = None, await gateway.bill()
        while billed != before:  # until both streams have filled their buffers
            await asyncio.sleep(0.1)
            before, billed = billed, await gateway.bill()
        await suspend(gateway.store)
        await until_open(gateway, 0)
        assert gateway.replicas.num_running == 0

        assert "tenant_suspended" in (await response.aread()).decode().split("data: ")[-1]
        with suppress(grpc.RpcError):
            while await call.read():
                pass
        assert await call.code() == grpc.StatusCode.PERMISSION_DENIED


async def test_a_request_is_stopped_while_it_is_planned(gateway, monkeypatch):
    async def encode(*_):
        await suspend(gateway.store)
        with suppress(asyncio.CancelledError):  # as redis-py may
            await asyncio.Future()
        await asyncio.Future()

    monkeypatch.setattr("lorafleet_cluster.gateway.access.auth.CANCEL_AGAIN_S", 0.2)
    with patch.object(ModelTokenizer, "encode", encode):
        assert await ended(over_http(gateway, gateway.key)) == [SUSPENDED]


async def test_a_request_that_is_let_in_just_after_the_change_is_stopped(gateway):
    async def slowly(resolver, name):
        """A caller gets its answer after the news that outdates it."""
        tenant = await look_up(resolver, name)
        if current_request_id() and not witness.done():
            await suspend(gateway.store)
            await ended(witness)
        return tenant

    witness, look_up = asyncio.create_task(over_grpc(gateway, gateway.key)), ModelResolver.tenant
    await until(lambda: gateway.replicas.num_running)
    with patch.object(ModelResolver, "tenant", slowly):
        assert await ended(over_grpc(gateway, gateway.key)) == [SUSPENDED]


async def test_a_look_up_that_fails_is_made_again_however_late(gateway):
    async def failing(*_):
        failures.append(None)
        raise redis.ConnectionError

    call, failures = asyncio.create_task(over_grpc(gateway, gateway.key)), []
    await until(lambda: gateway.replicas.num_running)
    revoker = gateway.parts.services.inference._pipeline.auth.revoker
    with patch.object(revoker, "_refusals", failing):
        await suspend(gateway.store)
        await until(lambda: len(failures) >= 2)
        revoker._recently_changed.clear()  # as after a long outage
    assert await ended(call) == [SUSPENDED]


@pytest.mark.parametrize(("end", "reason"), [(suspend, SUSPENDED), (revoke, INVALID)])
async def test_a_promotion_that_is_warming_moves_nothing(store, tmp_path, end, reason):
    async def end_and_wait(*_):
        await end(store)
        await asyncio.Future()

    await add_versions(store, 2)
    key = await ApiKeys(store).create(Grant(id="key", tenant="t", scopes={"manage"}), ACTOR)
    async with running_gateway(store, tmp_path) as gateway, gateway.client(key) as client:
        gateway.parts.services.management.warmer.warm_before_alias_move = end_and_wait
        with pytest.raises(LorafleetError) as refusal:
            await client.model("a").promote(1)
    assert (refusal.value.reason, await shares(store)) == (reason, {2: 1})


async def test_a_stream_that_is_stopped_at_its_first_part_gets_that_and_its_status(
    gateway, monkeypatch
):
    async def stopped_at_once(*arguments):
        async with aclosing(parts(*arguments)) as each:
            async for part in each:
                refusal = TenantSuspendedError()
                asyncio.get_running_loop().call_soon(gateway.parts.abort_requests, refusal)
                yield part

    parts = InferencePipeline.stream
    monkeypatch.setattr(InferencePipeline, "stream", stopped_at_once)
    gateway.replicas.go.set()
    delivered = []
    async with gateway.client(gateway.key) as client:
        with pytest.raises(TenantSuspendedError):  # noqa: PT012
            async for part in client.model("b").stream_complete("Hi", max_tokens=10):
                delivered += part.token_ids
    assert len(delivered) == (await gateway.bill())["output_tokens"] > 0
