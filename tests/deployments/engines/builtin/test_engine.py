"""What the built-in engine promises beyond the contract."""

import asyncio
import shutil
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest

from lorafleet.errors import AdapterRefusedError, InvalidRequestError, LorafleetError
from lorafleet_deployments.engines.builtin import core
from lorafleet_deployments.engines.builtin.scheduler import ScheduledChunk
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import SamplingParams
from lorafleet_store.tensors.module_update import ModuleUpdate
from tests.deployments.engines.harness import (
    HEADER,
    TOLERANCE,
    answer_all,
    assert_matches_peft,
    collect,
    ids,
    load,
    make_request,
    read_updates,
    teacher_forced,
    write_canonical,
)
from tests.models import CONTEXT_LENGTH, VOCAB_SIZE, load_peft, make_adapter, random_prompt

pytestmark = pytest.mark.slow

ONE_CONTEXT = 1024 * CONTEXT_LENGTH  # bytes of the tiny model's KV cache
PROMPT = random_prompt(seed=0, length=20)
QUERY = "model.layers.0.self_attn.q_proj"
A, B = np.ones((2, 128), np.float32), np.ones((128, 2), np.float32)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return make_adapter(base, tmp_path_factory.mktemp("adapter"), seed=0)


@pytest.fixture(scope="module")
def file(adapter):
    return write_canonical(read_updates(adapter), adapter)


async def test_adapters_share_forward_passes(start, base, file):
    engine = start(base)
    for digest in "abc":
        await load(engine, digest, file)
    await answer_all(engine, [make_request(d, PROMPT, 200) for d in [*"abca", None]])

    counters = engine.counters()
    assert counters["max_adapters_in_batch"] == 3
    assert counters["output_tokens"] == 1000
    assert counters["steps"] < 400
    assert counters["running_requests"] == counters["kv_pages_used"] == 0


async def test_a_long_prompt_takes_several_steps(start, base, adapter, file):
    engine = start(base)
    await load(engine, "a", file)
    request = make_request("a", random_prompt(seed=1, length=500), 3)
    assert_matches_peft(await collect(engine.generate(request)), load_peft(base, adapter), request)
    assert engine.counters()["steps"] > 3


async def test_preempted_requests_give_pefts_answers(start, base, adapter, file):
    engine = start(base, kv_cache_bytes=ONE_CONTEXT)
    await load(engine, "a", file)
    requests = [make_request(d, random_prompt(i, 90), 50) for i, d in enumerate(["a", None] * 3)]
    answers = await answer_all(engine, requests)

    assert engine.counters()["preemptions"] > 0
    oracles = {"a": load_peft(base, adapter), None: load_peft(base)}
    for request, tokens in zip(requests, answers, strict=True):
        assert_matches_peft(tokens, oracles[request.digest], request)


async def test_preemption_leaves_random_answers_as_they_were(start, base):
    cramped, roomy = start(base, kv_cache_bytes=ONE_CONTEXT), start(base)
    requests = [
        make_request(None, PROMPT, 150, SamplingParams(1.0, seed=seed)) for seed in range(6)
    ]
    assert await answer_all(cramped, requests) == await answer_all(roomy, requests)
    assert cramped.counters()["preemptions"] > roomy.counters()["preemptions"] == 0


async def test_a_prompt_that_is_left_half_read_is_not_read_again(start, base):
    stepper = core.EngineCore(start(base, threads=1)._model_runner)
    request = make_request(None, random_prompt(seed=1, length=500), 1)
    for sequence in (Sequence(request, VOCAB_SIZE), Sequence(request, VOCAB_SIZE)):
        stepper.scheduler.add(sequence)
        results = stepper.step()
        stepper.scheduler.remove(sequence)
    assert_matches_peft(results[0].outcome.tokens, load_peft(base), request)


async def test_an_abort_stops_the_work_and_frees_pages_and_adapter(start, base, file):
    engine = start(base)
    prepared = await engine.prepare("a", file)
    await engine.load("a", prepared)
    remains = weakref.ref(prepared.lora)
    del prepared
    stream = engine.generate(make_request("a", PROMPT, CONTEXT_LENGTH - len(PROMPT)))
    await anext(stream)
    await stream.aclose()
    await engine.unload("a")
    await collect(engine.generate(make_request(None, PROMPT, 1)))  # queued behind the abort

    counters = engine.counters()
    assert counters["running_requests"] == counters["kv_pages_used"] == 0
    assert counters["output_tokens"] < CONTEXT_LENGTH - len(PROMPT)
    assert remains() is None


