"""The gateway's side. `tests/chaos` kills real replicas."""

import asyncio
from contextlib import nullcontext
from string import ascii_lowercase
from unittest.mock import Mock

import pytest

from lorafleet.errors import UnavailableError
from lorafleet_cluster.gateway.access.rate_limits import RunGate
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.routing.dispatcher import RoutingOptions
from lorafleet_cluster.gateway.routing.failover import dispatch_with_failover
from lorafleet_cluster.gateway.routing.replica_client import ReplicaError
from lorafleet_deployments.config import Pool
from lorafleet_deployments.protocol import EngineOutput, EngineRequest, Token
from lorafleet_store.blobs.disk import StorageError
from lorafleet_store.records import Base
from tests.cluster.gateway.scripted import LETTERS, running_gateway, until

pytestmark = pytest.mark.slow


@pytest.fixture
async def gateway(store, tmp_path, request):
    pool = getattr(request, "param", {})
    async with running_gateway(store, tmp_path, pool) as gateway, gateway.client() as client:
        gateway.model = client.model("b")
        yield gateway


async def streamed(gateway, parts, **options):
    async for part in gateway.model.stream_complete("Hi", max_tokens=10, **options):
        parts.append(part)
    return "".join(part.text for part in parts)


@pytest.mark.parametrize(
    ("gateway", "fault"),
    [({}, "dies"), ({}, "ends"), ({"stall_s": 0.5}, "hangs")],
    indirect=["gateway"],
)
async def test_a_stream_goes_on_elsewhere_and_is_billed_once(gateway, fault):
    gateway.replicas.faults = [fault]
    assert await streamed(gateway, parts := [], presence_penalty=1) == ascii_lowercase[:10]
    (first, begun), (second, resumed) = gateway.replicas.attempts
    assert [part.served.replica for part in parts] == [first] * 3 + [second] * 7
    assert first != second
    assert (resumed.generated, resumed.sampling) == (tuple(LETTERS[:3]), begun.sampling)
    assert parts[-1].served.timings.fetch_seconds == 8
    assert await gateway.bill() == {"requests": 1, "prompt_tokens": 2, "output_tokens": 10}


async def test_an_answer_with_an_added_token_goes_on_only_where_that_is_read():
    pools = (Pool(name="vllm", hardware="cuda"), Pool(name="builtin"))
    model = ResolvedModel("a@1", Base.model_construct(vocab_size=256), None, pools)
    offered = []

    async def dispatch(model, *_):
        offered.append([pool.name for pool in model.pools])
        if len(offered) == 1:
            yield Mock(reply=Mock(output=EngineOutput((Token(256),))), seconds={})
            raise ReplicaError("It died.", "builtin")

    (gate := RunGate()).opened.set()
    options = RoutingOptions(Mock(), Mock(gate=lambda: nullcontext(gate)), False, Mock(), Mock(), 0)
    request = EngineRequest("r", "acme", "d", (1,), 9)
    async for _ in dispatch_with_failover(Mock(dispatch=dispatch), model, request, options):
        pass
    assert offered == [["vllm", "builtin"], ["builtin"]]


async def test_a_stop_string_may_span_two_replicas(gateway):
    gateway.replicas.faults = ["dies"]
    assert await streamed(gateway, [], stop=["cde"]) == "ab"
    assert gateway.replicas.num_running == 0


async def test_there_is_no_third_attempt(gateway):
    gateway.replicas.faults = ["dies", "dies"]
    with pytest.raises(UnavailableError, match="replica was lost"):
        await streamed(gateway, parts := [])
    assert "".join(part.text for part in parts) == ascii_lowercase[:6]
    assert len(gateway.replicas.attempts) == 2


async def test_a_failure_of_storage_is_not_the_replicas(gateway):
    gateway.replicas.faults = [StorageError("The blob store is down.")]
    gateway.replicas.unwell = set(gateway.replicas.names)  # so a suspicion would last
    with pytest.raises(UnavailableError, match="blob store"):
        await streamed(gateway, [])
    answers = await gateway.model.complete_many(list("abcdefghij"), max_tokens=9)
    assert len({answer.served.replica for answer in answers}) == 2


async def test_a_replica_that_has_failed_gets_nothing_until_it_answers(gateway):
    replicas = gateway.replicas
    replicas.faults = ["dies"]

    async def used():
        answers = await gateway.model.complete_many(list("abcdefghij"), max_tokens=9)
        return {answer.served.replica for answer in answers}

    await streamed(gateway, [])
    assert await used() == set(replicas.names) - replicas.unwell
    replicas.unwell.clear()
    async with asyncio.timeout(60):
        while await used() != set(replicas.names):
            pass


async def test_with_no_other_replica_a_stream_waits_for_one(gateway):
    replicas = gateway.replicas
    replicas.faults = ["dies"] * 2
    with pytest.raises(UnavailableError):
        await streamed(gateway, [])
    waiting = asyncio.create_task(streamed(gateway, []))
    replicas.unwell.remove("r2")
    await until(waiting.done)
    assert (waiting.result(), replicas.attempts[-1][0]) == (ascii_lowercase[:10], "r2")


@pytest.mark.parametrize("gateway", [{"engine": "vllm"}], indirect=True)
async def test_a_whole_answer_with_a_penalty_is_resumed_on_vllm_too(gateway):
    gateway.replicas.faults = ["dies"]
    answers = await gateway.model.complete_many(["Hi"], max_tokens=10, presence_penalty=1, n=2)
    assert [(a.text, len(a.token_ids)) for a in answers] == [(ascii_lowercase[:10], 10)] * 2
    assert [len(request.generated) for _, request in gateway.replicas.attempts] == [0, 0, 3]
    assert await gateway.bill() == {"requests": 1, "prompt_tokens": 2, "output_tokens": 20}


async def test_a_second_attempt_keeps_its_group_and_its_kind_of_logprobs(gateway):
    gateway.replicas.faults = ["dies"]
    options = {"max_tokens": 9, "logprobs": 0, "logprobs_mode": "processed_logprobs"}
    answers = await gateway.model.complete_many(["Hi"], n=2, **options)
    assert [len(answer.logprobs) for answer in answers] == [9, 9]
    first, _, resumed = (request for _, request in gateway.replicas.attempts)
    assert resumed.generated
    assert (resumed.group, resumed.sampling.reports_processed) == (first.group, True)
