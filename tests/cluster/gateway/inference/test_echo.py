"""A prompt is scored once, however many answers echo it."""

from contextlib import aclosing

import pytest

from lorafleet.errors import UnavailableError
from lorafleet_store.blobs.disk import StorageError
from tests.cluster.gateway.scripted import running_gateway, until

pytestmark = pytest.mark.slow

PROMPTS = ["Hi", "Bye"]


@pytest.fixture
async def gateway(store, tmp_path):
    async with running_gateway(store, tmp_path) as gateway, gateway.client() as client:
        gateway.model = client.model("b")
        yield gateway


def scored(gateway):
    requests = [request for _, request in gateway.replicas.attempts]
    return [len(each.prompt) for each in requests if each.sampling.prompt_logprobs is not None]


def echoes(answers):
    return [(a.text, [(t.text, t.logprob) for t in a.prompt_logprobs]) for a in answers]


def expected(prompts, text, n):
    return [(p + text, [(letter, -2) for letter in p]) for p in prompts for _ in range(n)]


@pytest.mark.parametrize(("text", "num_runs"), [("", 2), ("ab", 128)])
async def test_every_answer_carries_what_one_has_scored(gateway, text, num_runs):
    options = {"echo": True, "logprobs": 0, "max_tokens": len(text), "n": 64}
    answers = await gateway.model.complete_many(PROMPTS, **options)
    assert echoes(answers) == expected(PROMPTS, text, 64)
    assert all(answer.finish_reason == "length" and answer.served.replica for answer in answers)
    assert (scored(gateway), len(gateway.replicas.attempts)) == ([2, 3], num_runs)
    assert sum(answer.usage.prompt_tokens for answer in answers) == 5
    assert (await gateway.bill())["prompt_tokens"] == 5


async def test_a_bare_echo_takes_one_run_in_a_stream_too(gateway):
    stream = gateway.model.stream_complete("Hi", echo=True, max_tokens=0, n=3)
    assert [(part.index, part.text) async for part in stream] == [(0, "Hi"), (1, "Hi"), (2, "Hi")]
    assert len(gateway.replicas.attempts) == 1


@pytest.mark.parametrize(
    ("fault", "num_scorings"),
    [("dies at once", 2), ("dies", 1)],
    ids=["before it has scored", "and is resumed"],
)
async def test_the_scoring_answers_replica_fails(gateway, fault, num_scorings):
    gateway.replicas.faults = [fault]
    options = {"echo": True, "logprobs": 0, "max_tokens": 5, "n": 3}
    answers = await gateway.model.complete_many(["Hi"], **options)
    assert echoes(answers) == expected(["Hi"], "abcde", 3)
    assert len(scored(gateway)) == num_scorings


async def test_the_others_do_not_wait_for_a_scoring_answer_that_has_failed(gateway):
    async def failing_last(request, *rest):
        if request.sampling.prompt_logprobs is not None:
            await until(lambda: len(replicas.attempts) == 2 and not replicas.num_running)
            raise StorageError("The blob store is down.")
        async with aclosing(generate(request, *rest)) as replies:
            async for reply in replies:
                yield reply

    replicas = gateway.replicas
    generate, replicas.generate = replicas.generate, failing_last
    with pytest.raises(UnavailableError, match="blob store"):
        await gateway.model.complete_many(["Hi"], echo=True, logprobs=0, max_tokens=5, n=3)
