import asyncio
import json
import socket
import threading
from contextlib import suppress
from unittest.mock import patch

import grpc
import psutil
import pytest

from lorafleet.errors import (
    ContextLengthError,
    InvalidRequestError,
    OverloadedError,
    QuotaExceededError,
)
from lorafleet.v1 import inference_pb2 as pb
from lorafleet.v1.inference_pb2_grpc import InferenceServiceStub
from lorafleet_cluster.gateway.inference.preprocess import MAX_ANSWER_LOGPROBS
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.request import MAX_ANSWERS
from tests.cluster.gateway.scripted import CONTEXT, KEY, running_gateway, until

pytestmark = pytest.mark.slow

RUNNING = 2 * (1 + 3)  # on each replica: one in its engine, and three waiting beside it


@pytest.fixture
async def gateway(store, tmp_path):
    async with running_gateway(store, tmp_path, gateway={"max_queued": 8}, places=1) as gateway:
        yield gateway


def no_tokenizing():
    return patch.object(ModelTokenizer, "encode", side_effect=AssertionError)


async def test_a_flood_is_refused_and_leaves_room_for_others(gateway):
    async def flood(client, count, num_refused):
        calls = [client.model("b").complete("Hi", max_tokens=2) for _ in range(count)]
        tasks = list(map(asyncio.ensure_future, calls))
        await until(lambda: sum(task.done() for task in tasks) >= num_refused)
        return tasks

    gateway.replicas.go.clear()
    async with gateway.client() as operator, gateway.http() as http:
        await operator.tenant("other").create()
        tasks = await flood(operator, 40, num_refused=40 - RUNNING - 4)
        with no_tokenizing():
            refusal = await http.post("/v1/completions", json={"model": "b", "prompt": "Hi"})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")

        async with gateway.client((await operator.tenant("other").create_key()).secret) as other:
            others = await flood(other, 3, num_refused=1)
            gateway.replicas.go.set()
            await asyncio.wait(tasks + others)
    errors = [[each.exception() for each in group] for group in (tasks, others)]
    assert [group.count(None) for group in errors] == [RUNNING + 4, 2]
    assert {(type(e), e.retry_after) for group in errors for e in group if e} == {
        (OverloadedError, 1)
    }
    assert (await gateway.bill())["requests"] == RUNNING + 6


async def test_a_request_is_let_in_with_all_its_answers(gateway):
    async with gateway.client() as client:
        assert len(await client.model("b").complete_many(["Hi"], max_tokens=2, n=50)) == 50


async def test_many_answers_leave_room_for_others_too(store, tmp_path):
    async with running_gateway(store, tmp_path, places=1) as gateway, gateway.client() as client:
        gateway.replicas.go.clear()
        calls = [client.model("b").complete_many(["Hi"], max_tokens=1, n=128) for _ in range(4)]
        tasks = list(map(asyncio.ensure_future, calls))
        await until(lambda: sum(task.done() for task in tasks) >= 2)
        gateway.replicas.go.set()
        await asyncio.wait(tasks)
    assert (
        sum(isinstance(task.exception(), OverloadedError) for task in tasks) == 2
    )  # of 512 places


