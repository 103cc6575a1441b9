"""Tenants' templates and tokenizers give transformers' ids, and harm nobody else."""

import asyncio
import gc
import tempfile
import threading
from contextlib import asynccontextmanager

import psutil
import pytest
from tokenizers import decoders

from lorafleet.errors import ContextLengthError, InvalidRequestError, UnavailableError
from lorafleet_cluster.gateway.inference import preprocess
from lorafleet_cluster.gateway.inference import tokenizer as codecs_module
from lorafleet_cluster.gateway.inference.detokenizer import Decoder
from lorafleet_cluster.gateway.inference.sandbox_pool import SandboxPool
from lorafleet_cluster.gateway.inference.structured_output import choose_output_format
from lorafleet_cluster.gateway.inference.tokenizer import TokenizerCache
from lorafleet_cluster.gateway.request import Chat, InferenceRequest
from lorafleet_cluster.gateway.time_slicing import TimeSlicer
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.text.sandbox import SandboxLimits
from lorafleet_store.blobs.store import BASES, BlobStore, tenant_area
from lorafleet_store.records import Base, TextFormat
from tests.deployments.text.test_sandbox import FOREVER
from tests.models import CHAT_TEMPLATE, make_tokenizer
from tests.processes import those

pytestmark = pytest.mark.slow

TEXT = "Call <tool> é 字<|end|>"
CHAT = Chat([{"role": "user", "content": TEXT}])


@asynccontextmanager
async def closing(thing):
    try:
        yield thing
    finally:
        await thing.close()


def workers():
    children = psutil.Process().children()
    return those(
        children, lambda child: "lorafleet_deployments.text.sandbox_worker" in child.cmdline()
    )


@pytest.fixture
def blobs(tmp_path):
    return BlobStore(str(tmp_path / "blobs"))


@pytest.fixture
def stored(blobs, tmp_path):
    async def store(area, tokenizer):
        tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
        return TextFormat(
            tokenizer=await blobs.put(area, tmp_path / "tokenizer.json"),
            chat_template=tokenizer.chat_template,
            special_tokens=tokenizer.special_tokens_map,
            stop_token_ids=(0,),
        )

    return store


@pytest.fixture
async def base(stored):
    return Base.model_construct(context_length=99, text=await stored(BASES, make_tokenizer()))


@pytest.fixture
async def codecs(blobs):
    async with closing(
        TokenizerCache(blobs, TimeSlicer(), SandboxPool(SandboxLimits(run_s=100), size=2))
    ) as codecs:
        yield codecs
    assert workers() == []


def with_template(base, template):
    return base.text.model_copy(update={"chat_template": template})


def with_token(token):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([token])
    tokenizer.bos_token, tokenizer.add_bos_token = "<|start|>", True
    return tokenizer


async def assert_agrees(codec, oracle):
    ids = oracle.apply_chat_template(CHAT.messages, add_generation_prompt=True)["input_ids"]
    assert await codec.encode(CHAT) == ids
    assert await codec.encode(TEXT) == oracle.encode(TEXT)
    assert await codec.encode(ids) == ids
    assert Decoder(codec, skip_special_tokens=True).decode(ids) == oracle.decode(
        ids, skip_special_tokens=True
    )
    spelt = [codec.token_bytes(i) for i in ids]
    assert [each.decode(errors="replace") for each in spelt] == [oracle.decode([i]) for i in ids]
    assert b"".join(spelt).decode() == oracle.decode(ids)


async def test_the_bases_own_text_starts_no_worker(codecs, base):
    for own in (None, base.text.model_copy(update={"stop_token_ids": (0, 7)})):
        await assert_agrees(await codecs.get(Share("acme"), base, own), make_tokenizer())
    assert workers() == []


async def test_an_own_template_special_token_or_tokenizer(codecs, base, stored):
    briefer, restopped, extended = make_tokenizer(), make_tokenizer(), with_token("<tool>")
    briefer.chat_template = "Be brief. " + CHAT_TEMPLATE
    restopped.eos_token = "<|start|>"
    for area, oracle in [(BASES, briefer), (BASES, restopped), (tenant_area("acme"), extended)]:
        codec = await codecs.get(Share("acme"), base, await stored(area, oracle))
        await assert_agrees(codec, oracle)
    with pytest.raises(ContextLengthError, match="101 tokens exceed the context of 99"):
        await codec.encode("<tool>" * 100)
    assert len(workers()) == 1


async def test_json_needs_the_bases_tokens_to_mean_the_same(codecs, base, stored):
    respelt = make_tokenizer()
    respelt.backend_tokenizer.decoder = decoders.Fuse()
    for tokenizer, agrees in [(with_token("<tool>"), True), (respelt, False)]:
        codec = await codecs.get(Share("acme"), base, await stored(tenant_area("acme"), tokenizer))
        assert await codec.decodes_like_base() == agrees
    with pytest.raises(InvalidRequestError, match="spells differently"):
        await choose_output_format(
            InferenceRequest(model="m", prompts=[TEXT], json_schema={}), codec
        )