@pytest.mark.parametrize("value", [np.nan, 1e30])
async def test_non_finite_logits_fail_that_request_alone(start, base, tmp_path, value):
    engine = start(base)
    await load(
        engine, "bad", write_canonical({QUERY: ModuleUpdate(A * value, B * value)}, tmp_path)
    )
    request = make_request(None, PROMPT, 30)
    neighbour = asyncio.create_task(collect(engine.generate(request)))
    with pytest.raises(LorafleetError, match="not finite"):
        await collect(engine.generate(make_request("bad", random_prompt(1, 60), 5)))

    heir = await collect(engine.generate(request))  # of the failed request's pages
    assert_matches_peft(await neighbour, load_peft(base), request)
    assert_matches_peft(heir, load_peft(base), request)
    assert engine.counters()["kv_pages_used"] == 0


async def test_a_crash_fails_every_stream_and_the_health_check(start, base, monkeypatch):
    def crash(*_):
        raise MemoryError("no room")

    engine = start(base)
    monkeypatch.setattr(
        "lorafleet_deployments.engines.builtin.model_runner.ModelRunner.forward", crash
    )
    streams = [collect(engine.generate(make_request(None, PROMPT, 5))) for _ in range(3)]
    for outcome in await asyncio.gather(*streams, return_exceptions=True):
        assert isinstance(outcome, LorafleetError)
        assert "no room" in str(outcome)
    with pytest.raises(LorafleetError, match="no room"):
        await engine.check_health()
    with pytest.raises(LorafleetError, match="no room"):
        await anext(engine.generate(make_request(None, PROMPT, 5)))


async def test_closing_ends_the_engines_threads(start, base, file):
    def own_threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("lorafleet")}

    before = own_threads()
    engine = start(base, threads=3)
    await load(engine, "a", file)
    assert len(own_threads() - before) == 5
    await engine.close()
    assert own_threads() == before


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ()},
        {"prompt": (VOCAB_SIZE,)},
        {"max_tokens": CONTEXT_LENGTH},
        {"generated": (1, 2)},
    ],
    ids=str,
)
async def test_a_request_that_would_stop_the_loop_is_refused(start, base, fields):
    engine, request = start(base), make_request(None, PROMPT, 2)
    with pytest.raises(InvalidRequestError):
        await anext(engine.generate(replace(request, **fields)))
    assert len(ids(await collect(engine.generate(request)))) == 2


async def test_prepare_refuses_a_file_that_does_not_fit(start, base, tmp_path):
    with pytest.raises(AdapterRefusedError, match="do not fit"):
        await start(base).prepare(
            "a", write_canonical({QUERY: ModuleUpdate(gain=A[0, 1:])}, tmp_path)
        )


async def test_prepare_refuses_to_activate_lora_on_the_embedding(start, base, tmp_path):
    header = HEADER.model_copy(update={"activation_tokens": (5, 6)})
    updates = {"model.embed_tokens": ModuleUpdate(np.ones((2, VOCAB_SIZE), np.float32), B)}
    with pytest.raises(AdapterRefusedError, match="Activation tokens"):
        await start(base).prepare("a", write_canonical(updates, tmp_path, header))


async def test_a_preempted_prompts_logprobs_are_computed_once_in_blocks(start, base, monkeypatch):
    model, num_rows = start(base, threads=1)._model_runner, []
    logits = model.head.logits
    monkeypatch.setattr(model.head, "logits", lambda x, b: num_rows.append(len(x)) or logits(x, b))
    request = make_request(None, random_prompt(1, 400), 1, SamplingParams(prompt_logprobs=0))
    sequence = Sequence(request, VOCAB_SIZE)
    sequence.cache.pages.append(range(13))
    for first, end in [(0, 150), (0, 100), (100, 380), (380, 400)]:
        model.forward([ScheduledChunk(sequence, first, end)])

    rest = sequence.prompt_logprobs[1:]
    expected = teacher_forced(load_peft(base), rest, replace(request, prompt=request.prompt[:1]))
    assert ids(sequence.prompt_logprobs) == list(request.prompt)
    assert [token.logprob for token in rest] == pytest.approx(
        expected[range(len(rest)), ids(rest)].tolist(), abs=TOLERANCE
    )
    assert max(num_rows) <= 32


async def test_a_base_without_a_tokenizer_refuses_schemas_alone(start, base, tmp_path):
    shutil.copytree(base, tmp_path / "base", ignore=shutil.ignore_patterns("tokenizer*"))
    engine = start(tmp_path / "base", threads=1)
    request = make_request(None, PROMPT, 2, stop_token_ids=frozenset({0}))
    with pytest.raises(InvalidRequestError, match="tokenizer"):
        await anext(engine.generate(replace(request, sampling=SamplingParams(json_schema="{}"))))
    assert await collect(engine.generate(request))