async def test_the_largest_request_takes_only_its_tenants_half_of_the_queue(gateway):
    gateway.replicas.go.clear()
    async with gateway.client() as client:
        await client.tenant("other").create()
        call = client.model("b").complete_many(["Hi", "Ho"], max_tokens=1, n=MAX_ANSWERS // 2)
        trainer, queued = (
            asyncio.ensure_future(call),
            gateway.parts.services.inference._pipeline.dispatcher.queued,
        )

        def num_queued():
            return sum(load.requests for load in queued().values())

        await until(lambda: num_queued() == MAX_ANSWERS - RUNNING)
        with pytest.raises(OverloadedError):
            await client.model("b").complete("Hi", max_tokens=1)
        async with gateway.client((await client.tenant("other").create_key()).secret) as other:
            visitor = asyncio.ensure_future(other.model("b").complete("Hi", max_tokens=1))
            await until(lambda: visitor.done() or num_queued() > MAX_ANSWERS - RUNNING)
            gateway.replicas.go.set()
            await visitor
        assert [each.index for each in await trainer] == list(range(MAX_ANSWERS))
    tenants = [request.tenant for _, request in gateway.replicas.attempts]
    assert tenants.index("other") < 2 * RUNNING


async def test_long_prompts_are_bounded_and_leave_threads_for_others(gateway):
    begun, go = [], threading.Event()

    def tokenize(_, text, add_special_tokens):
        begun.append(text)
        if len(text) > 2:
            go.wait(60)
        return [1]

    async with gateway.client() as client:
        await client.tenant("other").create()
        secret = (await client.tenant("other").create_key()).secret
        with patch.object(ModelTokenizer, "_tokenize", tokenize):
            calls = [client.model("b").complete("a" * 3000, max_tokens=1) for _ in range(80)]
            tasks = list(map(asyncio.ensure_future, calls))
            await until(lambda: sum(task.done() for task in tasks) == 80 - 8 - 64)
            assert all("requests open" in str(task.exception()) for task in tasks if task.done())
            async with gateway.client(secret) as other:
                await other.model("b").complete("Hi", max_tokens=1)
            assert len(begun) == 2 + 1
            go.set()
            await asyncio.gather(*tasks, return_exceptions=True)


async def test_limits_come_before_tokenizing(gateway):
    async with gateway.client() as client:
        model = client.model("b")
        with no_tokenizing():
            with pytest.raises(ContextLengthError, match="characters"):
                await model.complete("a" * 33 * CONTEXT)
            with pytest.raises(ContextLengthError, match="characters"):
                await model.chat([{"role": "user", "name": "a" * CONTEXT, "content": ""}] * 33)
            with pytest.raises(InvalidRequestError, match="8192"):
                await model.chat([{"role": "user", "content": "a"}] * 8193)
        await client.tenant("default").update(quotas={"requests_per_minute": 1})
        await model.complete("Hi", max_tokens=1)
        with no_tokenizing(), pytest.raises(QuotaExceededError):
            await model.complete("Hi", max_tokens=1)


async def call_over_grpc(gateway, max_tokens):
    options = [("grpc.http2.bdp_probe", 0)]  # or its window grows to megabytes
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{gateway.grpc_port}", options)
    request = pb.StreamGenerateRequest(
        model="b", prompts=[{"text": "Hi"}], options={"max_tokens": max_tokens, "logprobs": 20}
    )
    metadata = [("authorization", f"Bearer {KEY}")]
    call = InferenceServiceStub(channel).StreamGenerate(request, metadata=metadata)
    await call.read()
    return channel, call


async def post(gateway, body, length):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", gateway.http_port))
    reader, writer = await asyncio.open_connection(sock=connection)
    head = f"host: here\r\nauthorization: Bearer {KEY}\r\ncontent-length: {length}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    return reader, writer


async def test_a_slow_reader_holds_no_place_and_loses_nothing(gateway):
    channel, call = await call_over_grpc(gateway, 400)
    async with channel:
        await until(lambda: not gateway.replicas.num_running)
        assert (await gateway.bill())["output_tokens"] < 400
        assert len([await call.read() for _ in range(399)][-1].token_ids) == 1
        assert await call.read() is grpc.aio.EOF
        assert await call.code() == grpc.StatusCode.OK


async def test_unread_tokens_count_against_the_quota(gateway):
    async with gateway.client() as client:
        await client.tenant("default").update(quotas={"tokens_per_minute": 300})
        channel, _ = await call_over_grpc(gateway, 1000)
        async with channel:
            await until(lambda: not gateway.replicas.num_running)
            async with asyncio.timeout(60):
                bucket = "lorafleet:tenant:default:rate:tokens_per_minute"
                while float(await gateway.store.hget(bucket, "amount") or 0) < 600:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            assert (await gateway.bill())["output_tokens"] < 600


async def test_an_unread_whole_answer_is_let_go(store, tmp_path, monkeypatch):
    def is_connected():
        sockets = psutil.Process().net_connections("tcp")
        return any(each.raddr and each.laddr.port == gateway.http_port for each in sockets)

    monkeypatch.setattr("lorafleet_cluster.gateway.api.http.CLIENT_TIMEOUT_S", 0.5)
    async with running_gateway(store, tmp_path) as gateway:
        body = json.dumps({"model": "b", "prompt": "Hi", "max_tokens": 2000, "logprobs": 20})
        reader, writer = await post(gateway, body, len(body))
        assert b"200" in await reader.readline()
        await until(lambda: not is_connected())
        writer.close()


async def test_a_client_that_stops_reading_is_dropped(gateway, monkeypatch):
    async def is_running():
        return await gateway.store.exists("lorafleet:tenant:default:running")

    async def dropped():
        async with asyncio.timeout(60):
            while await is_running():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    for module in ("api.grpc.calls", "api.dialect"):
        monkeypatch.setattr(f"lorafleet_cluster.gateway.{module}.CLIENT_TIMEOUT_S", 0.3)
    async with gateway.client() as client:
        await client.tenant("default").update(quotas={"concurrent_requests": 9})

    channel, call = await call_over_grpc(gateway, None)
    async with channel:
        await dropped()
        with suppress(grpc.RpcError):
            while await call.read():
                pass
        assert await call.code() == grpc.StatusCode.DEADLINE_EXCEEDED

    options = {"max_tokens": MAX_ANSWER_LOGPROBS // 21, "logprobs": 20, "stream": True}
    body = json.dumps({"model": "b", "prompt": "Hi"} | options)
    reader, writer = await post(gateway, body, len(body))
    assert b"200" in await reader.readline()
    await dropped()
    assert b"[DONE]" not in await reader.read()
    writer.close()
    assert gateway.replicas.num_running == 0


async def test_a_body_that_never_ends_is_refused(gateway, monkeypatch):
    monkeypatch.setattr("lorafleet_cluster.gateway.api.dialect.CLIENT_TIMEOUT_S", 0.1)
    reader, writer = await post(gateway, "{", length=100)
    assert b"to arrive" in await reader.readuntil(b"}}")
    writer.close()