async def test_tokenizers_are_shared_by_digest_and_bounded(
    blobs, base, stored, tmp_path, monkeypatch
):
    monkeypatch.setattr(codecs_module, "KEPT_TOKENIZERS", 2)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    texts = [await stored(tenant_area("acme"), with_token(f"<{n}>")) for n in range(4)]
    async with closing(TokenizerCache(blobs, TimeSlicer())) as codecs:
        in_use = await codecs.get(Share("acme"), base, texts[0])
        for text in texts[1:]:
            await codecs.get(Share("acme"), base, text)
        # This tenant's area is empty, so only the cache can answer.
        assert (await codecs.get(Share("other"), base, texts[-1])).token_bytes(320) == b"<3>"
        gc.collect()
        assert len(list(tmp_path.glob("lorafleet-*"))) == 3
        assert await in_use.encode("<0>") == [1, 320]


async def test_a_runaway_holds_up_only_its_own_tenant(codecs, base):
    runaway = await codecs.get(Share("greedy"), base, with_template(base, FOREVER))
    stuck = [asyncio.create_task(runaway.encode(CHAT)) for _ in range(40)]
    for own in (with_template(base, CHAT_TEMPLATE + "{# own #}"), None):
        await assert_agrees(await codecs.get(Share("acme"), base, own), make_tokenizer())
    assert not any(task.done() for task in stuck)
    await codecs.close()
    errors = await asyncio.gather(*stuck, return_exceptions=True)
    assert {type(error) for error in errors} == {UnavailableError}


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (FOREVER, "chat template ran past its limit of 0.2 s"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
async def test_the_caller_learns_why_a_template_failed(blobs, base, template, cause):
    async with closing(
        TokenizerCache(blobs, TimeSlicer(), SandboxPool(SandboxLimits(run_s=0.2)))
    ) as codecs:
        codec = await codecs.get(Share("acme"), base, with_template(base, template))
        with pytest.raises(InvalidRequestError, match=cause):
            await codec.encode(CHAT)


async def test_a_worker_that_died_while_idle_is_replaced(codecs, base):
    codec = await codecs.get(Share("acme"), base, with_template(base, "Hi"))
    ids = await codec.encode(CHAT)
    (worker,) = workers()
    worker.kill()
    await asyncio.to_thread(worker.wait)
    assert await codec.encode(CHAT) == ids


async def test_tenants_take_turns():
    async with closing(SandboxPool(SandboxLimits(), size=1)) as sandboxes:
        request = []
        await asyncio.gather(
            *(sandboxes.run(Share(t), lambda _, t=t: request.append(t)) for t in "aaabbc")
        )
    assert (request[:3], sorted(request)) == (list("abc"), list("aaabbc"))  # then by the time had


async def test_leaving_does_not_free_a_tenants_turn():
    begun, may_end = threading.Event(), threading.Event()
    async with closing(SandboxPool(SandboxLimits(), size=2, max_wait_s=0.05)) as sandboxes:
        left = asyncio.create_task(
            sandboxes.run(Share("a"), lambda _: (begun.set(), may_end.wait(60)))
        )
        await asyncio.to_thread(begun.wait)
        left.cancel()
        with pytest.raises(UnavailableError, match="behind others"):
            await sandboxes.run(Share("a"), bool)
        assert await sandboxes.run(Share("b"), bool)
        may_end.set()


@pytest.mark.parametrize(
    ("skip", "text"), [(None, "a<yes>"), (True, "a"), (False, "<|start|>a<yes>")]
)
async def test_the_special_tokens_that_an_adapter_added_are_text(codecs, base, stored, skip, text):
    labelling = make_tokenizer()
    labelling.add_special_tokens({"extra_special_tokens": ["<yes>"]})
    codec = await codecs.get(Share("acme"), base, await stored(tenant_area("acme"), labelling))
    assert Decoder(codec, skip).decode(labelling.encode("<|start|>a<yes>")) == text
    assert await codec.token_id_of("<yes>") == labelling.convert_tokens_to_ids("<yes>")
    assert await codec.token_id_of("<no>") is None


async def test_a_long_variable_cannot_make_a_bases_template_fill_the_gateway(codecs, base):
    options = {"chat_template_kwargs": {"eos_token": "x" * 100_000}}
    request = preprocess.with_chat_defaults(
        InferenceRequest(model="m", prompts=[Chat(CHAT.messages * 8000)], **options), base.text
    )
    codec = await codecs.get(Share("acme"), base, None, preprocess.needs_a_sandbox(request))
    with pytest.raises(InvalidRequestError, match="wrote more than its limit"):
        await codec.encode(request.prompts[0])
